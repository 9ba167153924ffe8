"""A real Trainer on two ranks."""

import collections
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

import ddpsync
from ddpsync import Loader, Monitor, Spec, Uniform
from examples.toy import Proteins, Recycler
from tests.helpers import (
    COUNT,
    SPEC,
    STEP_SPEC,
    count_of,
    everyone,
    is_unanimous,
    joined,
)
from tests.integrations.lightning_package import environments, lightning

STEPPED = Spec({COUNT: Uniform(0, 3), "step": lambda rng, step: step})


class Module(lightning.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.model, self.build = Recycler(), build
        self.seen, self.validations = [], []

    def train_dataloader(self):
        return self.build()

    def training_step(self, batch):
        step = int(batch["step"][0, 0]) if "step" in batch else self.global_step
        self.seen.append(
            (
                self.current_epoch,
                step,
                count_of(batch),
                batch["batch_idx"][:, 0].tolist(),
                batch["msa_mask"].sum().item(),
            )
        )
        assert step == self.global_step
        return self.model(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Validating(Module):
    def val_dataloader(self):
        self.validation = Loader(Proteins(7), training=False, spec=SPEC)
        return self.validation

    def on_validation_start(self):
        self.results = []

    def validation_step(self, batch):
        self.results += batch["batch_idx"][:, 0].tolist()

    def on_validation_epoch_end(self):
        self.validations.append(self.validation.gather(self.results))


def fit(process, module, checkpoint=None, **options):
    torch.manual_seed(0)
    defaults = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": "callbacks" in options,
    }
    place = (
        {"accelerator": "cpu", "devices": 2}
        if process.device.type == "cpu"
        else {"accelerator": "cuda", "devices": [process.device.index], "num_nodes": 2}
    )
    strategy = lightning.strategies.DDPStrategy(
        cluster_environment=OneRankANode(process) if "num_nodes" in place else None
    )
    trainer = lightning.Trainer(strategy=strategy, **place, **defaults | options)
    trainer.fit(module, ckpt_path=checkpoint)
    return module


class OneRankANode(environments.LightningEnvironment):
    """Lets two ranks share one GPU."""

    def __init__(self, process):
        super().__init__()
        self.process = process

    def local_rank(self):
        return 0

    def node_rank(self):
        return self.process.rank


def checkpoints(folder):
    """One after each step, and one after each epoch."""
    save = lightning.callbacks.ModelCheckpoint
    return [
        save(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        save(folder, "end-{epoch}", save_top_k=-1),
    ]


def loader(**options):
    return lambda: Loader(Proteins(10), spec=STEPPED, **{"shuffle": True} | options)


@pytest.mark.parametrize("rebuild, accumulate", [(0, 1), (1, 1), (1, 2)])
def test_epochs_sanity_check_and_accumulation(process, rebuild, accumulate):
    module = Validating(loader(accumulate=accumulate, num_workers=1))
    fit(
        process,
        module,
        max_epochs=3,
        reload_dataloaders_every_n_epochs=rebuild,
        accumulate_grad_batches=accumulate,
    )
    assert is_unanimous([row[:3] for row in module.seen])
    orders = [
        joined(everyone(joined(row[3] for row in module.seen if row[0] == epoch)))
        for epoch in range(3)
    ]
    assert (
        all(sorted(order) == list(range(10)) for order in orders)
        and len(set(map(tuple, orders))) == 3
    )
    assert module.validations == [[0, 1, 2, 3], *[list(range(7))] * 3]


@pytest.mark.parametrize("rebuild", [0, 1])
@pytest.mark.parametrize("kind", [Module, Validating])
@pytest.mark.parametrize("when, done", [("step=7", 7), ("step=10", 10), ("end-epoch=0", 5)])
def test_resume_is_exact(process, tmp_path, rebuild, kind, when, done):
    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": rebuild}
    whole = fit(process, kind(loader()), callbacks=checkpoints(tmp_path), **options)
    rest = fit(process, kind(loader()), checkpoint=tmp_path / f"{when}.ckpt", **options)
    assert [row[1:] for row in rest.seen] == [row[1:] for row in whole.seen[done:]], (
        rest.seen,
        whole.seen,
    )
    torch.testing.assert_close(rest.state_dict(), whole.state_dict())


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def set_epoch(self, epoch):
        self.first = 10 * epoch

    def __iter__(self):
        return (Proteins()[self.first + index] for index in range(self.length))


class SizedStream(Stream):
    def __len__(self):
        return self.length


def test_streams_of_unequal_declared_length(process):
    module = fit(
        process,
        Module(lambda: Loader(SizedStream(3 + process.rank), spec=SPEC, drop_last=True)),
        max_epochs=2,
    )
    assert joined(row[3] for row in module.seen) == [0, 1, 2, 10, 11, 12]


@pytest.mark.parametrize("rebuild", [0, 1])
@pytest.mark.parametrize("stop", [{"max_epochs": 2}, {"max_steps": 8}])
def test_resuming_a_stream_that_lightning_reads_ahead(process, tmp_path, rebuild, stop):
    def run(**options):
        module = Module(lambda: Loader(Stream(4), spec=SPEC, shard=False))
        fit(process, module, reload_dataloaders_every_n_epochs=rebuild, **stop | options)
        return joined(row[3] for row in module.seen)

    whole = run(callbacks=checkpoints(tmp_path))
    assert whole == [0, 1, 2, 3, 10, 11, 12, 13]
    for when, done in {
        "step=2": 2,
        "step=3": 3,
        "step=4": 4,
        "step=5": 5,
        "end-epoch=0": 4,
    }.items():
        assert (rest := run(checkpoint=tmp_path / f"{when}.ckpt")) == whole[done:], (when, rest)


class Varying:
    """Has 4, 10, 2 and 6 batches in its four epochs."""

    def set_epoch(self, epoch):
        self.count = [4, 10, 2, 6][epoch]

    def __iter__(self):
        return ([index] for index in range(self.count))


def steps_by_epoch(module):
    return list(collections.Counter(row[0] for row in module.seen).values())


@pytest.mark.parametrize(
    "options, steps",
    [
        ({}, [2, 5, 1, 3]),
        ({"reload_dataloaders_every_n_epochs": 1}, [2, 5, 1, 3]),
        ({"limit_train_batches": 4}, [2, 4, 1, 3]),
    ],
)
def test_epochs_of_varying_length_run_whole(process, options, steps):
    module = Validating(lambda: Loader(Proteins(10), batch_sampler=Varying(), spec=SPEC))
    fit(process, module, max_epochs=4, num_sanity_val_steps=0, **options)
    assert steps_by_epoch(module) == steps and len(module.validations) == 4


class InTheStep(Module):
    def training_step(self, batch):
        return super().training_step(ddpsync.sync_and_trim(batch))


class InTheTransfer(Module):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return ddpsync.sync_and_trim(
            batch, step=self.global_step, training=self.training, device=device
        )


@pytest.mark.parametrize("kind", [InTheStep, InTheTransfer])
def test_sync_and_trim_with_a_plain_data_loader(process, kind):
    module = fit(process, kind(lambda: DataLoader(Proteins(24))), max_epochs=1)
    counts = [row[2] for row in module.seen]
    assert is_unanimous(counts) and len(set(counts)) > 1


def test_a_monitored_loader(process):
    module = Module(lambda: monitor.watch(loader()()))
    monitor = Monitor(module.model)
    fit(process, module, max_epochs=2)
    summary = monitor.report().to_dict()
    assert summary["steps"] == 9 and summary["recycling"]["steps_with_unequal_counts"] == 0
    assert summary["fractions"]["compute"] > 0


def test_a_monitored_data_loader_is_still_sharded(process):
    module = InTheStep(lambda: monitor.watch(DataLoader(Proteins(10), shuffle=True)))
    validated = []
    module.val_dataloader = lambda: monitor.watch(DataLoader(range(4)))
    module.validation_step = lambda batch: validated.append(batch.item())
    monitor = Monitor(module.model)
    fit(process, module, max_epochs=2)
    first, second = (
        joined(everyone(joined(row[3] for row in module.seen if row[0] == epoch)))
        for epoch in range(2)
    )
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert set(validated) == {process.rank, process.rank + 2}


class Auditing(InTheStep):
    def on_train_start(self):
        self.kinds = {
            finding.kind for finding in ddpsync.audit(self.trainer.train_dataloader).findings
        }


@pytest.mark.parametrize(
    "sampler, injects, expected",
    [("random", True, set()), ("random", False, {"same-data"}), ("strided", True, {"missed-data"})],
)
def test_auditing_the_loader_that_lightning_made(process, sampler, injects, expected):
    dataset = Proteins(40)
    samplers = {"random": RandomSampler(dataset), "strided": list(DistributedSampler(dataset))}
    module = Auditing(lambda: DataLoader(dataset, sampler=samplers[sampler]))
    fit(process, module, max_steps=1, use_distributed_sampler=injects)
    # Both ranks have one seed and no workers, so their masks are alike too.
    assert module.kinds == expected | {"same-randomness"}, module.kinds


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(4))


class ReadingProperties(lightning.LightningModule):
    def __init__(self, dataset):
        super().__init__()
        self.model, self.dataset, self.seen = torch.nn.Linear(1, 1), dataset, []

    def train_dataloader(self):
        return Loader(self.dataset, spec=STEP_SPEC)

    def val_dataloader(self):
        specs = [Spec({"step": ddpsync.Choice([0], evaluate=name)}) for name in "ab"]
        return [Loader(self.dataset, training=False, spec=spec, collate_fn=tuple) for spec in specs]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.before_transfer = ddpsync.current_properties()
        return batch

    def training_step(self, batch):
        self.validation_step(batch)
        return self.model(torch.ones(1)).sum()

    def validation_step(self, batch, batch_idx=0, dataloader_idx=0):
        assert ddpsync.current_properties() == self.before_transfer
        self.seen.append(self.before_transfer["step"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.ranks(1, backends=["gloo"])
@pytest.mark.parametrize("dataset", [range(4), Counting()])
def test_current_properties_are_those_of_the_step_although_lightning_reads_ahead(process, dataset):
    module = ReadingProperties(dataset)
    fit(process, module, max_epochs=1, val_check_interval=2, num_sanity_val_steps=0)
    assert module.seen == [0, 1, *"aaaabbbb", 2, 3, *"aaaabbbb"]
    assert ddpsync.current_properties(None) is None


@pytest.mark.ranks(2, backends=["gloo"])
def test_loading_across_epochs_changes_no_step(process):
    def run(**options):
        options |= {"shuffle": True, "num_workers": 1, "seed": 0, "spec": STEPPED}
        module = Module(lambda: Loader(Proteins(6), **options))
        workers = set()
        module.on_train_batch_start = lambda *_: workers.update(multiprocessing.active_children())
        others = set(multiprocessing.active_children())
        fit(process, module, max_epochs=3)
        return module.seen, len(workers - others)

    assert run(prefetch_next_epoch=True) == (run()[0], 1)
