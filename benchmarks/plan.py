"""Planning an epoch, and balancing its steps."""

import contextlib
import itertools
import random
import re
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DistributedSampler

import ddpsync
from benchmarks import workloads
from benchmarks.tools import duration, on_ranks, race, table
from ddpsync.core.seeds import permutation
from ddpsync.data.plan import Layout, Recipe, Tail


def peak_mebibytes(function):
    """Counts Python's and numpy's memory but not torch's, which favours DistributedSampler."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 2**20:.0f} MiB"


def planning_row(samples, ranks):
    def ours():
        plan = Layout(ranks, 1, False, Tail.REPEAT).plan(Recipe(samples, 1).order())
        return plan.digest(), plan.batch(0, 0)

    contenders = {
        "ddpsync": ours,
        "`DistributedSampler`": lambda: next(iter(DistributedSampler(range(samples), ranks, 0))),
    }
    times = race(contenders, rounds=3, calls=1)
    return {"samples": f"{samples:,}", "ranks": f"{ranks:,}"} | {
        name: f"{duration(times[name])}, {peak_mebibytes(function)}"
        for name, function in contenders.items()
    }


class Endless:
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        while True:
            yield self.draw()


MILLION = 10**6
SAMPLERS = {
    "`RandomSampler`": (10 * MILLION, lambda count: data.RandomSampler(range(count))),
    "`WeightedRandomSampler`": (
        10 * MILLION,
        lambda count: data.WeightedRandomSampler(torch.ones(count), count),
    ),
    "`SubsetRandomSampler` of a tensor": (
        2 * MILLION,
        lambda count: data.SubsetRandomSampler(torch.arange(count)),
    ),
    "a `range`": (10 * MILLION, range),
}
ENDLESS = {
    "`itertools.count()`": (1000, lambda _: itertools.count()),
    "`random.randrange`": (1000, lambda count: Endless(lambda: random.randrange(count))),
    "the same on a large dataset": (
        10 * MILLION,
        lambda count: Endless(lambda: random.randrange(count)),
    ),
    "`torch.randint`": (1000, lambda count: Endless(lambda: torch.randint(count, ()).item())),
    "`RandomSampler(num_samples=10**10)`": (
        1000,
        lambda count: data.RandomSampler(range(count), True, 10**10),
    ),
}


def peak_bytes():
    """Of this process alone. The peak in `getrusage` is inherited from its parent."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def first_batch(process, name, is_ours):
    """The seconds until the first batch or a refusal, and the bytes that peak memory grew by."""
    count, build = (SAMPLERS | ENDLESS)[name]
    loader = (ddpsync.Loader if is_ours else data.DataLoader)(range(count), sampler=build(count))
    before, start = peak_bytes(), time.perf_counter()
    with contextlib.suppress(ddpsync.DdpsyncError) if name in ENDLESS else contextlib.nullcontext():
        next(iter(loader))
    seconds = time.perf_counter() - start
    return seconds, peak_bytes() - before


def sampler_row(name):
    (seconds, ours), (_, theirs) = (
        on_ranks(1, first_batch, name, each)[0] for each in (True, False)
    )
    count = SAMPLERS[name][0]
    return {
        "sampler": name,
        "samples": f"{count:,}",
        "ddpsync": f"{duration(seconds)}, {ours / 2**20:.0f} MiB",
        "`DataLoader`": f"{theirs / 2**20:.0f} MiB",
        "more bytes a sample": f"{(ours - theirs) / count:.1f}",
    }


def endless_row(name):
    ((seconds, grown),) = on_ranks(1, first_batch, name, True)
    return {
        "sampler": name,
        "dataset": f"{ENDLESS[name][0]:,}",
        "refused after": duration(seconds),
        "memory": f"{grown / 2**20:.0f} MiB",
    }


def balance_row(ranks):
    costs = workloads.scope_lengths() ** 2.0
    ratios = {"`cost=`": [], "random": [], "sorted in groups of 50": []}
    for seed in range(5):
        order = permutation(len(costs), seed)
        plan = Layout(ranks, 1, False, Tail.REPEAT).plan(order)
        balanced = plan.balanced(lambda batches: costs[batches.indices], seed).batches.indices
        # Hugging Face's length-grouped sampler does this when the batch size is 1.
        grouped = np.concatenate(
            [np.sort(costs[order[at : at + 50]])[::-1] for at in range(0, len(order), 50)]
        )
        for name, dealt in zip(ratios, (costs[balanced], costs[order], grouped), strict=True):
            steps = dealt[: len(dealt) // ranks * ranks].reshape(-1, ranks)
            ratios[name].append(steps.max(axis=1).sum() / steps.mean(axis=1).sum())
    return {"ranks": ranks} | {name: f"{np.mean(values):.2f}" for name, values in ratios.items()}


def main():
    sizes = [(1_000_000, 8), (10_000_000, 8), (10_000_000, 1024)]
    table("A shuffled plan on one rank, with its hash", (planning_row(*size) for size in sizes))
    table("The first batch of a sampler's epoch", map(sampler_row, SAMPLERS))
    table("An endless sampler without `steps_per_epoch=`", map(endless_row, ENDLESS))
    table("Slowest rank over mean: SCOPe lengths, cost L², batch 1", map(balance_row, (8, 64)))
