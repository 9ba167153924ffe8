"""Finding this process's place in a job, and starting its process group."""

import atexit
import dataclasses
import datetime
import os
import re
import warnings

import torch
import torch.distributed as dist

from ddpsync.core.arguments import as_device
from ddpsync.errors import DdpsyncError

# Each launcher's names for the world size, rank, local rank and node rank.
_TORCHRUN = (["WORLD_SIZE"], ["RANK"], ["LOCAL_RANK"], ["GROUP_RANK", "NODE_RANK"])
_SLURM = (
    ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
    ["SLURM_PROCID"],
    ["SLURM_LOCALID"],
    ["SLURM_NODEID"],
)


@dataclasses.dataclass(frozen=True)
class Process:
    """This process's place in the job."""

    rank: int
    world_size: int
    local_rank: int
    node_rank: int
    device: torch.device


def init(device: str | None = None, timeout: datetime.timedelta | float | None = None) -> Process:
    """Starts the default process group under torchrun, SLURM or plain `python`, unless it exists.

    `device` is "cpu" or "cuda"; the default is a GPU if there is one. `timeout` is in seconds.
    """
    world_size, rank, local_rank, node_rank = map(_first_integer, _launcher())
    chosen = (
        as_device("cpu")
        if device == "cpu" or not (device or torch.cuda.is_available())
        else _gpu(device, local_rank or 0)
    )
    if not dist.is_initialized():
        if isinstance(timeout, int | float):
            timeout = datetime.timedelta(seconds=timeout)
        backend = _backend(chosen)
        if (world_size or 1) == 1:
            dist.init_process_group(
                backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1
            )
        else:
            _complete_environment(rank)
            dist.init_process_group(
                backend, timeout=timeout, rank=rank or 0, world_size=world_size or 1
            )
        atexit.register(_shut_down, os.getpid())
    return Process(dist.get_rank(), dist.get_world_size(), local_rank or 0, node_rank or 0, chosen)


def launched_world_size() -> int:
    """The number of ranks that the environment announces."""
    return _first_integer(_launcher()[0]) or 1


def _launcher() -> tuple[list[str], ...]:
    # An sbatch script has SLURM's variables too, but is one process until it calls srun.
    in_batch_script = (
        os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_NUM_TASKS" not in os.environ
    )
    in_slurm_task = "SLURM_PROCID" in os.environ and not in_batch_script
    return _SLURM if in_slurm_task and "WORLD_SIZE" not in os.environ else _TORCHRUN


def _first_integer(names: list[str]) -> int | None:
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not text.removeprefix("-").isdecimal():
                raise DdpsyncError(f"the variable {name} is {text!r}. Set it to an integer.")
            return int(text)
    return None


def _gpu(device: str | None, local_rank: int) -> torch.device:
    # Schedulers may show each rank only its own GPU.
    index = local_rank % max(torch.cuda.device_count(), 1)
    chosen = as_device(f"cuda:{index}" if device in (None, "cuda") else str(device))
    torch.cuda.set_device(chosen)
    return chosen


def _backend(device: torch.device) -> str:
    if device.type != "cuda":
        return "gloo"
    local_ranks = _first_integer(["LOCAL_WORLD_SIZE"]) or 1
    if local_ranks > torch.cuda.device_count() and "NCCL_HOSTID" not in os.environ:
        warnings.warn(
            f"{local_ranks} ranks share {torch.cuda.device_count()} GPUs, which NCCL refuses, so "
            "ddpsync.init() uses the slower gloo. Start one rank for each GPU.",
            stacklevel=3,
        )
        return "gloo"
    return "cpu:gloo,cuda:nccl"  # values on the host then never wait for the GPU


def _complete_environment(rank: int | None) -> None:
    environment = os.environ
    if (
        hosts := environment.get("SLURM_STEP_NODELIST")
        or environment.get("SLURM_JOB_NODELIST")
        or environment.get("SLURM_NODELIST")
    ):
        environment.setdefault("MASTER_ADDR", first_host(hosts))
    if (job := _first_integer(["SLURM_JOB_ID"])) is not None:
        # Jobs and steps that share a node get different ports, below the ephemeral range.
        step = _first_integer(["SLURM_STEP_ID"]) or 0
        environment.setdefault("MASTER_PORT", str(15000 + (job * 101 + step) % 15000))
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in environment]
    if rank is None:
        missing.append("RANK")
    if missing:
        raise DdpsyncError(
            f"the environment announces {launched_world_size()} ranks but lacks "
            f"{' and '.join(missing)}. Start the job with torchrun or srun, or set them."
        )


def first_host(hosts: str) -> str:
    """The first name in a SLURM host list.

    >>> first_host("rack[3-4]-gpu[007,012-019],login1")
    'rack3-gpu007'
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _shut_down(owner: int) -> None:
    if owner == os.getpid() and dist.is_initialized():
        dist.destroy_process_group()
