import dataclasses
import enum
import multiprocessing
import os
import signal
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpsync import Loader, SharedCache
from ddpsync.cache import folders
from ddpsync.cache.keys import encode_key
from tests.helpers import (
    assert_same,
    everyone,
    indices_of,
    joined,
    python,
    refused,
)


@pytest.fixture
def cache():
    return SharedCache(f"../any text/{uuid.uuid4()}", max_bytes=1 << 20)


def never():
    raise AssertionError("this should have been a hit")


def test_values_come_back_whole_and_may_be_edited(cache):
    def compute():
        tensors = [
            torch.arange(6.0).view(2, 3).T.bfloat16(),
            torch.tensor(True),
            torch.empty(0),
            torch.ones(1, requires_grad=True),
        ]
        return {
            "array": np.arange(6).reshape(2, 3).T,
            "tensors": tensors,
            "text": "a",
            "none": None,
        }

    for function in (compute, never, never):
        value = cache.get("key", function)
        assert_same(value["tensors"], compute()["tensors"])
        assert value["array"].tolist() == [[0, 3], [1, 4], [2, 5]] and value["none"] is None
        value["array"] += 1
        value["tensors"][0].zero_()
    assert cache.stats()[:3] == (2, 1, 1)


@pytest.mark.parametrize("length", [200_001, 2_100_003, 8_400_005])  # each is copied its own way
def test_large_values_come_back_whole(length):
    cache = SharedCache(f"large {length}")
    numbers = torch.arange(length, dtype=torch.int32)
    for compute in (lambda: (numbers, numbers.numpy()), never, never):
        tensor, array = cache.get(0, compute)
        assert torch.equal(tensor, numbers) and np.array_equal(array, numbers.numpy())
        tensor.resize_(2 * length).zero_()


def test_compute_may_take_the_key(cache):
    assert cache.get(3, lambda key: key + 1) == 4 and cache.get(4, lambda offset=1: offset) == 1


def test_equal_keys_are_one_key(cache):
    cache.get((1, "a"), lambda: "first")
    assert (
        cache.get((np.int64(1), Path("a")), never)
        == cache.get([torch.tensor(1), "a"], never)
        == "first"
    )


keys = st.recursive(
    st.integers() | st.text() | st.binary() | st.none(), lambda inner: st.tuples(inner, inner)
)


@given(keys, keys)
def test_different_keys_differ(one, other):
    assert (encode_key(one) == encode_key(other)) == (one == other)


def test_keys_that_read_alike_differ():
    crop, pad, outer = (
        dataclasses.make_dataclass(name, ["x"]) for name in ("crop", "pad", "outer")
    )
    flag = enum.IntFlag("flag", ["a"])
    alike = [1, "1", (1,), frozenset([1]), np.datetime64(1, "ns"), np.timedelta64(1, "ns")]
    alike += [crop(1), ("crop", (1,)), outer(crop(1)), outer(pad(1)), flag(1), flag(2), flag(4)]
    assert len(set(map(encode_key, alike))) == len(alike)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_editing_a_miss_leaves_the_source_alone(cache, size):
    source = {"tensor": torch.zeros(size), "array": np.zeros(size), "list": [0]}
    for part in cache.get(0, lambda: source).values():
        part[0] = 1
    assert [part[0] for part in source.values()] == [0, 0, 0]


def test_it_fills_and_then_stops(cache):
    for _ in range(2):
        assert all(
            cache.get(key, lambda key: bytes([key]) * 100_000)[-1] == key for key in range(20)
        )
    assert len(cache.get("large", lambda: bytes(2 << 20))) == 2 << 20
    stats = cache.stats()
    assert (stats.hits, stats.entries) == (10, 10) and 1_000_000 < stats.bytes <= 1 << 20


