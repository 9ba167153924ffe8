"""How many batches a loader asks for ahead of the step.

Note [Looking ahead]
Batches arrive in order, so one slow sample stalls the step once those before it are used up. More
depth cures that, but only if the workers have time to spare, and it costs memory. So the depth
grows when the step has waited while the workers were idle for a good share of the time. It never
shrinks. This class has no clock of its own, so that a benchmark can simulate large jobs with it.
"""

import collections
import math
import statistics

USUAL_DEPTH = 2  # batches a worker, as in torch
_MOST_BATCHES, _MOST_A_WORKER = 1024, 128
_SHORTEST_WAIT = 0.01  # seconds; a shorter one may be the scheduler's doing
_LEAST_LOSS = 0.1  # seconds of waits, before they are worth memory
_LEAST_IDLE_SHARE = 0.15
# Slower samples will come than any seen so far, and a worker may get several in a row.
_MARGIN = 3


class Depth:
    """Times are in seconds. `idle` is the time that all workers together have had no task."""

    def __init__(self, workers: int, prefetch_factor: int | None) -> None:
        self._workers = workers
        self.batches = self.least = workers * (prefetch_factor or USUAL_DEPTH)
        most = 0 if prefetch_factor else min(_MOST_BATCHES, workers * _MOST_A_WORKER)
        self.most = max(self.least, most)
        self.steps: collections.deque[float] = collections.deque([0.0], maxlen=32)
        self.loads: collections.deque[float] = collections.deque([1e-4], maxlen=256)
        self.watch_from(0.0, 0.0)

    def watch_from(self, now: float, idle: float) -> None:
        self._since, self._idle, self._lost, self._has_grown = now, idle, 0.0, False

    def raise_to(self, batches: int) -> None:
        self.batches = min(max(self.batches, batches), self.most)

    def waiting(self, now: float, idle: float, waited: float, age: float) -> None:
        """The step has `waited` so far, for a batch that was asked for `age` ago."""
        if waited < _SHORTEST_WAIT or self._lost + waited < _LEAST_LOSS:
            return
        if idle - self._idle >= _LEAST_IDLE_SHARE * self._workers * (now - self._since):
            pace = max(statistics.median(self.steps), statistics.fmean(self.loads) / self._workers)
            self.raise_to(math.ceil(_MARGIN * age / pace))
            self._has_grown = True

    def waited(self, now: float, idle: float, waited: float, age: float) -> None:
        """That wait is over."""
        self.waiting(now, idle, waited, age)
        if self._has_grown:
            self.watch_from(now, idle)
        elif waited >= _SHORTEST_WAIT:
            self._lost += waited
