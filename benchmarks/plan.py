"""Planning an epoch, and balancing its steps."""

import tracemalloc

import numpy as np
from torch.utils.data import DistributedSampler

from benchmarks import workloads
from benchmarks.tools import duration, race, table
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
    table("Slowest rank over mean: SCOPe lengths, cost L², batch 1", map(balance_row, (8, 64)))
