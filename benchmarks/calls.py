"""Every public call inside real training steps, plain and under Lightning, on untuned inputs."""

import collections
import functools
import itertools
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.utils.data import DistributedSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import ddpsync
from benchmarks import workloads
from benchmarks.cache import clone_sample
from benchmarks.loops import LOOPS, WARMUP, OpenFoldStyle, Probe, seconds_a_step
from benchmarks.tools import duration, on_ranks, table
from benchmarks.transport import Repeating

# A function that makes a sample, the batch size, `dim`, and the steps to time.
INPUTS = {
    "21 cycles": (lambda: workloads.sample("initial_training", cycles=21), 1, -1, 42),
    "`dim=1`": (lambda: workloads.flat(12, 6, 97, 211), 5, 1, 60),
    "bool and half": (
        lambda: {
            "masks": workloads.flat(9, 333, 257, 5, dtype=torch.bool),
            **workloads.flat(9, 333, 257, 5, dtype=torch.half),
        },
        3,
        -1,
        60,
    ),
    "64 small samples": (lambda: workloads.flat(7, 50, 3), 64, -1, 300),
    "depth 6": (lambda: workloads.deep(6), 1, -1, 100),
    "ten times the size": (lambda: workloads.sample("initial_training"), 10, -1, 24),
}


def in_steps(loop, functions, steps):
    """The median time of each function of the step's number, called once a step in a new order."""
    times, numbers = collections.defaultdict(list), itertools.count()

    def work():
        step = next(numbers)
        for name in random.Random(step).sample(list(functions), len(functions)):
            dist.barrier()
            start = time.perf_counter()
            functions[name](step)
            times[name].append(time.perf_counter() - start)

    LOOPS[loop](Probe(work), range(WARMUP + steps), lambda: None)
    return {name: statistics.median(times[name][WARMUP:]) for name in functions}


def both_sides(pairs):
    return {(name, side): pair[side] for name, pair in pairs.items() for side in range(len(pair))}


def time_batch_calls(process, loop, name):
    make, size, dim, steps = INPUTS[name]
    sample = make()
    batch = default_collate([sample] * size)
    cycles = batch["aatype"].shape[dim]
    spec, keep = workloads.spec(cycles, dim), (cycles + 1) // 2

    def broadcast_and_slice(step):
        count = torch.tensor(keep - 1)
        dist.broadcast(count, 0)
        return workloads.slice_by_leaf(batch, int(count) + 1, dim)

    method = workloads.OpenFoldMethod(cycles=cycles, dim=dim)
    pairs = {
        "`trim`": (
            lambda step: ddpsync.trim(batch, keep, dim=dim),
            lambda step: workloads.slice_by_leaf(batch, keep, dim),
        ),
        "`pack=True`": (
            lambda step: ddpsync.trim(batch, keep, dim=dim, pack=True),
            lambda step: workloads.pack_by_leaf(batch, keep, dim),
        ),
        "`sync_and_trim(step=)`": (
            lambda step: ddpsync.sync_and_trim(batch, spec, step=step),
            lambda step: method(batch),
        ),
        "without `step`": (lambda step: ddpsync.sync_and_trim(batch, spec), broadcast_and_slice),
    }
    times = in_steps(loop, both_sides(pairs), steps)
    dataset = Repeating([sample], length=2 * size * (WARMUP + steps))
    ours = ddpsync.Loader(dataset, size, shuffle=True, num_workers=1, spec=spec)
    for side, loader in enumerate([ours, OpenFoldStyle(dataset, method, size)]):
        times["a step from `Loader`", side] = seconds_a_step(loop, loader)
    return times


def batch_row(name):
    results = [on_ranks(2, time_batch_calls, loop, name)[1] for loop in LOOPS]
    return {"input": name} | {
        call: " / ".join(f"{times[call, 1] / times[call, 0]:.1f}x" for times in results)
        for call, _ in results[0]
    }


def gather_by_objects(values):
    parts = [None, None]
    dist.all_gather_object(parts, values)
    return torch.stack(parts, 1).flatten(0, 1)


