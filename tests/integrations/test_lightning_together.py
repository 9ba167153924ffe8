"""The recipes of docs/together.md, in a plain loop and under Lightning, against one process."""

import contextlib
import copy
import functools
import math
import multiprocessing
import os
import signal
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from ddpsync import Loader
from tests.helpers import assert_same, everyone, is_unanimous, joined
from tests.integrations.lightning_package import lightning
from tests.test_docs import blocks, two_cpu_ranks

pytestmark = two_cpu_ranks
both_loops = pytest.mark.parametrize("loop", ["plain", "lightning"])


@functools.cache
def page():
    names = {"__name__": "page"}
    source = "\n".join(blocks("docs/together.md"))
    source = source.replace("import lightning\n", f"import {lightning.__name__} as lightning\n")
    with mock.patch("torch.cuda.is_available", return_value=False):
        exec(compile(source, "docs/together.md", "exec"), names)
    return SimpleNamespace(**names)


def sgd(model):
    return page().Training(model).configure_optimizers()


def fit(module, loader=None, checkpoint=None, find_unused_parameters=False, **options):
    lightning.Trainer(
        accelerator="cpu",
        devices=torch.distributed.get_world_size(),
        strategy=lightning.strategies.DDPStrategy(find_unused_parameters=find_unused_parameters),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(module, loader, ckpt_path=checkpoint)


def trained_alone(model, losses):
    """A copy of the model after one step on each `loss(model)`."""
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    for loss in losses:
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def everyones_steps(loader, accumulate):
    """For each optimizer step, the batches of all ranks. Rank 0's come last."""
    ours = list(page().steps(loader, accumulate))
    return [joined(reversed(step)) for step in zip(*everyone(ours), strict=True)]


def test_the_first_example(process):
    assert_same(page().result, {"bad": True, "tokens": 1000, "loss": torch.tensor(0.25)})


class Fragile(nn.Module):
    """It runs out of memory on an infinite input, after it has changed its buffers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)

    def forward(self, batch):
        hidden = self.norm(self.first(batch))
        if batch.isinf().any():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.last(hidden.tanh()).square().mean()


@both_loops
@pytest.mark.parametrize("accumulate, find_unused", [(1, False), (2, False), (2, True)])
def test_all_ranks_skip_a_step(process, loop, accumulate, find_unused):
    batches = torch.rand(23, 2, 4, 3, generator=torch.Generator().manual_seed(0))
    # By batch and rank: the very first, the first and last of a step, and both ranks at once.
    for at in [(0, 1), (4, 0), (9, 1), (18, 0)]:
        batches[at] = math.inf
    for at in [(10, 0), (15, 1), (18, 1)]:
        batches[at] = math.nan
    build = functools.partial(Loader, batches.flatten(0, 1), batch_size=None, check_data=False)
    steps = everyones_steps(build(), accumulate)
    good = [step for step in steps if all(batch.isfinite().all() for batch in step)]
    assert len(steps) - len(good) == 6

    def loss(step, model):
        theirs, rank_zeros = step[: len(step) // 2], step[len(step) // 2 :]
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}  # rank 0's win
        losses = [torch.func.functional_call(model, buffers, batch) for batch in theirs]
        return sum([*losses, *map(model, rank_zeros)]) / (2 * accumulate)

    model = Fragile()
    expected = trained_alone(model, [functools.partial(loss, step) for step in good])
    options = {"find_unused_parameters": find_unused}
    if loop == "plain":
        page().train_with_skips(model, build(), sgd(model), accumulate, **options)
    else:
        fit(page().TrainingWithSkips(model), build(), accumulate_grad_batches=accumulate, **options)
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()))
    torch.testing.assert_close(everyone(model.state_dict())[0], expected.state_dict())


class Tokens(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 1)

    def forward(self, batch):
        return super().forward(batch["x"])[batch["mask"]].square().sum()


@both_loops
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_loss_is_that_of_one_process_on_all_tokens(process, loop, accumulate):
    inputs = torch.rand(10, 9, 3, generator=torch.Generator().manual_seed(0))
    lengths = [1, 9, 0, 5, 0, 0, 0, 0, 7, 2]
    samples = [{"x": x, "mask": torch.arange(9) < n} for x, n in zip(inputs, lengths, strict=True)]

    def loss(step, model):
        whole = {key: torch.cat([batch[key] for batch in step]) for key in ("x", "mask")}
        return model(whole) / whole["mask"].sum().clamp(min=1)

    model, steps = Tokens(), everyones_steps(Loader(samples), accumulate)
    expected = trained_alone(model, [functools.partial(loss, step) for step in steps])
    if loop == "plain":
        page().train_by_tokens(model, Loader(samples), sgd(model), accumulate)
    else:
        fit(page().TrainingByTokens(model), Loader(samples), accumulate_grad_batches=accumulate)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


class Sequences(torch.utils.data.Dataset):
    """Each load adds fresh noise."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index / 24 + torch.rand(6, 3)


class Recording(nn.Linear):
    """At its batch number `signalled_at`, this rank and its workers get SIGTERM from outside."""

    def __init__(self, signalled_at=None):
        torch.manual_seed(0)
        super().__init__(3, 1)
        self.signalled_at, self.seen = signalled_at, []

    def forward(self, batch):
        if len(self.seen) == self.signalled_at:
            workers = multiprocessing.active_children()
            assert workers
            pids = [str(pid) for pid in [*(worker.pid for worker in workers), os.getpid()]]
            subprocess.run(["sh", "-c", 'kill -TERM "$@"', "scheduler", *pids], check=True)
        self.seen.append(batch.tolist())
        return super().forward(batch).square().mean()


@pytest.mark.parametrize(
    "loop, accumulate, rank", [("plain", 1, 1), ("lightning", 1, 0), ("lightning", 2, 1)]
)
def test_all_ranks_save_and_stop_when_one_is_signalled(process, tmp_path, loop, accumulate, rank):
    path = tmp_path / "stopped.ckpt"

    def train(model):
        loader = Loader(Sequences(), shuffle=True, seed=0, num_workers=1)
        if loop == "plain":
            with contextlib.ExitStack() as undo:
                undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
                page().train_until_sigterm(model, loader, sgd(model), path)
        else:
            options = {"accumulate_grad_batches": accumulate}
            options["callbacks"] = [page().SaveOnSigterm(path)]
            fit(page().Training(model), loader, path if path.exists() else None, **options)

    whole, stopped, resumed = (
        Recording(),
        Recording(2 if process.rank == rank else None),
        Recording(),
    )
    train(whole)
    with pytest.raises(SystemExit) as stop:
        train(stopped)
    assert not stop.value.code and len(stopped.seen) == 2 + accumulate
    train(resumed)
    assert stopped.seen + resumed.seen == whole.seen
    assert_same(resumed.state_dict(), whole.state_dict())


@both_loops
@pytest.mark.ranks(2, 4, backends=["gloo"])
def test_peers_on_a_mesh_split_the_same_batches(process, loop):
    model = Recording()
    if loop == "plain":
        page().train_in_parts(model, Sequences(), sgd(model), process.device)
    else:
        fit(page().TrainingInParts(model, Sequences()))

    group = page().make_mesh(process.device)["data"]
    wholes = list(Loader(Sequences(), batch_size=2, shuffle=True, seed=0, group=group))
    halves = torch.tensor(everyone(model.seen))  # by rank, step, sample and position
    pair = process.rank // 2 * 2
    assert_same(torch.cat([halves[pair], halves[pair + 1]], dim=2), torch.stack(wholes))
    assert len(halves.flatten(0, 2).unique(dim=0)) == 2 * len(Sequences())

    steps = [torch.cat(step) for step in zip(*everyone(wholes)[::2], strict=True)]
    expected = trained_alone(Recording(), [lambda model, x=x: model(x) for x in steps])
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@both_loops
def test_all_ranks_loop_equally_often_over_whole_batches(process, loop):
    torch.manual_seed(0)
    model, calls = page().Looped(3), []
    untrained = copy.deepcopy(model)
    model.register_forward_pre_hook(lambda _, inputs: calls.append((inputs[0].clone(), inputs[1])))
    loader = page().looped_loader(Sequences())
    if loop == "plain":
        page().train_looped(model, Sequences(), sgd(model))
    else:
        fit(page().LoopedTraining(model), loader)

    batches, loops = map(list, zip(*calls, strict=True))
    assert_same(loops, [loader.spec.draw(step)["loops"] for step in range(6)])
    assert is_unanimous(loops) and len(set(loops)) > 2
    assert_same(batches, list(Loader(Sequences(), batch_size=2, shuffle=True, seed=0)))
    wholes = map(torch.cat, zip(*everyone(batches), strict=True))
    losses = [lambda model, x=x, n=n: model(x, n) for x, n in zip(wholes, loops, strict=True)]
    torch.testing.assert_close(model.state_dict(), trained_alone(untrained, losses).state_dict())
