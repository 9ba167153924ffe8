"""Data that sharding would lose or repeat is refused, and data that only looks like it is not."""

import contextlib
import logging
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from ddpsync import Loader
from ddpsync.data import agreement
from tests.helpers import Noisy, everyone, indices_of, joined, refused, seed_everything, wait_until

any_workers = pytest.mark.parametrize("workers", [0, 2])


class Made(torch.utils.data.Dataset):
    def __init__(self, make, length=12):
        self.make, self.length, self.loads = make, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loads += 1
        return self.make(index)


def own_noise(rank):
    generator = np.random.RandomState(rank)
    return Made(lambda index: generator.rand(3))


OTHER_DATA = {
    "split by rank": lambda rank: Subset(range(24), range(rank, 24, 2)),
    "shuffled by rank": lambda rank: random.Random(rank).sample(range(600), 600),
    "noisy and split": lambda rank: Subset(Noisy(24), range(12 * rank, 12 * rank + 12)),
    "random floats": lambda rank: torch.randn(12, 100_000, generator=torch.manual_seed(rank)),
    "sparse": lambda rank: Made(
        lambda index: torch.eye(1, 9999).roll(100 * index + 1500 * rank + 1)
    ),
    "text": lambda rank: [f"part {rank}, line {index}" for index in range(12)],
    "tokens": lambda rank: [{"ids": [0, index, rank]} for index in range(12)],
    "objects": lambda rank: [types.SimpleNamespace(x=np.array([rank, at])) for at in range(12)],
}
SAME_DATA = {
    "noise alone": lambda rank: Made(lambda index: torch.rand(3)),
    "a generator of its own": own_noise,
    "rounding": lambda rank: Made(
        lambda index: torch.linspace(0, index + 1, 999) * (1 + 2e-7 * rank)
    ),
    "local paths": lambda rank: Made(lambda index: (f"/scratch{rank}/{index}", index)),
    "its rank": lambda rank: Made(lambda index: {"rank": rank, "x": 1}),
    "constant": lambda rank: [0] * 12,
    "addresses": lambda rank: [object() for _ in range(12)],
    "sets": lambda rank: [{f"a{index}", "b", "c"} for index in range(12)],
    "NaN": lambda rank: Made(lambda index: torch.tensor([torch.nan, index])),
    "one sample": lambda rank: [rank],
}


@any_workers
@pytest.mark.parametrize("name", OTHER_DATA)
def test_ranks_with_other_data_are_refused(process, name, workers):
    dataset = OTHER_DATA[name](process.rank)
    with refused("other samples on rank 1.*shard=False.*check_data=False"):
        next(iter(Loader(dataset, num_workers=workers, collate_fn=len)))
    for option in ("shard", "check_data"):
        assert next(iter(Loader(dataset, collate_fn=len, **{option: False}))) == 1


@any_workers
@pytest.mark.parametrize("name", SAME_DATA)
def test_healthy_look_alikes_pass(process, name, workers):
    seed_everything(process.rank)
    assert set(Loader(SAME_DATA[name](process.rank), num_workers=workers, collate_fn=len)) == {1}


@any_workers
def test_the_check_loads_four_samples_once_and_not_beside_workers(process, workers):
    dataset = Made(int)
    loader = Loader(dataset, num_workers=workers)
    assert len([*loader, *loader]) == 12 and dataset.loads == (0 if workers else 16)


def test_the_check_passes_over_samples_that_fail(process):
    loader = Loader(Made(lambda index: 1 / index), sampler=range(12))
    batches = iter(loader)
    with pytest.raises(ZeroDivisionError) if process.rank == 0 else contextlib.nullcontext():
        next(batches)
    assert len(list(batches)) == 5


class RepeatsThenShards:
    """As FrameDiff's: every rank ends up with the same indices."""

    def __init__(self, name, rank):
        vars(self).update({name: 2, "rank": rank})

    def __iter__(self):
        return iter(np.repeat(range(12), 4)[self.rank :: 2].tolist())


@pytest.mark.parametrize("name", ["num_replicas", "world_size"])
def test_a_sampler_that_shards_is_known_by_its_attributes(process, name):
    sampler = RepeatsThenShards(name, process.rank)
    with refused("shards itself over 2 ranks.*shard=False"):
        list(Loader(range(12), sampler=sampler))
    assert len(list(Loader(range(12), sampler=sampler, shard=False))) == 24


