"""Private folders that processes on one machine share, and that go when the last has left."""

import atexit
import contextlib
import fcntl
import hashlib
import io
import multiprocessing
import os
import shutil
import stat
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ddpsync import _torch_private
from ddpsync.cache.counters import Counters
from ddpsync.core.launch import launched_world_size
from ddpsync.errors import DdpsyncError

_SHARED_MEMORY = Path("/dev/shm")
_LAUNCH_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)


class LockFile(io.FileIO):
    """Its lock lasts until it is closed or its process dies. Forked children do not share it."""

    def __init__(self, path: Path) -> None:
        with _no_fork:
            super().__init__(path, "a")
            _lock_files.add(self)

    def try_lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


class Folder:
    """A process's membership of a folder. It lasts as long as this object.

    A member holds a shared lock on the file `members`. So a folder on which an exclusive lock can
    be had is unused, and whoever comes by removes it. A worker that joins by itself also leaves a
    file named after its main process, which keeps the folder from one epoch to the next.
    """

    def __init__(self, path: Path, members: LockFile | None) -> None:
        self.path, self.counters = path, Counters(path / "counters")
        if members:
            weakref.finalize(self, _leave, members)


_no_fork = threading.RLock()
_changing = threading.Lock()  # held while this process joins or sweeps
_lock_files: weakref.WeakSet[LockFile] = weakref.WeakSet()
_folders: weakref.WeakValueDictionary[Path, Folder] = weakref.WeakValueDictionary()


def job_folder(name: object, size: int) -> Folder:
    """Returns this job's folder for `name`, in shared memory if `size` bytes fit there."""
    return _join((_job_token(), name), size)


def machine_folder(name: object) -> Folder:
    """Returns the folder for `name` that all jobs of this user share."""
    return _join((name,), 0)


def _join(identity: tuple[object, ...], size: int) -> Folder:
    name = hashlib.sha256(repr((_machine(), identity)).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError), _changing, _locked_roots() as roots:
        _sweep(roots)
        # Whoever comes first chooses the place for all.
        places = [root for root in roots if (root / name).exists()]
        places += [root for root in roots if root.parent != _SHARED_MEMORY or _has_room(root, size)]
        for root in places:
            with contextlib.suppress(OSError):
                return _enter(root / name, size)
    return Folder(Path(os.devnull), None)  # in which nothing can be stored


def _enter(path: Path, size: int) -> Folder:
    path.mkdir(exist_ok=True)
    (path / f"size {size}").touch()
    if get_worker_info() is not None:
        main = f"main {_main_process()}"
        (path / main).touch()
        # A folder of that name tells the main process that it has something to clean up.
        (path.parent / main).mkdir(exist_ok=True)
        (path.parent / main / main).touch()
    return _membership(path)


def _membership(path: Path) -> Folder:
    if (folder := _folders.get(path)) is None:
        members = LockFile(path / "members")
        fcntl.flock(members, fcntl.LOCK_SH)
        folder = _folders[path] = Folder(path, members)
    return folder


def rejoin(path: Path) -> Folder | None:
    """Returns `None` if the folder is gone, as it is in another job."""
    with contextlib.suppress(OSError), _changing, _locked_roots():
        return _membership(path)
    return None


def _has_room(root: Path, size: int) -> bool:
    """Caches may fill half of what others leave free. The rest is for batches and for NCCL."""
    room = shutil.disk_usage(root).free
    for data in root.glob("*/*/data.mdb"):
        with contextlib.suppress(FileNotFoundError):
            room += 512 * data.stat().st_blocks
    promised = sum(
        max((int(file.name.split()[1]) for file in folder.glob("size *")), default=0)
        for folder in root.iterdir()
    )
    return room > 0 and (size == 0 or 2 * (promised + size) <= room)


def _roots() -> list[Path]:
    bases = [_SHARED_MEMORY]
    with contextlib.suppress(OSError):  # there may be no temporary folder that can be written
        if (temporary := Path(tempfile.gettempdir())).resolve() != _SHARED_MEMORY.resolve():
            bases.append(temporary)
    return [base / f"ddpsync-caches-{os.getuid()}" for base in bases]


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
def _locked_roots() -> Iterator[list[Path]]:
    """Yields the roots that can be written. Meanwhile no other process joins or sweeps."""
    with contextlib.ExitStack() as locks:
        roots = []
        for root in _roots():
            with contextlib.suppress(OSError):
                root.mkdir(mode=0o700, exist_ok=True)
                _check_private(root)
                descriptor = os.open(root, os.O_RDONLY)
                locks.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                locks.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                roots.append(root)
        yield roots


def _check_private(root: Path) -> None:
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise DdpsyncError(
            f"{root} is not a folder private to this user, so it cannot hold a cache. Remove it."
        )


def _sweep(roots: list[Path], ending: str | None = None) -> None:
    """Removes the folders that nobody uses. The main process `ending` counts as dead."""
    for folder in [folder for root in roots for folder in root.iterdir()]:
        mains = {path.name.removeprefix("main ") for path in folder.glob("main *")} - {ending}
        if any(_identify(main.split()[0]) == main for main in mains):
            continue
        with contextlib.suppress(OSError), LockFile(folder / "members") as members:
            if members.try_lock(fcntl.LOCK_EX):
                shutil.rmtree(folder)


def _leave(members: LockFile) -> None:
    if members.closed:  # as it is in a forked child
        return
    members.close()
    # A garbage collection may have interrupted a join. The next sweep then removes the folder.
    if _changing.acquire(blocking=False):
        try:
            with contextlib.suppress(OSError, DdpsyncError), _locked_roots() as roots:
                _sweep(roots)
        finally:
            _changing.release()


@atexit.register
def _remove_folders_of_workers() -> None:
    this = _identify(os.getpid())
    with contextlib.suppress(OSError, DdpsyncError):
        if any((root / f"main {this}").exists() for root in _roots()):
            with _changing, _locked_roots() as roots:
                _sweep(roots, ending=this)


def _after_fork_in_child() -> None:
    global _changing
    _changing = threading.Lock()
    _folders.clear()
    for file in list(_lock_files):
        file.close()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_after_fork_in_child
)
