"""A rank's workers. They take fixed turns, and their results come back in the tasks' order.

It stands in for torch's `DataLoader`, which can neither change its depth nor outlive a worker.
"""

import collections
import os
import select
import time
from collections.abc import Iterable, Iterator
from multiprocessing.util import Finalize

from ddpsync import _C
from ddpsync.data.depth import Depth
from ddpsync.data.memory import default_budget
from ddpsync.data.seat import Job, Limits, Seat
from ddpsync.data.tasks import Header, Task
from ddpsync.data.transport import SharedBatch
from ddpsync.data.worker import SECONDS_TO_END, Setup
from ddpsync.errors import DdpsyncError

_MILLISECONDS_BETWEEN_CHECKS = 20
_MOST_DESCRIPTORS = 256  # that a worker keeps open for the tensors of its waiting batches


class Pool:
    def __init__(self, setup: Setup, depth: Depth, limits: Limits) -> None:
        self._depth, self._limits = depth, limits
        self.latest_task: Task | None = None  # that has been issued
        # An exception from a signal handler may leave the bookkeeping half done.
        self._is_consistent = True
        self._arena, self._process = setup.slabs.arena, os.getpid()
        self._sources: collections.deque[Iterator[Task]] = collections.deque()
        self._jobs: collections.deque[Job] = collections.deque()  # not yet handed over
        self._tickets = self._first_batches = 0
        self._budget = self._budgeted_depth = 0
        self._bytes_outside, self._descriptors = 0, 1  # the most that a batch has needed
        self._idle, self._returned_at = 0.0, time.monotonic()
        self._seats: list[Seat] = []
        self._incoming = select.poll()
        # It also runs at exit, before multiprocessing would wait for the workers, and never in one.
        self.stop = Finalize(self, _stop, (self._seats, self._arena), exitpriority=10)
        for number in range(setup.workers):
            self._seats.append(Seat(setup, number, limits, self._incoming))

    @property
    def is_usable(self) -> bool:
        """A forked child must leave its copy of a pool alone."""
        return self._is_consistent and os.getpid() == self._process

    def start(self, tasks: Iterable[Task]) -> None:
        self.abandon()
        for seat in self._seats:
            seat.start_pass()
        self._first_batches = 0
        self._set_budget()
        self.extend(tasks)

    def extend(self, tasks: Iterable[Task]) -> None:
        self._is_consistent = False
        self._sources.append(iter(tasks))
        self._issue()
        self._is_consistent = True

    def abandon(self) -> None:
        """Drops all tasks. The nearest still run, or a worker's state would depend on timing."""
        for seat in self._seats if self._jobs and self.is_usable else ():
            seat.worker.status.skipped = self._jobs[0].ticket + self._depth.least
            seat.worker.status.dropped = self._tickets
        for job in self._jobs:
            job.result, job.is_dropped = None, True
        self._sources.clear()
        self._jobs.clear()

    @property
    def is_ready(self) -> bool:
        """Whether the next result had arrived when the last was taken."""
        return bool(self._jobs and self._jobs[0].result)

    def next(self) -> tuple[Task, Header, SharedBatch | None]:
        if not self.is_usable:
            raise DdpsyncError(
                "this iterator was interrupted inside next(), or belongs to another process. Start "
                "a new pass. To go on in mid-epoch, first load the loader's own state_dict()."
            )
        called_at, job, self._is_consistent = time.monotonic(), self._jobs[0], False
        self._depth.steps.append(called_at - self._returned_at)
        self._collect()
        while job.result is None:
            self._wait(job, called_at)
        self._jobs.popleft()
        self._arena.sweep()
        self._learn_from(job, *job.result, called_at)
        self._issue()
        self._is_consistent = True
        return job.task, *job.result

    @property
    def _is_warm(self) -> bool:
        """No depth would have brought a worker's first batch any sooner."""
        return self._first_batches == len(self._seats)

    def _learn_from(
        self, job: Job, header: Header, batch: SharedBatch | None, called_at: float
    ) -> None:
        depth, now = self._depth, time.monotonic()
        self._returned_at = now
        depth.loads.append(header.seconds + header.seconds_storing)
        if batch and (sizes := batch.shared_storages):
            self._bytes_outside = max(self._bytes_outside, sum(sizes))
            self._descriptors = max(self._descriptors, len(sizes))
        if self._is_warm:
            depth.received(
                now, self._idle_until(now), called_at, job.issued, job.ready, header.seconds
            )
        elif not job.task.is_probe:
            self._first_batches += 1
            depth.watch_from(now, self._idle_until(now))

    def _set_budget(self) -> None:
        depth, budget = self._depth, self._limits.budget
        if budget is None:
            budget = default_budget(self._arena.size) if depth.most > depth.least else 2**62
        self._budget, self._budgeted_depth = budget, depth.batches
        self._arena.set_budget(budget)

    def _issue(self) -> None:
        depth, largest = self._depth, self._arena.largest_batch
        if depth.batches != self._budgeted_depth:  # less may be free by now
            self._set_budget()
        # The budget also holds the batch of the step, and the one before it for a moment.
        affordable = self._budget // (largest + self._bytes_outside) - 2 if largest else 0
        affordable = min(affordable, _MOST_DESCRIPTORS * len(self._seats) // self._descriptors)
        window = max(min(depth.batches, affordable), depth.least)
        while self._sources and len(self._jobs) < window:
            if (task := next(self._sources[0], None)) is None:
                self._sources.popleft()
                continue
            job, seat = Job(self._tickets, task, time.monotonic()), self._seat_of(task)
            self._tickets, self.latest_task = self._tickets + 1, task
            self._idle += 0 if seat.jobs else job.issued - seat.idle_since
            self._jobs.append(job)
            seat.issue(job)

    def _wait(self, job: Job, called_at: float) -> None:
        seat = self._seat_of(job.task)
        seat.worker.status.needed = job.ticket
        self._is_consistent = True
        self._incoming.poll(_MILLISECONDS_BETWEEN_CHECKS)
        if self._limits.timeout and not self._incoming.poll(0):
            seat.require_in_time(job, time.monotonic() - called_at)
        self._is_consistent = False
        if seat.worker.has_ended:  # a child that it has forked may keep its connection open
            seat.drain()
        self._collect()
        if job.result is None:
            if self._is_warm and seat.worker.status.since:  # it is loading, and not storing
                now = time.monotonic()
                self._depth.waiting(now, self._idle_until(now), called_at, job.issued)
            self._issue()

    def _idle_until(self, now: float) -> float:
        # At an epoch's end, no depth would occupy them.
        seats = self._seats if self._sources else []
        return self._idle + sum(now - seat.idle_since for seat in seats if not seat.jobs)

    def _seat_of(self, task: Task) -> Seat:
        return self._seats[task.number % len(self._seats)]

    def _collect(self) -> None:
        while events := dict(self._incoming.poll(0)):
            for seat in self._seats:
                if seat.descriptor in events:
                    seat.receive()
        for seat in self._seats:
            if seat.jobs:
                seat.look_after()


def _stop(seats: list[Seat], arena: _C.Arena) -> None:
    for seat in seats:
        seat.worker.ask_to_stop()
    deadline = time.monotonic() + SECONDS_TO_END
    for seat in seats:
        seat.worker.end(max(deadline - time.monotonic(), 0))
        seat.worker.close()
        seat.jobs.clear()
        arena.reclaim(seat.worker.pid)
