"""Carries a batch from a worker to the training process, in a slab.

See Note [Slabs] in csrc/data/arena.h.
"""

import functools
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from ddpsync import _C
from ddpsync.data.serialization import UNPICKLABLE, deserialize, serialize
from ddpsync.errors import DdpsyncError


class Location(NamedTuple):
    """Where a batch lies."""

    slot: int
    manifest: int  # where that begins in the slab. The skeleton follows it.
    skeleton: int
    end: int
    has_other_tensors: bool  # sparse ones and subclasses, which lie in the skeleton
    shared_storages: list[int]  # the sizes of theirs, which lie outside the slab


class Slabs:
    """A loader's shared memory. Its workers inherit it, under fork and spawn alike."""

    def __init__(self, in_flight: int, is_pinned: bool = False) -> None:
        self._in_flight, self._is_pinned = in_flight, is_pinned
        self.arena = _C.Arena(in_flight, is_pinned)

    def __getstate__(self) -> tuple[int, bool, Any]:
        return self._in_flight, self._is_pinned, DupFd(self.arena.fd)

    def __setstate__(self, state: tuple[int, bool, Any]) -> None:
        self._in_flight, self._is_pinned, descriptor = state
        self.arena = _C.Arena(self._in_flight, self._is_pinned, descriptor.detach())

    def prepare(self, batch: Any, by_value: bool = False) -> Callable[[bool], Location | None]:
        """The result stores the batch if the budget has room, or if it is told that it must.

        `by_value` avoids multiprocessing's handles, which open only while their sender lives.
        """
        sizes: list[int] = []
        try:
            parts = serialize(
                batch, shared_storages=None if by_value else sizes, for_gpu=self._is_pinned
            )
            return functools.partial(self._store, *parts, sizes)
        except UNPICKLABLE as error:
            raise DdpsyncError(
                f"the batch cannot leave its worker ({error}). Return only values that can be "
                "pickled, or pass num_workers=0."
            ) from error

    def _store(
        self, payload: _C.Payload, skeleton: bytes, sizes: list[int], is_needed: bool
    ) -> Location | None:
        place = self.arena.load(payload, skeleton, is_needed)
        return place and Location(*place, payload.has_other_tensors, sizes)


class SharedBatch:
    """A batch that lies in a slab. The slab is reused once this and its tensors are gone."""

    def __init__(self, arena: _C.Arena, location: Location) -> None:
        self._at, self.has_other_tensors = location, location.has_other_tensors
        self.shared_storages = location.shared_storages
        self.lease = arena.lease(location.slot)

    @property
    def manifest(self) -> bytes:
        return self.lease.read(self._at.manifest, self._at.skeleton)

    @property
    def skeleton(self) -> bytes:
        return self.lease.read(self._at.skeleton, self._at.end)

    def open(self) -> Any:
        return deserialize(self.skeleton, self.lease.open_on_host(self.manifest))
