"""The lmdb database in a cache's folder, as one process has it open."""

import contextlib
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from ddpsync import _C

_HITS, _MISSES = 0, 1
_MOST_READERS = 2048


class CacheStats(NamedTuple):
    """Totals over all processes that share the cache."""

    hits: int
    misses: int
    entries: int
    bytes: int


class Store:
    """For one thread at a time, and never across a fork."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        # Mapped pages are reserved first: touching one that a full disk lacks is a bus error.
        with (folder / "lock.mdb").open("ab") as readers:
            os.posix_fallocate(readers.fileno(), 0, 64 * _MOST_READERS + mmap.PAGESIZE)
        with (folder / "counters").open("a+b") as counters:
            os.posix_fallocate(counters.fileno(), 0, 16)
            self._counters = mmap.mmap(counters.fileno(), 16)
        self.environment = lmdb.open(
            str(folder),
            map_size=_map_size(max_bytes),
            max_readers=_MOST_READERS,
            sync=False,
            readahead=False,
            mode=0o600,
        )
        self.environment.reader_check()  # frees the places of killed workers

    def get(self, key: bytes) -> tuple[bytes, list[Any]] | None:
        """Returns a skeleton and its pieces. No user code runs, as a reader holds pages back."""
        with self._begin(False) as transaction:
            if (record := transaction.get(key)) is None:
                return None
            _C.add_to_counter(self._counters, _HITS, 1)
            return _C.read_record(record, True)

    def count_miss(self) -> None:
        _C.add_to_counter(self._counters, _MISSES, 1)

    def put(self, key: bytes, payload: _C.Payload, skeleton: bytes, max_bytes: int) -> None:
        room = max_bytes - payload.bytes - len(skeleton)
        if _bytes_in(self.environment.stat()) > room:
            return  # a full cache never queues for the writer's lock
        record = _C.write_record(payload, skeleton)
        # A full disk or map only means that the value stays uncached.
        with contextlib.suppress(lmdb.Error):
            if self.environment.info()["map_size"] < _map_size(max_bytes):
                self.environment.set_mapsize(_map_size(max_bytes))
            self.environment.reader_check()  # a killed reader would hold pages back for ever
            with self._begin(True) as transaction:
                if _bytes_in(self.environment.stat()) + len(record) <= max_bytes:
                    transaction.put(key, record, overwrite=False)

    def stats(self) -> CacheStats:
        hits, misses = (_C.add_to_counter(self._counters, which, 0) for which in (_HITS, _MISSES))
        tree = self.environment.stat()
        return CacheStats(hits, misses, tree["entries"], _bytes_in(tree))

    def _begin(self, write: bool) -> Any:
        try:
            return self.environment.begin(write=write, buffers=True)
        except lmdb.MapResizedError:  # by a process with a larger max_bytes
            self.environment.set_mapsize(0)
            return self._begin(write)


def _map_size(max_bytes: int) -> int:
    """The file's limit. Pages that lmdb has replaced stay in it while a reader may see them."""
    return max_bytes + max_bytes // 8 + (4 << 20)


def _bytes_in(tree: Mapping[str, Any]) -> int:
    return int(tree["psize"] * (tree["branch_pages"] + tree["leaf_pages"] + tree["overflow_pages"]))
