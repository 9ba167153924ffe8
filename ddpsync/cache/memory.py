"""The store of a cache without `path`: an lmdb database in the job's folder."""

import contextlib
import mmap
import os
import shutil
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lmdb

from ddpsync import _C
from ddpsync.cache.counters import Count
from ddpsync.cache.folders import Folder
from ddpsync.cache.keys import DIGEST_BYTES, digest
from ddpsync.cache.store import MISSING
from ddpsync.data.serialization import deserialize

_MOST_READERS = 2048
_FAILURES = (OSError, lmdb.Error)

_lock = threading.RLock()
_stores: "weakref.WeakValueDictionary[Path, MemoryStore]" = weakref.WeakValueDictionary()


def open_store(folder: Folder, max_bytes: int) -> "MemoryStore":
    """lmdb allows a process to open a database only once, so caches of one name share a store."""
    with _lock:
        return _stores.setdefault(folder.path, MemoryStore(folder, max_bytes))


class MemoryStore:
    """An lmdb file never shrinks, so each `clear` begins another, named by its number."""

    def __init__(self, folder: Folder, max_bytes: int) -> None:
        self.folder, self._max_bytes = folder, max_bytes
        self._environment: Any = None
        self._clears = -1  # before the database that is open

    def get(self, key: bytes) -> Any:
        try:
            with _lock, self._begin(False) as transaction:
                if (record := transaction.get(_shortened(key))) is None:
                    return MISSING
                found = _C.read_record(record, True)
        except _FAILURES:
            return MISSING
        return deserialize(*found)  # it may run user code, and a reader holds pages back

    def put(self, key: bytes, payload: _C.Payload, skeleton: bytes, max_bytes: int) -> None:
        try:
            with _lock:
                environment = self._open()
                if _bytes_in(environment.stat()) + payload.bytes + len(skeleton) > max_bytes:
                    return  # a full cache never queues for the writer's lock
                record = _C.write_record(payload, skeleton)
                if environment.info()["map_size"] < _map_size(max_bytes):
                    environment.set_mapsize(_map_size(max_bytes))
                environment.reader_check()  # a killed reader would hold pages back for ever
                with self._begin(True) as transaction:
                    if _bytes_in(self._environment.stat()) + len(record) <= max_bytes:
                        transaction.put(_shortened(key), record, overwrite=False)
        except lmdb.Error as error:
            raise OSError(str(error)) from error

    def usage(self) -> tuple[int, int]:
        with _lock, contextlib.suppress(*_FAILURES):
            tree = self._open().stat()
            return tree["entries"], _bytes_in(tree)
        return 0, 0

    def clear(self) -> None:
        with _lock:
            self.close()
            clears = self.folder.counters.add(Count.CLEARS)
            shutil.rmtree(self.folder.path / str(clears - 1), ignore_errors=True)

    def close(self) -> None:
        """The next use opens it again."""
        if self._environment is not None:
            self._environment.close()
        self._environment, self._clears = None, -1

    def _begin(self, write: bool) -> Any:
        try:
            return self._open().begin(write=write, buffers=True)
        except lmdb.MapResizedError:  # by a process with a larger max_bytes
            self._environment.set_mapsize(0)
            return self._begin(write)

    def _open(self) -> Any:
        while (clears := self.folder.counters[Count.CLEARS]) != self._clears:
            self.close()
            path = self.folder.path / str(clears)
            path.mkdir(exist_ok=True)
            # Touching a mapped page that a full disk lacks is a bus error.
            with (path / "lock.mdb").open("ab") as readers:
                os.posix_fallocate(readers.fileno(), 0, 64 * _MOST_READERS + mmap.PAGESIZE)
            self._environment = lmdb.open(
                str(path),
                map_size=_map_size(self._max_bytes),
                max_readers=_MOST_READERS,
                sync=False,
                readahead=False,
                mode=0o600,
            )
            self._environment.reader_check()  # frees the places of killed workers
            self._clears = clears
        return self._environment


def _shortened(key: bytes) -> bytes:
    return key if len(key) < DIGEST_BYTES else digest(key)


def _map_size(max_bytes: int) -> int:
    """The file's limit. Pages that lmdb has replaced stay in it while a reader may see them."""
    return max_bytes + max_bytes // 8 + (4 << 20)


def _bytes_in(tree: Mapping[str, Any]) -> int:
    return int(tree["psize"] * (tree["branch_pages"] + tree["leaf_pages"] + tree["overflow_pages"]))


def _before_fork() -> None:
    _lock.acquire()
    for store in list(_stores.values()):
        store.close()  # lmdb cannot cross a fork


os.register_at_fork(
    before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
)
