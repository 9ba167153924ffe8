"""Samples that fail under `max_failures=`: what may replace them, and their record.

Note [Failures]
Each task carries spare indices, which the seed picks from this rank's own share of the epoch. So a
worker replaces a sample without asking, and in the same way on every run. A batch sampler may
have put its samples together for a reason, such as their length. There another sample of the same
batch is loaded once more, and a batch with no good sample gives way to a whole spare batch.

A worker that dies or exceeds `timeout` is replaced, and its task is issued again with the sample
marked as bad. The kernel may kill a worker for another's fault, so a death gets a second try.
"""

import itertools
import logging
from typing import Any, NamedTuple

from ddpsync import _C
from ddpsync.data.plan import Plan
from ddpsync.data.tasks import Header, Spares
from ddpsync.errors import DdpsyncError

TASKS_SHARING_SPARES = 128
_SPARE_INDICES, _FEWEST_SPARE_BATCHES = 64, 4


class Failure(NamedTuple):
    """An entry of `Loader.failures`.

    Attributes:
        index: The sample, or `None` if no single sample was the cause.
        batch: The number of its batch in this rank's epoch.
        traceback: Where and why it has failed.
    """

    index: Any
    batch: int
    traceback: str


def choose_spares(plan: Plan, rank: int, seed: int, keeps_batches: bool) -> Spares:
    batches, ranks = plan.batches, plan.world_size
    # Another rank's bad sample must not count here too, so theirs serve only if we have too few.
    turns = range(rank, len(batches), ranks)
    turns = turns if len(turns) >= _FEWEST_SPARE_BATCHES else range(len(batches))
    indices: list[Any] = []
    ends: list[int] = []
    draws = (divmod(_C.random_bits(seed, each), len(turns)) for each in itertools.count())
    while len(indices) < _SPARE_INDICES or len(ends) < _FEWEST_SPARE_BATCHES:
        choice, turn = next(draws)
        begin, end = batches.begin(turns[turn]), batches.begin(turns[turn] + 1)
        if begin == end:  # a rank's batch in the last step may be all filler
            continue
        if not keeps_batches:
            begin += choice % (end - begin)
        indices += batches.keys(begin, end if keeps_batches else begin + 1)
        ends.append(len(indices))
    return Spares(indices, ends if keeps_batches else None)


class FailureLog:
    """The failures of one rank in one epoch. A sample counts once, however often it fails."""

    def __init__(self, epoch: int = -1) -> None:
        self.epoch = epoch
        self.entries: dict[str, Failure] = {}

    def add(self, header: Header, limit: int, rank: int) -> None:
        """Past the limit, it makes the header an error."""
        for index, traceback in header.failures:
            name = f"batch {header.number}" if index is None else f"sample {index!r}"
            self.entries[name] = Failure(index, header.number, traceback)
            logging.getLogger("ddpsync").warning(
                "ddpsync: %s has failed on rank %d in epoch %d (%d of max_failures=%d).\n%s",
                *(name, rank, self.epoch, len(self.entries), limit, traceback.rstrip()),
            )
        if len(self.entries) > limit:
            listed = "".join(
                f"\n  {name} {failure.traceback.strip().splitlines()[-1]}"
                for name, failure in self.entries.items()
            )
            header.error = DdpsyncError(
                f"rank {rank} has had {len(self.entries)} failures in epoch {self.epoch}, and "
                f"max_failures is {limit}. Mend their causes, or raise the limit. "
                f"loader.failures has their tracebacks.{listed}"
            )
