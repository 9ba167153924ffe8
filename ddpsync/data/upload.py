"""Takes shared batches to a GPU on a side stream, straight from their slabs."""

import collections
import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ddpsync import _C
from ddpsync.core.trimming import rebuild
from ddpsync.data.serialization import deserialize
from ddpsync.data.transport import SharedBatch

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_MOST_PENDING = 2


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One a device, because torch's allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device, priority=-1)


class Uploader:
    """Pins each slab once, and holds it until the copy out of it has ended."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = side_stream(device)
        self._pinned: set[_C.Slab] = set()
        self._can_pin = True
        self._pending: collections.deque[tuple[torch.cuda.Event, _C.Lease]] = collections.deque()
        finalizer = weakref.finalize(self, _release, os.getpid(), self._pending, self._pinned)
        finalizer.atexit = False

    def start(self, shared: SharedBatch) -> Callable[[], Any]:
        """Starts the upload. Calling the result makes the batch ready on the current stream."""
        pending = self._pending
        while pending and (len(pending) >= _MOST_PENDING or pending[0][0].query()):
            pending[0][0].synchronize()
            pending.popleft()
        with torch.cuda.stream(self._stream):  # it selects the device, so no other gets a context
            self._pin(shared.lease.slab)
            pieces = shared.lease.open_on_device(shared.manifest, self._device)
            batch = deserialize(shared.skeleton, pieces)
        uploaded = self._stream.record_event()
        pending.append((uploaded, shared.lease))
        has_other_tensors = shared.has_other_tensors

        def finish() -> Any:
            torch.cuda.current_stream(self._device).wait_event(uploaded)
            _C.record_on_current_stream(pieces, self._device)
            return rebuild(batch, self._device) if has_other_tensors else batch

        return finish

    def _pin(self, slab: _C.Slab) -> None:
        for retired in [each for each in self._pinned if each.is_retired]:
            self._pinned.remove(retired)
            torch.cuda.cudart().cudaHostUnregister(retired.address)
        if slab in self._pinned or not self._can_pin:
            return
        status = int(torch.cuda.cudart().cudaHostRegister(slab.address, slab.size, _PORTABLE))
        if status == 0:
            self._pinned.add(slab)
            return
        self._can_pin = False
        with contextlib.suppress(RuntimeError):  # CUDA would blame the step's next kernel
            torch.ones(1, device=self._device)
        warnings.warn(
            f"cannot pin {slab.size} bytes (CUDA error {status}), so uploads will be slower. Lower "
            "num_workers or prefetch_factor.",
            stacklevel=2,
        )


def _release(owner: int, pending: Any, pinned: set[_C.Slab]) -> None:
    if owner == os.getpid():  # a forked child must not touch CUDA
        for uploaded, _ in pending:
            uploaded.synchronize()
        for slab in pinned:
            torch.cuda.cudart().cudaHostUnregister(slab.address)
