"""Large ready-made batches from workers, beside SPDL, and the memory that looking ahead takes."""

import itertools
import statistics
import time

import numpy as np
import spdl.pipeline
import torch
from torch.utils.data import DataLoader, default_collate

import ddpsync
from benchmarks import workloads
from benchmarks.tools import compared, table
from benchmarks.transport import WORKERS, Repeating, in_turns
from tests.helpers import slab_bytes


def spdl_threads(dataset):
    builder = spdl.pipeline.PipelineBuilder().add_source(range(len(dataset)))
    builder.pipe(lambda index: default_collate([dataset[index]]), concurrency=WORKERS)
    pipeline = builder.add_sink(2 * WORKERS).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from pipeline


def speed_rows():
    dataset = Repeating([workloads.sample(workloads.PRESETS[0])])
    builders = {
        "ddpsync": lambda: ddpsync.Loader(dataset, num_workers=WORKERS, spec=workloads.spec()),
        "SPDL, threads": lambda: map(workloads.OpenFoldMethod(), spdl_threads(dataset)),
        "`DataLoader`": lambda: DataLoader(dataset, num_workers=WORKERS),
    }
    yield compared({"batches": "in a running epoch"}, in_turns(builders, 60, rounds=5))
    untrimmed = builders | {"ddpsync": lambda: ddpsync.Loader(dataset, num_workers=WORKERS)}
    yield compared({"batches": "the same, keeping all cycles"}, in_turns(untrimmed, 60, rounds=5))
    short = Repeating(dataset.samples, 30)
    for name, options in {"": {}, ", `prefetch_next_epoch`": {"prefetch_next_epoch": True}}.items():
        ours = ddpsync.Loader(short, num_workers=WORKERS, spec=workloads.spec(), **options)
        epochs = {
            "ddpsync": ours.__iter__,
            "SPDL, threads": lambda: spdl_threads(short),
            "`DataLoader`": DataLoader(short, num_workers=WORKERS).__iter__,
        }
        rounds = [{key: first_twenty(each) for key, each in epochs.items()} for _ in range(6)]
        times = {key: statistics.median(each[key] for each in rounds[1:]) for key in epochs}
        yield compared({"batches": f"the first 20 of a later epoch{name}"}, times)


def first_twenty(start_epoch):
    began, batches = time.perf_counter(), start_epoch()
    for _ in itertools.islice(batches, 20):
        pass
    seconds = (time.perf_counter() - began) / 20
    for _ in batches:
        pass
    return seconds


class Sleeping:
    def __init__(self, seconds, megabytes):
        self.seconds, self.sample = seconds, torch.ones(megabytes * 10**6, dtype=torch.uint8)

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, index):
        time.sleep(self.seconds[index])
        return self.sample


def peak(dataset, step, **options):
    most = 0
    for _ in ddpsync.Loader(dataset, num_workers=4, **options):
        time.sleep(step)
        most = max(most, slab_bytes())
    return f"{most / 1e6:,.0f} MB"


def memory_rows():
    jitter = np.random.default_rng(0).uniform(0.8, 1.2, 100)
    stall = np.where(np.arange(100) == 20, 3, 0.05)
    cases = {
        "loading keeps up, 10 MB": (Sleeping(0.05 * jitter, 10), 0.04, None),
        "too few workers, 10 MB": (Sleeping(0.16 * jitter, 10), 0.01, None),
        "a slow sample, 10 MB": (Sleeping(stall, 10), 0.04, None),
        "a slow sample, 333 MB, `prefetch_bytes=2e9`": (Sleeping(stall[:40], 333), 0.1, 2e9),
    }
    for name, (dataset, step, budget) in cases.items():
        yield {
            "case": name,
            "ddpsync": peak(dataset, step, prefetch_bytes=budget),
            "`prefetch_factor=2`": peak(dataset, step, prefetch_factor=2),
        }


def main():
    table(f"Ready-made 55 MB batches from {WORKERS} workers", speed_rows())
    table("Peak shared memory with 4 workers", memory_rows())
