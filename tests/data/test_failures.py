"""Samples that raise, kill their worker or hang."""

import ctypes
import itertools
import os
import resource
import signal
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, RandomSampler, Subset, default_collate

from ddpsync import ArgumentError, Loader
from ddpsync.data.failures import choose_spares
from ddpsync.data.plan import Layout, Tail
from tests.helpers import Noisy, assert_same, everyone, joined, refused, wait_until


def fail(how):
    if how == "raise":
        raise OSError("unreadable")
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if how == "hang":
        ctypes.PyDLL(None).sleep(1000), time.sleep(1000)  # the first keeps the GIL


class Faulty(Noisy):
    def __init__(self, length, bad, how="raise"):
        super().__init__(length)
        self.bad, self.how = set(bad), how

    def __getitem__(self, index):
        if index in self.bad:
            fail(self.how)
        return super().__getitem__(index)


class FaultyBatches(Faulty):
    """It reads and collates a whole batch at once."""

    def __getitems__(self, indices):
        return default_collate([self[index] for index in indices])


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def failed(loader):
    return sorted(failure.index for failure in loader.failures)


@pytest.mark.parametrize("kind", [Faulty, FaultyBatches, Subset])
@pytest.mark.parametrize(
    "how, workers", [("raise", 0), ("raise", 2), ("kill", 2), ("crash", 1), ("hang", 2)]
)
def test_a_failure_costs_no_step_and_no_good_sample(caplog, kind, how, workers):
    dataset = Subset(Faulty(24, [5], how), range(24)) if kind is Subset else kind(24, [5], how)
    options = {"num_workers": workers, "timeout": 1 if how == "hang" else 0}
    options["collate_fn"] = (lambda batch: batch) if kind is FaultyBatches else None
    loader = Loader(dataset, 4, max_failures=1, seed=0, **options)
    found = indices(loader)
    assert found[1][1] not in (4, 5, 6, 7)
    found[1][1] = 5
    assert joined(found) == list(range(24))
    ((index, batch, traceback),) = loader.failures
    cause = {"raise": "unreadable", "kill": "Killed", "crash": "Segmentation", "hang": "timeout=1"}
    assert (index, batch) == (5, 1) and cause[how] in traceback
    assert how == "kill" or "in fail" in traceback
    assert "sample 5 has failed on rank 0" in caplog.text and traceback.strip() in caplog.text


@settings(max_examples=40)
@given(st.sets(st.integers(0, 29), max_size=9), st.integers(1, 5), st.booleans(), st.data())
def test_the_same_failures_give_the_same_run_across_a_resume(bad, size, has_sampler, data):
    def build(**options):
        dataset = Faulty(30, bad)
        options |= {"sampler": RandomSampler(dataset)} if has_sampler else {"shuffle": True}
        return Loader(dataset, size, seed=2, max_failures=len(bad), **options)

    loader = build()
    expected = list(loader)
    assert set(joined(indices(expected))) == set(range(30)) - bad and failed(loader) == sorted(bad)
    assert len(joined(indices(expected))) == 30
    first, resumed = build(), build(num_workers=data.draw(st.sampled_from([0, 0, 2])))
    before = list(itertools.islice(first, data.draw(st.integers(0, len(expected) - 1))))
    resumed.load_state_dict(first.state_dict())
    assert_same(before + list(resumed), expected)


def test_the_way_in_which_a_sample_fails_does_not_change_its_replacement():
    runs = [
        list(Loader(Faulty(20, [3, 4, 17], how), 3, num_workers=2, max_failures=3, seed=1))
        for how in ("raise", "kill")
    ]
    assert_same(*runs)


@pytest.mark.parametrize("how", ["raise", "kill"])
def test_replacements_keep_a_batch_samplers_groups(how):
    groups = [[0, 1, 2], [10, 11], [20], [30, 31, 32, 33], [40, 41], [50, 51]]
    dataset = Faulty(60, [1, 2, 20, 40, 41], how)
    found = indices(Loader(dataset, batch_sampler=groups, num_workers=1, max_failures=5, seed=0))
    assert found[0] == [0, 0, 0] and [found[at] for at in (1, 3, 5)] == groups[1::2]
    for whole in (found[2], found[4]):
        assert whole in [[0, 0, 0], *groups[1::2]]


def test_replacements_come_from_the_samplers_own_indices():
    loader = Loader(Faulty(100, [10, 30]), sampler=[10, 20, 30, 40], max_failures=2)
    assert set(joined(indices(loader))) == {20, 40}


