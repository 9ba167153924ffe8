"""Healthy and faulty ways to load 96 samples on two ranks. Each sample has its `id` among all."""

import functools
import itertools
import random
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from torch.utils.data.datapipes.iter import IterableWrapper

from ddpsync import Loader, sync_and_trim
from tests.helpers import COUNT, SPEC, InPlaceBuckets

ALL = range(96)


def plain(id_):
    return {"id": id_}


def noisy(id_):
    return {"id": id_, "x": torch.randn(3 + id_)[:3] + random.random() + np.random.random()}


def with_cycles(id_):
    return {"id": id_, "aatype": torch.full((5, 4), id_), "mask": torch.ones(2, 5, 4)}


def cycles_only(id_):
    return {"aatype": torch.full((5, 4), id_)}


class Rows(Dataset):
    def __init__(self, ids=ALL, make=plain):
        self.ids, self.make = list(ids), make

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return self.make(self.ids[index])


class ReadsBatches(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class OwnGenerator(Rows):
    def __init__(self, seed):
        super().__init__()
        self.generator = np.random.default_rng(seed)

    def __getitem__(self, index):
        return {"id": index, "x": self.generator.random()}


class SeedsEachSample(OwnGenerator):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        np.random.seed(1000 * self.epoch + index)
        return {"id": index, "x": np.random.random()}


class ShufflesItself(Rows):
    def set_epoch(self, epoch):
        self.ids = random.Random(epoch).sample(ALL, len(ALL))


class Hidden:
    """A wrapper that does not pass set_epoch on."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class Repeating(DistributedSampler):
    """Repeats each index four times and then shards, as FrameDiff does."""

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(len(self.dataset))
        return iter(np.repeat(order, 4)[self.rank :: self.num_replicas].tolist())


class WithReplacement(DistributedSampler):
    def __iter__(self):
        return iter(np.random.default_rng([self.epoch, self.rank]).integers(0, 96, 48).tolist())


def by_epoch(ids, epoch):
    return np.random.default_rng(epoch).permutation(ids).tolist()


def by_torch(ids, epoch):
    return [ids[at] for at in torch.randperm(len(ids)).tolist()]


def by_entropy(ids, epoch):
    return np.random.default_rng().permutation(ids).tolist()


def through_a_buffer(ids, epoch):
    random.seed(epoch)
    left = list(ids)
    while left:
        yield left.pop(random.randrange(min(len(left), 8)))


class Stream(IterableDataset):
    """It shuffles `ids`, and then takes the share of `rank`, if given, and of its worker."""

    def __init__(self, ids=ALL, rank=None, shuffle=by_epoch, make=plain, by_worker=True):
        self.ids, self.rank, self.shuffle, self.make = list(ids), rank, shuffle, make
        self.by_worker, self.epoch = by_worker, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        ids, worker = self.shuffle(self.ids, self.epoch), get_worker_info()
        ids = ids if self.rank is None else itertools.islice(ids, self.rank, None, 2)
        if worker and self.by_worker:
            return itertools.islice(ids, worker.id, None, worker.num_workers)
        return ids

    def __iter__(self):
        return map(self.make, self.share())


class OwnNoise(Stream):
    def __iter__(self):
        generator = np.random.default_rng([self.epoch, self.rank, 1])
        return ({"id": id_, "x": generator.random(3)} for id_ in self.share())


class NumbersItsLines(Stream):
    def __iter__(self):
        for line, id_ in enumerate(self.share()):
            yield {"line": line, "x": id_ + torch.rand(3)}


class SameNoise:
    def __init__(self, rank, seed):
        self.rank, self.seed = rank, seed

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        generator = torch.Generator().manual_seed(10 * self.epoch + self.seed)
        for ids in torch.tensor(by_epoch(ALL, self.epoch)[self.rank :: 2]).split(4):
            yield {"id": ids, "x": torch.rand(3, generator=generator)}


class DrawsAndTrims(DataLoader):
    """It writes a count of its own into each batch and cuts to it, as OpenFold's loader does."""

    def __init__(self, dataset, counts=range(4), seed=0, **options):
        super().__init__(dataset, 2, sampler=DistributedSampler(dataset), **options)
        self.counts, self.draws = counts, random.Random(seed)

    def __iter__(self):
        for batch in super().__iter__():
            count = self.draws.choice(self.counts)
            batch[COUNT] = torch.full_like(batch["aatype"][:, 0], count)
            yield {key: leaf[..., : count + 1] for key, leaf in batch.items()}


def collate_and_sync(samples):
    return sync_and_trim(default_collate(samples))


def collate_with(**items):
    return lambda samples: default_collate(samples) | {key: each() for key, each in items.items()}


def sharded(dataset, **options):
    return DataLoader(dataset, 2, sampler=DistributedSampler(dataset), **options)


def pipe(shards):
    shuffled = IterableWrapper([plain(id_) for id_ in ALL]).shuffle()
    return shuffled.sharding_filter() if shards else shuffled


def shuffled_by(seed, count=96):
    return Rows(random.Random(seed).sample(range(count), count))


def files(rank):
    return Rows(ALL[48 * rank : 48 * rank + 48], lambda id_: {"id": id_, "label": id_ // 5 % 2})


ours = functools.partial(Loader, batch_size=2, shuffle=True)
unsharded = functools.partial(DataLoader, batch_size=2, shuffle=True)

# Each builds a loader for a rank. Ranks are seeded differently unless the name says otherwise.
HEALTHY = {
    "DistributedSampler": lambda rank: sharded(Rows(range(101))),
    "drop_last": lambda rank: sharded(Rows(range(103)), drop_last=True),
    "noise in workers": lambda rank: sharded(Rows(make=noisy), num_workers=2),
    "__getitems__": lambda rank: sharded(ReadsBatches(make=noisy)),
    "noise alone": lambda rank: sharded(Rows(make=lambda _: np.random.default_rng().random(3))),
    "noise seeded by rank": lambda rank: sharded(
        Rows(make=lambda id_: (id_, np.random.default_rng([rank, id_]).random(9)))
    ),
    "a seed for each sample, seeded alike": lambda rank: sharded(SeedsEachSample(0)),
    "samples picked at random": lambda rank: DataLoader(
        Rows(make=lambda _: random.randrange(1000)), 8
    ),
    "local paths": lambda rank: sharded(Rows(make=lambda id_: (f"/disk{rank}/{id_}", id_))),
    "keys that are no positions": lambda rank: Loader(
        {f"chain {id_}": id_ for id_ in ALL},
        sampler=SubsetRandomSampler([f"chain {i}" for i in ALL]),
    ),
    "a dataset that shuffles itself": lambda rank: Loader(ShufflesItself(), 2),
    "Loader, seeded alike": lambda rank: ours(Rows(make=noisy), num_workers=1),
    "Loader across epochs": lambda rank: ours(Rows(), num_workers=1, prefetch_next_epoch=True),
    "Loader with a sample that fails": lambda rank: ours(
        Rows(make=lambda id_: 1 / id_), max_failures=3
    ),
    "Loader with a spec": lambda rank: ours(Rows(make=with_cycles), spec=SPEC),
    "Loader with buckets": lambda rank: Loader(ALL, batch_sampler=InPlaceBuckets(96)),
    "Loader for validation": lambda rank: Loader(range(97), 4, training=False),
    "Loader with short epochs": lambda rank: ours(Rows(), steps_per_epoch=5),
    "a subset on purpose": lambda rank: Loader(ALL, sampler=RandomSampler(ALL, False, 40)),
    "with replacement": lambda rank: DataLoader(ALL, sampler=RandomSampler(ALL, True, 48)),
    "custom replacement": lambda rank: DataLoader(ALL, 4, sampler=WithReplacement(ALL)),
    "deliberate repeats": lambda rank: DataLoader(Rows(make=noisy), 8, sampler=Repeating(ALL)),
    "per-rank files, seeded alike": lambda rank: unsharded(files(rank)),
    "per-rank files under Loader": lambda rank: ours(files(rank), shard=False),
    "per-rank files that number their lines": lambda rank: unsharded(
        Rows(range(48), lambda line: {"index": line, "x": line + 48.0 * rank})
    ),
    "per-rank files whose labels take turns": lambda rank: unsharded(
        Rows(ALL[48 * rank : 48 * rank + 48], lambda id_: (id_, id_ % 2))
    ),
    "a Subset by rank": lambda rank: unsharded(Subset(Rows(make=noisy), ALL[rank::2])),
    "a stream": lambda rank: DataLoader(Stream(rank=rank), 2, num_workers=2),
    "a stream, shuffled and seeded alike": lambda rank: Loader(Stream(ALL, rank, by_torch), 2),
    "a stream with a shuffle buffer": lambda rank: DataLoader(
        Stream(ALL, rank, through_a_buffer), 2
    ),
    "a stream with noise": lambda rank: Loader(Stream(rank=rank, make=noisy), 2),
    "a stream that numbers its noisy lines": lambda rank: DataLoader(NumbersItsLines(rank=rank), 2),
    "a stream with duplicates": lambda rank: DataLoader(Stream([*ALL, *ALL], rank), 8),
    "a stream that draws at random": lambda rank: DataLoader(
        Stream(make=lambda _: random.randrange(96)), 8
    ),
    "a stream with unequal shards": lambda rank: Loader(Stream(ALL[rank : 60 + 30 * rank : 2]), 2),
    "a stream in short epochs": lambda rank: Loader(Stream(rank=rank), 2, steps_per_epoch=9),
    "a DataPipe": lambda rank: DataLoader(pipe(shards=True), 4, num_workers=2),
    "a DataPipe under Loader": lambda rank: Loader(pipe(shards=True), 4),
    "OpenFold's way": lambda rank: DrawsAndTrims(Rows(make=cycles_only)),
    "sync_and_trim in collate_fn": lambda rank: sharded(
        Rows(make=with_cycles), collate_fn=collate_and_sync
    ),
    "a count for the step to trim to": lambda rank: sharded(
        Rows(make=with_cycles), collate_fn=collate_with(**{COUNT: lambda: 1})
    ),
    "a count beside coordinates": lambda rank: sharded(
        Rows(make=lambda id_: {"xyz": torch.full((5, 3), id_)}),
        collate_fn=collate_with(**{COUNT: lambda: 3}),
    ),
}


class Fault(NamedTuple):
    build: object
    kinds: list[str]
    advice: str  # words of the last finding's fix
    follow: object  # builds the loader as that advice says


def use_loader(make=plain):
    return "Use ddpsync.Loader with shuffle=True", lambda rank: ours(Rows(make=make))


def seed_in_getitem(id_):
    return {"id": id_, "x": np.random.default_rng(random.getrandbits(32)).random()}


def keep_sampler(dataset, **options):
    return Loader(dataset, 2, sampler=DistributedSampler(dataset), shard=False, **options)


SAME, MISSED, STEPS = ["same-data"], ["missed-data"], ["unequal-steps"]
ORDER, RANDOMNESS = ["same-order"], ["same-randomness"]
PROPERTIES, MISMATCH = ["properties-differ"], ["count-mismatch"]
LONG = range(100_000)
OWN_PART = "do not shard it again", lambda rank: ours(files(rank), shard=False)
ONE_SEED = "give it one seed on all ranks", lambda rank: ours(shuffled_by(0))
SPLIT = "add only the split that is missing", lambda rank: Loader(Stream(rank=rank), 2)
SHARED_SHUFFLE = "needs one seed on all ranks", SPLIT[1]
ONE_DRAW = "ddpsync.Loader", lambda rank: ours(Rows(make=with_cycles), spec=SPEC)

FAULTY = {
    "unsharded": Fault(lambda rank: unsharded(Rows()), SAME, *use_loader()),
    "unsharded, seeded alike": Fault(lambda rank: unsharded(Rows()), SAME, *use_loader()),
    "unsharded and tiny": Fault(lambda rank: unsharded(Rows(range(6))), SAME, *use_loader()),
    "unsharded with noise": Fault(
        lambda rank: unsharded(Rows(make=noisy)), SAME, *use_loader(noisy)
    ),
    "samples picked at random, seeded alike": Fault(
        lambda rank: DataLoader(Rows(make=lambda _: random.randrange(1000)), 8),
        SAME + RANDOMNESS,
        "ddpsync.Loader seeds the global generators",
        lambda rank: keep_sampler(Rows()),
    ),
    "shard=False": Fault(lambda rank: ours(Rows(), shard=False), SAME, *use_loader()),
    "weighted draws, seeded alike": Fault(
        lambda rank: DataLoader(Rows(), 4, sampler=WeightedRandomSampler([1] * 96, 96)),
        SAME,
        *use_loader(),
    ),
    "a sampler seed for each rank": Fault(
        lambda rank: DataLoader(Rows(), 2, sampler=DistributedSampler(ALL, seed=rank)),
        SAME + MISSED,
        *use_loader(),
    ),
    "half of a shard": Fault(
        lambda rank: DataLoader(Rows(), 2, sampler=DistributedSampler(ALL, 4, rank)),
        MISSED,
        *use_loader(),
    ),
    "split by rank, then by a sampler": Fault(lambda rank: sharded(files(rank)), MISSED, *OWN_PART),
    "split by rank, then by Loader": Fault(lambda rank: ours(files(rank)), MISSED, *OWN_PART),
    "rows shuffled by rank, under Loader": Fault(
        lambda rank: ours(shuffled_by(rank, 600), batch_size=16), SAME + MISSED, *ONE_SEED
    ),
    "rows shuffled by rank, and unsharded": Fault(
        lambda rank: unsharded(shuffled_by(rank, 6000), batch_size=8), SAME, *ONE_SEED
    ),
    "a stream that never shards": Fault(lambda rank: DataLoader(Stream(), 2), SAME, *SPLIT),
    "a noisy stream that never shards": Fault(
        lambda rank: Loader(Stream(make=noisy), 2),
        SAME,
        SPLIT[0],
        lambda rank: Loader(Stream(rank=rank, make=noisy), 2),
    ),
    "a long shuffled stream that never shards": Fault(
        lambda rank: DataLoader(Stream(LONG, shuffle=by_entropy), 16), SAME, *SPLIT
    ),
    "a stream that ignores its workers": Fault(
        lambda rank: DataLoader(Stream(rank=rank, by_worker=False), 2, num_workers=2),
        SAME,
        SPLIT[0],
        lambda rank: DataLoader(Stream(rank=rank), 2, num_workers=2),
    ),
    "a shuffle by rank, then shards": Fault(
        lambda rank: Loader(Stream(ALL, rank, by_torch), 2), SAME, *SHARED_SHUFFLE
    ),
    "a shuffle by rank, then shards with noise": Fault(
        lambda rank: DataLoader(Stream(ALL, rank, by_torch, noisy), 2), SAME, *SHARED_SHUFFLE
    ),
    "a shuffle by worker, then shards": Fault(
        lambda rank: DataLoader(Stream(ALL[rank::2], None, by_torch), 2, num_workers=2),
        SAME,
        SHARED_SHUFFLE[0],
        lambda rank: DataLoader(Stream(ALL[rank::2]), 2, num_workers=2),
    ),
    "a DataPipe without a sharding filter": Fault(
        lambda rank: DataLoader(pipe(shards=False), 4),
        SAME,
        SPLIT[0],
        lambda rank: DataLoader(pipe(shards=True), 4),
    ),
    "unequal shards": Fault(
        lambda rank: DataLoader(Rows(), sampler=SubsetRandomSampler((ALL[:40], ALL[40:])[rank])),
        STEPS,
        *use_loader(),
    ),
    "unequal files": Fault(
        lambda rank: unsharded(Rows((ALL[:40], ALL[40:])[rank])),
        STEPS,
        "shard=False and steps_per_epoch=28",
        lambda rank: ours(Rows((ALL[:40], ALL[40:])[rank]), shard=False, steps_per_epoch=28),
    ),
    "unequal streams": Fault(
        lambda rank: DataLoader(Stream((ALL[:40], ALL[40:])[rank]), 2),
        STEPS,
        "Give ddpsync.Loader an IterableDataset",
        lambda rank: Loader(Stream((ALL[:40], ALL[40:])[rank]), 2),
    ),
    "set_epoch is hidden": Fault(
        lambda rank: DataLoader(Rows(make=noisy), 2, sampler=Hidden(DistributedSampler(ALL))),
        ORDER,
        "let set_epoch() reach the sampler",
        lambda rank: sharded(Rows(make=noisy)),
    ),
    "a stream in one order": Fault(
        lambda rank: DataLoader(Stream(ALL, rank, lambda ids, _: by_epoch(ids, 0)), 2),
        ORDER,
        "a seed that set_epoch() changes",
        SPLIT[1],
    ),
    "noise, seeded alike": Fault(
        lambda rank: sharded(Rows(make=noisy)),
        RANDOMNESS,
        "with shard=False and the sampler that you have",
        lambda rank: keep_sampler(Rows(make=noisy)),
    ),
    "a generator in each worker": Fault(
        lambda rank: ours(OwnGenerator(rank), num_workers=2),
        RANDOMNESS,
        "one that __getitem__ makes",
        lambda rank: ours(Rows(make=seed_in_getitem), num_workers=2),
    ),
    "a stream's noise, seeded alike": Fault(
        lambda rank: Loader(Stream(ALL, rank, by_torch, lambda i: {"id": i, "x": random.random()})),
        RANDOMNESS,
        "Leave the seed of any shuffle as it is",
        lambda rank: Loader(OwnNoise(ALL, rank, by_torch), 2),
    ),
    "noise in a loader of any kind": Fault(
        lambda rank: SameNoise(rank, seed=0),
        RANDOMNESS,
        "seeded with the epoch, the rank",
        lambda rank: SameNoise(rank, seed=rank),
    ),
    "a count drawn in collate_fn": Fault(
        lambda rank: sharded(
            Rows(range(101)), collate_fn=collate_with(**{COUNT: lambda: random.randrange(4)})
        ),
        PROPERTIES,
        *ONE_DRAW,
    ),
    "OpenFold's way without a seed": Fault(
        lambda rank: DrawsAndTrims(Rows(make=cycles_only), seed=rank), PROPERTIES, *ONE_DRAW
    ),
    "sync_and_trim inside OpenFold's loader": Fault(
        lambda rank: DrawsAndTrims(
            Rows(make=cycles_only), collate_fn=collate_and_sync, num_workers=1
        ),
        MISMATCH,
        "remove that call and replace the loader",
        ONE_DRAW[1],
    ),
    "the same in validation": Fault(
        lambda rank: DrawsAndTrims(Rows(make=cycles_only), [3], collate_fn=collate_and_sync),
        MISMATCH,
        "training=False for validation",
        lambda rank: Loader(Rows(make=with_cycles), 2, spec=SPEC, training=False),
    ),
    "too few cycles": Fault(
        lambda rank: sharded(Rows(make=with_cycles), collate_fn=collate_with(**{COUNT: lambda: 5})),
        MISMATCH,
        "Build every cycle",
        ONE_DRAW[1],
    ),
}
