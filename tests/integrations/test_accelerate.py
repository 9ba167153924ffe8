"""Accelerate on real ranks, through `ddpsync.integrations.accelerate.prepare`."""

import itertools

import pytest
import torch
from torch.utils.data import IterableDataset

from ddpsync import Loader, current_properties
from ddpsync.integrations.accelerate import prepare
from tests.helpers import STEP_SPEC, InPlaceBuckets, indices_of

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.ranks(2, 3, backends=["gloo"])


class Shard(IterableDataset):
    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 30, 6))


def training_objects(loader, **options):
    accelerator = accelerate.Accelerator(cpu=True, **options)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    steps = 5 if loader.is_stream else len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    return accelerator, *prepare(accelerator, model, optimizer, loader, schedule)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("length, size", [(10, 2), (10, 4), (1, 3), (12, 1), (13, 4)])
def test_gather_for_metrics_counts_each_sample_once(process, training, length, size):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare(accelerator, Loader(range(length), size, training=training))
    assert indices_of(map(accelerator.gather_for_metrics, loader)) == list(range(length))
    assert not accelerator.gradient_state.in_dataloader


def test_the_same_with_a_batch_sampler(process):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare(accelerator, Loader(range(15), batch_sampler=InPlaceBuckets(15)))
    gathered = [accelerator.gather_for_metrics(batch.tolist()) for batch in loader]
    assert sorted(itertools.chain(*gathered)) == list(range(15))


@pytest.mark.parametrize("is_stream", [False, True])
def test_gradients_are_synced_at_the_end_of_an_epoch(process, is_stream):
    loader = Loader(Shard() if is_stream else range(5 * process.world_size))
    accelerator, model, _, loader, _ = training_objects(loader, gradient_accumulation_steps=2)
    synced = []
    for _ in itertools.chain(loader, loader):
        with accelerator.accumulate(model):
            synced.append(accelerator.sync_gradients)
    assert synced == [False, True, False, True, True] * 2


def test_a_schedule_that_is_sized_by_len_ends_with_the_epoch(process):
    _, _, optimizer, loader, schedule = training_objects(Loader(range(4 * process.world_size)))
    rates = []
    for _ in loader:
        optimizer.step()
        schedule.step()
        rates += schedule.get_last_lr()
    assert rates == [0.75, 0.5, 0.25, 0]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("done", [1, 2, 5])
def test_load_state_resumes_exactly(process, tmp_path, is_stream, done):
    def build():
        dataset = Shard() if is_stream else range(5 * process.world_size)
        accelerator, _, _, loader, _ = training_objects(Loader(dataset, shuffle=not is_stream))
        return accelerator, loader

    accelerator, loader = build()
    indices_of(loader)
    batches = iter(loader)
    list(itertools.islice(batches, done))
    accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    expected = indices_of(itertools.chain(batches, loader))
    accelerator, loader = build()
    accelerator.load_state(tmp_path)
    assert indices_of(itertools.chain(loader, loader))[: len(expected)] == expected
    assert loader.state_dict()["epoch"] == (3 if done == 5 else 2)


def test_current_properties_are_those_of_the_step_although_a_stream_is_read_ahead(process):
    loader = prepare(accelerate.Accelerator(cpu=True), Loader(Shard(), spec=STEP_SPEC))
    assert [current_properties()["step"] for _ in loader] == list(range(5))
