"""One worker process: what runs in it, and the handle by which the training process drives it."""

import collections
import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import queue
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import RawValue
from typing import Any, NamedTuple

import torch

from ddpsync import _torch_private
from ddpsync.data.collate import collate_in_private_memory
from ddpsync.data.fetch import Fetcher
from ddpsync.data.serialization import UNPICKLABLE
from ddpsync.data.tasks import NO_SAMPLE, Header, Status, Task
from ddpsync.data.transport import Location, Slabs

SECONDS_TO_END = 5.0  # that a worker may take to finish its sample, once it is told to stop
_SECONDS_BETWEEN_CLAIMS = 0.002
_SHOW_STACK = signal.SIGRTMAX - 1


class Setup(NamedTuple):
    """What all workers of a pool have in common."""

    fetcher: Fetcher
    slabs: Slabs
    workers: int
    seed: int
    context: Any  # of multiprocessing


class _Start(NamedTuple):
    number: int
    parent: int | None  # None if that is not the training process
    outlives_sigterm: bool


class Result(NamedTuple):
    header: Header
    location: Location | None
    ended: float


class Worker:
    """It answers each task with one result, in order."""

    def __init__(self, setup: Setup, number: int) -> None:
        self.status: Status = RawValue(Status)
        self.connection, theirs = multiprocessing.Pipe()
        self._stacks, stacks = multiprocessing.Pipe(duplex=False)
        self._unsent: collections.deque[bytes] = collections.deque()
        self._room = select.poll()
        self._room.register(self.connection, select.POLLOUT)
        parent = None if setup.context.get_start_method() == "forkserver" else os.getpid()
        start = _Start(number, parent, callable(signal.getsignal(signal.SIGTERM)))
        self._process = setup.context.Process(
            target=_serve, args=(setup, start, self.status, theirs, stacks), daemon=True
        )
        with theirs, stacks, _garbage_kept_from_children(), _on_the_host():
            self._process.start()
        self.pid: int = self._process.pid

    def send(self, ticket: int, task: Task) -> None:
        self._unsent.append(pickle.dumps((ticket, task)))
        self.flush()

    def flush(self) -> None:
        """A worker that hangs may read nothing, and must not block us."""
        with contextlib.suppress(OSError):  # its death shows in `receive`
            while self._unsent and self._room.poll(0):
                self.connection.send_bytes(self._unsent.popleft())

    def receive(self) -> Result | None:
        """None if it has died."""
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            return None
        return Result(*pickle.loads(message))

    @property
    def has_ended(self) -> bool:
        return self._process.exitcode is not None

    def ask_to_stop(self) -> None:
        self.status.skipped, self.status.dropped = 0, 2**62
        # Closing would not do, as forked processes have copies of this end.
        with socket.fromfd(self.connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as ours:
            ours.shutdown(socket.SHUT_RDWR)

    def ask_for_stack(self) -> None:
        os.kill(self.pid, _SHOW_STACK)
        self._stacks.poll(0.1)
        time.sleep(0.01)  # it is written in pieces

    def end(self, patience: float) -> str:
        """Kills it after `patience`, and says how it has ended."""
        if not self.has_ended:
            self._process.join(patience)
        if not self.has_ended:
            self._process.kill()
            self._process.join(1)  # if it is stuck in the kernel, it will still never run again
        code = self._process.exitcode
        if code is not None and code >= 0:
            return f"exited with code {code}"
        cause = signal.strsignal(-(code or -signal.SIGKILL))
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return f"was killed by a signal ({cause}{hint})"

    def stack(self) -> str:
        """Where it was when it crashed, or was asked."""
        text = os.read(self._stacks.fileno(), 1 << 16) if self._stacks.poll() else b""
        return text.decode(errors="replace")

    def close(self) -> None:
        self.connection.close()
        self._stacks.close()


def _serve(
    setup: Setup, start: _Start, status: Status, connection: Connection, stacks: Connection
) -> None:
    with contextlib.suppress(KeyboardInterrupt, ConnectionError):  # the training process reports
        _torch_private.become_worker(start.number, setup.workers, setup.seed, setup.fetcher.dataset)
        # Schedulers signal every process of a job. One that handles this still needs its batches.
        if start.outlives_sigterm:
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.siginterrupt(signal.SIGTERM, False)
        collate_in_private_memory()
        faulthandler.disable()  # an inherited one would not take the signals back from torch
        faulthandler.enable(stacks.fileno(), all_threads=False)
        faulthandler.register(_SHOW_STACK, stacks.fileno(), all_threads=False)
        inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        parent = start.parent or os.getppid()
        threading.Thread(target=_listen, args=(connection, inbox, parent), daemon=True).start()
        setup.fetcher.start_worker(start.number, status)
        for ticket, task in map(pickle.loads, iter(inbox.get, b"")):
            header, location = Header(), None
            if not status.skipped <= ticket < status.dropped:
                status.sample, status.ticket, status.since = NO_SAMPLE, ticket, time.monotonic()
                header, location = _load(setup, task, status)
            try:
                message = pickle.dumps((header, location, time.monotonic()))
            except UNPICKLABLE:
                header.error.exc_type = RuntimeError  # in place of a class inside a function
                message = pickle.dumps((header, location, time.monotonic()))
            connection.send_bytes(message)


def _load(setup: Setup, task: Task, status: Status) -> tuple[Header, Location | None]:
    header, batch = setup.fetcher.fetch(task)
    status.since, location, ticket = 0, None, status.ticket
    if header.error or not header.size or task.is_probe:
        return header, None
    try:
        began, store = (
            time.monotonic(),
            setup.slabs.prepare(batch, by_value=task.spares is not None),
        )
        while ticket >= status.dropped and not (location := store(ticket <= status.needed)):
            time.sleep(_SECONDS_BETWEEN_CLAIMS)
            began = time.monotonic()
        header.seconds_storing = time.monotonic() - began
    except Exception as error:
        header.error, status.since = setup.fetcher.as_result(error, task), 0
    return header, location


def _listen(connection: Connection, inbox: "queue.SimpleQueue[bytes]", parent: int) -> None:
    """Takes tasks while the worker is busy, and ends it if the training process has gone."""
    incoming = select.poll()
    incoming.register(connection, select.POLLIN)
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:
            if incoming.poll(1000):
                inbox.put(connection.recv_bytes())
        os._exit(1)
    inbox.put(b"")
    time.sleep(SECONDS_TO_END)
    os._exit(1)


def _on_the_host() -> contextlib.AbstractContextManager[Any]:
    """Undoes `torch.set_default_device`, since a forked worker cannot use a GPU."""
    cpu = torch.device("cpu")
    return contextlib.nullcontext() if torch.get_default_device() == cpu else cpu


_paused_collectors: list[bool] = []  # for each start under way, whether the collector was on


@contextlib.contextmanager
def _garbage_kept_from_children() -> Iterator[None]:
    """Collecting a parent's garbage could call CUDA, which aborts a forked child.

    So the collector pauses here until the child has frozen all that it inherits. Freezing in the
    parent would do too, but its undoing would also undo a `gc.freeze()` of the user's.
    """
    _paused_collectors.append(gc.isenabled())
    gc.disable()
    try:
        yield
    finally:
        if _paused_collectors.pop():
            gc.enable()


def _freeze_inheritance() -> None:
    if _paused_collectors:
        gc.freeze()
        if any(_paused_collectors):
            gc.enable()
        _paused_collectors.clear()


os.register_at_fork(after_in_child=_freeze_inheritance)
