"""Whether `Monitor` recovers injected delays and names their cures, and what it costs."""

import time
import warnings

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ddpsync
from benchmarks.loops import LOOPS, Probe, seconds_a_step
from benchmarks.tools import duration, on_ranks, table

STEPS, UNIT = 60, 0.02
TURNS = (np.arange(STEPS) + np.arange(2)[:, None]) % 2
COUNTS = np.random.default_rng(0).integers(0, 4, (2, STEPS))
# Units of loading and of compute, and the recycling count, by rank and step.
SCENARIOS = {
    "a slow loader": (2, 2, 0),
    "one slow rank": (0, [[2], [4]], 0),
    "a rotating straggler": (0, 2 + 2 * TURNS, 0),
    "unshared counts": (0, 1 + COUNTS, COUNTS),
}


class Sleeper(torch.nn.Linear):
    def forward(self, seconds):
        time.sleep(seconds)
        return super().forward(torch.ones(1))


def injected(name):
    return [np.broadcast_to(part, (2, STEPS)) for part in SCENARIOS[name]]


def run_scenario(process, name):
    loading, compute, counts = (part[process.rank] for part in injected(name))

    def batches():
        for step in range(STEPS):
            time.sleep(UNIT * loading[step])
            yield {"no_recycling_iters": int(counts[step]), "seconds": UNIT * compute[step]}

    model = DistributedDataParallel(Sleeper(1, 1))
    monitor = ddpsync.Monitor(model)
    for batch in monitor.watch(batches()):
        model(batch["seconds"]).backward()
    return monitor.report().to_dict()


def recovery_rows(process):
    return [recovery_row(name, run_scenario(process, name)) for name in SCENARIOS]


def recovery_row(name, summary):
    loading, compute, _ = (part[:, 1:] for part in injected(name))
    total = (loading + compute).max(axis=0).sum()
    truth = {
        "data": loading.mean(axis=0).sum() / total,
        "compute": compute.mean(axis=0).sum() / total,
    }
    truth["straggler"] = 1 - sum(truth.values())
    cells = {
        kind: f"{summary['fractions'][kind]:.1%} / {abs(share):.1%}"
        for kind, share in truth.items()
    }
    return (
        {"delay": name}
        | cells
        | {"largest saving": max(summary["savings"], key=summary["savings"].get)}
    )


class Slow(torch.utils.data.Dataset):
    def __init__(self, units):
        self.units = units

    def __len__(self):
        return len(self.units)

    def __getitem__(self, index):
        time.sleep(UNIT * self.units[index])
        return index


# Units of loading for each sample of an epoch, the epochs, and the options before and after the
# cure. A step computes for one unit.
WAITS = {
    "too few workers": ([4] * 60, 1, {"num_workers": 2}, {"num_workers": 6}),
    "slow samples": (
        [16 if index % 25 == 24 else 0.5 for index in range(130)],
        1,
        {"num_workers": 4, "prefetch_factor": 2},
        {"num_workers": 4},
    ),
    "short epochs": (
        [3] * 8,
        8,
        {"num_workers": 4},
        {"num_workers": 4, "prefetch_next_epoch": True},
    ),
}


def run_loader(name, kind, options):
    units, epochs, *_ = WAITS[name]
    loader, model = kind(Slow(units), **options), Sleeper(1, 1)
    monitor = ddpsync.Monitor(model)
    for _ in range(epochs):
        for _ in monitor.watch(loader):
            model(UNIT).backward()
    return monitor.report().to_dict()


def cure_rows(name):
    *_, options, cure = WAITS[name]
    cured = run_loader(name, ddpsync.Loader, cure)
    for kind in (ddpsync.Loader, DataLoader):
        summary = run_loader(name, kind, options)
        cause = max(summary["loading"], key=summary["loading"].get)
        yield {
            "set-up": name,
            "loader": kind.__name__,
            "largest cause": cause,
            "saving promised": f"{summary['loading'][cause]:.0%}",
            "saved by the cure": f"{1 - cured['step_seconds'] / summary['step_seconds']:.0%}",
        }


def overhead(process, loop):
    monitor = ddpsync.Monitor(model := Probe())
    batches = [{"no_recycling_iters": torch.ones(1, 2, dtype=torch.long)}] * 150
    runs = [
        [
            seconds_a_step(loop, loader, model)
            for loader in (iter(batches), monitor.watch(iter(batches)))
        ]
        for _ in range(41)
    ]
    plain, watched = np.array(runs).T
    times = {"alone": plain, "watched": watched, "overhead": watched - plain}
    return {"loop": loop} | {name: duration(np.median(each)) for name, each in times.items()}


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    table("`Monitor` on 2 ranks: reported / injected", on_ranks(2, recovery_rows)[0])
    table("`Monitor` on waits for data", (row for name in WAITS for row in cure_rows(name)))
    table(
        "`Monitor`: a DDP step of a one-weight model, on 1 rank",
        (on_ranks(1, overhead, loop)[0] for loop in LOOPS),
    )
