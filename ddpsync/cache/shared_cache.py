"""`SharedCache`: computes each value once, for all ranks and workers."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ddpsync.cache.claims import claim
from ddpsync.cache.computing import compute_value
from ddpsync.cache.counters import Count
from ddpsync.cache.disk import DiskStore, folder_of
from ddpsync.cache.folders import Folder, job_folder, rejoin
from ddpsync.cache.keys import digest, encode_key
from ddpsync.cache.store import MISSING, Store
from ddpsync.core.arguments import as_integer
from ddpsync.data.serialization import UNPICKLABLE, deserialize, serialize
from ddpsync.errors import DdpsyncError

T = TypeVar("T")


class CacheStats(NamedTuple):
    """The hits and misses of this job on this machine, and all that the cache holds."""

    hits: int
    misses: int
    entries: int
    bytes: int


class SharedCache:
    """Computes each value once for all ranks and workers, and keeps it in memory or on disk.

    Args:
        name: Caches of one name and path share their values.
        max_bytes: It fills to this size and then stops, since evicting does badly on shuffled
            epochs. On disk it limits what all jobs together store.
        path: With it, values lie under `path/name` and outlast the job. Without it, each machine
            keeps them in memory for as long as the job has a cache of this name.

    >>> cache = SharedCache("squares", max_bytes=1 << 20)
    >>> cache.get(12, lambda: 12 * 12), cache.get(12, lambda: 0), cache.stats().hits
    (144, 144, 1)
    """

    def __init__(
        self, name: str, max_bytes: float = 1 << 30, path: str | os.PathLike[str] | None = None
    ) -> None:
        if isinstance(max_bytes, float) and max_bytes.is_integer():
            max_bytes = int(max_bytes)
        self.name = name
        self.max_bytes = as_integer(
            "max_bytes", max_bytes, least=0, most=1 << 44 if path is None else 1 << 62
        )
        self._on_disk = None if path is None else folder_of(path, name)
        # Found on first use, or before a worker starts: by then the ranks know of each other.
        self._folder: Folder | None = None
        self._found_alone_by: int | None = None  # the process, if it had no group yet
        self._store: Store | None = None
        _caches.add(self)

    def get(self, key: Any, compute: Callable[..., T]) -> T:
        """Returns a private copy of the value.

        Args:
            key: A string, number, path or enum, or a tuple or dataclass of them.
            compute: Makes the value on a miss. It gets the key if it needs an argument. Others on
                this machine that miss the same key meanwhile wait for its result.
        """
        text = encode_key(key)
        value: T = self._store.get(text) if self._store else MISSING
        if value is MISSING:
            store = self._open()
            with claim(store.folder.path / digest(text).hex()):
                if (value := store.get(text)) is MISSING:
                    return self._compute_and_store(store, key, text, compute)
        (self._folder or self._find_folder()).counters.add(Count.HITS)
        return value

    def clear(self) -> None:
        """Removes all values, for all processes and jobs that share them."""
        self._open().clear()

    def stats(self) -> CacheStats:
        """Returns the hits, misses, entries and bytes. On disk, it lists every entry."""
        counters = self._find_folder().counters
        return CacheStats(counters[Count.HITS], counters[Count.MISSES], *self._open().usage())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_folder": str(self._find_folder().path), "_store": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SharedCache.__init__(self, state["name"], state["max_bytes"])
        vars(self).update(state, _folder=rejoin(Path(state["_folder"])))

    def _compute_and_store(
        self, store: Store, key: Any, text: bytes, compute: Callable[..., T]
    ) -> T:
        counters = self._find_folder().counters
        counters.add(Count.MISSES)
        value = compute_value(compute, key, self.name)
        try:
            payload, skeleton = serialize(value)
        except UNPICKLABLE as error:
            raise DdpsyncError(
                f"the value cannot be cached ({error}). Return one that can be pickled."
            ) from error
        try:
            store.put(text, payload, skeleton, self.max_bytes)
        except OSError as error:
            if counters.add(Count.REPORTS) == 1:
                logging.getLogger("ddpsync").warning(
                    "the cache %r could not store a value, so it will be computed again: %s",
                    self.name,
                    error,
                )
        # What compute() returns may be its own data, and a miss should look like a hit.
        return deserialize(skeleton, payload.copy_pieces())  # type: ignore[no-any-return]

    def _find_folder(self) -> Folder:
        """The job's folder on this machine holds the counts, and without `path` the values too."""
        if self._folder is None or self._has_met_other_ranks():
            size = 0 if self._on_disk else self.max_bytes
            self._folder, self._store = job_folder(self._on_disk or self.name, size), None
            self._found_alone_by = None if dist.is_initialized() else os.getpid()
        return self._folder

    def _has_met_other_ranks(self) -> bool:
        """Lightning's first rank is a lone process until it starts the others."""
        return self._found_alone_by == os.getpid() and dist.is_initialized()

    def _open(self) -> Store:
        folder = self._find_folder()
        if store := self._store:
            return store
        if self._on_disk:
            store = DiskStore(self._on_disk)
        else:
            # Only here, so that the rest of ddpsync runs from a checkout without lmdb.
            from ddpsync.cache.memory import open_store

            store = open_store(folder, self.max_bytes)
        self._store = store
        return store


_caches: weakref.WeakSet[SharedCache] = weakref.WeakSet()


def _find_folders() -> None:
    """A forked child could not tell which job it belongs to."""
    for cache in list(_caches):
        with contextlib.suppress(DdpsyncError):  # using the cache will raise it
            cache._find_folder()


os.register_at_fork(before=_find_folders)
