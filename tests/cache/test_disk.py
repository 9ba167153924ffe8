"""A cache with `path`."""

import hashlib
import os
import pickle
import pickletools
import resource
import shutil
import signal
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpsync import _C, SharedCache
from ddpsync.cache import disk, folders
from tests.cache.tools import FORK, finish, forked, never, with_small_mount
from tests.helpers import ROOT, assert_same, refused

FIXTURE = ROOT / "tests/fixtures/cache_1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def entries(path):
    return sorted(path.glob("*/v1/??/*"))


def sample(key):
    return {"array": np.arange(300) + key, "tensor": torch.arange(300) + key, "name": f"n{key}"}


def is_sample(value, key=0):
    return all(np.array_equal(value[name], leaf) for name, leaf in sample(key).items())


def test_values_outlast_the_job(path):
    finish(forked(lambda: SharedCache("features", path=path).get(3, sample)))
    cache = SharedCache("features", path=str(path))
    assert is_sample(cache.get(3, never), 3) and cache.stats()[:3] == (1, 0, 1)
    assert [folder.name for folder in path.iterdir()] == ["features"]
    assert SharedCache("other", path=path).get(3, int) == SharedCache("features").get(3, int) == 0


def test_a_relative_path_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = SharedCache("features", path="cache")
    monkeypatch.chdir(tmp_path.parent)
    cache.get(0, int)
    assert len(entries(tmp_path / "cache")) == 1


def test_keys_and_names_that_look_like_paths(tmp_path, path):
    texts = ["..", ".", "../x", "..%2Fx", str(tmp_path / "x"), "a/b", "a\0b", "é \n*", "%2E"]
    for compute in (lambda key: key, never):
        for name in texts:
            cache = SharedCache(name, path=path)
            keys = [(name, text) for text in texts] + [name, 5000 * name]
            assert [cache.get(key, compute) for key in keys] == keys
    assert list(tmp_path.iterdir()) == [path] and len(list(path.iterdir())) == len(texts)
    assert len(entries(path)) == len(texts) * len(keys)


def test_bad_names_and_paths(path):
    for name in ("", 256 * "n", 5):
        with refused("name"):
            SharedCache(name, path=path)
    for bad in ("", 5, "a\0"):
        with refused("path must be"):
            SharedCache("features", path=bad)


def test_the_folder_is_private_unless_its_owner_opens_it(path):
    cache, umask = SharedCache("features", path=path), os.umask(0o002)
    try:
        cache.get(0, int)
        assert {file.stat().st_mode & 0o077 for file in [path, *path.rglob("*")]} == {0}
        (path / "features").chmod(0o770)
        cache.clear()
        cache.get(1, int)
    finally:
        os.umask(umask)
    (file,) = entries(path)
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o660, 0o770)


def test_clear_leaves_other_caches_and_files(cache, path):
    other = SharedCache("other", path=path)
    cache.get(0, int), other.get(0, int)
    (notes := path / "other" / "notes").write_text("mine")
    SharedCache("other", path=path).clear()
    assert (cache.get(0, never), other.get(0, lambda: 1), notes.read_text()) == (0, 1, "mine")


@given(st.integers(0, 10**6), st.integers(0, 255))
@settings(max_examples=100)
def test_a_damaged_or_truncated_entry_is_computed_again(cache, path, place, flipped_bits):
    cache.get(0, sample)
    (file,) = entries(path)
    whole = bytearray(file.read_bytes())
    if flipped_bits:
        whole[place % len(whole)] ^= flipped_bits
    file.write_bytes(whole if flipped_bits else whole[: place % len(whole)])
    assert is_sample(cache.get(0, sample)) and is_sample(cache.get(0, never))


@pytest.mark.parametrize("damage", ["zeros", "swapped", "longer", "another key", "newer", "empty"])
def test_damage_that_file_systems_and_people_do(path, damage):
    cache = SharedCache("features", max_bytes=2_000_000, path=path)  # with no room for a third
    for key in range(2):
        cache.get(key, lambda key: np.arange(200_000, dtype=np.int32) + key)
    one, other = (file.read_bytes() for file in entries(path))
    entries(path)[0].write_bytes(
        {
            "zeros": one[:700_000] + bytes(4096) + one[704_096:],
            "swapped": one[:4096] + one[8192:12288] + one[4096:8192] + one[12288:],
            "longer": one + b"\0",
            "another key": other,
            "newer": b"ddpsync\2" + one[8:],
            "empty": b"",
        }[damage]
    )
    for compute in (lambda key: np.arange(200_000, dtype=np.int32) + key, never):
        for key in range(2):
            assert np.array_equal(cache.get(key, compute), np.arange(200_000) + key)
    assert cache.stats()[:3] == (3, 3, 2)


