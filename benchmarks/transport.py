"""From workers to the training loop. Samples are ready-made, so only their way there is timed."""

import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import ddpsync
from benchmarks import workloads
from benchmarks.tools import compared, duration, table

WORKERS = 2


class Repeating:
    def __init__(self, samples, length=10**6):
        self.samples, self.length = samples, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.samples[index % len(self.samples)]


def cases():
    """A name, the dataset, the loaders' options and the number of batches to time."""
    for preset in workloads.PRESETS:
        yield preset, Repeating([workloads.sample(preset)]), {}, 24
    first = Repeating([workloads.sample(workloads.PRESETS[0])])
    yield "initial_training, own `collate_fn`", first, {"collate_fn": stack_each}, 24
    yield "21 cycles", Repeating([workloads.sample(workloads.PRESETS[0], 21)]), {}, 20
    yield (
        "5 to 80 MB, changing",
        Repeating(
            [workloads.flat(10, rows, 1000, 4) for rows in (31, 500, 120, 333, 77, 410, 250)]
        ),
        {},
        70,
    )
    yield "64 samples of 6 KB", Repeating([workloads.flat(6, 64, 4)]), {"batch_size": 64}, 500
    yield "tiny", Repeating([workloads.flat(1, 4)]), {}, 2000


def stack_each(samples):
    return {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}


def seconds_a_batch(batches, count, wait=lambda: None):
    """After as many batches again to warm up."""
    batches = iter(batches)
    for _ in range(2):
        wait()
        start = time.perf_counter()
        for _ in itertools.islice(batches, count):
            pass
    wait()
    return (time.perf_counter() - start) / count


def in_turns(contenders, count, wait=lambda: None, rounds=3):
    samples = [
        {name: seconds_a_batch(build(), count, wait) for name, build in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def pipelines(dataset, options):
    cycles = dataset[0]["aatype"].shape[-1]
    spec = workloads.spec(cycles)
    options = {"num_workers": WORKERS} | options
    return {
        "ddpsync": lambda: ddpsync.Loader(dataset, spec=spec, **options),
        "`DataLoader`, then slices": lambda: map(
            workloads.OpenFoldMethod(cycles=cycles), DataLoader(dataset, **options)
        ),
    }


def speed_row(name, dataset, options, count):
    return compared({"batch": name}, in_turns(pipelines(dataset, options), count))


def shared_bytes():
    line = next(
        line for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("Shmem:")
    )
    return 1024 * int(line.split()[1])


def stack_arrays(samples):
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def other_values():
    """Batches with no recycling dimension, or no tensors."""
    small = [{f"leaf{n}": np.ones(50, np.float32) for n in range(10)} for _ in range(64)]
    large = [{f"leaf{n}": np.ones(500_000, np.float32) for n in range(10)}]
    encoded = [bytes([number]) * 100_000 for number in range(64)]
    yield "64 images", [(torch.ones(3, 224, 224), 1)], 64, None, 60
    yield "64 samples of 10 small arrays", small, 64, None, 300
    yield "the same, as a list", small, 64, list, 300
    yield "20 MB of arrays, own `collate_fn`", large, 1, stack_arrays, 60
    yield "64 byte strings of 100 KB", encoded, 64, list, 100


def other_row(name, samples, size, collate, count):
    options = {"batch_size": size, "collate_fn": collate, "num_workers": WORKERS}
    contenders = {
        "ddpsync": lambda: ddpsync.Loader(Repeating(samples), **options),
        "`DataLoader`": lambda: DataLoader(Repeating(samples), **options),
    }
    return compared({"batch": name}, in_turns(contenders, count))


def overhead_row(workers):
    dataset = Repeating([{"x": torch.ones(4), "label": 1}])
    contenders = {
        "ddpsync": lambda: ddpsync.Loader(dataset, num_workers=workers),
        "with `max_failures`": lambda: ddpsync.Loader(dataset, num_workers=workers, max_failures=9),
        "`DataLoader`": lambda: DataLoader(dataset, num_workers=workers),
    }
    times = in_turns(contenders, 1000, rounds=21)
    extra = times["ddpsync"] - times["`DataLoader`"]
    return (
        {"workers": workers}
        | {name: duration(seconds) for name, seconds in times.items()}
        | {"extra": duration(extra)}
    )


def main():
    table("Overhead a batch on tiny samples", map(overhead_row, (0, 2)))
    table(f"A batch from {WORKERS} workers to the loop", itertools.starmap(speed_row, cases()))
    table("The same with nothing to trim", itertools.starmap(other_row, other_values()))
