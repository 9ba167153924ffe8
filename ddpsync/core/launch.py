"""Starting the process group, on the devices and backends that suit the job."""

import atexit
import dataclasses
import datetime
import json
import os
import socket
import sys
import time
import uuid
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddpsync.core.arguments import Device, as_device
from ddpsync.core.environment import announced, complete_rendezvous
from ddpsync.errors import CommunicationError, DdpsyncError

_NAME_THE_INTERFACE = (
    "Set GLOO_SOCKET_IFNAME on every node to the network interface that joins them, such as eth0 "
    "(`ip -brief address` lists them)."
)


@dataclasses.dataclass(frozen=True)
class Process:
    """This process's place in the job.

    Args:
        rank: Its number among all processes, from 0.
        world_size: The number of processes.
        local_rank: Its number among the processes of its machine, as the launcher gives it.
        node_rank: Its machine's number.
        device: The device that it trains on. A GPU has been made current.
    """

    rank: int
    world_size: int
    local_rank: int
    node_rank: int
    device: torch.device


class _Place(NamedTuple):
    """What a rank tells the others before their group starts."""

    network: str  # equal for ranks that share a loopback interface
    gpu: str  # empty on a CPU
    gloo_is_on_loopback: bool


def init(
    device: Device | None = None, timeout: datetime.timedelta | float | None = None
) -> Process:
    """Starts the default process group, unless it exists.

    It works under torchrun, srun, mpirun and plain `python`.

    Args:
        device: "cpu", "cuda" for the GPU of the local rank, or one GPU such as "cuda:1". The
            default is "cuda" if there is a GPU.
        timeout: How long the start or a collective may wait, in seconds or as a `timedelta`. The
            default is torch's.
    """
    if isinstance(timeout, int | float) and timeout > 0:
        timeout = datetime.timedelta(seconds=timeout)
    if not isinstance(timeout, datetime.timedelta | None):
        raise DdpsyncError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    chosen = _choose_device(device)
    if not dist.is_initialized():
        _start_group(chosen, timeout)
        atexit.register(_shut_down, os.getpid(), chosen)
    local_rank, node_rank = (announced(number) or 0 for number in ("local_rank", "node_rank"))
    return Process(dist.get_rank(), dist.get_world_size(), local_rank, node_rank, chosen)


def launched_world_size() -> int:
    """The number of ranks that the environment announces."""
    return announced("world_size") or 1


def _choose_device(device: Device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = as_device(device)
    if str(device) == "cuda":
        local_rank = announced("local_rank")
        if not dist.is_initialized():
            local_rank = announced("rank") if local_rank is None else local_rank
        elif chosen.index != 0:  # the user has started the group, and has chosen this GPU
            local_rank = None
        if local_rank is not None:  # schedulers may show each rank only its own GPU
            chosen = torch.device("cuda", local_rank % torch.cuda.device_count())
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return chosen


def _start_group(device: torch.device, timeout: datetime.timedelta | None) -> None:
    size, rank = launched_world_size(), 0
    store: Any = dist.HashStore()
    gpus = []
    if size > 1:
        rank = complete_rendezvous(size)
        store = _store_of_this_attempt(rank, size, timeout or dist.default_pg_timeout)
        store.set(f"place {rank}", json.dumps(_own_place(device)))
        names = [f"place {each}" for each in range(size)]
        places = [_Place(*json.loads(place)) for place in store.multi_get(names)]
        _require_reachable(places)
        gpus = [place.gpu for place in places if place.gpu]
        if announced("node_rank") is None:  # mpirun gives none
            nodes = list(dict.fromkeys(place.network for place in places))
            os.environ["NODE_RANK"] = str(nodes.index(places[rank].network))
    backend = _backend(device, gpus)
    try:
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise CommunicationError(
            f"rank {rank} cannot connect to the others by gloo. {_NAME_THE_INTERFACE} ({error})"
        ) from None


def _own_place(device: torch.device) -> _Place:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    gpu = ""
    if device.type == "cuda":  # ranks with different host ids may share a GPU under NCCL
        host = os.environ.get("NCCL_HOSTID", boot)
        gpu = f"{host} {torch.cuda.get_device_properties(device).uuid}"
    try:  # unless it is given an interface, gloo listens at the host name's address
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except OSError:
        address = "127.0.0.1"
    is_on_loopback = not os.environ.get("GLOO_SOCKET_IFNAME") and (
        address.startswith("127.") or address == "::1"
    )
    return _Place(f"{boot} {Path('/proc/self/ns/net').readlink()}", gpu, is_on_loopback)


def _require_reachable(places: list[_Place]) -> None:
    unreachable = [rank for rank, place in enumerate(places) if place.gloo_is_on_loopback]
    if unreachable and len({place.network for place in places}) > 1:
        raise DdpsyncError(
            f"the host name of rank {unreachable[0]} resolves to a loopback address or to none, so "
            f"other nodes cannot reach it by gloo. {_NAME_THE_INTERFACE}"
        )


def _backend(device: torch.device, gpus: list[str]) -> str:
    if device.type != "cuda":
        return "gloo"
    if len(set(gpus)) < len(gpus):
        warnings.warn(
            f"{len(gpus)} ranks share {len(set(gpus))} GPUs, which NCCL refuses, so ddpsync.init() "
            "uses the slower gloo. Start one rank for each GPU.",
            stacklevel=4,
        )
        return "gloo"
    return "cpu:gloo,cuda:nccl"  # values on the host then never wait for the GPU


def _store_of_this_attempt(rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """torchrun's store outlives a restart, and would give out the dead ranks' addresses.

    Nodes may count restarts differently, so rank 0 names the attempt and answers whoever asks.
    """
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    if rank > 0:
        attempt = store.get(f"ddpsync/answer {store.add('ddpsync/asked', 1)}").decode()
        store.add(f"{attempt}/joined", 1)
        return dist.PrefixStore(attempt, store)
    attempt, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"{attempt}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise CommunicationError.from_backend(0, f"only {joined} of {size} ranks started")
        asked = store.add("ddpsync/asked", 0)
        for question in range(answered + 1, asked + 1):
            store.set(f"ddpsync/answer {question}", attempt)
        answered = asked
        time.sleep(0.01)
    return dist.PrefixStore(attempt, store)


def _shut_down(owner: int, device: torch.device) -> None:
    # NCCL's teardown waits for the other ranks, which would hide this one's death.
    is_dying = device.type == "cuda" and hasattr(sys, "last_value")
    if owner == os.getpid() and dist.is_initialized() and not is_dying:
        dist.destroy_process_group()
