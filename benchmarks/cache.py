"""`SharedCache` beside a per-process `lru_cache`, and on disk beside pickle files."""

import functools
import itertools
import pickle
import random
import tempfile
from pathlib import Path

import lmdb
import numpy as np
import psutil
import torch
import torch.distributed as dist

import ddpsync
from benchmarks.tools import compared, duration, on_ranks, race, table
from benchmarks.transport import shared_bytes

MIB = 1 << 20
KEYS = 200


def make_array(key, size=MIB):
    return np.full(size, key % 256, np.uint8)


def make_tensor(key, size=MIB):
    return torch.from_numpy(make_array(key, size))


def memory_growth(process, is_shared):
    """This process's private memory, and on one rank the machine's shared memory too."""
    cache = ddpsync.SharedCache("benchmark", max_bytes=2 * KEYS * MIB)
    get = (
        functools.partial(cache.get, compute=make_array)
        if is_shared
        else functools.cache(make_array)
    )

    def used():
        dist.barrier()
        info = psutil.Process().memory_info()
        total = info.rss - info.shared + (shared_bytes() if process.rank == 0 else 0)
        dist.barrier()
        return total

    before = used()
    for key in [*range(KEYS)] * 2:
        get(key)
    return used() - before


def make_sample(key, size):
    return {f"leaf{number}": make_tensor(key, size // 50) for number in range(50)}


def clone_sample(sample):
    return {name: leaf.clone() for name, leaf in sample.items()}


def hit_row(name, make, size, copy):
    make = functools.partial(make, size=size)
    count = min(KEYS * MIB // size, KEYS)
    shared, private = ddpsync.SharedCache(name, max_bytes=2 * KEYS * MIB), functools.cache(make)
    keys = itertools.cycle(range(count))
    with tempfile.TemporaryDirectory() as folder, lmdb.open(folder, 1 << 30, sync=False) as plain:
        with plain.begin(write=True) as transaction:
            for key in range(count):
                transaction.put(b"%d" % key, pickle.dumps(make(key), pickle.HIGHEST_PROTOCOL))
                shared.get(key, make), private(key)

        def unpickled():
            with plain.begin(buffers=True) as transaction:
                return pickle.loads(transaction.get(b"%d" % next(keys)))

        contenders = {
            "ddpsync": lambda: shared.get(next(keys), make),
            "lmdb and pickle": unpickled,
            "`lru_cache` and a copy": lambda: copy(private(next(keys))),
        }
        ours, *rivals = (times := race(contenders, calls=2 * count, rounds=21)).values()
    gains = " / ".join(f"{seconds / ours:.2f}x" for seconds in rivals)
    return compared({"value": name}, times) | {"gain": gains}


def make_features(key):
    """The raw features of a chain of 191 residues with an alignment of 3,000 rows: 4.6 MB."""
    rng = np.random.default_rng(key)
    rows = {name: rng.integers(22, size=(3000, 191), dtype=np.int32) for name in ("msa", "gaps")}
    return rows | {f"residues{number}": rng.random(191, np.float32) for number in range(10)}


def make_tensor_features(key):
    return {name: torch.from_numpy(array) for name, array in make_features(key).items()}


def make_floats(key):
    return {name: np.sqrt(array, dtype=np.float32) for name, array in make_features(key).items()}


DISK_VALUES = {
    "features as arrays": make_features,
    "features as tensors": make_tensor_features,
    "float arrays": make_floats,
}


def disk_times(folder, cache, make, count):
    """Both read from the page cache. Each value is dropped when the next has arrived."""
    for key in range(count):
        value = cache.get((make.__name__, key), lambda key: make(key[1]))
        (folder / f"{key}.pickle").write_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    keys, latest = itertools.cycle(range(count)), [None]

    def hit():
        latest[0] = cache.get((make.__name__, next(keys)), None)

    def unpickle():
        with (folder / f"{next(keys)}.pickle").open("rb") as file:
            latest[0] = pickle.load(file)

    return race({"ddpsync": hit, "a pickle file": unpickle}, calls=2 * count, rounds=15)


def disk_rows(folder):
    cache, stored = ddpsync.SharedCache("features", 4 << 30, folder), 0
    for entries in (10_000, 100_000):
        for key in range(stored, entries):
            cache.get(key, int)
        stored, new_keys = entries, itertools.count(-entries, -1)
        small = {
            "a small hit": lambda n=entries: cache.get(random.randrange(n), None),
            "a small miss": lambda keys=new_keys: cache.get(next(keys), int),
        }
        small = {name: duration(seconds) for name, seconds in race(small, calls=100).items()}
        for kind, make in DISK_VALUES.items():
            label = {"entries": f"{entries:,}"} | small | {"4.6 MB of": kind}
            ours, rival = (times := disk_times(folder, cache, make, 20)).values()
            yield compared(label, times) | {"gain": f"{rival / ours:.2f}x"}


def main():
    growth = {
        name: sum(on_ranks(4, memory_growth, name == "ddpsync"))
        for name in ("ddpsync", "`lru_cache`")
    }
    table(
        f"Memory for {KEYS} MiB read by 4 processes",
        [{name: f"{size / MIB:.0f} MiB" for name, size in growth.items()}],
    )
    values = [
        ("1 MiB array", make_array, MIB, np.copy),
        ("1 MiB tensor", make_tensor, MIB, torch.clone),
        ("16 MiB array", make_array, 16 * MIB, np.copy),
        ("48 MiB tensor", make_tensor, 48 * MIB, torch.clone),
        ("50 tensors, 1 MiB in all", make_sample, MIB, clone_sample),
        ("1 KiB tensor", make_tensor, 1024, torch.clone),
        ("1 KiB array", make_array, 1024, np.copy),
    ]
    table("A hit", itertools.starmap(hit_row, values))
    with tempfile.TemporaryDirectory() as folder:
        table("A hit on disk", disk_rows(Path(folder)))
