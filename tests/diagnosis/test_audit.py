import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    default_collate,
    get_worker_info,
)

import ddpsync
from ddpsync import Loader, audit
from tests.helpers import (
    COUNT,
    SPEC,
    Cycles,
    InPlaceBuckets,
    Noisy,
    generator_states,
    indices_of,
    is_unanimous,
    refused,
    seed_everything,
)

DATA = range(101)


class OwnGenerator(Noisy):
    def __init__(self, length, seed):
        super().__init__(length)
        self.generator = np.random.default_rng(seed)

    def __getitem__(self, index):
        return index + self.generator.random()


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
        return iter(np.random.default_rng([self.epoch, self.rank]).integers(0, 101, 50).tolist())


class Stream(IterableDataset):
    def __init__(self, indices, shards_workers=True):
        self.indices, self.shards_workers, self.epoch = list(indices), shards_workers, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        indices = np.random.default_rng(self.epoch).permutation(self.indices).tolist()
        worker = get_worker_info()
        return iter(
            indices[worker.id :: worker.num_workers] if worker and self.shards_workers else indices
        )


class SameNoise:
    def __init__(self, rank):
        self.rank, self.epoch = rank, 0

    def __iter__(self):
        self.epoch += 1
        generator = torch.Generator().manual_seed(self.epoch)
        for step in range(8):
            yield (
                torch.tensor(100 * self.epoch + 2 * step + self.rank),
                torch.rand(3, generator=generator),
            )


class UnevenNoise(Noisy):
    def __getitem__(self, index):
        return torch.randn(20 + 40 * index).sum()


class NoisyStream(Stream):
    def __iter__(self):
        return ({"index": index, "x": torch.randn(3)} for index in super().__iter__())


class ShufflesThenShards(Stream):
    def __iter__(self):
        return iter(torch.randperm(100)[self.indices].tolist())


def draw_count(samples):
    return {"x": default_collate(samples), COUNT: random.randint(0, 3)}


def sharded(dataset, **options):
    return DataLoader(dataset, 2, sampler=DistributedSampler(dataset), **options)


# Each builds a loader for a rank. Ranks are seeded differently unless the name says otherwise.
CASES = {
    "healthy": (lambda rank: sharded(DATA), []),
    "healthy with noise": (lambda rank: sharded(Noisy(101), num_workers=2), []),
    "healthy with drop_last": (lambda rank: sharded(DATA, drop_last=True), []),
    "Loader, seeded alike": (lambda rank: Loader(Noisy(101), 4, True, num_workers=1), []),
    "Loader with a spec": (lambda rank: Loader(Cycles(9, rows=2), shuffle=True, spec=SPEC), []),
    "Loader with buckets": (lambda rank: Loader(DATA, batch_sampler=InPlaceBuckets(101)), []),
    "Loader for validation": (lambda rank: Loader(DATA, training=False), []),
    "with replacement": (lambda rank: DataLoader(DATA, sampler=RandomSampler(DATA, True, 50)), []),
    "custom replacement": (lambda rank: DataLoader(DATA, sampler=WithReplacement(DATA)), []),
    "deliberate repeats": (lambda rank: DataLoader(Noisy(20), 2, sampler=Repeating(range(20))), []),
    "sharded stream": (lambda rank: DataLoader(Stream(DATA[rank:100:2]), num_workers=2), []),
    "unsharded, seeded alike": (lambda rank: DataLoader(DATA, 2, shuffle=True), ["same-data"]),
    "unsharded": (lambda rank: DataLoader(DATA, 2, shuffle=True), ["same-data"]),
    "a seed for each rank": (
        lambda rank: DataLoader(DATA, sampler=DistributedSampler(DATA, seed=rank)),
        ["same-data", "missed-data"],
    ),
    "half of a shard": (
        lambda rank: DataLoader(DATA, sampler=DistributedSampler(DATA, 4, rank)),
        ["missed-data"],
    ),
    "uneven shards": (
        lambda rank: DataLoader(Stream(DATA[rank : 20 + 8 * rank : 2])),
        ["unequal-steps"],
    ),
    "long uneven shards": (
        lambda rank: DataLoader(DATA, sampler=torch.utils.data.SubsetRandomSampler(DATA[rank::2])),
        ["unequal-steps"],
    ),
    "set_epoch is hidden": (
        lambda rank: DataLoader(DATA, sampler=Hidden(DistributedSampler(DATA))),
        ["same-order"],
    ),
    "unsharded stream": (lambda rank: DataLoader(Stream(DATA)), ["same-data"]),
    "unsharded workers": (
        lambda rank: DataLoader(Stream(DATA[rank:100:2], False), num_workers=2),
        ["same-data"],
    ),
    "noise, seeded alike": (lambda rank: sharded(Noisy(101)), ["same-randomness"]),
    "a generator in each worker": (
        lambda rank: sharded(OwnGenerator(101, rank), num_workers=2),
        ["same-randomness"],
    ),
    "uneven noise, seeded alike": (lambda rank: sharded(UnevenNoise(101)), ["same-randomness"]),
    "unsharded noisy stream": (lambda rank: Loader(NoisyStream(DATA)), ["same-data"]),
    "shuffled apart": (lambda rank: Loader(ShufflesThenShards(DATA[rank:100:2]), 2), ["same-data"]),
    "a subset on purpose": (lambda rank: Loader(DATA, sampler=RandomSampler(DATA, False, 40)), []),
    "noise from anywhere": (SameNoise, ["same-randomness"]),
    "unshared counts": (lambda rank: sharded(DATA, collate_fn=draw_count), ["properties-differ"]),
}


