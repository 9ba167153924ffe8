"""Datasets and samplers in the styles that people write them. `SOURCES` lists their pairings."""

import dataclasses
import itertools
import random
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

from tests.helpers import InPlaceBuckets

DAMAGED = 6  # the sample that cannot be read, in programs that catch errors


def sample(index, epoch=-1):
    noise = [random.random(), np.random.random(), torch.rand((), dtype=torch.double).item()]
    return {"index": index, "epoch": epoch, "noise": torch.tensor(noise, dtype=torch.double)}


def shuffled(items, *seed):
    return random.Random(str(seed)).sample(list(items), len(items))


class KnowsEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


# Map-style datasets


class Rows(data.Dataset):
    def __init__(self, program, rows=None):
        self.rows, self.is_damaged = rows or range(program.length), program.catches_errors

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.is_damaged and self.rows[index] == DAMAGED:
            raise OSError("a damaged sample")
        return sample(self.rows[index], getattr(self, "epoch", -1))


class EpochRows(KnowsEpoch, Rows):
    pass


class RerolledRows(EpochRows):
    """An index means another row in each epoch."""

    def set_epoch(self, epoch):
        self.epoch, self.rows = epoch, shuffled(range(len(self)), epoch)


def own_rows(program):
    each = program.length // dist.get_world_size()
    return Rows(program, range(dist.get_rank() * each, (dist.get_rank() + 1) * each))


# Samplers


class EpochSampler(KnowsEpoch):
    def __init__(self, length, seed):
        self.length, self.seed = length, seed

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(shuffled(range(self.length), self.seed, self.epoch))


class CountingSampler:
    """It counts its own passes, and can save that count."""

    def __init__(self, length, seed):
        self.length, self.seed, self.passes = length, seed, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.passes += 1
        return iter(shuffled(range(self.length), self.seed, self.passes))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class UnsizedSampler:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        yield from np.random.permutation(self.length)


class PrivateSampler:
    def __init__(self, length, seed):
        self.length, self.rng = length, np.random.default_rng(seed)

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.rng.permutation(self.length).tolist())


class EndlessSampler:
    def __init__(self, length, seed):
        self.length, self.seed = length, seed

    def __iter__(self):
        for number in itertools.count():
            yield from shuffled(range(self.length), self.seed, number)


# Streams


class Stream(data.IterableDataset):
    """Takes this rank's and worker's share of `rows()`."""

    def __init__(self, program, seed):
        self.length, self.seed = program.length, seed
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def rows(self):
        return range(self.length)

    def share(self, rows):
        return rows[self.rank :: self.ranks]

    def __iter__(self):
        rows, worker = self.share(self.rows()), data.get_worker_info()
        for index in rows[worker.id :: worker.num_workers] if worker else rows:
            yield sample(index, getattr(self, "epoch", -1))


class EpochStream(KnowsEpoch, Stream):
    def rows(self):
        return shuffled(range(self.length), self.seed, self.epoch)


class ShuffleThenShard(Stream):
    def rows(self):
        return torch.randperm(self.length).tolist()


class ShardThenShuffle(Stream):
    def __iter__(self):
        samples = list(super().__iter__())
        random.shuffle(samples)
        return iter(samples)


class UnevenFiles(Stream):
    def share(self, rows):
        return [row for row in rows if row // 5 % self.ranks == self.rank]


@dataclasses.dataclass(frozen=True)
class Source:
    """`make(program, seed)` gives the arguments for `DataLoader` in a single process."""

    make: Callable
    suits: Callable = lambda program: True  # whether the program is right under DataLoader
    is_stream: bool = False
    has_batches: bool = False
    is_sharded: bool = False  # by the program itself
    has_replacement: bool = False
    has_hidden_state: bool = False  # that no checkpoint can hold
    fix: dict | None = None  # Loader may refuse several ranks, if it names this argument


def sampled(make_sampler, role="sampler", **traits):
    def make(program, seed):
        return {"dataset": Rows(program), role: make_sampler(program.length, seed)}

    return Source(make, has_batches=role == "batch_sampler", **traits)


def streamed(kind, **traits):
    return Source(
        lambda program, seed: {"dataset": kind(program, seed)},
        is_stream=True,
        is_sharded=True,
        **traits,
    )


def plain(kind, shuffle, **traits):
    return Source(lambda program, seed: {"dataset": kind(program), "shuffle": shuffle}, **traits)


SOURCES = {
    "in order": plain(Rows, shuffle=False),
    "shuffle": plain(Rows, shuffle=True),
    "dataset with set_epoch": plain(EpochRows, shuffle=True),
    "rerolled dataset": plain(RerolledRows, shuffle=False, suits=lambda p: not p.steps_per_epoch),
    "dataset split by rank": plain(own_rows, shuffle=True, is_sharded=True, fix={"shard": False}),
    "RandomSampler": sampled(lambda n, seed: data.RandomSampler(range(n))),
    "RandomSampler with a generator": sampled(
        lambda n, seed: data.RandomSampler(range(n), generator=torch.Generator().manual_seed(seed))
    ),
    "SubsetRandomSampler": sampled(lambda n, seed: data.SubsetRandomSampler(torch.arange(3, n))),
    "WeightedRandomSampler": sampled(
        lambda n, seed: data.WeightedRandomSampler(range(1, n + 1), n), has_replacement=True
    ),
    "DistributedSampler": sampled(
        lambda n, seed: data.DistributedSampler(range(n), seed=seed),
        is_sharded=True,
        fix={"shard": False},
    ),
    "list of indices": sampled(lambda n, seed: shuffled(range(n), seed)),
    "sampler with set_epoch": sampled(EpochSampler),
    "sampler with state_dict": sampled(CountingSampler),
    "sampler without __len__": sampled(lambda n, seed: UnsizedSampler(n)),
    "sampler with a private generator": sampled(PrivateSampler, has_hidden_state=True),
    "endless sampler": sampled(EndlessSampler, suits=lambda p: p.steps_per_epoch),
    "BatchSampler": sampled(
        lambda n, seed: data.BatchSampler(data.RandomSampler(range(n)), 3, False), "batch_sampler"
    ),
    "BatchSampler around set_epoch": sampled(
        lambda n, seed: data.BatchSampler(EpochSampler(n, seed), 3, False), "batch_sampler"
    ),
    "buckets shuffled in place": sampled(
        lambda n, seed: InPlaceBuckets(n), "batch_sampler", has_hidden_state=True
    ),
    "stream": streamed(Stream),
    "stream with set_epoch": streamed(EpochStream),
    "stream of uneven files": streamed(UnevenFiles),
    "stream that shards, then shuffles": streamed(ShardThenShuffle),
    "stream that shuffles, then shards": streamed(
        ShuffleThenShard, suits=lambda p: p.seeding == "alike" and p.workers < 2
    ),
}
