"""A private folder that the processes of one job on one machine share, and that dies with them."""

import atexit
import contextlib
import fcntl
import hashlib
import multiprocessing
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ddpsync import _torch_private
from ddpsync.core.launch import launched_world_size
from ddpsync.errors import DdpsyncError

# Note [Folder lifetime]
# Each process that joins a folder holds a shared POSIX lock on its `members` file. The kernel drops
# it when the process dies, and workers do not inherit it. So a folder on which an exclusive lock
# can be had belongs to a dead job, and whoever comes by removes it.
_memberships: dict[Path, IO[bytes]] = {}

_LAUNCH_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)


def join_folder(name: str, size: int) -> Path:
    """Returns this job's folder for `name`, in memory if `size` bytes fit, else on disk."""
    in_memory, on_disk = (
        Path(base, f"ddpsync-{os.getuid()}") for base in ("/dev/shm", tempfile.gettempdir())
    )
    fits = (
        os.access(in_memory.parent, os.W_OK)
        and 2 * size <= shutil.disk_usage(in_memory.parent).total
    )
    root = in_memory if fits else on_disk
    folder = root / hashlib.sha256(repr((_job_token(), name)).encode()).hexdigest()[:32]
    if folder in _memberships:
        return folder
    if (other := on_disk if fits else in_memory).exists():
        with _locked(other):
            _remove_dead_folders(other)
    with _locked(root):
        _remove_dead_folders(root)
        folder.mkdir(exist_ok=True)
        members = _memberships[folder] = (folder / "members").open("a+b")
        fcntl.lockf(members, fcntl.LOCK_SH)
    return folder


def _job_token() -> str:
    if launched_world_size() > 1 and "MASTER_PORT" in os.environ:
        # One live job has this port, unless containers share /dev/shm and not their network.
        network = Path("/proc/self/ns/net").stat().st_ino
        return repr([network, *map(os.environ.get, _LAUNCH_VARIABLES)])
    in_worker = get_worker_info() is not None
    if not in_worker and dist.is_initialized() and dist.get_world_size() > 1:
        # The first rank to get here names the job. This is no collective: nobody waits.
        store = _torch_private.default_store()
        return repr(store.compare_set("ddpsync/job", "", uuid.uuid4().hex))
    process = getattr(multiprocessing.parent_process(), "pid", None) if in_worker else os.getpid()
    started = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{process} {started}"


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise DdpsyncError(
            f"{root} is not a folder private to this user, so it cannot hold a cache. Remove it."
        )
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _remove_dead_folders(root: Path) -> None:
    # Closing a second descriptor of our own `members` would drop our lock on it.
    for folder in set(root.iterdir()) - set(_memberships):
        with contextlib.suppress(OSError), (folder / "members").open("a+b") as members:
            fcntl.lockf(members, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


@atexit.register
def _leave_folders() -> None:
    while _memberships:
        folder, members = _memberships.popitem()
        with _locked(folder.parent):
            members.close()
            _remove_dead_folders(folder.parent)


def _forget_memberships() -> None:
    while _memberships:
        _memberships.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_memberships)
