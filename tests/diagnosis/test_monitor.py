"""Times are made up here, so the sums are exact. benchmarks/monitor.py injects real delays."""

import contextlib
import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ddpsync import Loader, Monitor, StepReport, broadcast, sync_and_trim
from ddpsync.diagnosis import clocks
from ddpsync.diagnosis.data_waits import LoaderOptions
from ddpsync.diagnosis.timing import STEP, Phase
from tests.gpus import occupy_the_stream
from tests.helpers import COUNT, counting_collectives, is_unanimous, refused

on_cpus = pytest.mark.ranks(2, backends=["gloo"])


def blank_steps(ranks, steps):
    rows = np.zeros((ranks, steps), STEP)
    rows["number"], rows["load"] = np.arange(steps), np.nan
    rows["syncs"] = rows["saw_forward"] = rows["saw_backward"] = True
    return rows


def simulated(data=0.0, compute=1.0, after=0.0, counts=0, every=1):
    """Two ranks that meet in DDP's all-reduce on every `every`-th of 40 steps."""
    rows, now = blank_steps(2, 40), np.zeros(2)
    rows["data"], rows["forward"], rows["after"], rows["count"] = data, compute, after, counts
    rows["syncs"] = (rows["number"] + 1) % every == 0
    for step in rows.T:
        ready = now + step["data"] + step["forward"]
        step["sync"] = step["syncs"] * (ready.max() - ready)
        now = ready + step["sync"] + step["after"]
    return StepReport(dict(enumerate(rows)), warmup=0)


ROTATING = (np.arange(40) + np.array([[0], [1]])) % 2


@pytest.mark.parametrize(
    "delays, fractions, cause, saving, words",
    [
        ({"data": 3.0}, [0.75, 0.25, 0, 0], "faster_loading", 0.75, "more workers"),
        ({"compute": [[1], [2]]}, [0, 0.75, 0.25, 0], "slow_rank", 0.5, "Rank 1 is slower"),
        ({"after": [[1], [0]]}, [0, 0.5, 0.25, 0.25], "slow_rank", 0.5, "Rank 0 is slower"),
        (
            {"compute": 1 + ROTATING},
            [0, 0.75, 0.25, 0],
            "balanced_steps",
            0.25,
            "changes from step to step",
        ),
        (
            {"compute": 1 + 2 * ROTATING, "counts": 2 * ROTATING},
            [0, 2 / 3, 1 / 3, 0],
            "shared_counts",
            1 / 3,
            "sync_and_trim",
        ),
        (
            {"compute": 1 + ROTATING, "counts": ROTATING, "every": 2},
            [0, 1, 0, 0],
            "shared_counts",
            0,
            "Little time is lost",
        ),
    ],
)
def test_each_cause_is_recovered(delays, fractions, cause, saving, words):
    report = simulated(**delays)
    summary = json.loads(json.dumps(report.to_dict()))
    assert list(summary["fractions"].values()) == pytest.approx(fractions, abs=0.01)
    assert summary["savings"] == pytest.approx(
        dict.fromkeys(summary["savings"], 0) | {cause: saving}, abs=0.01
    )
    assert words in report.verdict and "straggler" in str(report)


@pytest.mark.parametrize(
    "work, wait", [("forward", "after"), ("forward", "between"), ("data", "before")]
)
def test_waiting_in_the_loops_own_collective(work, wait):
    rows = {rank: np.zeros(1, STEP) for rank in range(2)}
    for rank, row in rows.items():
        row[work], row[wait] = 1 + rank, 1 - rank
    assert StepReport(rows, warmup=1).to_dict()["fractions"]["straggler"] == 0.25


def test_our_collectives_are_timed_and_evaluation_does_not_shift_the_steps(process):
    model = torch.nn.Linear(1, 1)
    monitor = Monitor(model, warmup=0)
    for _ in range(2):
        for _ in monitor.watch(range(process.rank)):
            model(torch.ones(1))
        for _ in monitor.watch(range(3)):
            broadcast(None)
            assert monitor._timeline.step.phases[-3:] == [Phase.BEFORE, Phase.SYNC, Phase.BEFORE]
            model(torch.ones(1)).backward()
    assert monitor.report().to_dict()["steps"] == 6


NOW = torch.zeros(1, dtype=torch.double)  # a tensor, so that compiled code can advance it too


