"""One pass over a loader: hands out tickets, and counts each batch as the user receives it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddpsync import _C
from ddpsync.core.ranks import Ranks
from ddpsync.core.streams import derive_key
from ddpsync.data.fetch import Ticket
from ddpsync.data.gather import Receipts
from ddpsync.data.schedule import Schedule
from ddpsync.data.workers import Deliveries, Workers
from ddpsync.errors import DdpsyncError


class Pass:
    """Frameworks stop at `len(loader)`, so all is settled before the last batch is handed over."""

    def __init__(
        self,
        schedule: Schedule,
        ranks: Ranks,
        get_workers: Callable[[], Workers],
        finish: Callable[[Any, int], Any],
    ) -> None:
        self._schedule, self._ranks, self._finish = schedule, ranks, finish
        self.progress, self._deal = schedule.begin(ranks)
        self.receipts = Receipts()
        self._done_at_start = self.progress.done
        self._key = derive_key(torch.initial_seed(), schedule.seed, "loading", self.progress.epoch)
        # This rank's batches in the epoch, if that is known.
        self.length = (
            self.progress.total if self._deal is None else self.progress.done + len(self._deal)
        )
        self._last_of_stream: tuple[int, Any] = (0, None)
        self._deliveries: Deliveries | None = None
        if self.progress.done == self.length:
            self._end()
            return
        tickets = self._stream_tickets() if self._deal is None else self._planned_tickets()
        self._deliveries = get_workers().start(tickets, derive_key(self._key, ranks.rank))
        if self._deal is None:
            for _ in range(self.progress.done):
                self._deliveries.next()

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if self._deliveries is None:
            raise StopIteration
        progress = self.progress
        size, batch = self._deliveries.next()
        if self._deal is None:
            place, size, batch = self._agree_on_stream(size, batch)
        elif size == 0:
            raise DdpsyncError(
                "the dataset or collate_fn raised StopIteration, which would cut the epoch short."
            )
        else:
            place = self._deal.place(progress.done - self._done_at_start)
        batch = self._finish(batch, self._schedule.step_of(progress, progress.done))
        if not self._schedule.training:
            self.receipts.add(place, size)
        progress.done += 1
        if progress.done == self.length:
            self._end()
        return batch

    def close(self) -> None:
        """Stops the workers, unless they are persistent."""
        if self._deliveries:
            self._deliveries.close()
        self._deliveries, self._last_of_stream = None, (0, None)

    def _end(self) -> None:
        self.progress.done = self.progress.total = self.progress.total or self.progress.done
        self.close()

    def _planned_tickets(self) -> Iterator[Ticket]:
        # These generators hold no reference to the pass, so dropping it stops the workers at once.
        deal, key, progress, first = self._deal, self._key, self.progress, self._done_at_start
        step_of = self._schedule.step_of
        assert deal is not None
        return (
            Ticket(
                deal.indices(turn),
                step_of(progress, first + turn),
                _C.random_bits(key, deal.place(turn) % 2**64),
            )
            for turn in range(len(deal))
        )

    def _stream_tickets(self) -> Iterator[Ticket]:
        progress, step_of, workers = (
            self.progress,
            self._schedule.step_of,
            self._schedule.num_workers,
        )
        key = derive_key(self._key, "stream", self._ranks.rank)
        return (
            Ticket(
                indices=None,
                step=None if workers else step_of(progress, turn),
                key=_C.random_bits(key, turn),
                starts_epoch=progress.epoch if turn < max(workers, 1) else None,
            )
            for turn in itertools.count()
        )

    def _agree_on_stream(self, size: int, batch: Any) -> tuple[int, int, Any]:
        """Training ends when any rank runs dry. Padded evaluation goes on until all have."""
        schedule, ranks, progress = self._schedule, self._ranks, self.progress
        place = progress.done * ranks.size + ranks.rank
        if schedule.training:
            has_ended = ranks.count(size == 0) > 0
        else:
            has_ended = ranks.count(size > 0) == 0 if schedule.pad else size == 0
        if progress.done == 0 and (
            has_ended if schedule.training else schedule.pad and ranks.count(size == 0)
        ):
            raise DdpsyncError(
                f"epoch {progress.epoch} is empty: the IterableDataset gives some rank no batch "
                f"(rank {ranks.global_rank} has {'one' if size else 'none'}). Give each rank a "
                "shard."
            )
        if has_ended:
            progress.total = None
            self._end()
            raise StopIteration
        if size == 0:
            return -1, *self._last_of_stream
        if schedule.pad:
            self._last_of_stream = size, batch
        return place, size, batch
