"""Concurrent misses compute once, and never wait for ever."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddpsync import SharedCache
from ddpsync.cache import claims
from tests.cache.tools import FORK, finish, forked, never
from tests.helpers import everyone
from tests.world import TIMEOUT


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    """So that a deadlock fails its test."""
    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 2 * TIMEOUT)


def in_processes(function, count):
    finish(*[forked(function, number) for number in range(count)])


def in_threads(function, count):
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(function, range(count), timeout=TIMEOUT))


both_ways = pytest.mark.parametrize("run", [in_processes, in_threads])


def slowly(value):
    time.sleep(0.15)
    return value


@both_ways
def test_eight_misses_compute_once(cache, run):
    start, values = FORK.Barrier(8), FORK.Array("i", 8)

    def miss(number):
        start.wait()
        values[number] = cache.get("key", lambda: slowly(number + 1))

    run(miss, 8)
    assert len(set(values)) == 1 and cache.stats()[:3] == (7, 1, 1)


def test_ranks_compute_once(process, path):
    cache = SharedCache(f"once {process.device.type}", 1 << 20, path)
    everyone(None)
    assert len(set(everyone(cache.get("key", lambda: slowly(process.rank))))) == 1


def test_two_jobs_on_one_folder_compute_once(tmp_path):
    start, misses = FORK.Barrier(2), FORK.Array("i", 2)

    def job(number):
        cache = SharedCache("features", path=tmp_path)
        start.wait()
        cache.get("key", lambda: slowly(number))
        misses[number] = cache.stats().misses

    in_processes(job, 2)
    assert sorted(misses) == [0, 1]


@both_ways
def test_different_keys_do_not_wait(cache, run):
    all_inside = FORK.Barrier(4)
    run(lambda key: cache.get(key, lambda: all_inside.wait(TIMEOUT)), 4)
    assert {cache.get(key, never) for key in range(4)} == {0, 1, 2, 3}


@both_ways
def test_a_shared_inner_key_is_computed_once(cache, run):
    run(lambda key: cache.get(key, lambda: cache.get("inner", lambda: slowly(key))), 4)
    assert len({cache.get(key, never) for key in range(4)}) == 1 and cache.stats().misses == 5


def test_a_compute_may_ask_for_its_own_key(cache):
    assert cache.get(0, lambda: cache.get(0, lambda: 1)) == 1


@both_ways
@pytest.mark.parametrize("count", [2, 3])
def test_computes_that_ask_for_each_others_keys(cache, run, count):
    all_inside = FORK.Barrier(count)

    def compute(key):
        all_inside.wait(TIMEOUT)
        return cache.get((key + 1) % count, lambda: "inner")

    run(lambda key: cache.get(key, compute), count)
    assert [cache.get(key, never) for key in range(count)] == count * ["inner"]


def test_a_compute_may_wait_for_a_fork_that_asks_for_its_key(cache):
    assert cache.get(0, lambda: finish(forked(cache.get, 0, lambda: None))) is None
    assert cache.stats().misses == 2


@pytest.mark.parametrize("failure", ["raises", "is killed"])
def test_one_waiter_takes_over_from_a_compute_that(cache, failure):
    inside, (reading, writing) = FORK.Event(), os.pipe()

    def fail():
        if os.fork() == 0:  # a child that outlives it must not keep its claim
            os.read(reading, 1)
            os._exit(0)
        inside.set()
        time.sleep(0.15)
        if failure == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError

    def first():
        with contextlib.suppress(KeyError):
            cache.get(0, fail)

    failing = forked(first)
    inside.wait(TIMEOUT)
    in_threads(lambda number: cache.get(0, lambda: slowly(number)), 3)
    os.write(writing, b"x")
    failing.join()
    os.close(reading), os.close(writing)
    assert cache.stats()[:3] == (2, 2, 1)


def test_waiters_for_a_value_that_does_not_fit_compute_side_by_side(cache):
    inside, all_inside = threading.Event(), threading.Barrier(3)

    def miss(number):
        if number == 0:
            cache.get(0, lambda: inside.set() or slowly(slowly(bytes(2 << 20))))
        else:
            inside.wait()
            cache.get(0, lambda: all_inside.wait(TIMEOUT))

    in_threads(miss, 4)
    assert cache.stats().misses == 4


def test_a_wait_that_cannot_be_seen_ends(cache, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 0.1)
    both_inside = threading.Barrier(2)  # as a collective would be
    in_threads(lambda _: cache.get(0, lambda: both_inside.wait(TIMEOUT)), 2)
    assert cache.stats().misses == 2
