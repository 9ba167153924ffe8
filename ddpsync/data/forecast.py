"""Workers that read on into the next epochs, for `prefetch_next_epoch=True`.

Note [Guessing epochs]
An epoch's real plan is made only when that epoch starts, so that the program may change anything
until then. Workers get a guess of it, made on a copy of the sampler. If the real tasks equal the
guess, the work is kept. If not, it is dropped, and so are workers whose datasets have received a
wrong `set_epoch`. Guesses are made when a pass starts, and never depend on the depth.
"""

import collections
from collections.abc import Iterator
from typing import Any

from ddpsync.data.map_tasks import MapTasks
from ddpsync.data.workers import Prefetcher

_MOST_EPOCHS = 32


class Forecast:
    def __init__(self, prefetcher: Prefetcher, guesses: Iterator[MapTasks], setup: Any) -> None:
        """`setup` is whatever else the workers were started with."""
        self.prefetcher, self._guesses, self._setup = prefetcher, guesses, setup
        self._issued: collections.deque[MapTasks] = collections.deque()

    def move_on_to(self, tasks: MapTasks, setup: Any) -> bool:
        """Whether these are the tasks that the workers have gone on with."""
        if not self._issued or setup != self._setup:
            return False
        return self._issued.popleft().signature() == tasks.signature()

    def cover(self, batches: int) -> None:
        """Guesses epochs until they hold this many batches."""
        issued = self._issued
        while len(issued) < _MOST_EPOCHS and sum(len(each.numbers) for each in issued) < batches:
            if (tasks := next(self._guesses, None)) is None:
                return
            issued.append(tasks)
            self.prefetcher.extend(tasks)
