"""`SharedCache`: one copy of each value on a machine, for all ranks and workers of a job."""

import contextlib
import inspect
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import lmdb
import torch.distributed as dist

from ddpsync import _C
from ddpsync.core.arguments import as_integer
from ddpsync.data.job import join_folder
from ddpsync.data.records import decode_value, encode_key, encode_value
from ddpsync.errors import DdpsyncError

T = TypeVar("T")

_HITS, _MISSES = 0, 1
_USED = b"used"  # shorter than any record's key
_MOST_READERS = 2048
_ENTRY_OVERHEAD = 48


class CacheStats(NamedTuple):
    """Totals over all processes that share the cache."""

    hits: int
    misses: int
    entries: int
    bytes: int


class SharedCache:
    """Fills to `max_bytes` and then stops, since evicting does badly on shuffled epochs.

    >>> cache = SharedCache("squares", max_bytes=1 << 20)
    >>> cache.get(12, lambda: 12 * 12), cache.get(12, lambda: 0), cache.stats().hits
    (144, 144, 1)
    """

    def __init__(self, name: str, max_bytes: float = 1 << 30) -> None:
        self.name = name
        if isinstance(max_bytes, float) and max_bytes.is_integer():
            max_bytes = int(max_bytes)
        self.max_bytes = as_integer("max_bytes", max_bytes, least=0, most=1 << 44)
        # Found on first use, or before a worker starts: by then the ranks know of each other.
        self._folder: Path | None = None
        self._found_alone_by: int | None = None  # the process, if it had no group yet
        _caches.add(self)
        # Spawned workers may build this cache again. Joining now keeps theirs between epochs.
        with contextlib.suppress(OSError):
            join_folder(name, self.max_bytes)

    def get(self, key: Any, compute: Callable[..., T]) -> T:
        """Returns a private copy of the value. A miss calls `compute()` or `compute(key)`."""
        encoded = encode_key(key)
        with _lock:
            store = self._store()
            with store.environment.begin(buffers=True) as transaction:
                record = transaction.get(encoded)
                _C.add_to_counter(store.counters, _MISSES if record is None else _HITS, 1)
                if record is not None:
                    return decode_value(record)  # type: ignore[no-any-return]
        value = compute(key) if _needs_argument(compute) else compute()
        parts = encode_value(value)
        with _lock:
            self._store().put(encoded, parts, self.max_bytes)
        return value

    def stats(self) -> CacheStats:
        with _lock:
            store = self._store()
            hits, misses = (
                _C.add_to_counter(store.counters, which, 0) for which in (_HITS, _MISSES)
            )
            with store.environment.begin() as transaction:
                entries = max(transaction.stat(store.environment.open_db())["entries"] - 1, 0)
                return CacheStats(hits, misses, entries, int(transaction.get(_USED, b"0")))

    def __getstate__(self) -> dict[str, Any]:
        self._find_folder()
        return vars(self)

    def _find_folder(self) -> Path:
        if self._folder is None or self._has_met_other_ranks():
            self._folder = join_folder(self.name, self.max_bytes)
            self._found_alone_by = None if dist.is_initialized() else os.getpid()
        return self._folder

    def _has_met_other_ranks(self) -> bool:
        """Lightning's first rank is a lone process until it starts the others."""
        return (
            self._found_alone_by is not None
            and dist.is_initialized()
            and self._found_alone_by == os.getpid()
        )

    def _store(self) -> "_Store":
        if (store := _stores.get(self._folder)) and not self._has_met_other_ranks():
            return store
        try:
            if not self._find_folder().exists():  # unpickled after its job had ended
                self._folder = None
            folder = self._find_folder()
            _stores[folder] = _stores.get(folder) or _Store(folder, self.max_bytes)
        except (OSError, lmdb.Error) as error:
            raise DdpsyncError(
                f"cannot open the cache {self.name!r} ({error}). Free some space or descriptors, "
                "or lower max_bytes."
            ) from error
        return _stores[folder]


class _Store:
    """A folder's database, as this process has it open."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        # Mapped pages are reserved first: touching one that a full disk lacks is a bus error.
        with (folder / "lock.mdb").open("ab") as readers:
            os.posix_fallocate(readers.fileno(), 0, 64 * _MOST_READERS + mmap.PAGESIZE)
        with (folder / "counters").open("a+b") as counters:
            os.posix_fallocate(counters.fileno(), 0, 16)
            self.counters = mmap.mmap(counters.fileno(), 16)
        self.environment = lmdb.open(
            str(folder),
            map_size=3 * max_bytes + (64 << 20),
            max_readers=_MOST_READERS,
            sync=False,
            readahead=False,
            mode=0o600,
        )
        self.environment.reader_check()  # frees the places of killed workers

    def put(self, key: bytes, parts: list[Any], max_bytes: int) -> None:
        size = sum(map(len, parts)) + _ENTRY_OVERHEAD
        if size > mmap.PAGESIZE // 2:  # such records get pages of their own
            size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with self.environment.begin() as transaction:
            if int(transaction.get(_USED, b"0")) + size > max_bytes:
                return  # a full cache never queues for the writer's lock
        record = b"".join(parts)
        # A full disk or map only means that the value stays uncached.
        with contextlib.suppress(lmdb.Error), self.environment.begin(write=True) as transaction:
            used = int(transaction.get(_USED, b"0")) + size
            if used <= max_bytes and transaction.put(key, record, overwrite=False):
                transaction.put(_USED, b"%d" % used)


def _needs_argument(compute: Callable[..., Any]) -> bool:
    try:
        inspect.signature(compute).bind()
    except TypeError:
        return True
    except ValueError:  # a builtin that has no signature
        pass
    return False


_lock = threading.RLock()
_stores: dict[Path | None, _Store] = {}
_caches: weakref.WeakSet[SharedCache] = weakref.WeakSet()


def _before_fork() -> None:
    _lock.acquire()
    while _stores:  # lmdb cannot cross a fork; each side opens it again
        _stores.popitem()[1].environment.close()
    for cache in list(_caches):
        cache._find_folder()


os.register_at_fork(
    before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
)
