"""Carries a batch from a worker to the main process: its bulk by slab, the rest by pickle.

See Note [Slabs] in csrc/data/arena.h.
"""

import uuid
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

from ddpsync import _C, _torch_private
from ddpsync.data.serialization import UNPICKLABLE, deserialize, serialize
from ddpsync.errors import DdpsyncError


class Slabs:
    """A loader's shared memory. Its workers inherit it, under fork and spawn alike."""

    def __init__(self, in_flight: int, is_pinned: bool = False) -> None:
        self.in_flight, self._is_pinned = in_flight, is_pinned
        self._name = uuid.uuid4().int
        self.arena = _C.Arena(in_flight, is_pinned)
        _receivers[self._name] = self

    def __getstate__(self) -> tuple[int, bool, int, Any]:
        return self.in_flight, self._is_pinned, self._name, DupFd(self.arena.fd)

    def __setstate__(self, state: tuple[int, bool, int, Any]) -> None:
        self.in_flight, self._is_pinned, self._name, descriptor = state
        self.arena = _C.Arena(self.in_flight, self._is_pinned, descriptor.detach())

    def send(self, batch: Any) -> "_BatchHandle":
        try:
            payload, skeleton = serialize(batch, is_read_once=True, for_gpu=self._is_pinned)
        except UNPICKLABLE as error:
            raise DdpsyncError(
                f"the batch cannot leave its worker ({error}). Return only values that can be "
                "pickled, or pass num_workers=0."
            ) from error
        slot, manifest = self.arena.load(payload)
        return _BatchHandle(self._name, slot, manifest, skeleton, payload.has_other_tensors)


_receivers: weakref.WeakValueDictionary[int, Slabs] = weakref.WeakValueDictionary()


class _BatchHandle:
    """Becomes a SharedBatch as it is unpickled, so a discarded result frees its slab too."""

    def __init__(self, *fields: Any) -> None:
        self._fields = fields

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBatch, self._fields


class SharedBatch:
    """A batch that lies in a slab. The slab is reused once this and its tensors are gone."""

    def __init__(
        self, name: int, slot: int, manifest: bytes, skeleton: bytes, has_other_tensors: bool
    ) -> None:
        self.lease = _receivers[name].arena.lease(slot)
        self.manifest = manifest
        self.has_other_tensors = has_other_tensors  # sparse ones and subclasses, in the skeleton
        self.skeleton = skeleton

    def open(self) -> Any:
        return deserialize(self.skeleton, self.lease.open_on_host(self.manifest))

    def pin_memory(self) -> Any:
        """Called by `DataLoader`'s pinning thread. The copies come from torch's own allocator."""
        return _torch_private.pin_memory(self.open())
