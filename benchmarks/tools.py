"""Timing, tables and rank processes."""

import multiprocessing
import os
import statistics
import time

import torch

import ddpsync
from tests.world import free_port, rank_environment


def race(contenders, seconds=0.3, rounds=9, wait=lambda: None, calls=None):
    """The median seconds a call of each function. They take turns, so drift hits all alike."""

    def timed(function, count):
        start = time.perf_counter()
        for _ in range(count):
            function()
        wait()
        return (time.perf_counter() - start) / count

    counts = {}
    for name, function in contenders.items():
        timed(function, 2)
        counts[name] = calls or max(int(seconds / rounds / timed(function, 2)), 1)
    samples = [
        {name: timed(function, counts[name]) for name, function in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def duration(seconds):
    unit, scale = next(
        pair
        for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("µs", 0))
        if abs(seconds) >= pair[1]
    )
    return f"{seconds / (scale or 1e-6):.3g} {unit}"


def table(title, rows):
    """Prints rows, which are dicts with the same keys, as they come."""
    print(f"\n### {title}\n")
    for number, row in enumerate(rows):
        if number == 0:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


def compared(label, times):
    """A row of times that ends with ddpsync's gain over the best of the others."""
    best = min(seconds for name, seconds in times.items() if name != "ddpsync")
    return (
        label
        | {name: duration(seconds) for name, seconds in times.items()}
        | {"gain": f"{best / times['ddpsync']:.1f}x"}
    )


def _run_rank(connection, function, arguments, rank, size, port):
    os.environ.update(rank_environment(rank, size, port))
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    connection.send(function(ddpsync.init("cpu"), *arguments))


def on_ranks(size, function, *arguments, method="spawn"):
    """Returns each rank's `function(process, *arguments)`, from fresh processes on gloo."""
    context, port = multiprocessing.get_context(method), free_port()
    ranks = []
    for rank in range(size):
        ours, theirs = context.Pipe()
        process = context.Process(
            target=_run_rank, args=(theirs, function, arguments, rank, size, port)
        )
        process.start()
        theirs.close()
        ranks.append((ours, process))
    results = [connection.recv() for connection, _ in ranks]
    for _, process in ranks:
        process.join()
    return results