@pytest.mark.parametrize("workers", [0, 1])
def test_each_rank_counts_only_its_own_failures(process, workers):
    dataset = Faulty(40, [0, 2, 21, 39])  # the data check meets sample 0 too
    loader = Loader(dataset, 2, num_workers=workers, max_failures=2, seed=0)
    for _ in range(2):
        found = everyone(indices(loader))
        assert list(map(len, found)) == [10, 10]
        assert set(joined(joined(found))) == set(range(40)) - dataset.bad
        assert everyone(failed(loader)) == [[0, 21], [2, 39]]


@pytest.mark.parametrize("how, workers", [("raise", 0), ("kill", 1)])
def test_passing_the_limit_lists_the_failures(how, workers):
    batches = iter(Loader(Faulty(60, [1, 8], how), 4, num_workers=workers, max_failures=1, seed=1))
    with refused(r"(?s)2 failures in epoch 0.*max_failures is 1.*sample 1 .*sample 8 "):
        list(batches)


@pytest.mark.parametrize("how, workers", [("raise", 0), ("kill", 1)])
def test_a_dataset_that_always_fails_is_an_error(how, workers):
    with refused("max_failures is 2"):
        list(Loader(Faulty(99, range(99), how), num_workers=workers, max_failures=2))
    with refused("none is left as a replacement"):
        list(Loader(Faulty(2, range(2), how), num_workers=workers, max_failures=9))


class KilledOnce(Noisy):
    def __init__(self, length):
        super().__init__(length)
        self.has_died = torch.zeros(2).share_memory_()

    def __getitem__(self, index):
        if index == 3 and not self.has_died[0]:
            self.has_died[0] = 1
            fail("kill")
        return super().__getitem__(index)


def test_a_worker_that_is_killed_for_no_fault_of_its_sample_loses_nothing():
    loader = Loader(KilledOnce(12), 2, num_workers=2, max_failures=1, seed=0)
    assert_same(list(loader), list(Loader(Noisy(12), 2, seed=0)))
    assert failed(loader) == [3]


def with_process(samples):
    return os.getpid(), samples[0], torch.eye(2).to_sparse()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_worker_that_is_killed_while_idle_loses_nothing():
    loader = Loader(range(12), num_workers=1, collate_fn=with_process, max_failures=1)
    batches = iter(loader)
    worker = next(batches)[0]
    wait_until(
        lambda: (
            batches._results._run.pool._collect()
            or not any(seat.jobs for seat in batches._results._run.pool._seats)
        )
    )
    os.kill(worker, signal.SIGKILL)
    assert [batch[1] for batch in batches] == list(range(1, 12))
    assert failed(loader) == [None]


@pytest.mark.parametrize("how, error", [("raise", "unreadable"), ("kill", "and so did the worker")])
def test_a_collate_fn_that_fails_is_not_hidden(how, error):
    with pytest.raises((OSError, RuntimeError), match=error):
        list(Loader(range(4), num_workers=1, collate_fn=lambda _: fail(how), max_failures=9))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"training": False, "max_failures": 5}])
def test_by_default_and_in_evaluation_the_error_names_the_sample_and_rank(
    process, workers, options
):
    loader = Loader(Faulty(8, [1, 3]), 2, num_workers=workers, **options)
    place = f"on rank {process.rank}, while loading sample {1 + 2 * process.rank}"
    with pytest.raises(OSError, match=place):
        list(loader)


def test_bad_limits_are_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    with pytest.raises(ArgumentError, match="map-style"):
        Loader(Stream(), max_failures=1)
    with pytest.raises(ArgumentError, match="max_failures"):
        Loader(range(3), max_failures=-1)


@given(
    st.integers(1, 40), st.integers(1, 5), st.integers(1, 4), st.sampled_from(Tail), st.booleans()
)
def test_every_rank_of_any_plan_has_spares(length, ranks, size, tail, keeps_batches):
    plan = Layout(ranks, size, False, tail).plan(range(length))
    for rank in range(ranks):
        spares = choose_spares(plan, rank, length, keeps_batches)
        assert len(spares.indices) >= 64 and set(spares.indices) <= set(range(length))


@pytest.mark.ranks(2, backends=["gloo"])
def test_the_data_check_passes_over_a_sample_that_hangs(process):
    loader = Loader(Faulty(16, [0], "hang"), num_workers=1, timeout=0.5, max_failures=1)
    assert len(list(loader)) == 8 and everyone(failed(loader)) == [[0], []]


def test_a_batch_that_fails_only_as_a_whole_is_logged_and_loaded():
    class Busy(Noisy):
        def __getitems__(self, indices):
            if indices == [2, 3]:
                raise OSError("busy")
            return [self[index] for index in indices]

    loader = Loader(Busy(6), 2, max_failures=1)
    assert indices(loader) == [[0, 1], [2, 3], [4, 5]]
    assert [(each.index, each.batch) for each in loader.failures] == [(None, 1)]
