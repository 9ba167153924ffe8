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

# Each process that joins a folder holds a shared POSIX lock on its `members` file. The kernel drops
# it when the process dies, and workers do not inherit it. So a folder on which an exclusive lock
# can be had belongs to a dead job, and whoever comes by removes it. A worker that builds
# a cache itself leaves a file named after its main process instead, which outlasts the epoch.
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
    in_memory, on_disk = _roots()
    fits = (
        os.access(in_memory.parent, os.W_OK)
        and 2 * size <= shutil.disk_usage(in_memory.parent).total
    )
    root = in_memory if fits else on_disk
    identity = repr((_machine(), _job_token(), name))
    folder = root / hashlib.sha256(identity.encode()).hexdigest()[:32]
    if folder in _memberships:
        return folder
    _sweep()
    with _locked(root):
        folder.mkdir(exist_ok=True)
        if get_worker_info() is not None:
            main = f"main {_main_process()}"
            _memberships[folder] = (folder / main).open("ab")
            # A folder of that name tells the main process that it has something to clean up.
            (root / main).mkdir(exist_ok=True)
            (root / main / main).touch()
        else:
            members = _memberships[folder] = (folder / "members").open("a+b")
            fcntl.lockf(members, fcntl.LOCK_SH)
    return folder


def _roots() -> list[Path]:
    return [Path(base, f"ddpsync-{os.getuid()}") for base in ("/dev/shm", tempfile.gettempdir())]


def _identify(process: object) -> str | None:
    """Tells a running process from any other that had its id."""
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else f"{process} {fields[18]}"


def _main_process() -> str | None:
    parent = multiprocessing.parent_process()
    return _identify(parent.pid if parent and get_worker_info() is not None else os.getpid())


def _machine() -> tuple[str, int]:
    """Hosts or containers may share a folder, but lmdb's locks go by memory and process id."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, Path("/proc/self/ns/pid").stat().st_ino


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
    return str(_main_process())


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


def _sweep(ending: str | None = None) -> None:
    """Removes the folders of dead jobs. The main process `ending` counts as dead."""
    for root in filter(Path.exists, _roots()):
        with _locked(root):
            # Closing a second descriptor of our own `members` would drop our lock on it.
            for folder in set(root.iterdir()) - set(_memberships):
                mains = {path.name.removeprefix("main ") for path in folder.glob("main *")} - {
                    ending
                }
                if any(_identify(main.split()[0]) == main for main in mains):
                    continue
                with contextlib.suppress(OSError), (folder / "members").open("a+b") as members:
                    fcntl.lockf(members, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


@atexit.register
def _leave_folders() -> None:
    this = _identify(os.getpid())
    with contextlib.suppress(OSError, DdpsyncError):
        if _memberships or any((root / f"main {this}").exists() for root in _roots()):
            _forget_memberships()
            _sweep(ending=this)


def _forget_memberships() -> None:
    while _memberships:
        _memberships.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_memberships)