@pytest.mark.parametrize("name", CASES)
def test_findings(process, name):
    build, expected = CASES[name]
    seed_everything(0 if "seeded alike" in name else process.rank)
    loader, before = build(process.rank), generator_states()
    report = audit(loader)
    assert [finding.kind for finding in report.findings] == expected, report
    assert report.ok == (not expected) and all(kind in str(report) for kind in expected)
    assert is_unanimous(report) and generator_states() == before


@pytest.mark.parametrize("stop", [0, 3])
def test_a_loaders_position_and_sampler_stay_as_they_were(process, stop):
    def run(is_audited):
        loader = Loader(DATA, batch_sampler=InPlaceBuckets(101), seed=0)
        list(itertools.islice(loader, stop))
        loader.load_state_dict(loader.state_dict())
        assert not is_audited or audit(loader).ok
        return indices_of([*loader, *loader])

    assert run(is_audited=True) == run(is_audited=False)


def test_a_data_loaders_epoch_and_generators_stay_as_they_were():
    generator, dataset = torch.Generator().manual_seed(0), OwnGenerator(9, seed=0)
    loader = DataLoader(dataset, sampler=DistributedSampler(dataset, 1, 0), generator=generator)
    loader.sampler.set_epoch(5)
    states = generator.get_state().tolist(), dataset.generator.bit_generator.state
    audit(loader)
    assert loader.sampler.epoch == 5 and states == (
        generator.get_state().tolist(),
        dataset.generator.bit_generator.state,
    )


def test_it_is_bounded_and_says_what_it_could_not_check():
    class Endless:
        def __iter__(self):
            return ({"x": random.random()} for _ in itertools.count())

    report = audit(Endless(), properties=["crop"])
    assert report.ok
    assert all(
        gap in str(report)
        for gap in ("only one", "missed-data", "unequal-steps", "same-randomness", "'crop'")
    )


def test_an_error_on_one_rank_reaches_all(process):
    with pytest.raises((IndexError, ddpsync.DdpsyncError), match="out of range"):
        audit(DataLoader([0], sampler=[process.rank]))
    with refused("use up its batches"):
        audit(iter([1]))
