"""What holds for a cache in memory and for one on disk."""

import copy
import functools
import os
import random
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpsync import Loader, SharedCache
from ddpsync.cache import folders
from tests.cache.tools import never
from tests.helpers import assert_same, everyone, indices_of, joined, refused, seed_everything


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
def test_large_values_come_back_whole(path, length):
    cache = SharedCache(f"large {length}", path=path)
    numbers = torch.arange(length, dtype=torch.int32)
    for compute in (lambda: (numbers, numbers.numpy()), never, never):
        tensor, array = cache.get(0, compute)
        assert torch.equal(tensor, numbers) and np.array_equal(array, numbers.numpy())
        tensor.resize_(2 * length).zero_()
        array += 1


def load(index=0):
    return index


def test_compute_may_take_the_key(cache):
    assert cache.get(3, lambda key: key + 1) == 4 and cache.get(4, lambda offset=1: offset) == 1
    assert cache.get(5, functools.partial(load, index=6)) == 6 and cache.get(7, list) == []


class Reader:
    def __call__(self, index=0):
        return index


def test_a_compute_that_may_or_may_not_want_the_key_is_refused(cache):
    unclear = [load, Reader(), Reader().__call__, functools.cache(load)]
    for compute in [*unclear, functools.partial(Reader.__call__, None)]:
        with refused("'index' of compute has a default"):
            cache.get(1, compute)
    assert [cache.get(key, lambda index: load(index)) for key in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_a_frozen_draw_gets_a_warning(cache, draw):
    seed_everything(0)
    expected = [draw(), draw()]
    seed_everything(0)
    with pytest.warns(UserWarning, match="freezes its draws") as caught:
        frozen = cache.get(0, draw)
    assert [warning.filename for warning in caught] == [__file__]
    assert [frozen, draw()] == expected and cache.get(0, draw) == frozen


def test_a_generator_of_its_own_gets_no_warning(cache, recwarn):
    cache.get(0, lambda: (random.Random(0).random(), np.random.default_rng(0).random()))
    assert not recwarn


@given(st.lists(st.none() | st.tuples(st.integers(0, 3), st.integers(0, 99)), max_size=12))
@settings(max_examples=10)
def test_it_behaves_as_a_dict(cache, steps):
    model = {}
    for step in [None, *steps]:
        if step is None:
            cache.clear(), model.clear()
        else:
            key, size = step
            assert cache.get(key, lambda n=size: np.ones(n)).size == model.setdefault(key, size)
    assert cache.stats().entries == len(model)


def test_clear_reaches_running_workers(cache):
    loader = Loader(Cached(cache), num_workers=1, persistent_workers=True)
    assert os.getpid() not in indices_of(loader)
    cache.clear()
    assert cache.stats()[2:] == (0, 0)
    cache.get(3, lambda: -1)
    assert indices_of(loader)[3] == -1 and cache.stats().entries == 8


def test_a_copy_outlives_the_original(path):
    original = SharedCache("copied", path=path)
    original.get(0, lambda: 1)
    duplicate = copy.deepcopy(original)
    del original
    assert duplicate.get(0, never) == 1


def test_it_works_with_nowhere_to_keep_its_counts(path, monkeypatch, caplog):
    monkeypatch.setattr(folders, "_roots", lambda: [Path(os.devnull, "none")])
    cache = SharedCache("homeless", path=path)
    assert [cache.get(0, lambda n=n: n) for n in (1, 2)] == ([1, 1] if path else [1, 2])
    assert len(caplog.records) == (0 if path else 1) and cache.stats().entries == bool(path)


def test_equal_keys_are_one_key(cache):
    cache.get((1, "a"), lambda: "first")
    assert (
        cache.get((np.int64(1), Path("a")), never)
        == cache.get([torch.tensor(1), "a"], never)
        == "first"
    )


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_editing_a_miss_leaves_the_source_alone(cache, size):
    source = {"tensor": torch.zeros(size), "array": np.zeros(size), "list": [0]}
    for part in cache.get(0, lambda: source).values():
        part[0] = 1
    assert [part[0] for part in source.values()] == [0, 0, 0]


class Cached:
    def __init__(self, cache):
        self.cache = cache

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.cache.get(index, os.getpid)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_and_workers_share_one_copy(process, path, method):
    cache = SharedCache(f"shared under {method} {process.device.type}", 1 << 20, path)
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


def test_a_cache_that_workers_build_outlasts_them(path):
    name = str(uuid.uuid4())
    loader = Loader(
        range(4),
        num_workers=2,
        collate_fn=lambda keys: SharedCache(name, path=path).get(keys, os.getpid),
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
    assert everyone(cache.get("key", never)) == ["shared"] * 2


def test_threads(cache):
    threads = [
        threading.Thread(target=lambda: [cache.get(key, lambda key: key) for key in range(100)])
        for _ in range(4)
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert [cache.get(key, never) for key in range(100)] == list(range(100))


def test_bad_input(cache):
    with refused("cannot be a cache key"):
        cache.get(object(), int)
    with refused("cannot be cached"):
        cache.get(0, threading.Lock)
    with refused("must be a function"):
        cache.get(0, "a value")
    with refused("max_bytes"):
        SharedCache("negative", max_bytes=-1)
    with pytest.raises(ZeroDivisionError):
        cache.get(0, lambda: 1 / 0)
    assert cache.get(0, lambda: 5) == 5