@contextlib.contextmanager
def made_up_time():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(clocks.HostClock, "stamp", staticmethod(NOW.numpy().item))
        yield


def advance(seconds):
    NOW.numpy()[...] += seconds


def loaded(items, seconds=1):
    for item in items:
        advance(seconds)
        yield item


class Timed(torch.nn.Module):
    """A forward pass takes 1 s, and a backward pass 3 s."""

    def __init__(self, finish=lambda output: output):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(3))
        self.layers[1].weight.register_hook(torch.compiler.disable(lambda _: advance(3)))
        self.finish = finish

    def forward(self, batch=None):
        NOW.add_(1)
        hidden = self.layers[0](torch.ones(1))
        return self.finish(self.run(self.layers[2], self.run(self.layers[1], hidden)))

    def run(self, layer, hidden):
        return layer(hidden)


class Checkpointed(Timed):
    def run(self, layer, hidden):
        return checkpoint(layer, hidden, use_reentrant=True)


def with_buffers(model):
    model.register_buffer("mean", torch.zeros(1))
    return model


def compiled(target, backend="eager", **options):
    return torch.compile(target, backend=backend, **options)


def in_place(model, **options):
    model.compile(backend="eager", **options)
    return model


def cycles(last, earlier=None, finish=lambda output: output):
    def step(count):
        with torch.no_grad():
            for _ in range(count):
                (earlier or last)()
        finish(last()).sum().backward()

    return step


def normal(mean):
    return torch.distributions.Normal(mean, 1.0)


DDP = DistributedDataParallel
# How to build the model, how to take a step with it, and whether its forward calls can be seen.
CALLS = {
    "plainly": (lambda: DDP(Timed()), cycles, True),
    "through model.module": (lambda: DDP(Timed()), lambda model: cycles(model, model.module), True),
    "the same with buffers": (
        lambda: DDP(with_buffers(Timed())),
        lambda model: cycles(model, model.module),
        True,
    ),
    "a Distribution": (
        lambda: DDP(Timed(normal)),
        lambda model: cycles(model, finish=lambda output: output.log_prob(torch.ones(1))),
        True,
    ),
    "reentrant checkpoints": (lambda: DDP(Checkpointed()), cycles, True),
    "forward()": (Timed, lambda model: cycles(model.forward), False),
    "torch.compile(model)": (lambda: compiled(Timed(), fullgraph=True), cycles, True),
    "compiled inside DDP": (lambda: DDP(compiled(Timed())), cycles, True),
    "compiled around DDP": (lambda: DDP(Timed()), lambda model: cycles(compiled(model)), False),
    "model.compile()": (lambda: in_place(Timed(), fullgraph=True), cycles, False),
    "model.compile() with buffers": (lambda: DDP(in_place(with_buffers(Timed()))), cycles, True),
    "a compiled step": (Timed, lambda model: compiled(cycles(model), "aot_eager"), False),
}


@on_cpus
@pytest.mark.parametrize("name", CALLS)
def test_every_step_is_recorded_however_the_model_is_called(process, name):
    build, make_step, sees_forward = CALLS[name]
    torch.compiler.reset()
    step = make_step(model := build())
    monitor = Monitor(model, warmup=0)
    with made_up_time():
        for epoch in range(3):
            # Watching must not make a later epoch compile anything again.
            with torch._dynamo.config.patch(error_on_recompile=epoch > 0):
                for count in monitor.watch(loaded([2, 0, 1, 1] * 2, seconds=2)):
                    step(count)
                    advance(3)
    report = monitor.report()
    summary = report.to_dict()
    assert summary["steps"] == 24 and summary["step_seconds"] == 10, report
    assert list(summary["fractions"].values()) == pytest.approx([0.2, 0.5, 0, 0.3]), report
    assert ("Not seen: The forward pass in 24 steps" in str(report)) != sees_forward, report
    if sees_forward and "model.compile" not in name:
        assert summary["recycling"]["compute_seconds_by_count"] == {0: 4, 1: 5, 2: 6}
        assert summary["recycling"]["seconds_per_cycle"] == pytest.approx(1)


def validate(model, is_in_eval_mode, batches=3):
    model.train(not is_in_eval_mode)
    with torch.no_grad():
        for _ in range(batches):
            model()
    model.train()