@given(
    st.sampled_from(
        ["?", "i1", "u2", ">i2", "i4", ">u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", "g"]
    ),
    st.sampled_from([0, 1, 255, 256, 65535, 65536, 2**32, -1]),
    st.sampled_from([1, 33, 300_001]),
)
@settings(max_examples=100)
def test_words_that_are_stored_narrow_come_back_whole(path, dtype, last, length):
    array = np.arange(length) % 2
    array[-1] = last
    with np.errstate(over="ignore"):
        array = array.astype(dtype)
    cache = SharedCache("words", path=path)
    for compute in (lambda: array, never):
        value = cache.get((dtype, last, length), compute)
        assert value.dtype == array.dtype and value.tobytes() == array.tobytes()


class Renamed:
    pass


def test_a_value_whose_class_is_gone_is_computed_again(cache, monkeypatch):
    cache.get(0, Renamed)
    monkeypatch.delitem(globals(), "Renamed")
    assert cache.get(0, lambda: "new") == cache.get(0, never) == "new"


def test_a_killed_writer_leaves_nothing_that_is_read(cache, path):
    def die_while_writing():
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        cache.get(0, lambda: bytes(100_000))

    (writer := forked(die_while_writing)).join()
    (half,) = path.glob("*/v1/unfinished/*")
    assert (writer.exitcode, half.stat().st_size) == (-signal.SIGKILL, 50_000)
    assert cache.get(0, lambda: 1) == cache.get(0, never) == 1 and half.exists()
    os.utime(half, (0, time.time() - 7200))
    cache.get(1, lambda: bytes(100_000)), cache.get(2, int)
    assert not half.exists()


FULL_DISK = """
import glob, sys, ddpsync
cache = ddpsync.SharedCache("features", path=sys.argv[1])
for key in 2 * [*range(10)]:
    assert cache.get(key, lambda key: bytes([key]) * 300_000) == bytes([key]) * 300_000
print(*cache.stats()[:3], len(glob.glob(sys.argv[1] + "/*/v1/unfinished/*")))
"""


def test_a_full_disk(tmp_path, path):
    path.mkdir()
    assert with_small_mount(path, "1m", FULL_DISK, tmp_path).split() == ["3", "17", "3", "0"]


def test_a_write_that_fails_half_way(cache, path):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        assert cache.get(0, lambda: bytes(100_000)) == bytes(100_000)
        cache.get(1, int)

    finish(forked(job))
    assert cache.stats().entries == 1 and not list(path.glob("*/v1/unfinished/*"))


def test_a_read_only_folder(caplog):
    def job():
        if os.getuid() == 0:  # root may write anywhere
            os.setuid(65534)
        folders._SHARED_MEMORY = tempfile.tempdir = Path(home)
        cache = SharedCache("features", path=home)
        cache.get(0, lambda: "stored")
        for folder in [Path(home, "features"), *Path(home, "features").glob("**/")]:
            folder.chmod(0o500)
        assert [cache.get(key, lambda n=n: n) for n, key in enumerate([0, 1, 1])] == [
            "stored",
            1,
            2,
        ]
        assert len(caplog.records) == 1 and "Permission denied" in caplog.text
        with refused("cannot clear"):
            cache.clear()

    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o777)
        finish(forked(job))


def test_a_path_that_is_a_file(path, caplog):
    path.write_text("mine")
    cache = SharedCache("features", path=path)
    assert [cache.get(0, lambda n=n: n) for n in range(2)] == [0, 1] and cache.stats().entries == 0
    assert path.read_text() == "mine" and len(caplog.records) == 1


def test_a_folder_that_is_removed_during_the_job(cache, path):
    cache.get(0, int)
    shutil.rmtree(path)
    assert cache.get(0, lambda: 1) == cache.get(0, never) == 1