def time_other_calls(process, loop):
    spec, sample = workloads.spec(21), workloads.flat(7, 50, 3)
    values = {"tree": workloads.deep(2), "stage": "finetune"}
    cache, private = ddpsync.SharedCache(loop), functools.cache(lambda key: sample)
    numbers, floats = [3, 0.5, 7], torch.ones(100_000)
    small, large = TensorDict(sample), TensorDict(workloads.flat(1000, 50, 3))
    folder, protein = tempfile.TemporaryDirectory(), workloads.sample("initial_training")
    on_disk = ddpsync.SharedCache("calls", path=folder.name)
    torch.save(sample, Path(folder.name, "small.pt"))
    torch.save(protein, Path(folder.name, "large.pt"))
    validation = ddpsync.Loader(range(2000), 100, training=False)
    results = torch.cat(list(validation)).half()
    rows = [torch.ones(3) for _ in results]
    samples = range(10**6)
    ours = ddpsync.Loader(
        samples, 64, shuffle=True, spec=ddpsync.Spec({"coin": ddpsync.Bernoulli(0.5)})
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = StatefulDataLoader(samples, 64, sampler=DistributedSampler(samples))
    passes = [iter(ours), iter(theirs)]
    for batches in passes:
        next(batches)
    pairs = {
        "`Spec.draw`, and `random.Random(step)`": (
            spec.draw,
            lambda step: random.Random(step).randint(0, 20),
        ),
        "`broadcast` of 15 values, and `broadcast_object_list`": (
            lambda step: ddpsync.broadcast(values),
            lambda step: dist.broadcast_object_list([values], 0),
        ),
        "`all_reduce` of 3 numbers, and `dist.all_reduce` on each": (
            lambda step: ddpsync.all_reduce(numbers, "sum"),
            lambda step: [dist.all_reduce(torch.tensor(each)) for each in numbers],
        ),
        "`all_reduce` of 100,000 floats, and `dist.all_reduce`": (
            lambda step: ddpsync.all_reduce(floats, "sum"),
            lambda step: dist.all_reduce(floats.clone()),
        ),
        "`current_properties`": (lambda step: ddpsync.current_properties(),),
        "`trim` of a `TensorDict` of 7 tensors, and its `apply`": (
            lambda step: ddpsync.trim(small, 2),
            lambda step: small.apply(lambda leaf: leaf[..., :2]),
        ),
        "The same with 1,000 tensors": (
            lambda step: ddpsync.trim(large, 2),
            lambda step: large.apply(lambda leaf: leaf[..., :2]),
        ),
        "A hit on disk on 7 small tensors, and `torch.load`": (
            lambda step: on_disk.get("small", lambda: sample),
            lambda step: torch.load(Path(folder.name, "small.pt")),
        ),
        "The same for 55 MB": (
            lambda step: on_disk.get("large", lambda: protein),
            lambda step: torch.load(Path(folder.name, "large.pt")),
        ),
        "A hit in memory on 7 small tensors, and `lru_cache` with copies": (
            lambda step: cache.get(step % WARMUP, lambda: sample),
            lambda step: clone_sample(private(step % WARMUP)),
        ),
        "The same for a batch of 64": (
            lambda step: [cache.get(key, lambda: sample) for key in range(64)],
            lambda step: [clone_sample(private(key)) for key in range(64)],
        ),
        "`gather` of 2,000 numbers, and `all_gather_object`": (
            lambda step: validation.gather(results),
            lambda step: gather_by_objects(results),
        ),
        "The same for a list of 2,000 tensors": (
            lambda step: validation.gather(rows),
            lambda step: dist.all_gather_object([None, None], rows),
        ),
        "`state_dict`, and `StatefulDataLoader`'s": (
            lambda step: ours.state_dict(),
            lambda step: theirs.state_dict(),
        ),
    }
    times = in_steps(loop, both_sides(pairs), 60)
    folder.cleanup()

    monitor = ddpsync.Monitor(model := Probe())
    seconds_a_step(loop, monitor.watch(range(2050)), model)
    dataset = Repeating([sample], length=64 * 2 * 32)
    audited = ddpsync.Loader(dataset, 64, shuffle=True)
    pairs = {
        "`audit` of 64 batches of 64": (lambda step: ddpsync.audit(audited),),
        "`report` on 2,048 steps": (lambda step: monitor.report().to_dict(),),
    }
    kept = {"prefetch_next_epoch": True, "max_failures": 9, "timeout": 60, "shard": "contiguous"}
    for name, each in {"small": sample, "55 MB": protein}.items():
        data = Repeating([each], length=2 * (WARMUP + (200 if each is sample else 20)))
        loaders = (
            ddpsync.Loader(data, num_workers=1, **kept),
            OpenFoldStyle(data, lambda batch: batch),
        )
        call = f"A step on {name} batches with the `Loader`'s options, and `DataLoader`"
        times |= {(call, side): seconds_a_step(loop, loaders[side]) for side in (0, 1)}
    return times | in_steps(loop, both_sides(pairs), 3)


def other_rows():
    results = {loop: on_ranks(2, time_other_calls, loop)[1] for loop in LOOPS}
    for call in dict.fromkeys(call for call, _ in results["plain"]):
        yield {"call and rival": call} | {
            loop: ", ".join(duration(times[key]) for key in times if key[0] == call)
            for loop, times in results.items()
        }


def main():
    table("Gain in a plain loop / under Lightning", map(batch_row, INPUTS))
    table("The other calls: ddpsync's time, then the rival's", other_rows())
