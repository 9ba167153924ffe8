"""`python -m ddpsync check`: says what was built, and tries it on this machine's devices."""

import platform
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import ddpsync
from ddpsync import _C
from ddpsync.core.ranks import Group, Ranks
from ddpsync.diagnosis.clocks import GpuClock


def check() -> bool:
    process = ddpsync.init()
    ranks = Ranks.of(None)
    say: Callable[[str], None] = print if process.rank == 0 else lambda line: None
    say(
        f"ddpsync {ddpsync.__version__}, torch {torch.__version__}, Python "
        f"{platform.python_version()}"
    )
    say(f"extension: {_C.__file__}")
    say(f"CUDA kernel: {_kernel_status()}")
    say(f"{process.world_size} rank(s) on {process.device.type}, backend {dist.get_backend()}")
    passed = True
    tests = _TESTS | (_GPU_TESTS if process.device.type == "cuda" else {})
    for name, test in tests.items():
        if test is _runs_nccl and "nccl" not in dist.get_backend():
            say(f"{name}: not tried, as the group does not use it")
            continue
        outcomes = ranks.exchange(lambda test=test: test(process))  # type: ignore[misc]
        failed = [rank for rank, is_right in enumerate(outcomes) if not is_right]
        say(f"{name}: " + (f"FAILED on rank(s) {failed}" if failed else "ok"))
        passed &= not failed
    return passed


def _kernel_status() -> str:
    if _C.HAS_CUDA_KERNEL:
        return "built"
    if torch.version.cuda is None:
        return "not built, as this torch has no CUDA"
    return (
        f"not built, so GPU tensors are packed leaf by leaf. Put an nvcc of CUDA "
        f"{torch.version.cuda.split('.')[0]} on PATH and delete the extension above to get it"
    )


def _sample() -> dict[str, torch.Tensor]:
    """Its leaves are of sizes that take different routes to a GPU."""
    numbers = torch.arange(2 * 3001 * 4).view(2, 3001, 4)
    dtypes = (torch.uint8, torch.half, torch.float, torch.long)
    return {str(dtype): numbers.to(dtype) for dtype in dtypes}


def _is_cut(batch: dict[str, torch.Tensor], cycles: int) -> bool:
    return all(torch.equal(batch[key].cpu(), leaf[..., :cycles]) for key, leaf in _sample().items())


def _trims(process: ddpsync.Process) -> bool:
    resident = {key: leaf.to(process.device) for key, leaf in _sample().items()}
    return all(_is_cut(ddpsync.trim(resident, 3, pack=pack), 3) for pack in (False, True))


def _packs_large_trees(process: ddpsync.Process) -> bool:
    leaves = torch.arange(200 * 7 * 4).view(200, 7, 4)
    packed = ddpsync.trim(list(leaves.to(process.device)), 3, pack=True)
    return torch.equal(torch.stack(packed).cpu(), leaves[..., :3])


def _broadcasts(process: ddpsync.Process) -> bool:
    received = ddpsync.broadcast(
        [process.rank, torch.full((2,), process.rank, device=process.device)]
    )
    return received[0] == 0 and received[1].tolist() == [0, 0]  # type: ignore[attr-defined]


def _reduces(process: ddpsync.Process, group: Group = None) -> bool:
    """The tensor is long enough for a second round."""
    ranks = torch.full((100,), process.rank, device=process.device)
    ours: dict[str, Any] = {"count": 1, "last": ranks}
    result = ddpsync.all_reduce(ours, {"count": "sum", "last": "max"}, group)
    size = process.world_size
    return bool(result["count"] == size and result["last"].tolist() == [size - 1] * 100)


def _syncs(process: ddpsync.Process) -> bool:
    batches = [ddpsync.sync_and_trim(_sample()) for _ in range(8)]
    counts = [int(batch["no_recycling_iters"][0, 0]) for batch in batches]
    agree = ddpsync.broadcast(counts) == counts
    return agree and all(
        _is_cut(batch, count + 1) for batch, count in zip(batches, counts, strict=True)
    )


def _loads(process: ddpsync.Process) -> bool:
    """Two epochs with a worker, as the second reuses the first one's slabs, and two without."""
    indices = list(range(6 * process.world_size + 1))
    samples = [torch.full((20_000,), index) for index in indices]
    loaders = [
        ddpsync.Loader(samples, num_workers=count, training=False, device=process.device)
        for count in (1, 0)
    ]
    epochs = [each.gather([int(batch[0, -1]) for batch in each]) for each in loaders * 2]
    return epochs == [indices] * 4


def _uploads(process: ddpsync.Process) -> bool:
    pinned = {key: leaf.pin_memory() for key, leaf in _sample().items()}
    busy = torch.ones(1 << 24, device=process.device)
    for _ in range(20):  # behind these kernels the later uploads take their other route
        busy.sin_()
    uploaded = [ddpsync.trim(batch, 3, device=process.device) for batch in [pinned, _sample()] * 3]
    return all(_is_cut(batch, 3) for batch in uploaded)


def _times_by_events(process: ddpsync.Process) -> bool:
    clock = GpuClock(process.device)
    first = clock.stamp()
    torch.ones(1 << 20, device=process.device).sin_()
    start, end = clock.read([first, clock.stamp()])
    return end > start


def _runs_nccl(process: ddpsync.Process) -> bool:
    """DDP's all-reduce, then our collectives on a group with NCCL alone, as frameworks make."""
    size = process.world_size
    total = torch.ones(1 << 16, device=process.device)
    dist.all_reduce(total)
    is_summed = bool((total == size).all())
    group = dist.new_group(backend="nccl")
    ranks = Ranks.of(group)
    outcomes = ranks.exchange(lambda: process.rank), ranks.share(bytes(9000)), ranks.count(True)
    is_reduced = _reduces(process, group)
    dist.destroy_process_group(group)
    return is_summed and is_reduced and outcomes == (list(range(size)), bytes(9000), size)


_TESTS = {
    "trim and pack": _trims,
    "large trees": _packs_large_trees,
    "broadcast": _broadcasts,
    "all_reduce": _reduces,
    "sync_and_trim": _syncs,
    "Loader": _loads,
}
_GPU_TESTS = {"uploads": _uploads, "events": _times_by_events, "NCCL": _runs_nccl}