def test_jobs_on_two_machines_write_read_and_clear_at_once(path):
    start = FORK.Barrier(2)

    def job(machine):
        folders._machine = lambda: (machine, 0)
        cache = SharedCache("features", path=path)
        start.wait()
        for step in range(300):
            assert is_sample(cache.get(step % 20, sample), step % 20)
            if step % 100 == 50:
                cache.clear()

    finish(forked(job, "one"), forked(job, "other"))
    cache = SharedCache("features", path=path)
    assert all(is_sample(cache.get(key, sample), key) for key in range(20))


def fill(cache, keys):
    for key in keys:
        assert len(cache.get(key, lambda: bytes(10_000))) == 10_000


def test_it_fills_and_then_stops(cache, path, caplog):
    fill(cache, 2 * [*range(100)])
    assert cache.stats() == (85, 115, 85, 85 * 12288) and len(entries(path)) == 85
    assert len(caplog.records) == 1 and "max_bytes=1048576" in caplog.text
    cache.clear()
    fill(cache, range(100, 200))
    assert cache.stats().entries == 85


def test_max_bytes_counts_what_other_jobs_have_stored(path):
    def job(machine):
        folders._machine = lambda: (machine, 0)
        fill(SharedCache("features", 2 << 20, path), [(machine, key) for key in range(100)])

    finish(*(forked(job, machine) for machine in "ab"))
    finish(forked(job, "later"))
    assert 0.95 < SharedCache("features", path=path).stats().bytes / (2 << 20) < 1 + 1 / 16 + 0.02


def test_the_size_of_a_large_cache_is_estimated(path, monkeypatch):
    monkeypatch.setattr(disk, "_SAMPLE_ENTRIES", 300)
    cache = SharedCache("features", 1000 * 12288, path)
    fill(cache, range(1300))
    assert 900 < cache.stats().entries < 1100


def stored_values():
    """What the fixture holds. It was written once, and must never be written again."""
    grid = torch.arange(6).view(2, 3)
    return {
        "tensors": [grid.T, grid.bfloat16(), grid.bool(), grid.cfloat(), grid[0, 1], grid[:0]],
        ("arrays", 1): {"f": grid.numpy().T.astype(">f8"), "u": np.arange(3) * 300},
        (2.5, None, b"x"): [np.array([b"a", None], object), np.float32(2), 5000 * b"z"],
        Path("../é"): grid.half(),
        7: {"plain": (1, 2.0, "three")},
    }


def test_format_1_still_opens(path):
    shutil.copytree(FIXTURE, path / "features")
    cache = SharedCache("features", path=path)
    for key, expected in stored_values().items():
        assert repr(cache.get(key, never)) == repr(expected)
    assert_same(cache.get("tensors", never), stored_values()["tensors"])


def checksum(data):
    """As docs/formats.md defines it."""
    words = np.frombuffer(data + bytes(-len(data) % 64), "<u4").reshape(-1, 16).astype(np.uint64)
    value = len(data)
    for _ in range(3):
        for total in words.sum(0).tolist():
            value = (value ^ total) * 0x9E3779B97F4A7C15 % 2**64
            value ^= value >> 32
        words = words.cumsum(0)
    return value


@given(st.binary(max_size=300), st.sampled_from([1, 5000]))
@settings(max_examples=40)
def test_the_checksum_is_the_documented_one(data, repeats):
    assert _C.checksum(data * repeats) == checksum(data * repeats)


def test_an_entry_is_as_documented_and_names_no_library_code(path):
    value = {"x": torch.ones(2, 3).bfloat16(), "y": np.arange(50_000, dtype=np.int32)}
    SharedCache("features", path=path).get(("a", 1), lambda: value)
    digest = hashlib.blake2b(b"('a', 1)", digest_size=24)
    name = digest.hexdigest()
    data = (path / "features" / "v1" / name[:2] / name).read_bytes()
    magic, size, index_bytes, index_checksum = struct.unpack_from("<8sQQQ", data)
    index, pieces = data[32 : 32 + index_bytes], data[32 + index_bytes :]
    assert (magic, size, index_checksum) == (b"ddpsync\1", len(data), checksum(index))
    key, table, skeleton = pickle.loads(index)
    x, y = 6 * b"\x80\x3f", value["y"].astype("<u2").tobytes()
    assert key == digest.digest() and pieces == x + y
    assert table == [
        ("torch", "bfloat16", [2, 3], [3, 1], 12, 2, 2, checksum(x)),
        ("numpy", "<i4", [50_000], [4], 200_000, 4, 2, checksum(y)),
    ]
    assert not [code for code, *_ in pickletools.genops(skeleton) if "GLOBAL" in code.name]
