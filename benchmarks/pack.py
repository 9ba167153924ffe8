"""The CPU pack on one thread, allocation included."""

import ctypes
import functools
import itertools

import torch

import ddpsync
from benchmarks import workloads
from benchmarks.tools import duration, race, table


def cases():
    yield from ((name, tree, -1) for name, tree in workloads.trees())
    yield "21 cycles", workloads.batch("initial_training", cycles=21), -1
    yield "3 cycles", workloads.batch("initial_training", cycles=3), -1
    yield "dim=1", workloads.flat(20, 8, 4, 300, 301), 1
    yield "bool", workloads.flat(20, 999, 701, 4, dtype=torch.bool), -1
    yield "bool, 3 cycles", workloads.flat(20, 999, 701, 3, dtype=torch.bool), -1
    yield "half, 21 cycles", workloads.flat(20, 299, 201, 21, dtype=torch.half), -1
    yield "batch of 10", workloads.batch("initial_training", size=10), -1


def copy_into(outputs, inputs):
    for output, source in zip(outputs, inputs, strict=True):
        output.copy_(source)


def row(name, tree, dim):
    leaves = workloads.cycled_leaves(tree)
    cycles, size = leaves[0].shape[dim], sum(leaf.nbytes for leaf in leaves)
    source, target = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)
    results = []
    for keep in range(1, cycles + 1) if cycles <= 4 else (1, 7, 14, cycles):
        outputs = workloads.cycled_leaves(workloads.pack_by_leaf(tree, keep, dim))
        inputs = [leaf.narrow(dim, 0, keep) for leaf in leaves]
        contenders = {
            "ddpsync": functools.partial(ddpsync.trim, tree, keep, dim=dim, pack=True),
            "memcpy": functools.partial(ctypes.memmove, target.data_ptr(), source.data_ptr(), size),
            "warm": functools.partial(copy_into, outputs, inputs),
            "fresh": functools.partial(workloads.pack_by_leaf, tree, keep, dim),
        }
        results.append(race(contenders, seconds=0.1, rounds=5))

    def ratios(top, bottom):
        return " / ".join(
            f"{times[top] / times[bottom]:.{2 if top == 'ddpsync' else 1}f}" for times in results
        )

    return {
        "batch": f"{name}, {workloads.megabytes(tree)} MB",
        "all cycles": duration(results[-1]["ddpsync"]),
        "time over `memcpy`'s": ratios("ddpsync", "memcpy") if size > 1e7 else "-",
        "gain on torch": ratios("fresh", "ddpsync"),
        "gain on torch with outputs reused": ratios("warm", "ddpsync"),
    }


def main():
    table(
        "CPU pack, for each number of cycles kept (of 21: 1 / 7 / 14 / 21)",
        itertools.starmap(row, cases()),
    )
