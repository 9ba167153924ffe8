"""The numbers that all users of a folder keep together."""

import enum
import mmap
import os
from pathlib import Path

from ddpsync import _C


class Count(enum.IntEnum):
    HITS = 0
    MISSES = enum.auto()
    REPORTS = enum.auto()  # of values that could not be stored
    CLEARS = enum.auto()  # of a store in memory
    BYTES = enum.auto()  # of a store on disk
    MEASURED_BYTES = enum.auto()  # when it was last measured
    MEASURE_AT = enum.auto()  # the monotonic time in nanoseconds from which that is out of date


class Counters:
    """They start at 0. If their file cannot be made, this process keeps its own."""

    def __init__(self, path: Path) -> None:
        size = 8 * len(Count)
        try:
            with path.open("a+b") as file:
                # Touching a mapped page that a full disk lacks is a bus error.
                os.posix_fallocate(file.fileno(), 0, size)
                self._words = memoryview(mmap.mmap(file.fileno(), size)).cast("q")
        except OSError:
            self._words = memoryview(bytearray(size)).cast("q")

    def __getitem__(self, count: Count) -> int:
        return self._words[count]

    def __setitem__(self, count: Count, value: int) -> None:
        self._words[count] = value

    def add(self, count: Count, amount: int = 1) -> int:
        """Adds atomically and returns the sum."""
        return _C.add_to_counter(self._words, count, amount)
