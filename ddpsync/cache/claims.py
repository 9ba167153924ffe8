"""Lets one thread on a machine do a piece of work while the others wait for it."""

import contextlib
import contextvars
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ddpsync.cache.folders import LockFile

# The holder may be stopped, or may wait for us in a way that we cannot see.
PATIENCE_SECONDS = 60.0

_held: contextvars.ContextVar[tuple[Path, ...]] = contextvars.ContextVar("held", default=())


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Enters when the work is ours, or has been finished, or is not worth waiting for.

    A claim is a locked file. Its holder removes it when it has finished, which lets all waiters in.
    If the holder raises or dies, the file stays and one waiter takes over.
    """
    try:
        file = _wait_for(path)
    except OSError:
        file = None
    if file is None:
        yield
        return
    token = _held.set((*_held.get(), path))
    try:
        yield
        if not file.closed:  # as it is in a forked child
            with contextlib.suppress(OSError):
                path.unlink()
    finally:
        _held.reset(token)
        file.close()


def _wait_for(path: Path) -> LockFile | None:
    """Returns the locked file, if the claim has become ours."""
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(LockFile(path))
        began = time.monotonic()
        if not file.try_lock(fcntl.LOCK_EX):
            with _noting_wait(path):
                while not file.try_lock(fcntl.LOCK_EX):
                    waited = time.monotonic() - began
                    if waited > PATIENCE_SECONDS or _is_removed(file) or _leads_back(path):
                        return None
                    time.sleep(min(0.001 + waited / 20, 0.05))
        if _is_removed(file):
            return None
        if os.fstat(file.fileno()).st_size:  # its last holder died while it waited
            file.truncate(0)
        cleanup.pop_all()
        return file


def _is_removed(file: LockFile) -> bool:
    return os.fstat(file.fileno()).st_nlink == 0


@contextlib.contextmanager
def _noting_wait(path: Path) -> Iterator[None]:
    """Writes into each claim that we hold which one we wait for."""

    def note(text: bytes) -> None:
        for held in _held.get():
            held.write_bytes(text)

    note(bytes(path))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            note(b"")


def _leads_back(path: Path) -> bool:
    """Whether the holder of `path` is us, or waits for us, perhaps through others."""
    seen = set()
    while path not in _held.get() and path not in seen:
        seen.add(path)
        with contextlib.suppress(OSError):
            path = Path(os.fsdecode(path.read_bytes() or bytes(path)))
    return path in _held.get()
