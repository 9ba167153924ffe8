"""One pass over a loader: hands out tasks, and counts each batch as the user receives it."""

import abc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddpsync import _C
from ddpsync.core.ranks import Ranks
from ddpsync.core.seeds import derive_seed
from ddpsync.core.trimming import rebuild
from ddpsync.data.fetch import Fetcher, Task
from ddpsync.data.gather import Receipts
from ddpsync.data.planner import Planner
from ddpsync.data.workers import Prefetcher, Workers
from ddpsync.errors import DdpsyncError

# A fresh loader cannot know how long a stream's earlier epochs were, so it starts far beyond them.
_UNKNOWN_EPOCH_STEPS = 2**32


class Pass(abc.ABC):
    """Frameworks stop at `len(loader)`, so all is settled before the last batch is handed over."""

    def __init__(
        self, planner: Planner, ranks: Ranks, worker_count: int, finish: Callable[[Any, int], Any]
    ) -> None:
        self._planner, self._ranks, self._finish = planner, ranks, finish
        self._worker_count = worker_count
        self._schedule, self._settings = planner.schedule, planner.settings
        self.receipts = Receipts()
        self.progress = progress = self._schedule.upcoming()
        self.length, usual_steps = self._agree()
        progress.world_size, progress.batch_size = ranks.size, planner.sampling.batch_size
        self._schedule.begin(progress, usual_steps)
        self._key = derive_seed(
            torch.initial_seed(), self._schedule.seed, "loading", progress.epoch
        )
        self._deliveries: Prefetcher | None = None

    def start(self, workers: Workers, fetcher: Fetcher, device: torch.device | None) -> None:
        if self.progress.done == self.length:
            self._end()
        else:
            key = derive_seed(self._key, self._ranks.rank)
            self._deliveries = workers.start(fetcher, self._tasks(), key, device)

    @abc.abstractmethod
    def _agree(self) -> tuple[int | None, int]:
        """Returns this rank's batches in the epoch, if known, and the usual steps of an epoch."""

    @abc.abstractmethod
    def _tasks(self) -> Iterator[Task]:
        """They must not refer to the pass, or dropping it would not stop the workers at once."""

    @abc.abstractmethod
    def _receive(self, deliveries: Prefetcher) -> tuple[int, int, Any]:
        """Returns the next batch's place, its size and the batch."""

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        progress = self.progress
        if self._deliveries is None:
            raise StopIteration
        place, size, batch = self._receive(self._deliveries)
        batch = self._finish(batch, self._schedule.step_of(progress, progress.done))
        if not self._settings.training:
            self.receipts.add(place, size)
        progress.done += 1
        if progress.done == self.length:
            self._end()
        return batch

    def close(self) -> None:
        """Stops the workers and frees their slabs, unless they are persistent."""
        if self._deliveries:
            self._deliveries.close()
        self._deliveries = None

    def _end(self) -> None:
        self.progress.done = self.progress.total = self.progress.total or self.progress.done
        self.close()


class PlannedPass(Pass):
    def _agree(self) -> tuple[int | None, int]:
        progress = self.progress
        self._deal = self._planner.deal(progress, self._ranks)
        return progress.done + len(self._deal or ()), self._schedule.draws_in(progress.total or 0)

    def _tasks(self) -> Iterator[Task]:
        deal, key, progress, step_of = self._deal, self._key, self.progress, self._schedule.step_of
        assert deal is not None
        return (
            Task(
                deal.indices(turn),
                step_of(progress, progress.done_at_start + turn),
                _C.random_bits(key, deal.place(turn) % 2**64),
            )
            for turn in range(len(deal))
        )

    def _receive(self, deliveries: Prefetcher) -> tuple[int, int, Any]:
        size, batch = deliveries.next()
        if size == 0 or self._deal is None:
            raise DdpsyncError(
                "the dataset or collate_fn raised StopIteration, which would cut the epoch short."
            )
        return self._deal.place(self.progress.done - self.progress.done_at_start), size, batch


def stream_length(planner: Planner) -> int | None:
    return planner.settings.steps_per_epoch or planner.sampling.declared_batches()


class StreamPass(Pass):
    """Over an IterableDataset. Training ends when any rank runs dry, and padding when all have."""

    _filler: tuple[int, Any] = (0, None)

    def _agree(self) -> tuple[int | None, int]:
        progress = self.progress
        lengths = self._planner.agree(progress, self._ranks, self._propose_length)
        known = [length for length in lengths if length is not None]
        progress.stream_workers = self._worker_count
        if not progress.is_finished:
            progress.total = self._settings.steps_per_epoch
        return progress.total, self._schedule.draws_in(
            max(known)
        ) if known else _UNKNOWN_EPOCH_STEPS

    def _propose_length(self) -> int | None:
        progress = self.progress
        then = (progress.world_size, progress.stream_workers, progress.batch_size)
        now = (self._ranks.size, self._worker_count, self._planner.sampling.batch_size)
        if progress.done and not progress.is_finished and then != now:
            raise DdpsyncError(
                "an IterableDataset resumes by reading its epoch again, which takes the same "
                f"(ranks, num_workers, batch_size): the state has {then} and this job {now}. "
                f"Match them, or start the next epoch with set_epoch({progress.epoch + 1})."
            )
        return stream_length(self._planner)

    def _tasks(self) -> Iterator[Task]:
        progress, step_of, workers = self.progress, self._schedule.step_of, self._worker_count
        key = derive_seed(self._key, "stream", self._ranks.rank)
        return (
            Task(
                indices=None,
                step=None if workers else step_of(progress, turn),
                key=_C.random_bits(key, turn),
                starts_epoch=progress.epoch if turn < max(workers, 1) else None,
            )
            for turn in itertools.count()
        )

    def _receive(self, deliveries: Prefetcher) -> tuple[int, int, Any]:
        ranks, progress, settings = self._ranks, self.progress, self._settings
        for _ in range(progress.done if progress.done == progress.done_at_start else 0):
            deliveries.next()  # these came before the resume
        size, batch = deliveries.next()
        if settings.training or settings.pad or progress.done == 0:
            dry = ranks.count(size == 0)
            has_ended = dry > 0 if settings.training else dry == ranks.size
            if dry and not has_ended and progress.done == 0:
                self._filler = self._borrow(size, batch, deliveries.device)
        else:
            has_ended = size == 0
        if has_ended and progress.done == 0:
            raise DdpsyncError(
                f"epoch {progress.epoch} is empty: the IterableDataset gives no batch to {dry} of "
                f"{ranks.size} ranks. Give each rank a shard."
            )
        if has_ended:
            progress.total = None
            self._end()
            raise StopIteration
        if size == 0:
            return -1, *self._filler
        if settings.pad:
            self._filler = size, batch
        return progress.done * ranks.size + ranks.rank, size, batch

    def _borrow(self, size: int, batch: Any, device: torch.device | None) -> tuple[int, Any]:
        """Another rank's batch, for a rank with none: DDP's first forward communicates."""
        offers = self._ranks.exchange(lambda: (size, rebuild(batch, torch.device("cpu"))))
        size, batch = max(offers, key=lambda offer: offer[0])
        return size, rebuild(batch, device)