def micro_batches(model, count):
    for _ in range(count):
        model().backward()


def own_count(rank, step):
    return (step + 2 * rank) % 4


def shared_in_the_step(model, rank, step, batch):
    cycles(model)(int(sync_and_trim(batch)[COUNT][0, 0]))


# Each takes the model, the rank, the step and a batch whose count differs between the ranks.
STEPS = {
    "validation after the step": lambda model, rank, step, batch: (
        cycles(model)(0),
        rank == 0 and step % 4 == 0 and validate(model, is_in_eval_mode=False),
    ),
    "validation before it": lambda model, rank, step, batch: (
        rank == 0 and step % 4 == 0 and validate(model, is_in_eval_mode=False),
        cycles(model)(step % 3),
    ),
    "validation by turns": lambda model, rank, step, batch: (
        rank == step % 2 and validate(model, is_in_eval_mode=True),
        cycles(model)(0),
    ),
    "unequal micro-batches": lambda model, rank, step, batch: micro_batches(
        model, 1 + own_count(rank, step)
    ),
    "summed micro-batches": lambda model, rank, step, batch: sum(
        model() for _ in range(1 + own_count(rank, step))
    ).backward(),
    "a count that the step shares": shared_in_the_step,
    "own cycles": lambda model, rank, step, batch: cycles(model)(own_count(rank, step)),
    "own count": lambda model, rank, step, batch: model(batch).backward(),
}


@on_cpus
@pytest.mark.parametrize("name", STEPS)
def test_only_recycling_is_taken_for_recycling(process, name):
    model = Timed()
    if name == "own count":
        model.register_forward_hook(lambda _, inputs, __: advance(inputs[0][COUNT]))
    monitor = Monitor(model)
    batches = [{"x": torch.ones(1, 3, 4)} for _ in range(17)]
    for step, batch in enumerate(batches if "count" in name else ()):
        batch[COUNT] = own_count(process.rank, step)
    with made_up_time():
        for step, batch in enumerate(monitor.watch(batches)):
            STEPS[name](model, process.rank, step, batch)
    report = monitor.report()
    assert report.to_dict()["steps"] == 16
    assert ("Ranks recycle different" in report.verdict) == name.startswith("own"), report
    assert (report.to_dict()["recycling"]["steps_with_unequal_counts"] > 0) == name.startswith(
        "own"
    )


def test_branches_that_take_turns_and_steps_without_a_backward_pass():
    model = torch.nn.ModuleList([Timed(), Timed()])
    monitor = Monitor(model, warmup=0)
    with made_up_time():
        for step in monitor.watch(range(20)):
            loss = model[step > 9 and step % 2]()
            if step != 18:
                loss.backward()
    report = monitor.report()
    assert report.to_dict()["steps"] == 20
    # It misses the other branch once, and then finds it.
    assert "A backward pass in 2 steps" in report.unseen[1]


def test_a_watched_loop_inside_a_step_is_left_out():
    monitor = Monitor(model := Timed(), warmup=0)
    with made_up_time():
        for _ in monitor.watch(loaded(range(4))):
            for _ in monitor.watch(loaded(range(3))):
                validate(model, is_in_eval_mode=True)
            model().backward()
    summary = monitor.report().to_dict()
    assert (summary["steps"], summary["step_seconds"]) == (4, 5)
    assert summary["fractions"]["compute"] == 0.8


def test_gradients_that_reach_no_parameter_of_the_model():
    """As under FSDP."""
    weight, model = torch.ones(1, requires_grad=True), torch.nn.Identity()
    monitor = Monitor(model)
    with made_up_time():
        for _ in monitor.watch(range(3)):
            hidden = 2 * weight
            hidden.register_hook(lambda _: advance(1))
            model(hidden + 1).backward()
    assert monitor.report().to_dict()["fractions"]["compute"] == 1


def test_few_parameters_keep_a_hook():
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(20)))
    for _ in Monitor(model).watch(range(6)):
        hooked = sum(each._backward_hooks is not None for each in model.parameters())
        model(torch.ones(1)).backward()
    assert hooked == 2 and all(each._backward_hooks is None for each in model.parameters())


