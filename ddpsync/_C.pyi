from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Tree = TypeVar("_Tree")

HAS_CUDA_KERNEL: bool

# csrc/core/tree.cpp
def set_container_hooks(
    open: Callable[[Any], Any],
    write: Callable[[Any, dict[str, Any]], None],
    movable: type,
    move: Callable[[Any, torch.device], Any],
) -> None: ...

# csrc/core/trim.cpp
VIEW: int
PACK: int
DEFER: int

class Deferred:
    reached: bool

def trim(
    batch: _Tree,
    keep: int = 0,
    dim: int = -1,
    skip: tuple[str, ...] = (),
    device: torch.device | None = None,
    mode: int = ...,
    properties: tuple[str, ...] = (),
    expected_cycles: tuple[int, ...] = (),
    refuses_others: bool = False,
    batch_size: int = -1,
    values: dict[str, Any] | None = None,
) -> _Tree: ...
def count_cycles(batch: Any, skip: tuple[str, ...]) -> int: ...
def named_leaves(tree: Any) -> list[tuple[str, Any]]: ...

# csrc/core/channel.cpp
class CollectiveError(Exception): ...

def all_gather_bytes(
    data: bytes, usual_bytes: int, group: dist.ProcessGroup, device: torch.device, number: int
) -> list[bytes]: ...
def first_ranks_bytes(
    data: bytes, group: dist.ProcessGroup, device: torch.device, number: int
) -> bytes: ...

# csrc/core/broadcast.cpp
def broadcast(
    tree: _Tree,
    problem: str,
    root: int,
    source: int,
    find_gpu: Callable[[], torch.device] | None,
    group: dist.ProcessGroup | None,
    device: torch.device,
    number: int,
) -> _Tree: ...

# csrc/core/all_reduce.cpp
def all_reduce(
    tree: _Tree,
    op: object,
    members: list[int],
    group: dist.ProcessGroup | None,
    device: torch.device,
    number: int,
) -> _Tree: ...

# csrc/core/random.cpp
def random_bits(seed: int, index: int) -> int: ...
def fill_permutation(out: Any, seed: int) -> None: ...

# csrc/data/payload.cpp
class Payload:
    bytes: int
    has_other_tensors: bool
    def take(self, value: object, /) -> int | None: ...
    def copy_pieces(self) -> list[Any]: ...
    def find_movables(self, tree: Any) -> list[Any]: ...
    def keep_on_host(self) -> None: ...

def reusable_bytes(count: int) -> torch.Tensor: ...

# csrc/data/records.cpp
def write_record(payload: Payload, skeleton: bytes) -> bytes: ...
def read_record(record: bytes | memoryview, more_follow: bool) -> tuple[bytes, list[Any]]: ...
def add_to_counter(counters: Any, index: int, amount: int) -> int: ...

# csrc/data/entries.cpp
def checksum(data: bytes) -> int: ...
def write_pieces(payload: Payload) -> tuple[list[Any], list[bytes]]: ...
def read_pieces(file: int, start: int, table: list[Any]) -> list[Any] | None: ...

# csrc/data/transport.cpp
def defer_stack(samples: Sequence[Any]) -> Deferred | None: ...
def wait_for_uploads(device: torch.device) -> None: ...

class Slab:
    address: int
    size: int
    is_retired: bool
    is_pinned: bool

class Lease:
    slab: Slab
    def read(self, begin: int, end: int) -> bytes: ...
    def open_on_host(self, manifest: bytes) -> list[Any]: ...

class SlabUpload:
    def __init__(self, lease: Lease, manifest: bytes, device: torch.device) -> None: ...
    def open(self) -> list[Any]: ...

class Arena:
    fd: int
    size: int
    largest_batch: int
    def __init__(self, in_flight: int, is_pinned: bool, fd: int = -1) -> None: ...
    def set_budget(self, bytes: int) -> None: ...
    def load(
        self, payload: Payload, skeleton: bytes, is_needed: bool
    ) -> tuple[int, int, int, int] | None: ...
    def lease(self, slot: int) -> Lease: ...
    def reserve(self, count: int, size: int) -> list[Slab]: ...
    def sweep(self) -> None: ...
    def reclaim(self, worker_process: int) -> None: ...
