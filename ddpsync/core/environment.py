"""What a launcher's environment variables say about this process's place in the job."""

import os
import re
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist

from ddpsync.errors import DdpsyncError


class _Names(NamedTuple):
    """The variables in which a launcher gives each number."""

    world_size: list[str]
    rank: list[str]
    local_rank: list[str]
    node_rank: list[str]
    local_size: list[str]


_TORCHRUN = _Names(
    ["WORLD_SIZE"], ["RANK"], ["LOCAL_RANK"], ["GROUP_RANK", "NODE_RANK"], ["LOCAL_WORLD_SIZE"]
)
_OPEN_MPI = _Names(
    ["OMPI_COMM_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK"],
    ["OMPI_COMM_WORLD_LOCAL_RANK"],
    [],
    ["OMPI_COMM_WORLD_LOCAL_SIZE"],
)
# MPICH, Intel MPI, MVAPICH and Cray's launcher.
_PMI = _Names(
    ["PMI_SIZE"],
    ["PMI_RANK"],
    ["MPI_LOCALRANKID", "PMI_LOCAL_RANK"],
    [],
    ["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"],
)
_SLURM = _Names(
    ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
    ["SLURM_PROCID"],
    ["SLURM_LOCALID"],
    ["SLURM_NODEID"],
    ["SLURM_NTASKS_PER_NODE"],
)
_HOST_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")


def announced(number: str) -> int | None:
    """One of the numbers in `_Names`. torchrun's comes first, as it may run inside another."""
    launcher = _outer_launcher()
    # One task may have spawned the ranks of a group. Its variables then describe none of them.
    if launcher and dist.is_initialized():
        launcher = launcher if _integer(launcher.world_size) == dist.get_world_size() else None
    return _integer(getattr(_TORCHRUN, number) + getattr(launcher, number, []))


def ranks_on_machine() -> int:
    """If no launcher says, a machine is taken to have a rank for each GPU, and at least eight."""
    if announced_size := announced("local_size"):
        return announced_size
    size = dist.get_world_size() if dist.is_initialized() else announced("world_size") or 1
    return size if size <= 8 else min(size, max(torch.cuda.device_count(), 8))


def _outer_launcher() -> _Names | None:
    """mpirun may run inside a SLURM job, and srun may set PMI's variables too."""
    environment = os.environ
    if "OMPI_COMM_WORLD_RANK" in environment:
        return _OPEN_MPI
    if "SLURM_PROCID" in environment and "MPI_LOCALRANKID" not in environment:
        return None if _runs_alone_under_slurm() else _SLURM
    return _PMI if "PMI_RANK" in environment else None


def _runs_alone_under_slurm() -> bool:
    """An sbatch script and the shell of `srun --pty` have a task's variables, but are none."""
    environment = os.environ
    in_script = (
        environment.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_NUM_TASKS" not in environment
    )
    # The task leads the terminal's session. A shell gives each typed command a group of its own.
    is_typed = "SLURM_PTY_PORT" in environment and (
        _integer(["SLURM_TASK_PID"]) == os.getsid(0) != os.getpgrp()
    )
    return in_script or is_typed


def _integer(names: list[str]) -> int | None:
    """The value of the first variable that is set."""
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not text.removeprefix("-").isdecimal():
                raise DdpsyncError(f"the variable {name} is {text!r}. Set it to an integer.")
            return int(text)
    return None


def complete_rendezvous(size: int) -> int:
    """Sets the address and port that srun and mpirun leave out, and returns this process's rank."""
    environment, launcher = os.environ, _outer_launcher()
    host = job = None
    if launcher is _OPEN_MPI and _integer(["OMPI_COMM_WORLD_LOCAL_SIZE"]) == size:
        host = "127.0.0.1"
        if name := environment.get("PMIX_NAMESPACE"):
            job = zlib.crc32(name.encode())
    elif launcher not in (_OPEN_MPI, _PMI):  # their ranks do not agree on SLURM's step
        if hosts := next(filter(None, map(environment.get, _HOST_LISTS)), None):
            host = first_host(hosts)
        if (job := _integer(["SLURM_JOB_ID"])) is not None:
            job = job * 101 + (_integer(["SLURM_STEP_ID"]) or 0)
    if host:
        environment.setdefault("MASTER_ADDR", host)
    if job is not None:
        # Jobs that share a node get different ports, below the ephemeral range.
        environment.setdefault("MASTER_PORT", str(15000 + job % 15000))
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in environment]
    if (rank := announced("rank")) is None:
        missing.append("RANK")
    if missing:
        fix = "Start the job with torchrun or srun, or set them."
        if launcher in (_OPEN_MPI, _PMI):
            option = "-x" if launcher is _OPEN_MPI else "-genv"
            fix = (
                f"Give every rank the first rank's host and a free port: mpirun {option} "
                f"MASTER_ADDR=node1 {option} MASTER_PORT=29500 ..."
            )
        raise DdpsyncError(
            f"the environment announces {size} ranks but lacks {' and '.join(missing)}. {fix}"
        )
    return rank or 0


def first_host(hosts: str) -> str:
    """The first name in a SLURM host list.

    >>> first_host("rack[3-4]-gpu[007,012-019],login1")
    'rack3-gpu007'
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
