"""A rank's workers. They take fixed turns, and their results come back in the tasks' order.

It stands in for torch's `DataLoader`, which can neither change its depth nor outlive a worker.
"""

import collections
import dataclasses
import os
import select
import time
from collections.abc import Iterable, Iterator
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from ddpsync.data.depth import Depth
from ddpsync.data.memory import default_budget
from ddpsync.data.tasks import ALL_SAMPLES, NO_SAMPLE, Header, Task, describe_sample
from ddpsync.data.transport import SharedBatch
from ddpsync.data.worker import SECONDS_TO_END, Setup, Worker
from ddpsync.errors import DdpsyncError

_MILLISECONDS_BETWEEN_CHECKS = 20
_MOST_DESCRIPTORS = 256  # that a worker keeps open for the tensors of its waiting batches
_SECONDS_TO_START = 60  # that a worker gets beyond `timeout`, if samples have clocks of their own
_HINT = "In training on a map-style dataset, max_failures= replaces samples that fail."


class Limits(NamedTuple):
    timeout: float
    budget: int | None  # `prefetch_bytes`
    max_failures: int


@dataclasses.dataclass(slots=True)
class _Job:
    ticket: int
    task: Task
    issued: float
    ready: float = 0.0
    result: tuple[Header, SharedBatch | None] | None = None
    # By each place at which a worker has stopped on it, what happened there.
    accidents: dict[int, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class _Seat:
    """One worker's turn, which outlasts the process."""

    worker: Worker
    idle_since: float  # counts only while it has no jobs
    jobs: collections.deque[_Job] = dataclasses.field(default_factory=collections.deque)
    is_dead: bool = False
    has_lost_stream: bool = False


class Pool:
    def __init__(self, setup: Setup, depth: Depth, limits: Limits) -> None:
        self._setup, self._depth, self._limits = setup, depth, limits
        self.latest_task: Task | None = None  # that has been issued
        # An exception from a signal handler may leave the bookkeeping half done.
        self._is_consistent = True
        self._arena, self._process = setup.slabs.arena, os.getpid()
        self._sources: collections.deque[Iterator[Task]] = collections.deque()
        self._jobs: collections.deque[_Job] = collections.deque()  # not yet handed over
        self._tickets = self._first_ticket = self._first_batches = 0
        self._budget = self._budgeted_depth = 0
        self._bytes_outside, self._descriptors = 0, 1  # the most that a batch has needed
        self._idle, self._returned_at = 0.0, time.monotonic()
        self._seats: list[_Seat] = []
        self._incoming = select.poll()
        self._seats_by_descriptor: dict[int, _Seat] = {}
        # It also runs at exit, before multiprocessing would wait for the workers, and never in one.
        self.stop = Finalize(self, _stop, (self._seats, self._arena), exitpriority=10)
        for number in range(setup.workers):
            self._seats.append(_Seat(Worker(setup, number), time.monotonic()))
            self._listen_to(self._seats[-1])

    @property
    def is_usable(self) -> bool:
        """A forked child must leave its copy of a pool alone."""
        return self._is_consistent and os.getpid() == self._process

    def start(self, tasks: Iterable[Task]) -> None:
        self.abandon()
        for seat in self._seats:
            if seat.has_lost_stream:
                self._recover(seat, None)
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
            job.result = None
        self._sources.clear()
        self._jobs.clear()
        self._first_ticket = self._tickets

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
        now = self._returned_at = time.monotonic()
        if self._is_warm:
            self._depth.received(now, self._idle_until(now), called_at, job.issued, job.ready)
        elif not job.task.is_probe:
            self._first_batches += 1
            self._depth.watch_from(now, self._idle_until(now))
        self._issue()
        self._is_consistent = True
        return job.task, *job.result

    # Looking ahead

    @property
    def _is_warm(self) -> bool:
        """No depth would have brought a worker's first batch any sooner."""
        return self._first_batches == len(self._seats)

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
            job, seat = _Job(self._tickets, task, time.monotonic()), self._seat_of(task)
            seat.worker.send(job.ticket, task)
            self._tickets, self.latest_task = self._tickets + 1, task
            self._idle += 0 if seat.jobs else job.issued - seat.idle_since
            self._jobs.append(job)
            seat.jobs.append(job)

    def _wait(self, job: _Job, called_at: float) -> None:
        seat = self._seat_of(job.task)
        seat.worker.status.needed = job.ticket
        self._is_consistent = True
        self._incoming.poll(_MILLISECONDS_BETWEEN_CHECKS)
        if self._limits.timeout and not self._incoming.poll(0):
            self._require_in_time(job, seat, time.monotonic() - called_at)
        self._is_consistent = False
        if seat.worker.has_ended:  # a child that it has forked may keep its connection open
            self._drain(seat)
        self._collect()
        if job.result is None:
            if self._is_warm:
                now = time.monotonic()
                self._depth.waiting(now, self._idle_until(now), called_at, job.issued)
            self._issue()

    def _idle_until(self, now: float) -> float:
        seats = (
            self._seats if self._sources else []
        )  # at an epoch's end, no depth would occupy them
        return self._idle + sum(now - seat.idle_since for seat in seats if not seat.jobs)

    def _seat_of(self, task: Task) -> _Seat:
        return self._seats[task.number % len(self._seats)]

    # Results

    def _listen_to(self, seat: _Seat) -> None:
        self._seats_by_descriptor[seat.worker.connection.fileno()] = seat
        self._incoming.register(seat.worker.connection, select.POLLIN)

    def _collect(self) -> None:
        while events := self._incoming.poll(0):
            for descriptor, _ in events:
                self._receive(self._seats_by_descriptor[descriptor])
        for seat in self._seats:
            if not seat.jobs:
                continue
            seat.worker.flush()
            if seat.is_dead:
                self._recover(seat, seat.worker.end(patience=1))
            elif self._limits.timeout and seat.jobs[0].task.spares:
                self._enforce_timeout(seat)

    def _receive(self, seat: _Seat) -> None:
        if (result := seat.worker.receive()) is None:
            self._stop_listening(seat)
            return
        job, (header, location, seat.idle_since) = seat.jobs.popleft(), result
        batch = location and SharedBatch(self._arena, location)
        if location and (sizes := location.shared_storages):
            self._bytes_outside = max(self._bytes_outside, sum(sizes))
            self._descriptors = max(self._descriptors, len(sizes))
        if job.ticket >= self._first_ticket:
            self._depth.loads.append(header.seconds)
            job.ready = seat.idle_since
            self._finish(job, header, batch)

    def _drain(self, seat: _Seat) -> None:
        """Takes the last results of a worker that has ended."""
        while not seat.is_dead and seat.worker.connection.poll():
            self._receive(seat)
        self._stop_listening(seat)

    def _stop_listening(self, seat: _Seat) -> None:
        if not seat.is_dead:
            seat.is_dead = True
            self._incoming.unregister(seat.worker.connection)

    def _finish(self, job: _Job, header: Header, batch: SharedBatch | None) -> None:
        if job.accidents:
            candidates = job.task.candidates()
            ours = [(candidates[at], text) for at, text in job.accidents.items() if at >= 0]
            unexplained = (None, next(iter(job.accidents.values())))
            header.failures = (*ours, *header.failures) or (unexplained,)
        job.result = header, batch

    # Workers that die or hang. See Note [Failures] in failures.py.

    def _require_in_time(self, job: _Job, seat: _Seat, waited: float) -> None:
        timeout, status = self._limits.timeout, seat.worker.status
        if job.task.spares and (status.since or waited < timeout + _SECONDS_TO_START):
            return
        if waited > timeout:
            sample = status.sample if status.ticket == job.ticket and status.since else NO_SAMPLE
            raise DdpsyncError(
                f"the Loader timed out after {timeout} seconds on rank {self._setup.fetcher.rank}, "
                f"waiting for {describe_sample(job.task, sample)}. Raise timeout=. {_HINT}"
            )

    def _enforce_timeout(self, seat: _Seat) -> None:
        worker, timeout = seat.worker, self._limits.timeout
        since = worker.status.since
        samples = len(seat.jobs[0].task.indices or ()) if worker.status.sample == ALL_SAMPLES else 1
        if not since or time.monotonic() - since <= timeout * samples:
            return
        worker.ask_for_stack()
        worker.end(patience=0)
        self._drain(seat)
        has_moved_on = worker.status.since != since
        self._recover(seat, None if has_moved_on else f"exceeded timeout={timeout}", is_late=True)

    def _recover(self, seat: _Seat, cause: str | None, is_late: bool = False) -> None:
        """Puts the end of a worker down to its first job, and gives the jobs to a new worker."""
        old, number = seat.worker, self._seats.index(seat)
        if cause and seat.jobs and (job := seat.jobs[0]).ticket >= self._first_ticket:
            is_on_job = old.status.ticket == job.ticket and old.status.since
            sample = old.status.sample if is_on_job else NO_SAMPLE
            what = (
                f"worker {number} of rank {self._setup.fetcher.rank} {cause} before it had loaded "
                f"{describe_sample(job.task, sample)}"
            )
            if job.task.indices is None:  # what it had read of its stream is lost with it
                for each in seat.jobs:
                    self._finish(each, Header(each.task.number), None)
                if not seat.has_lost_stream:
                    self._fail(job, f"{what}.\n{old.stack()}")
                seat.jobs, seat.has_lost_stream = collections.deque(), True
                return
            self._blame(job, sample, what, old.stack(), is_late)
        self._arena.reclaim(old.pid)
        seat.worker = Worker(self._setup, number)
        seat.is_dead = seat.has_lost_stream = False
        old.close()
        self._listen_to(seat)
        seat.jobs = collections.deque(
            job for job in seat.jobs if job.ticket >= self._first_ticket and job.result is None
        )
        for job in seat.jobs:
            seat.worker.send(job.ticket, job.task)

    def _blame(self, job: _Job, sample: int, what: str, stack: str, is_late: bool) -> None:
        spares, is_second_time = job.task.spares, sample in job.accidents
        if spares is None:
            self._fail(job, f"{what}. {_HINT}\n{stack}")
            return
        job.accidents[sample] = f"{stack}{what}\n"
        if sample == ALL_SAMPLES:
            job.task = job.task._replace(spares=spares._replace(one_by_one=True))
        elif sample >= 0 and (is_late or is_second_time):
            job.task = job.task._replace(spares=spares._replace(bad=(*spares.bad, sample)))
        is_hopeless = sum(at >= 0 for at in job.accidents) > self._limits.max_failures
        if is_hopeless or (sample < 0 and is_second_time):
            self._fail(job, f"{what}, and so did the worker before it.\n{stack}")

    def _fail(self, job: _Job, message: str) -> None:
        self._finish(job, Header(job.task.number, error=DdpsyncError(message.strip())), None)


def _stop(seats: list[_Seat], arena: Any) -> None:
    for seat in seats:
        seat.worker.ask_to_stop()
    deadline = time.monotonic() + SECONDS_TO_END
    for seat in seats:
        seat.worker.end(max(deadline - time.monotonic(), 0))
        seat.worker.close()
        seat.jobs.clear()
        arena.reclaim(seat.worker.pid)