@pytest.mark.parametrize("size", [10, 1500, 5000])
def test_small_values_keep_to_max_bytes_too(cache, size):
    for key in range(2 * cache.max_bytes // (size + 40)):
        cache.get(key, lambda: bytes(size))
    assert 0.95 < cache.stats().bytes / cache.max_bytes < 1.02
    assert Path(cache._folder, "data.mdb").stat().st_size < 1.1 * cache.max_bytes


def test_a_stalled_reader_cannot_make_the_file_grow_without_bound(cache):
    with cache._store().environment.begin():
        for key in range(2000):
            cache.get(key, int)
    assert Path(cache._folder, "data.mdb").stat().st_size < 6 << 20
    assert [cache.get("later", function) for function in (int, never)] == [0, 0]


def test_processes_may_differ_in_max_bytes(cache):
    def fill_larger(proceed):
        proceed.wait()
        cache.max_bytes = 16 << 20
        cache.get("large", lambda: bytes(9 << 20))

    context = multiprocessing.get_context("fork")
    other = context.Process(target=fill_larger, args=(proceed := context.Event(),))
    other.start()
    cache.get("small", int)
    proceed.set()
    other.join()
    assert len(cache.get("large", never)) == 9 << 20


def test_hosts_and_containers_never_open_one_database(cache, monkeypatch):
    cache.get("key", lambda: "ours")
    monkeypatch.setattr(folders, "_machine", lambda: ("another boot", 1))
    assert SharedCache(cache.name, cache.max_bytes).get("key", lambda: "theirs") == "theirs"


class Cached:
    def __init__(self, cache):
        self.cache = cache

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.cache.get(index, os.getpid)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_and_workers_share_one_copy(process, method):
    cache = SharedCache(f"shared under {method} {process.device.type}", max_bytes=1 << 20)
    makers = joined(
        everyone(
            indices_of(
                Loader(
                    Cached(cache), num_workers=1, multiprocessing_context=method, check_data=False
                )
            )
        )
    )
    assert sorted(cache.get(index, never) for index in range(8)) == sorted(makers)
    assert sorted(
        indices_of(Loader(Cached(cache), num_workers=2, shard=False, training=False))
    ) == sorted(makers)
    everyone(None)
    assert cache.stats()[:3] == (32, 8, 8)


def test_a_read_only_array_comes_back_editable(cache):
    cache.get(0, lambda: np.frombuffer(b"ab", np.uint8))
    assert cache.get(0, never).flags.writeable


def test_a_cache_that_workers_build_outlasts_them():
    name = str(uuid.uuid4())
    loader = Loader(
        range(4), num_workers=2, collate_fn=lambda keys: SharedCache(name).get(keys, os.getpid)
    )
    assert list(loader) == list(loader)


def test_a_cache_that_was_used_before_the_other_ranks_existed(process):
    with pytest.MonkeyPatch.context() as alone:
        alone.delenv("WORLD_SIZE")
        alone.setattr(torch.distributed, "is_initialized", lambda: False)
        cache = SharedCache("early")
        cache.get("peek", int)
    assert process.rank == 1 or cache.get("key", lambda: "shared")
    everyone(None)
    assert cache.get("key", never) == "shared"


def test_threads(cache):
    threads = [
        threading.Thread(target=lambda: [cache.get(key, lambda key: key) for key in range(100)])
        for _ in range(4)
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert [cache.get(key, never) for key in range(100)] == list(range(100))


def test_a_writer_killed_in_mid_write(cache):
    def die_while_writing():
        transaction = cache._store().environment.begin(write=True)
        transaction.put(encode_key("half"), b"written")
        os.kill(os.getpid(), signal.SIGKILL)

    cache.get("before", lambda: 1)
    writer = multiprocessing.get_context("fork").Process(target=die_while_writing)
    writer.start()
    cache.stats()  # keeps the store open, so that it is not simply set up afresh
    writer.join()
    assert [cache.get("before", never), cache.get("half", lambda: 2), cache.get("half", never)] == [
        1,
        2,
        2,
    ]


JOB = """
import os, sys, ddpsync
cache = ddpsync.SharedCache("features", max_bytes=1 << 20)
print(cache.get("key", lambda: sys.argv[1]), cache._folder, flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(
    "launch", [{}, {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}]
)
def test_runs_share_nothing_and_leave_nothing(launch):
    SharedCache("features", max_bytes=1 << 20).get("key", lambda: "ours")
    value, dead = python("-c", JOB, "killed", check=False, **launch).stdout.split()
    assert value == "killed" and Path(dead).parent.stat().st_mode & 0o077 == 0
    value, ended = python("-c", JOB, "next", **launch).stdout.split()
    assert value == "next" and not Path(dead).exists() and not Path(ended).exists()


def test_bad_input(cache):
    with refused("cannot be a cache key"):
        cache.get(object(), int)
    with refused("cannot be cached"):
        cache.get(0, threading.Lock)
    with refused("max_bytes"):
        SharedCache("negative", max_bytes=-1)
    with pytest.raises(ZeroDivisionError):
        cache.get(0, lambda: 1 / 0)
    assert cache.get(0, lambda: 5) == 5
