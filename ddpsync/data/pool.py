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
_SECONDS_TO_START = 60  # that a worker gets beyond `timeout`, if samples have clocks of their own


class Limits(NamedTuple):
    timeout: float
    budget: int | None  # `prefetch_bytes`
    max_failures: int


@dataclasses.dataclass(slots=True)
class _Job:
    ticket: int
    task: Task
    issued: float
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
    def __init__(self, setup: Setup, context: Any, depth: Depth, limits: Limits) -> None:
        self._setup, self._context, self._depth, self._limits = setup, context, depth, limits
        self._arena, self._process = setup.slabs.arena, os.getpid()
        self._sources: collections.deque[Iterator[Task]] = collections.deque()
        self._jobs: collections.deque[_Job] = collections.deque()  # not yet handed over
        self._tickets = self._first_ticket = self._handed_over = self._budget = 0
        self._idle, self._returned_at = 0.0, time.monotonic()
        self._seats: list[_Seat] = []
        self._incoming = select.poll()
        self._seats_by_descriptor: dict[int, _Seat] = {}
        # It also runs at exit, before multiprocessing would wait for the workers, and never in one.
        self.stop = Finalize(self, _stop, (self._seats, self._arena), exitpriority=10)
        for number in range(setup.workers):
            self._seats.append(_Seat(Worker(setup, number, context), time.monotonic()))
            self._listen_to(self._seats[-1])

    def start(self, tasks: Iterable[Task]) -> None:
        self.abandon()
        for seat in self._seats:
            if seat.has_lost_stream:
                self._recover(seat, None)
        self._handed_over = 0
        self._set_budget()
        self.extend(tasks)

    def extend(self, tasks: Iterable[Task]) -> None:
        self._sources.append(iter(tasks))
        self._issue()

    def abandon(self) -> None:
        """Drops all tasks. The nearest still run, or a worker's state would depend on timing."""
        if self._jobs and os.getpid() == self._process:  # a forked child may drop its copy
            for seat in self._seats:
                status = seat.worker.status
                status.skip_from = self._jobs[0].ticket + self._depth.least
                status.skip_to, status.needed = self._tickets, self._tickets - 1
        for job in self._jobs:
            job.result = None
        self._sources.clear()
        self._jobs.clear()
        self._first_ticket = self._tickets

    @property
    def is_ready(self) -> bool:
        """Whether the next result had arrived when the last was taken."""
        return bool(self._jobs and self._jobs[0].result)

    def next(self) -> tuple[Header, SharedBatch | None]:
        called_at, job = time.monotonic(), self._jobs[0]
        self._depth.steps.append(called_at - self._returned_at)
        self._collect(0)
        if job.result is None:
            self._wait(job, called_at)
        assert job.result is not None
        self._jobs.popleft()
        self._arena.sweep()
        self._issue()
        self._handed_over += not job.task.is_probe
        self._returned_at = time.monotonic()
        if self._handed_over == len(self._seats):
            self._depth.watch_from(self._returned_at, self._idle_until(self._returned_at))
        return job.result

    # Looking ahead

    def _set_budget(self) -> None:
        depth, budget = self._depth, self._limits.budget
        if budget is None:
            budget = default_budget(self._arena.size) if depth.most > depth.least else 2**62
        self._budget = budget
        self._arena.set_budget(budget)

    def _issue(self) -> None:
        depth, largest = self._depth, self._arena.largest_batch
        # The budget also holds the batch of the step, and the one before it for a moment.
        affordable = self._budget // largest - 2 if largest else 0
        window = max(min(depth.batches, affordable), depth.least)
        while self._sources and len(self._jobs) < window:
            if (task := next(self._sources[0], None)) is None:
                self._sources.popleft()
                continue
            job, seat = _Job(self._tickets, task, time.monotonic()), self._seat_of(task)
            seat.worker.send(job.ticket, task)
            self._tickets += 1
            self._idle += 0 if seat.jobs else job.issued - seat.idle_since
            self._jobs.append(job)
            seat.jobs.append(job)

    def _wait(self, job: _Job, began: float) -> None:
        seat, depth = self._seat_of(job.task), self._depth
        is_cold = self._handed_over < len(self._seats)  # no depth helps a worker's first batch
        while job.result is None:
            seat.worker.status.needed = job.ticket
            self._collect(_MILLISECONDS_BETWEEN_CHECKS)
            now, before = time.monotonic(), depth.batches
            if not is_cold:
                report = depth.waiting if job.result is None else depth.waited
                report(now, self._idle_until(now), now - began, now - job.issued)
            if depth.batches > before:
                self._set_budget()
            self._issue()
            if self._limits.timeout and job.result is None:
                self._require_in_time(job, seat, now - began)

    def _idle_until(self, now: float) -> float:
        return self._idle + sum(now - seat.idle_since for seat in self._seats if not seat.jobs)

    def _seat_of(self, task: Task) -> _Seat:
        return self._seats[task.number % len(self._seats)]

    # Results

    def _listen_to(self, seat: _Seat) -> None:
        self._seats_by_descriptor[seat.worker.connection.fileno()] = seat
        self._incoming.register(seat.worker.connection, select.POLLIN)

    def _collect(self, milliseconds: int) -> None:
        while events := self._incoming.poll(milliseconds):
            milliseconds = 0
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
        if job.ticket >= self._first_ticket:
            self._depth.loads.append(header.seconds)
            self._finish(job, header, batch)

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
                f"waiting for {describe_sample(job.task, sample)}. Raise timeout=, or pass "
                "max_failures= to have such samples replaced."
            )

    def _enforce_timeout(self, seat: _Seat) -> None:
        worker, timeout = seat.worker, self._limits.timeout
        since = worker.status.since
        if not since or time.monotonic() - since <= timeout:
            return
        worker.ask_for_stack()
        worker.end(patience=0)
        while not seat.is_dead and worker.connection.poll():
            self._receive(seat)
        self._stop_listening(seat)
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
        seat.worker = Worker(self._setup, number, self._context)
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
            self._fail(job, f"{what}. In training, max_failures= replaces such samples.\n{stack}")
            return
        job.accidents[sample] = f"{stack}{what}\n"
        if sample == ALL_SAMPLES:
            job.task = job.task._replace(spares=spares._replace(one_by_one=True))
        elif sample >= 0 and (is_late or is_second_time):
            job.task = job.task._replace(spares=spares._replace(bad=(*spares.bad, sample)))
        is_hopeless = sum(at >= 0 for at in job.accidents) > self._limits.max_failures
        if is_hopeless or (sample == NO_SAMPLE and is_second_time):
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
