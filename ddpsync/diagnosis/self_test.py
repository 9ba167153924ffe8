"""`python -m ddpsync check`: says what was built, and tries it on this machine's devices."""

import platform
from collections.abc import Callable

import torch
import torch.distributed as dist

import ddpsync
from ddpsync import _C
from ddpsync.core.ranks import Ranks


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
    for name, test in _TESTS.items():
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
    numbers = torch.arange(2 * 301 * 4).view(2, 301, 4)
    return {
        str(dtype): numbers.to(dtype)
        for dtype in (torch.uint8, torch.half, torch.float, torch.long)
    }


def _is_cut(batch: dict[str, torch.Tensor], cycles: int) -> bool:
    return all(torch.equal(batch[key].cpu(), leaf[..., :cycles]) for key, leaf in _sample().items())


def _trims(process: ddpsync.Process) -> bool:
    moved = ddpsync.trim(_sample(), 4, device=process.device)
    resident = {key: leaf.to(process.device) for key, leaf in _sample().items()}
    results = [
        ddpsync.trim(batch, 3, pack=pack) for batch in (moved, resident) for pack in (False, True)
    ]
    return all(_is_cut(result, 3) for result in results)


def _broadcasts(process: ddpsync.Process) -> bool:
    received = ddpsync.broadcast(
        [process.rank, torch.full((2,), process.rank, device=process.device)]
    )
    return received[0] == 0 and received[1].tolist() == [0, 0]  # type: ignore[attr-defined]


def _syncs(process: ddpsync.Process) -> bool:
    batches = [ddpsync.sync_and_trim(_sample()) for _ in range(8)]
    counts = [int(batch["no_recycling_iters"][0, 0]) for batch in batches]
    agree = ddpsync.broadcast(counts) == counts
    return agree and all(
        _is_cut(batch, count + 1) for batch, count in zip(batches, counts, strict=True)
    )


def _loads(process: ddpsync.Process) -> bool:
    samples = [torch.full((20_000,), index) for index in range(2 * process.world_size + 1)]
    loader = ddpsync.Loader(samples, num_workers=1, training=False, device=process.device)
    return bool(loader.gather([int(batch[0, -1]) for batch in loader]) == list(range(len(samples))))


_TESTS = {
    "trim and pack": _trims,
    "broadcast": _broadcasts,
    "sync_and_trim": _syncs,
    "Loader": _loads,
}