@pytest.mark.ranks(3)
def test_the_last_step_repeats_at_most_one_sample_a_rank(process):
    seen = joined(everyone(indices_of(Loader(range(200), 64, shuffle=True))))
    assert len(seen) == 201 and len(set(seen)) == 200


class Stream(IterableDataset):
    def __init__(self, items, by_worker=True):
        self.items, self.by_worker = items, by_worker

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.items[worker.id :: 2] if worker and self.by_worker else self.items)


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("workers, by_rank", [(0, False), (2, False), (2, True)])
def test_a_stream_that_does_not_shard_is_refused(process, length, size, workers, by_rank):
    items = range(100 * process.rank * by_rank, 100 * process.rank * by_rank + length)
    stream = Stream(items, by_worker=not by_rank)
    with refused("same first . samples.*get_worker_info"):
        list(Loader(stream, size, num_workers=workers))
    assert list(Loader(stream, size, num_workers=workers, shard=False))


@any_workers
@pytest.mark.parametrize("name", ["alike", "positions", "header"])
def test_streams_that_only_start_alike_pass(process, workers, name):
    items = {
        "alike": [torch.zeros(2)] * 16,
        "positions": [{"chunk": at, "text": f"{process.rank} {at}"} for at in range(16)],
        "header": ["header", "header", *(f"{process.rank} {at}" for at in range(14))],
    }[name]
    assert len(list(Loader(Stream(items), num_workers=workers))) == 16


@any_workers
@pytest.mark.filterwarnings("ignore")
def test_a_data_pipe_shards_itself(process, workers):
    seed_everything(process.rank)
    loader = Loader(
        IterableWrapper(range(400)).shuffle().sharding_filter(), 10, num_workers=workers
    )
    first, second = indices_of(loader), indices_of(loader)
    assert first != second
    assert sorted(joined(everyone(first))) == sorted(joined(everyone(second))) == list(range(400))


class Logged(logging.Handler):
    def __enter__(self):
        self.messages = []
        logging.getLogger("ddpsync").addHandler(self)
        return self.messages

    def __exit__(self, *_):
        logging.getLogger("ddpsync").removeHandler(self)

    def emit(self, record):
        self.messages.append(record.getMessage())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", [int, np.int64, torch.tensor])
def test_samples_that_agree_only_in_their_index_get_a_warning(process, form):
    with Logged() as messages:
        list(
            Loader(Made(lambda i: {"x": i + 0.5, "index": form(i), "path": f"{process.rank}/{i}"}))
        )
        assert messages == []
        list(Loader(Made(lambda i: {"x": i + 12.0 * process.rank, "index": form(i)})))
    assert len(messages) == 1 and "['x']" in messages[0] and "shard=False" in messages[0]


@pytest.mark.ranks(3)
@any_workers
def test_short_shards_start_again_until_the_longest_ends(process, workers):
    own = range(100 * process.rank, 100 * process.rank + [10, 4, 6][process.rank])
    with Logged() as messages:
        assert indices_of(Loader(Stream(own), num_workers=workers)) == [*own, *own, *own][:10]
        assert indices_of(Loader(Stream(own), num_workers=workers, drop_last=True)) == [*own][:4]
    if process.rank == 0:
        assert "repeated 10 batches" in messages[0] and "2 of 3 ranks" in messages[1]


def test_a_stream_that_cannot_start_again(process):
    with refused(r"rank\(s\) \[0\].*drop_last=True"):
        list(Loader(Stream(iter(range(9 * process.rank, 5 + 12 * process.rank)))))


def test_a_rank_that_waits_alone_says_why(process, tmp_path):
    log, logger = tmp_path / "log", logging.getLogger("ddpsync")
    agreement._log_hint.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        if process.rank == 0:
            patch.setattr(agreement, "_SECONDS_UNTIL_HINT", 0.01)
            patch.setattr(logger, "handlers", [logging.FileHandler(log)])
        else:
            wait_until(lambda: log.exists() and log.read_text())
        next(iter(Loader(range(4))))
    assert "rank 0 is still waiting" in log.read_text() and "shard=False" in log.read_text()
