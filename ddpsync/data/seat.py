"""One worker's place in a pool. It outlasts the process, and replaces one that dies or hangs.

See Note [Failures] in failures.py.
"""

import collections
import dataclasses
import select
import time
from typing import NamedTuple

from ddpsync.data.tasks import ALL_SAMPLES, NO_SAMPLE, Header, Task, describe_sample
from ddpsync.data.transport import SharedBatch
from ddpsync.data.worker import Setup, Worker
from ddpsync.errors import DdpsyncError

_SECONDS_TO_START = 60  # that a worker gets beyond `timeout`, if samples have clocks of their own
_HINT = "In training on a map-style dataset, max_failures= replaces samples that fail."


class Limits(NamedTuple):
    timeout: float
    budget: int | None  # `prefetch_bytes`
    max_failures: int


@dataclasses.dataclass(slots=True)
class Job:
    """A task that has been issued."""

    ticket: int
    task: Task
    issued: float
    ready: float = 0.0
    result: tuple[Header, SharedBatch | None] | None = None
    is_dropped: bool = False
    # By each `Status.sample` at which a worker has stopped on it, what happened there.
    accidents: dict[int, str] = dataclasses.field(default_factory=dict)

    def finish(self, header: Header, batch: SharedBatch | None = None) -> None:
        if self.accidents:
            candidates = self.task.candidates()
            ours = [(candidates[at], text) for at, text in self.accidents.items() if at >= 0]
            unexplained = (None, next(iter(self.accidents.values())))
            header.failures = (*ours, *header.failures) or (unexplained,)
        self.result = None if self.is_dropped else (header, batch)

    def fail(self, message: str) -> None:
        self.finish(Header(self.task.number, error=DdpsyncError(message.strip())))


class Seat:
    def __init__(self, setup: Setup, number: int, limits: Limits, incoming: "select.poll") -> None:
        """`incoming` watches the connections of all living workers."""
        self._setup, self._number, self._limits, self._incoming = setup, number, limits, incoming
        self.jobs: collections.deque[Job] = collections.deque()  # that the worker still owes
        self.idle_since = time.monotonic()  # counts only while it has no jobs
        self._start_worker()

    def issue(self, job: Job) -> None:
        self.worker.send(job.ticket, job.task)
        self.jobs.append(job)

    def receive(self) -> None:
        if (result := self.worker.receive()) is None:
            self._stop_listening()
            return
        job, (header, location, self.idle_since) = self.jobs.popleft(), result
        job.ready = self.idle_since
        job.finish(header, location and SharedBatch(self._setup.slabs.arena, location))

    def drain(self) -> None:
        """Takes the last results of a worker that has ended."""
        while not self._is_dead and self.worker.connection.poll():
            self.receive()
        self._stop_listening()

    def look_after(self) -> None:
        """For a seat that has jobs. A dead worker is left alone until it is needed."""
        self.worker.flush()
        if self._is_dead:
            self._recover(self.worker.end(patience=1))
        elif self._limits.timeout and self.jobs[0].task.spares:
            self._enforce_timeout()

    def start_pass(self) -> None:
        if self._has_lost_stream:
            self._replace_worker()

    def require_in_time(self, job: Job, waited: float) -> None:
        timeout, status = self._limits.timeout, self.worker.status
        if job.task.spares and (status.since or waited < timeout + _SECONDS_TO_START):
            return
        if waited > timeout:
            raise DdpsyncError(
                f"the Loader timed out after {timeout} seconds on rank {self._setup.fetcher.rank}, "
                f"waiting for {describe_sample(job.task, self._sample_of(job))}. Raise timeout=. "
                f"{_HINT}"
            )

    def _start_worker(self) -> None:
        self.worker = Worker(self._setup, self._number)
        self.descriptor = self.worker.connection.fileno()
        self._is_dead = self._has_lost_stream = False
        self._incoming.register(self.descriptor, select.POLLIN)

    def _stop_listening(self) -> None:
        if not self._is_dead:
            self._is_dead = True
            self._incoming.unregister(self.descriptor)

    def _sample_of(self, job: Job) -> int:
        status = self.worker.status
        return int(status.sample) if status.ticket == job.ticket and status.since else NO_SAMPLE

    def _enforce_timeout(self) -> None:
        status, timeout = self.worker.status, self._limits.timeout
        since = status.since
        samples = len(self.jobs[0].task.indices or ()) if status.sample == ALL_SAMPLES else 1
        if not since or time.monotonic() - since <= timeout * samples:
            return
        self.worker.ask_for_stack()
        self.worker.end(patience=0)
        self.drain()
        if status.since == since:
            self._recover(f"exceeded timeout={timeout}", is_late=True)
        else:  # the sample came just in time after all
            self._replace_worker()

    def _recover(self, cause: str, is_late: bool = False) -> None:
        """Puts the end of the worker down to its first job."""
        job, stack = self.jobs[0], self.worker.stack()
        what = (
            f"worker {self._number} of rank {self._setup.fetcher.rank} {cause} before it had "
            f"loaded {describe_sample(job.task, self._sample_of(job))}"
        )
        if job.is_dropped:
            self._replace_worker()
        elif job.task.indices is not None:
            self._blame(job, what, stack, is_late)
            self._replace_worker()
        else:  # its place in the stream is lost with it, so from now on it counts as dry
            while self.jobs:
                self.jobs.popleft().finish(Header())
            if not self._has_lost_stream:
                job.fail(f"{what}.\n{stack}")
            self._has_lost_stream = True

    def _blame(self, job: Job, what: str, stack: str, is_late: bool) -> None:
        sample, spares = self._sample_of(job), job.task.spares
        if spares is None:
            job.fail(f"{what}. {_HINT}\n{stack}")
            return
        is_second_time = sample in job.accidents
        job.accidents[sample] = f"{stack}{what}\n"
        if sample == ALL_SAMPLES:
            job.task = job.task._replace(spares=spares._replace(one_by_one=True))
        elif sample >= 0 and (is_late or is_second_time):
            job.task = job.task._replace(spares=spares._replace(bad=(*spares.bad, sample)))
        is_past_limit = sum(at >= 0 for at in job.accidents) > self._limits.max_failures
        if is_past_limit or (sample < 0 and is_second_time):
            job.fail(f"{what}, and so did the worker before it.\n{stack}")

    def _replace_worker(self) -> None:
        old, jobs, self.jobs = self.worker, self.jobs, collections.deque()
        self._setup.slabs.arena.reclaim(old.pid)
        self._start_worker()
        old.close()
        for job in jobs:
            if not job.is_dropped and job.result is None:
                self.issue(job)
