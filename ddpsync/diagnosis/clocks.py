"""Time stamps that are cheap to take now and are read later."""

import time
from typing import Any

import torch


class HostClock:
    stamp = staticmethod(time.perf_counter)

    def is_ready(self, stamp: Any) -> bool:
        return True

    def read(self, stamps: list[Any]) -> list[float]:
        """Seconds, from any one origin. Waits if need be."""
        return stamps


class GpuClock(HostClock):
    """Stamps are events, so they tell when the GPU got there and make nobody wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: list[torch.cuda.Event] = []

    def stamp(self) -> Any:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def is_ready(self, stamp: Any) -> bool:
        return bool(stamp.query())

    def read(self, stamps: list[Any]) -> list[float]:
        for stamp in stamps:
            stamp.synchronize()
        seconds = [stamps[0].elapsed_time(stamp) / 1000 for stamp in stamps]
        self._spare += stamps
        return seconds
