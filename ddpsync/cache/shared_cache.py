"""`SharedCache`: one copy of each value on a machine, for all ranks and workers of a job."""

import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from ddpsync.cache.folders import join_folder
from ddpsync.cache.keys import encode_key
from ddpsync.core.arguments import as_integer
from ddpsync.data.serialization import UNPICKLABLE, deserialize, serialize
from ddpsync.errors import DdpsyncError

if TYPE_CHECKING:
    from ddpsync.cache.store import CacheStats, Store

T = TypeVar("T")


class SharedCache:
    """Keeps one copy of each value on a machine, for all ranks and workers of a job.

    Args:
        name: Caches of one name share their values.
        max_bytes: It fills to this size and then stops, since evicting does badly on shuffled
            epochs.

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
        self._folder: str | None = None
        self._found_alone_by: int | None = None  # the process, if it had no group yet
        _caches.add(self)
        # Spawned workers may build this cache again. Joining now keeps theirs between epochs.
        with contextlib.suppress(OSError):
            join_folder(name, self.max_bytes)

    def get(self, key: Any, compute: Callable[..., T]) -> T:
        """Returns a private copy of the value.

        Args:
            key: A string, number, path or enum, or a tuple or dataclass of them.
            compute: Makes the value on a miss. It gets the key if it needs an argument.
        """
        encoded = encode_key(key)
        with _lock:
            store = _stores.get(self._folder) or self._store()
            if not (found := store.get(encoded)):
                store = self._store()  # another one, once the other ranks have appeared
                if not (found := store.get(encoded)):
                    store.count_miss()
        if found:
            return deserialize(*found)  # type: ignore[no-any-return]
        value = compute(key) if _needs_argument(compute) else compute()
        try:
            payload, skeleton = serialize(value)
        except UNPICKLABLE as error:
            raise DdpsyncError(
                f"the value cannot be cached ({error}). Return one that can be pickled."
            ) from error
        with _lock:
            self._store().put(encoded, payload, skeleton, self.max_bytes)
        # What compute() returns may be its own data, and a miss should look like a hit.
        return deserialize(skeleton, payload.copy_pieces())  # type: ignore[no-any-return]

    def stats(self) -> "CacheStats":
        """The hits, misses, entries and bytes of all processes together."""
        with _lock:
            return self._store().stats()

    def __getstate__(self) -> dict[str, Any]:
        self._find_folder()
        return vars(self)

    def _find_folder(self) -> str:
        if self._folder is None or self._has_met_other_ranks():
            self._folder = str(join_folder(self.name, self.max_bytes))
            self._found_alone_by = None if dist.is_initialized() else os.getpid()
        return self._folder

    def _has_met_other_ranks(self) -> bool:
        """Lightning's first rank is a lone process until it starts the others."""
        return (
            self._found_alone_by is not None
            and dist.is_initialized()
            and self._found_alone_by == os.getpid()
        )

    def _store(self) -> "Store":
        if (store := _stores.get(self._folder)) and not self._has_met_other_ranks():
            return store
        import lmdb  # only here, so that the rest of ddpsync runs from a checkout without it

        from ddpsync.cache.store import Store

        try:
            if not Path(self._find_folder()).exists():  # unpickled after its job had ended
                self._folder = None
            folder = self._find_folder()
            _stores[folder] = _stores.get(folder) or Store(Path(folder), self.max_bytes)
        except (OSError, lmdb.Error) as error:
            raise DdpsyncError(
                f"cannot open the cache {self.name!r} ({error}). Free some space or descriptors, "
                "or lower max_bytes."
            ) from error
        return _stores[folder]


def _needs_argument(compute: Callable[..., Any]) -> bool:
    try:
        inspect.signature(compute).bind()
    except TypeError:
        return True
    except ValueError:  # a builtin that has no signature
        pass
    return False


_lock = threading.RLock()
_stores: dict[str | None, "Store"] = {}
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
