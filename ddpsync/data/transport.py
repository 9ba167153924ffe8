"""Carries a batch from a worker to the main process: tensors by slab, the rest by pickle.

See Note [Slabs] in csrc/data/arena.h.
"""

import io
import pickle
import uuid
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch

from ddpsync import _C, _torch_private
from ddpsync.errors import DdpsyncError


class Slabs:
    """The shared memory of one set of workers. They inherit it, under fork and spawn alike."""

    def __init__(self, in_flight: int) -> None:
        self._in_flight = in_flight
        self._name = uuid.uuid4().int
        self.arena = _C.Arena(in_flight)
        _receivers[self._name] = self

    def __getstate__(self) -> tuple[int, int, Any]:
        return self._in_flight, self._name, DupFd(self.arena.fd)

    def __setstate__(self, state: tuple[int, int, Any]) -> None:
        self._in_flight, self._name, descriptor = state
        self.arena = _C.Arena(self._in_flight, descriptor.detach())

    def send(self, batch: Any) -> "_Dispatched":
        cargo, skeleton = _C.Cargo(), io.BytesIO()
        try:
            _SkeletonPickler(skeleton, cargo).dump(batch)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise DdpsyncError(
                f"the batch cannot leave its worker ({error}). Return only values that can be "
                "pickled, or pass num_workers=0."
            ) from error
        slot, manifest = cargo.load(self.arena)
        return _Dispatched(self._name, slot, manifest, skeleton.getvalue(), cargo.has_other_tensors)


_receivers: weakref.WeakValueDictionary[int, Slabs] = weakref.WeakValueDictionary()


class _SkeletonPickler(ForkingPickler):
    persistent_id: Any = None  # some versions of Python let an instance set it only if this exists

    def __init__(self, skeleton: io.BytesIO, cargo: _C.Cargo) -> None:
        self.persistent_id = cargo.take
        super().__init__(skeleton, pickle.HIGHEST_PROTOCOL)


class _Dispatched:
    """Becomes a Parcel as it is unpickled, so a discarded result frees its slab too."""

    def __init__(self, *fields: Any) -> None:
        self._fields = fields

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, self._fields


class Parcel:
    """A batch that lies in a slab. The slab is reused once this and its tensors are gone."""

    def __init__(
        self, name: int, slot: int, manifest: bytes, skeleton: bytes, has_other_tensors: bool
    ) -> None:
        self.lease = _receivers[name].arena.lease(slot)
        self.manifest = manifest
        self.has_other_tensors = has_other_tensors  # sparse ones and subclasses, in the skeleton
        self._skeleton = skeleton

    def assemble(self, tensors: list[torch.Tensor]) -> Any:
        return _SkeletonUnpickler(self._skeleton, tensors).load()

    def open(self) -> Any:
        return self.assemble(self.lease.open_on_host(self.manifest))

    def pin_memory(self) -> Any:
        """Called by `DataLoader`'s pinning thread. The copies come from torch's own allocator."""
        return _torch_private.pin_memory(self.open())


class _SkeletonUnpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]
