"""A cache without `path`."""

import os
import pickle
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from ddpsync import SharedCache
from ddpsync.cache import folders
from ddpsync.cache.keys import encode_key
from tests.cache.tools import FORK, forked, never, with_small_mount
from tests.helpers import everyone, python


@pytest.fixture
def path():
    return None


def file_bytes(cache):
    return sum(file.stat().st_size for file in cache._folder.path.glob("*/data.mdb"))


def test_it_fills_and_then_stops(cache):
    for _ in range(2):
        assert all(
            cache.get(key, lambda key: bytes([key]) * 100_000)[-1] == key for key in range(20)
        )
    assert len(cache.get("large", lambda: bytes(2 << 20))) == 2 << 20
    stats = cache.stats()
    assert (stats.hits, stats.entries) == (10, 10) and 1_000_000 < stats.bytes <= 1 << 20


@pytest.mark.parametrize("size", [200, 1500, 5000])
def test_small_values_keep_to_max_bytes_too(cache, size):
    for key in range(2 * cache.max_bytes // (size + 40)):
        cache.get(key, lambda: bytes(size))
    assert 0.95 < cache.stats().bytes / cache.max_bytes < 1.02
    assert file_bytes(cache) < 1.1 * cache.max_bytes


def test_a_stalled_reader_cannot_make_the_file_grow_without_bound(cache):
    with cache._open()._begin(False):
        for key in range(2000):
            cache.get(key, int)
    assert file_bytes(cache) < 6 << 20
    assert [cache.get("later", function) for function in (int, never)] == [0, 0]


def test_processes_may_differ_in_max_bytes(cache):
    def fill_larger(proceed):
        proceed.wait()
        cache.max_bytes = 16 << 20
        cache.get("large", lambda: bytes(9 << 20))

    other = forked(fill_larger, proceed := FORK.Event())
    cache.get("small", int)
    proceed.set()
    other.join()
    assert len(cache.get("large", never)) == 9 << 20


def test_hosts_and_containers_never_open_one_database(cache, monkeypatch):
    cache.get("key", lambda: "ours")
    monkeypatch.setattr(folders, "_machine", lambda: ("another boot", 1))
    assert SharedCache(cache.name, cache.max_bytes).get("key", lambda: "theirs") == "theirs"


def test_a_writer_killed_in_mid_write(cache):
    def die_while_writing():
        transaction = cache._open()._begin(True)
        transaction.put(encode_key("half"), b"written")
        os.kill(os.getpid(), signal.SIGKILL)

    cache.get("before", lambda: 1)
    writer = forked(die_while_writing)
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
print(cache.get("key", lambda: sys.argv[1]), cache._folder.path, flush=True)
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


def test_deleted_caches_free_their_memory():
    caches = [SharedCache(f"deleted {number}", 1 << 20) for number in range(5)]
    assert [len(cache.get(0, lambda: bytes(500_000))) for cache in caches] == 5 * [500_000]
    places, twin = [cache._folder.path for cache in caches], SharedCache("deleted 0", 1 << 20)
    twin.get(0, never)
    caches.clear()
    assert [place.exists() for place in places] == [True, False, False, False, False]
    mapped = Path("/proc/self/maps").read_text()
    assert [str(place) in mapped for place in places] == [True, False, False, False, False]
    assert len(twin.get(0, never)) == 500_000


def test_a_rank_that_deletes_its_cache_leaves_the_others_theirs(process):
    cache = SharedCache(f"kept by one {process.device.type}", 1 << 20)
    cache.get(0, lambda: 1)
    everyone(None)
    if process.rank == 0:
        del cache
    everyone(None)
    assert process.rank == 0 or cache.get(0, never) == 1


def test_clear_frees_the_memory(cache):
    cache.get(0, lambda: bytes(900_000))
    cache.clear()
    assert file_bytes(cache) == 0 and cache.get(0, lambda: b"1" * 900_000) == cache.get(0, never)


def test_a_cache_that_version_0_2_pickled():
    cache = SharedCache.__new__(SharedCache)
    cache.__setstate__(
        {"name": "old", "max_bytes": 1 << 20, "_folder": "/gone", "_found_alone_by": 1}
    )
    assert cache.get(0, lambda: 1) == pickle.loads(pickle.dumps(cache)).get(0, never) == 1


THREE_CACHES = """
import ddpsync, torch
caches = [ddpsync.SharedCache(str(number), 30 << 20) for number in range(3)]
for key in 2 * [*range(28)]:
    for cache in caches:
        cache.get(key, lambda: bytes(1 << 20))
batches = list(torch.utils.data.DataLoader([torch.ones(1 << 20)] * 4, num_workers=2))
print(len(batches), *(cache.stats().hits for cache in caches))
print(sum(str(cache._folder.path).startswith("/dev/shm") for cache in caches))
"""


def test_three_caches_leave_room_in_a_small_dev_shm(tmp_path):
    output = with_small_mount("/dev/shm", "64m", THREE_CACHES, tmp_path)
    assert output.split() == ["4", *3 * ["28"], "1"]


def test_caches_go_to_disk_when_shared_memory_is_taken(monkeypatch):
    usage = shutil.disk_usage("/dev/shm")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 20))
    cache = SharedCache("crowded out", 1 << 30)
    assert cache.get(0, lambda: 1) == cache.get(0, never)
    assert cache._folder.path.is_relative_to(tempfile.gettempdir())
