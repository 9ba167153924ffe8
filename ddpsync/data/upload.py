"""Takes shared batches to a GPU, straight from their slabs.

See Note [Upload] in csrc/core/upload.h.
"""

import collections
import contextlib
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ddpsync import _C
from ddpsync.core.trimming import rebuild
from ddpsync.data.serialization import deserialize
from ddpsync.data.transport import SharedBatch, Slabs

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
# How many batches the host may hand over before the GPU has got to them.
_MOST_LEAD = 3


class Uploader:
    """Pins a loader's slabs at its first batch, and keeps them pinned while it lives."""

    def __init__(self, slabs: Slabs, device: torch.device, in_flight: int) -> None:
        self._slabs, self._in_flight = slabs, in_flight
        self._pinned: set[_C.Slab] = set()
        self._can_pin = True
        self._handed_over: collections.deque[torch.cuda.Event] = collections.deque()
        weakref.finalize(self, _unpin_all, os.getpid(), self._pinned, device).atexit = False

    def start(self, shared: SharedBatch, device: torch.device) -> Callable[[], Any]:
        """Starts the upload. Calling the result gives the batch, ready on the current stream."""
        while len(self._handed_over) >= _MOST_LEAD:  # each of them holds a buffer on the GPU
            self._handed_over.popleft().synchronize()
        with torch.cuda.device(device):  # or pinning would make a context on GPU 0
            self._pin_slabs(shared.lease.slab)
        upload = _C.SlabUpload(shared.lease, shared.manifest, device)

        def finish() -> Any:
            pieces = upload.open()
            self._handed_over.append(torch.cuda.current_stream(device).record_event())
            try:
                batch = deserialize(shared.skeleton, pieces)
            except Exception:  # an object needs its state on the host, as a torch.Generator does
                return rebuild(shared.open(), device)
            return rebuild(batch, device) if shared.has_other_tensors else batch

        return finish

    def _pin_slabs(self, arrived: _C.Slab) -> None:
        slabs = [arrived]
        if self._can_pin and not self._pinned:
            # Beside those in flight, one has just been handed over and one has just arrived.
            slabs += self._slabs.arena.reserve(self._in_flight + 2, arrived.size)
        for retired in [slab for slab in self._pinned if slab.is_retired]:
            self._pinned.remove(retired)
            _unpin(retired)
        for slab in slabs:
            if self._can_pin and not slab.is_pinned:
                self._pin(slab)

    def _pin(self, slab: _C.Slab) -> None:
        status = int(torch.cuda.cudart().cudaHostRegister(slab.address, slab.size, _PORTABLE))
        if status == 0:
            slab.is_pinned = True
            self._pinned.add(slab)
            return
        self._can_pin = False
        with contextlib.suppress(RuntimeError):  # CUDA would blame the step's next kernel
            torch.ones(1, device="cuda")
        warnings.warn(
            f"cannot pin {slab.size} bytes (CUDA error {status}), so uploads will be slower. Lower "
            "num_workers or prefetch_factor.",
            stacklevel=2,
        )


def _unpin(slab: _C.Slab) -> None:
    torch.cuda.cudart().cudaHostUnregister(slab.address)
    slab.is_pinned = False


def _unpin_all(owner: int, pinned: set[_C.Slab], device: torch.device) -> None:
    if owner == os.getpid():  # a forked child must not touch CUDA
        with torch.cuda.device(device):
            _C.wait_for_uploads(device)  # the garbage collector may drop a pending one only later
            for slab in pinned:
                _unpin(slab)
