"""One reading of this rank's stream, from its beginning, through all its workers."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ddpsync import _C
from ddpsync.core.seeds import derive_seed
from ddpsync.data.data_check import FIRST_SAMPLES
from ddpsync.data.position import Round
from ddpsync.data.tasks import Header, StreamStart, Task
from ddpsync.data.workers import Results
from ddpsync.errors import DdpsyncError


@dataclasses.dataclass
class StreamTasks:
    """It must not refer to its reader, or dropping that would not stop the workers at once."""

    start: StreamStart
    workers: int
    noise_seed: int | None
    epoch: tuple[int, int] | None
    # Set if the stream carries on from epoch to epoch, so that its tasks have to begin them.
    steps_per_epoch: int | None
    first_number: int
    seed: int
    step: int | None = None  # of the next batch, which is known only if there are no workers

    def __iter__(self) -> Iterator[Task]:
        for turn in itertools.count():
            epoch = self.epoch
            if self.steps_per_epoch:
                number = (self.first_number + turn) // self.steps_per_epoch
                epoch = number, derive_seed(self.seed, "dataset", number)
            noise = None if self.noise_seed is None else _C.random_bits(self.noise_seed, turn)
            start = self.start if turn < max(self.workers, 1) else None
            yield Task(turn, None, self.step, noise, epoch, start=start)


class StreamReader:
    def __init__(
        self, round_: Round, tasks: StreamTasks, start_workers: Callable[[StreamTasks], Results]
    ) -> None:
        self.round = round_
        self.number = round_.start  # of the next batch
        self._tasks = tasks
        self.has_lost_worker = False
        self._samples: list[tuple[int, dict[str, int]]] = []  # the first of each worker
        self._results = start_workers(tasks)

    def read(self, step: int | None) -> tuple[Header, Any] | None:
        """The next batch, or None if the stream has run dry. Workers cannot be told the `step`."""
        self._tasks.step = step
        # It has ended once all its workers in a row have nothing.
        for _ in range(max(self._tasks.workers, 1)):
            _, header, batch = self._results.next()
            if header.size or header.error:
                self.number += 1
                self.has_lost_worker |= bool(self._tasks.workers) and isinstance(
                    header.error, DdpsyncError
                )
                self._samples += [(header.worker, sample) for sample in header.samples or ()]
                return header, batch
        return None

    def close(self) -> None:
        self._results.close()

    def first_samples(self) -> dict[int, list[int]]:
        """A fingerprint of each, by worker."""
        by_worker = collections.defaultdict(list)
        for worker, leaves in self._samples:
            by_worker[worker].append(derive_seed(str(sorted(leaves.items()))))
        return by_worker

    def described(self, samples: int = FIRST_SAMPLES) -> Round:
        """The round with digests of its first samples: of the leaves that vary, or else of all."""
        first = [leaves for _, leaves in self._samples[:samples]]
        series = {path: [each.get(path, 0) for each in first] for path in (first or [{}])[0]}
        varying = {path: values for path, values in series.items() if len(set(values)) > 1}
        digests = {path: derive_seed(*values) for path, values in (varying or series).items()}
        return self.round._replace(samples=len(first), digests=digests)
