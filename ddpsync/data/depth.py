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
_MOST_A_WORKER, _LOWEST_LIMIT = 64, 256  # the depth ends at the larger of the two
_SHORTEST_WAIT = 0.01  # seconds; a shorter one may be the scheduler's doing
_LEAST_LOSS = 0.1  # seconds of waits, before they are worth memory
_LEAST_IDLE_SHARE = 0.15
# Slower samples will come than any seen so far, and a worker may get several in a row.
_MARGIN = 6


class Depth:
    """Times are in seconds. `idle` is the time that all workers together have had no task."""

    def __init__(self, workers: int, prefetch_factor: int | None) -> None:
        self._workers = workers
        self.batches = self.least = workers * (prefetch_factor or USUAL_DEPTH)
        most = 0 if prefetch_factor else max(workers * _MOST_A_WORKER, _LOWEST_LIMIT)
        self.most = max(self.least, most)
        self.steps: collections.deque[float] = collections.deque([0.0], maxlen=32)
        self.loads: collections.deque[float] = collections.deque([1e-4], maxlen=256)
        self.watch_from(0.0, 0.0)

    def watch_from(self, now: float, idle: float) -> None:
        self._since, self._idle, self._lost, self._has_grown = now, idle, 0.0, False

    def raise_to(self, batches: int) -> None:
        self.batches = min(max(self.batches, batches), self.most)

    def waiting(self, now: float, idle: float, called: float, issued: float) -> None:
        """The step has waited since `called`, for a batch that was asked for at `issued`."""
        if not self._follows_pause():
            self._consider(now, idle, now - called, now - issued)

    def received(
        self, now: float, idle: float, called: float, issued: float, ready: float, load: float
    ) -> None:
        """Only `load`, the time in the dataset, counts. New slabs are slow, and depth adds more."""
        if self._follows_pause():
            self.watch_from(now, idle)
        late, took = ready - called, ready - max(issued, self._since)
        if late <= 0 and took > _LEAST_LOSS:
            # It may be in time only because the step has waited for another rank's slow sample.
            late = took - self.batches * self._pace()
        late = min(late, load)
        self._consider(now, idle, late, ready - issued)
        if self._has_grown:
            self.watch_from(now, idle)
        elif late >= _SHORTEST_WAIT:
            self._lost += late

    def _consider(self, now: float, idle: float, late: float, age: float) -> None:
        if late < _SHORTEST_WAIT or self._lost + late < _LEAST_LOSS:
            return
        least = max(_LEAST_IDLE_SHARE * (now - self._since), statistics.fmean(self.loads))
        if (idle - self._idle) / self._workers >= least:
            self.raise_to(math.ceil(_MARGIN * age / self._pace()))
            self._has_grown = True

    def _follows_pause(self) -> bool:
        """A pause, as for validation, leaves even too few workers idle."""
        if self.steps[-1] < _SHORTEST_WAIT:
            return False
        usual = statistics.median(self.steps)
        return self.steps[-1] > 4 * usual and self._pace() > usual

    def _pace(self) -> float:
        """The usual time from batch to batch, which the step or the workers may limit."""
        return max(statistics.median(self.steps), statistics.fmean(self.loads) / self._workers)