def test_it_reads_the_options_and_load_times_of_a_loader():
    monitor = Monitor(torch.nn.Identity(), warmup=0)
    loader = Loader(range(3), num_workers=1, prefetch_factor=3)
    seconds = [loader.latest_batches[-1].seconds for _ in monitor.watch(loader)]
    assert monitor.report()._steps["load"].tolist() == [seconds]
    assert monitor.report()._loaders == (LoaderOptions(1, is_ours=True, has_fixed_depth=True),)
    assert LoaderOptions.of(DataLoader([], num_workers=2)) == LoaderOptions(2)


@pytest.mark.needs_cuda
def test_events_make_nobody_wait():
    model, inputs = torch.nn.Identity(), torch.ones(1, device="cuda")
    model.weight = torch.nn.Parameter(inputs)
    monitor, busy = Monitor(model), occupy_the_stream()
    for _ in monitor.watch(range(6)):
        model(inputs)
    assert not busy.query()
    assert monitor.report().to_dict()["step_seconds"] >= 0 and busy.query()


@pytest.mark.needs_cuda
def test_a_stamp_on_the_gpu_follows_the_queued_kernels():
    clock = clocks.GpuClock(torch.device("cuda", 0))
    first, _, second = clock.stamp(), occupy_the_stream(0.5), clock.stamp()
    assert not clock.is_ready(second)
    start, end = clock.read([first, second])
    assert clock.is_ready(second) and start == 0 < end


def test_under_ddp_it_communicates_only_in_the_report(process):
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(process.device))
    batches = [{COUNT: torch.full((1, 3), 2, device=process.device)}] * 6

    def train(loader):
        with counting_collectives() as collectives:
            for step, _ in enumerate(loader):
                with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
                    model(torch.ones(1, device=process.device)).backward()
            return collectives()

    train(batches)
    monitor = Monitor(model)
    assert train(monitor.watch(batches)) == train(batches)
    summary = monitor.report().to_dict()
    assert is_unanimous(summary) and sum(summary["fractions"].values()) == pytest.approx(1)
    assert summary["steps"] == 5 and list(summary["recycling"]["compute_seconds_by_count"]) == [2]


def test_ddps_wait_for_its_all_reduce_lies_in_the_sync_phase(process):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(process.device))
    monitor, gradients = Monitor(model), []
    for _ in monitor.watch([0]):
        loss = model(torch.full((1,), 2.0 * process.rank, device=process.device))
        step = monitor._timeline.step
        step.mark = lambda phase: gradients.append(
            (phase, None if model.module.weight.grad is None else model.module.weight.grad.item())
        )
        loss.backward()
        del step.mark
    assert gradients == [(Phase.BACKWARD, None), (Phase.SYNC, process.rank * 2), (Phase.AFTER, 1)]


def test_memory_is_bounded_and_the_model_is_left_alone():
    model = torch.nn.Linear(1, 1)
    monitor = Monitor(model, history=10)
    for step in monitor.watch(range(1000)):
        if step == 500:
            twin = copy.deepcopy(pickle.loads(pickle.dumps(model)))
            twin(torch.ones(1))
            break
    report = monitor.report()
    assert report.to_dict()["steps"] == 10 and "never called" in report.verdict
    assert not model._forward_hooks and not model._forward_pre_hooks


def test_a_watched_loader_keeps_its_length_and_state():
    watched = Monitor(torch.nn.Identity()).watch(Loader(range(4)))
    watched.sampler.set_epoch(2)
    assert len(watched) == len(list(watched)) == 4 and watched.state_dict()["epoch"] == 2


def test_the_plot(tmp_path):
    from matplotlib.image import imread

    simulated(data=0.5, compute=1 + ROTATING, counts=ROTATING).plot(tmp_path / "steps.png")
    colours = {
        bytes(pixel)
        for pixel in (255 * imread(tmp_path / "steps.png")[::9, ::3, :3].reshape(-1, 3))
        .round()
        .astype("u1")
    }
    assert {bytes.fromhex(colour) for colour in ("E69F00", "0072B2", "D55E00")} <= colours


def test_steps_that_the_gpu_was_too_late_for_are_reported():
    rows = np.delete(blank_steps(1, 9)[0], [4, 5])
    rows["forward"] = 1
    assert StepReport({0: rows}, warmup=0).unseen[0].startswith("2 steps")


def test_a_report_without_steps():
    with refused("no step was recorded"):
        Monitor(torch.nn.Identity()).report()
