"""What a Trainer on several ranks logs and predicts is what one process would."""

import warnings

import pytest
import torch
from torch.utils.data import IterableDataset

from ddpsync import Loader
from tests.helpers import everyone, joined, refused
from tests.integrations.lightning_package import lightning

two_or_three = pytest.mark.ranks(2, 3, backends=["gloo"])
two = pytest.mark.ranks(2, backends=["gloo"])


class Module(lightning.LightningModule):
    def __init__(self, step=None):
        super().__init__()
        self.layer, self.step = torch.nn.BatchNorm1d(1), step or Module.log_means

    def log_means(self, batch):
        options = {"sync_dist": True, "on_step": False, "on_epoch": True}
        self.log("one", 1.0, batch_size=len(batch), **options)
        self.log("mean", batch.float().mean(), **options)
        self.log("sum", batch.float().sum(), reduce_fx="sum", **options)

    def training_step(self, batch):
        self.log("trained", batch.float().mean(), sync_dist=True, on_step=False, on_epoch=True)
        return sum(weight.sum() for weight in self.parameters())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(self, batch)

    test_step = validation_step

    def predict_step(self, batch):
        return batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer_on(process, **options):
    warnings.filterwarnings("ignore", ".*filler")
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    return lightning.Trainer(
        accelerator="cpu",
        devices=process.world_size,
        strategy="ddp",
        max_epochs=1,
        **dict.fromkeys(quiet, False) | options,
    )


def means_of(length):
    return pytest.approx({"one": 1, "mean": (length - 1) / 2, "sum": sum(range(length))})


class Shard(IterableDataset):
    def __init__(self, process, length):
        self.items = range(process.rank, length, process.world_size)

    def __iter__(self):
        return iter(self.items)


@two_or_three
@pytest.mark.parametrize("length, size", [(1, 1), (10, 1), (11, 1), (11, 4), (13, 3)])
@pytest.mark.parametrize("options", [{"training": False}, {"training": False, "pad": True}, {}])
def test_means_equal_one_processs(process, length, size, options):
    trainer = trainer_on(process)
    validation = Loader(range(length), size, **options)
    trainer.fit(Module(), Loader(range(length)), validation)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    assert metrics.pop("trained") == pytest.approx((length - 1) / 2) and metrics == means_of(length)
    for loader in (validation, Loader(Shard(process, length), size, **options)):
        assert trainer.test(Module(), loader, verbose=False) == [means_of(length)]


@two
def test_each_of_several_loaders_has_its_own_filler(process):
    loaders = [Loader(range(length), training=False, pad=True) for length in (3, 5)]
    results = trainer_on(process).validate(Module(), loaders, verbose=False)
    assert [each[f"mean/dataloader_idx_{at}"] for at, each in enumerate(results)] == [1, 2]


@two
def test_filler_that_a_metric_of_the_users_would_count_is_announced(process):
    trainer = trainer_on(process)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.validate(Module(), Loader(range(3), training=False, pad=True), verbose=False)
    assert everyone(any("filler" in str(each.message) for each in caught)) == [False, True]


def log_on_step(module, batch):
    module.log("value", 1.0, on_step=True, sync_dist=True, batch_size=1)


def gather_on_step(module, batch):
    module.all_gather(batch)


@two
@pytest.mark.parametrize("step, length", [(log_on_step, 3), (log_on_step, 7), (gather_on_step, 7)])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_step_that_communicates_needs_equal_steps(process, step, length, is_stream):
    def run(length, **options):
        dataset = Shard(process, length) if is_stream else range(length)
        validation = Loader(dataset, training=False, **options)
        trainer_on(process, num_sanity_val_steps=0).fit(Module(step), Loader(range(2)), validation)

    with refused("1 of 2 ranks have no batch.*pad=True"):
        run(length)
    run(length, pad=True)
    run(length + 1)


@two
def test_a_share_of_unequal_steps(process):
    trainer = trainer_on(process, limit_val_batches=0.4)
    (metrics,) = trainer.validate(Module(), Loader(range(5), training=False), verbose=False)
    assert metrics["mean"] == 0.5


@two
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_a_prediction_writer_gets_the_indices(process, training, size):
    class Writer(lightning.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            assert prediction == [10 * index for index in indices]

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.indices = joined(indices[0])

    writer = Writer("batch_and_epoch")
    loader = Loader(range(0, 70, 10), size, shuffle=True, training=training)
    trainer_on(process, callbacks=[writer]).predict(Module(), loader)
    assert sorted(joined(everyone(writer.indices))) == list(range(7))
