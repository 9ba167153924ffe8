"""The CUDA pack, the upload and the loader's path to the GPU. Each table can run alone."""

import functools
import itertools
import statistics
import time

import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import ddpsync
from benchmarks import transport, workloads
from benchmarks.tools import compared, duration, race, table
from tests.gpus import IS_EMULATED

COUNTS = (1, 2, 3, 4)
PRESETS = workloads.PRESETS[:2]  # of 55 MB and 333 MB
WORKERS = 4


def to_gpu(tree, non_blocking=False):
    return tree_map(lambda leaf: leaf.to("cuda", non_blocking=non_blocking), tree)


def pinned(tree):
    return tree_map(torch.Tensor.pin_memory, tree)


def label(name, tree):
    return {"batch": name, "MB": workloads.megabytes(tree)}


def gpu_seconds(function):
    """The GPU is kept busy while the host queues the calls, so only its own time counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function()
    torch.cuda._sleep(200_000_000)
    start.record()
    for _ in range(10):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 10_000


def pack_row(name, tree, compiles):
    """Keeps 3 cycles only, because `torch.compile` takes many seconds for each count."""
    tree = to_gpu(tree)
    leaves = workloads.cycled_leaves(tree)

    def foreach():
        outputs = [leaf.new_empty(3, *leaf.shape[:-1]).movedim(0, -1) for leaf in leaves]
        torch._foreach_copy_(outputs, [leaf[..., :3] for leaf in leaves])
        return outputs

    contenders = {
        "ddpsync": lambda: ddpsync.trim(tree, 3, pack=True),
        "eager": lambda: workloads.pack_by_leaf(tree, 3),
        "`_foreach_copy_`": foreach,
    }
    if compiles:
        compiled = torch.compile(workloads.pack_by_leaf, dynamic=False)
        contenders["`torch.compile`"] = lambda: compiled(tree, 3)
    whole = torch.empty(sum(leaf.nbytes for leaf in leaves), dtype=torch.uint8, device="cuda")
    share = gpu_seconds(whole.clone) / gpu_seconds(lambda: ddpsync.trim(tree, 4, pack=True))
    row = compared(label(name, tree), race(contenders, wait=torch.cuda.synchronize))
    last = {"`torch.compile`": row.pop("`torch.compile`", "-"), "gain": row.pop("gain")}
    return row | last | {"kernel over copy bandwidth": f"{share:.0%}"}


def upload_row(name, tree, is_pinned, rounds=3):
    tree = pinned(tree) if is_pinned else tree
    contenders = {
        "ddpsync": functools.partial(ddpsync.trim, tree, device="cuda"),
        "OpenFold's way: slice, then `.to`": lambda keep: to_gpu(
            workloads.slice_by_leaf(tree, keep), is_pinned
        ),
        "`.to`, then slice": lambda keep: workloads.slice_by_leaf(to_gpu(tree, is_pinned), keep),
    }
    by_count = [
        race(
            {name: functools.partial(function, keep) for name, function in contenders.items()},
            seconds=0.05,
            rounds=rounds,
            wait=torch.cuda.synchronize,
        )
        for keep in COUNTS
    ]
    times = {name: statistics.mean(each[name] for each in by_count) for name in contenders}
    ours, openfolds, _ = times.values()
    row = compared(label(name, tree) | {"memory": "pinned" if is_pinned else "pageable"}, times)
    return row | {"gain over OpenFold's way": f"{openfolds / ours:.1f}x"}


def loader_row(name, sample, count=24):
    dataset, method = transport.Repeating([sample]), workloads.OpenFoldMethod()

    def ours():
        return ddpsync.Loader(dataset, num_workers=WORKERS, spec=workloads.spec(), device="cuda")

    def theirs(pins):
        batches = DataLoader(dataset, num_workers=WORKERS, pin_memory=pins)
        return (method(to_gpu(batch, pins)) for batch in batches)

    wait = torch.cuda.synchronize
    times = {
        "ddpsync": transport.seconds_a_batch(ours(), 4 * count, wait),  # counts vary, so more
        "`DataLoader`": transport.seconds_a_batch(theirs(False), count, wait),
        "with `pin_memory`": transport.seconds_a_batch(theirs(True), count, wait),
    }
    batches, waits = iter(ours()), []
    for _ in range(count):
        time.sleep(min(4 * times["ddpsync"], 0.1))  # a step that is long enough
        start = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - start)
    return compared(label(name, sample), times) | {
        "`next` behind a long step": duration(statistics.median(waits[count // 2 :]))
    }


def busy_row(name, sample, width=8192, products=60, steps=9):
    """A step of matrix products fills the GPU, and the next batch arrives meanwhile."""
    matrix = torch.rand(width, width, dtype=torch.bfloat16, device="cuda")
    product = torch.empty_like(matrix)
    tree = pinned(torch.utils.data.default_collate([sample]))
    batches = iter(ddpsync.Loader(transport.Repeating([sample]), num_workers=2, device="cuda"))
    contenders = {
        "alone": lambda: None,
        "`trim(device=)`": lambda: ddpsync.trim(tree, 4, device="cuda"),
        "`Loader(device=)`": lambda: next(batches),
        "`.to` on the step's stream": lambda: to_gpu(tree, non_blocking=True),
    }

    def timed(upload):
        """The GPU's time for the step and all that the upload adds, and the host's for the call."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(products):
            torch.mm(matrix, matrix, out=product)
        called = time.perf_counter()
        upload()
        returned = time.perf_counter()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000, returned - called

    rounds = [{name: timed(each) for name, each in contenders.items()} for _ in range(steps + 2)]
    row = label(name, sample)
    for contender in contenders:
        step, call = map(
            statistics.median, zip(*(each[contender] for each in rounds[2:]), strict=True)
        )
        if contender == "alone":
            alone, row["step alone"] = step, duration(step)
        else:
            row[contender] = f"{step / alone - 1:+.1%}, in {duration(call)}"
    return row


def pack():
    rows = (pack_row(name, tree, name in PRESETS) for name, tree in workloads.trees())
    table("CUDA pack of 3 cycles", rows)


def upload():
    cases = itertools.product((True, False), PRESETS)
    rows = (upload_row(name, workloads.batch(name), is_pinned) for is_pinned, name in cases)
    table("Host batch to GPU, mean over counts", rows)


def loader():
    rows = (loader_row(name, workloads.sample(name)) for name in PRESETS)
    table(f"A batch from {WORKERS} workers to the GPU", rows)


def busy():
    rows = (busy_row(name, workloads.sample(name)) for name in PRESETS)
    table("An upload under a busy GPU: what it adds to the step, and the host's time", rows)


TABLES = {each.__name__: each for each in (upload, busy, loader, pack)}


def main(only=None):
    if IS_EMULATED or not torch.cuda.is_available():
        print("\nThe GPU benchmarks need a real GPU, and there is none.")
        return
    if only not in (None, *TABLES):
        raise SystemExit(f"There is no table gpu.{only}. Choose from {', '.join(TABLES)}.")
    if only is None:
        print(f"\nOn {torch.cuda.get_device_name()}")
    for name in [only] if only else TABLES:
        TABLES[name]()
