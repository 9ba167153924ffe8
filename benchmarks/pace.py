"""The pace of eight ranks in lockstep under slow samples. Loads and steps are sleeps."""

import concurrent.futures
import itertools
import multiprocessing
import statistics
import time

import numpy as np
import spdl.pipeline
import torch.distributed as dist
from torch.utils.data import DataLoader

import ddpsync
from benchmarks import load_times as times
from benchmarks.load_times import STEP, WORKERS
from benchmarks.tools import on_ranks, table

RANKS, SHORT, LONG = 8, 80, 800
UNTIMED, TIMED = 2 * SHORT, 4 * SHORT


class Slow:
    """Each epoch has load times of its own."""

    def __init__(self, seconds, length):
        self.seconds, self.length, self.epoch = seconds, length, 0

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        time.sleep(self.seconds[(self.epoch * self.length + index) % len(self.seconds)])
        return np.zeros(1000, np.float32)


class Epochs:
    """One rank's batches of indices. They run on from epoch to epoch, as workers are kept."""

    def __init__(self, length, size):
        self.length, self.size, self.epochs = length, size, itertools.count()

    def __iter__(self):
        start = next(self.epochs) * self.length
        batches = np.arange(start, start + self.length).reshape(-1, RANKS, self.size)
        yield from batches[:, dist.get_rank()].tolist()


def ours(**options):
    return lambda data, size: ddpsync.Loader(data, size, num_workers=WORKERS, **options)


def torchs(**options):
    options |= {"num_workers": WORKERS, "persistent_workers": True}
    return lambda data, size: DataLoader(data, batch_sampler=Epochs(len(data), size), **options)


def sleep_for(seconds):
    time.sleep(seconds)
    return np.zeros(1000, np.float32)


class Spdl:
    """First ready, first served."""

    def __init__(self, executor):
        self.executor = executor

    def __call__(self, data, size):
        self.data, self.epochs, self.pool = data, Epochs(len(data), size), self.executor(WORKERS)
        return self

    def __iter__(self):
        seconds = (float(self.data.seconds[batch].sum()) for batch in self.epochs)
        builder = spdl.pipeline.PipelineBuilder().add_source(seconds)
        builder.pipe(sleep_for, concurrency=WORKERS, executor=self.pool).add_sink(2 * WORKERS)
        pipeline = builder.build(num_threads=1)
        with pipeline.auto_stop():
            yield from pipeline


CONTENDERS = {
    "ddpsync, `prefetch_next_epoch=True`": ours(prefetch_next_epoch=True),
    "ddpsync": ours(),
    "`DataLoader`": torchs(),
    "`DataLoader`, `prefetch_factor=16`": torchs(prefetch_factor=16),
    "`DataLoader`, `in_order=False`": torchs(in_order=False),
    "SPDL, threads": Spdl(concurrent.futures.ThreadPoolExecutor),
    "SPDL, processes": Spdl(concurrent.futures.ProcessPoolExecutor),
}


def seconds_a_step(batches, untimed, timed):
    for number, _ in enumerate(itertools.islice(batches, untimed + timed), 1):
        time.sleep(STEP)
        dist.barrier()
        if number == untimed:
            began = time.perf_counter()
    return (time.perf_counter() - began) / timed


def measure(process, name, runs):
    unloaded, loaded = [], []
    for kind, size, steps, seed in runs:
        seconds = times.load_times(kind, 3 * LONG * RANKS * size, seed, batch_size=size)
        loader = CONTENDERS[name](Slow(seconds, steps * RANKS * size), size)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        loaded.append(seconds_a_step(batches, UNTIMED, TIMED))
        del batches, loader
        unloaded.append(seconds_a_step(itertools.repeat(0), 2, 20))
    if isinstance(CONTENDERS[name], Spdl):
        CONTENDERS[name].pool.shutdown()
    return [statistics.median(unloaded) / each for each in loaded]


def shown(shares):
    spread = f" ({min(shares):.2f} to {max(shares):.2f})" if len(shares) > 1 else ""
    return f"{statistics.median(shares):.2f}{spread}"


def rows(columns):
    """The contenders mostly sleep, so four run side by side, each on ranks of its own."""
    runs = list(itertools.chain(*columns.values()))
    multiprocessing.set_forkserver_preload(["benchmarks.pace"])

    def run(name):
        return on_ranks(RANKS, measure, name, runs, method="forkserver")[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(run, CONTENDERS)
        for name, shares in zip(CONTENDERS, map(iter, results), strict=True):
            cells = {title: [next(shares) for _ in each] for title, each in columns.items()}
            yield {"loader": name} | {title: shown(each) for title, each in cells.items()}


def main():
    seeds = (101, 102, 103)
    columns = {
        f"{SHORT}-step epochs": [(times.lognormal, 1, SHORT, seed) for seed in seeds],
        "inside a long epoch": [(times.lognormal, 1, LONG, seed) for seed in seeds],
        "Pareto": [(times.pareto, 1, SHORT, 104)],
        "1 in 50 slow": [(times.two_kinds, 1, SHORT, 105)],
        "bursts": [(times.bursts, 1, SHORT, 106)],
        "batches of 4": [(times.lognormal, 4, SHORT, 107)],
    }
    table("The pace under slow samples, as a share of the pace with no loading", rows(columns))
