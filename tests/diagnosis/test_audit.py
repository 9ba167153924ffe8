import itertools
import math
import random

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ddpsync
from ddpsync import Loader, Monitor, audit
from ddpsync.diagnosis import findings, observation
from tests.diagnosis import setups
from tests.diagnosis.setups import ALL, FAULTY, HEALTHY, Rows, Stream
from tests.helpers import (
    InPlaceBuckets,
    assert_same,
    everyone,
    generator_states,
    is_unanimous,
    joined,
    refused,
    seed_everything,
)

on_cpus = pytest.mark.ranks(2, backends=["gloo"])


def audited(build, name, process):
    seed_everything(0 if "seeded alike" in name else process.rank)
    loader, before = build(process.rank), generator_states()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(observation, "_DATASET_SECONDS", math.inf)
        report = audit(loader)
    assert is_unanimous(report) and generator_states() == before
    return loader, report


def kinds(report):
    return [finding.kind for finding in report.findings]


@on_cpus
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loader_raises_no_alarm(process, name):
    _, report = audited(HEALTHY[name], name, process)
    assert report.ok, report


@on_cpus
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_and_its_fix_loses_nothing(process, name):
    fault = FAULTY[name]
    _, report = audited(fault.build, name, process)
    assert kinds(report) == fault.kinds and not report.ok, report
    assert fault.advice in report.findings[-1].fix and fault.kinds[0] in str(report), report

    loader, report = audited(fault.follow, name, process)
    assert report.ok, report
    getattr(loader, "set_epoch", int)(0)
    ids = joined(everyone(joined(batch["id"].tolist() for batch in loader)))
    assert set(ids) == set(ALL) and (len(ids) == len(ALL) or "unequal" in name)


@pytest.mark.ranks(4, backends=["gloo"])
def test_each_node_may_hold_its_own_part(process):
    node, place = divmod(process.rank, 2)
    part = setups.files(node)
    assert audit(DataLoader(part, 4, sampler=DistributedSampler(part, 2, place))).ok
    (finding,) = audit(DataLoader(part, 4, shuffle=True)).findings
    assert "Ranks [0, 1] hold the same part" in finding.fix and "num_replicas=2" in finding.fix


@hypothesis.given(st.integers(2, 64), st.integers(2, 10**5), st.integers(1, 500), st.integers(0))
def test_an_overlap_is_told_from_draws_with_replacement(ranks, population, count, seed):
    rng = np.random.default_rng(seed)
    drawn = {str(rank): rng.integers(population, size=count) for rank in range(ranks)}
    assert findings._overlap([drawn]) is None
    shuffled = {str(rank): rng.permutation(1000)[:300] for rank in range(ranks)}
    assert findings._overlap([shuffled])


class Stateful(IterableDataset):
    """It counts its epochs, shuffles in place and keeps a generator."""

    def __init__(self):
        self.passes, self.generator = 0, random.Random(0)
        self.files, self.order = [[0, 1], [2, 3], [4, 5]], np.arange(2)

    def __iter__(self):
        self.passes += 1
        for each in (self.files, self.files[0], self.order):
            self.generator.shuffle(each)
        for file, at in itertools.product(self.files, self.order):
            yield file[at], self.passes, self.generator.random()


class CountsItsEpochs:
    def __iter__(self):
        self.done = getattr(self, "done", 0) + 1
        return iter(setups.by_epoch(ALL, self.done))


def in_epoch(loader, part, epoch=37):
    getattr(loader, part).set_epoch(epoch)
    return loader


def half_read(loader):
    list(itertools.islice(loader, 3))
    loader.load_state_dict(loader.state_dict())
    return loader


def a_generator():
    return (index for index in reversed(ALL))


FRAGILE = {
    "a generator as the sampler": lambda kind: kind(ALL, 8, sampler=a_generator()),
    "a generator of batches": lambda kind: kind(ALL, batch_sampler=([i] for i in a_generator())),
    "a generator in a sampler": lambda kind: kind(ALL, 8, sampler=setups.Hidden(a_generator())),
    "a generator in a stream": lambda kind: kind(FromIterator(a_generator()), 8),
    "buckets": lambda kind: kind(ALL, batch_sampler=InPlaceBuckets(96)),
    "a sampler that counts": lambda kind: kind(ALL, 8, sampler=CountsItsEpochs()),
    "a stream with state": lambda kind: kind(Stateful(), 2),
    "generator=": lambda kind: kind(ALL, 8, True, generator=torch.Generator().manual_seed(0)),
    "a dataset's generator": lambda kind: kind(setups.OwnGenerator(0), 8),
    "a dataset with epochs": lambda kind: kind(setups.ShufflesItself(), 8),
    "a dataset's warm start": lambda kind: in_epoch(kind(setups.ShufflesItself(), 8), "dataset"),
    "a sampler's warm start": lambda kind: in_epoch(
        kind(ALL, 8, sampler=DistributedSampler(ALL, 1, 0)), "sampler"
    ),
    "draws in collate_fn": lambda kind: kind(
        Rows(make=setups.with_cycles), 8, collate_fn=setups.collate_and_sync
    ),
    "a position": lambda kind: half_read(Loader(ALL, batch_sampler=InPlaceBuckets(96), seed=0)),
    "a wrapper": lambda kind: setups.Hidden(kind(ALL, 8, True)),
    "Monitor.watch": lambda kind: Monitor(torch.nn.Identity()).watch(kind(ALL, 8, True)),
}


class FromIterator(setups.Hidden, IterableDataset):
    pass


@pytest.mark.parametrize("kind", [DataLoader, Loader])
@pytest.mark.parametrize("name", FRAGILE)
def test_the_loader_stays_as_it_was(name, kind, monkeypatch):
    def run(is_audited):
        monkeypatch.setattr(ddpsync.core.ranks.ALONE, "calls", {})
        seed_everything(0)
        loader = FRAGILE[name](kind)
        if is_audited:
            assert ("would use up" in "".join(audit(loader).unchecked)) == ("a generator" in name)
        return joined(loader for _ in range(1 if "a generator" in name else 2))

    assert_same(run(is_audited=True), run(is_audited=False))


def test_it_is_bounded_and_says_what_it_could_not_check():
    class Endless:
        def __iter__(self):
            return ({"x": random.random()} for _ in itertools.count())

    report = audit(Endless(), properties=["crop"])
    gaps = ("only one", "missed-data", "same-data", "unequal-steps", "same-randomness", "'crop'")
    assert report.ok and all(gap in str(report) for gap in gaps)


@pytest.mark.parametrize("batches, seconds, loads", [(5, 99, 20), (None, 0, 128), (None, 99, 2112)])
def test_how_much_of_a_stream_it_reads(batches, seconds, loads, monkeypatch):
    monkeypatch.setattr(observation, "_DATASET_SECONDS", seconds)
    loaded = []
    audit(DataLoader(Stream(range(9999), make=lambda i: loaded.append(i) or i), 2), batches=batches)
    assert len(loaded) == loads


def test_an_error_on_one_rank_reaches_all(process):
    stream = Stream(rank=process.rank, make=lambda id_: [id_][id_ == 50])
    for loader in (DataLoader([0], sampler=[process.rank]), Loader(stream, 8)):
        with pytest.raises((IndexError, ddpsync.DdpsyncError), match="out of range"):
            audit(loader)
    with refused("use up its batches"):
        audit(iter([1]))
