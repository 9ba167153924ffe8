"""One reading of this rank's stream, from its beginning, through all its workers."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from ddpsync.core.seeds import derive_seed
from ddpsync.data.data_check import FIRST_SAMPLES
from ddpsync.data.fetch import Header, Task
from ddpsync.data.position import Round
from ddpsync.data.workers import Prefetcher


class StreamReader:
    def __init__(
        self,
        round_: Round,
        workers: int,
        task_for: Callable[[int], Task],
        start_workers: Callable[[Iterator[Task]], Prefetcher],
    ) -> None:
        self.round = round_
        self.number = round_.start  # of the next batch
        self._workers = max(workers, 1)
        self._step: list[int | None] = [None]  # the tasks must not keep the reader alive
        self._samples: list[tuple[int, dict[str, int]]] = []  # the first of each worker
        self._prefetcher = start_workers(_tasks(task_for, self._step))

    def read(self, step: int | None) -> tuple[Header, Any] | None:
        """The next batch, or None if the stream has run dry. Workers cannot be told the `step`."""
        self._step[0] = step
        for _ in range(self._workers):  # it has ended once all its workers in a row have nothing
            header, batch = self._prefetcher.next()
            if header.size or header.error:
                self.number += 1
                self._samples += [(header.worker, sample) for sample in header.samples or ()]
                return header, batch
        return None

    def close(self) -> None:
        self._prefetcher.close()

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


def _tasks(task_for: Callable[[int], Task], step: list[int | None]) -> Iterator[Task]:
    turn = 0
    while True:
        yield task_for(turn)._replace(step=step[0])
        turn += 1
