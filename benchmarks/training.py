"""End to end on two ranks: training steps a second, and validation."""

import itertools
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import ddpsync
from benchmarks import workloads
from benchmarks.loops import LOOPS, OpenFoldStyle
from benchmarks.tools import compared, on_ranks, race, table
from benchmarks.transport import Repeating
from examples.toy import Proteins, Recycler

WARMUP, STEPS = 12, 120
# The published A100 steps of OpenFold: 8.04 s with no recycling and 10.28 s with 0 to 3.
FIXED_SECONDS, CYCLE_SECONDS = 8.04, (10.28 - 8.04) / 1.5


class MsaModel(torch.nn.Module):
    """Recycles over `msa_feat`, the leaf that holds half of a batch's bytes."""

    def __init__(self, width):
        super().__init__()
        self.embed, self.mix = torch.nn.Linear(49, width), torch.nn.Linear(width, width)

    def forward(self, batch):
        cycles, state = batch["aatype"].shape[-1], 0
        for cycle in range(cycles):
            with torch.set_grad_enabled(cycle == cycles - 1):
                state = self.mix((self.embed(batch["msa_feat"][..., cycle]) + state).relu()).mean(
                    1, keepdim=True
                )
        return state.square().mean()


def steps_a_second(process, loop, width):
    dataset = Repeating([workloads.sample("initial_training")], length=2 * (WARMUP + STEPS + 1))
    loaders = {
        "ddpsync": lambda: ddpsync.Loader(
            dataset, shuffle=True, num_workers=1, spec=workloads.spec()
        ),
        "OpenFold's way, seeded alike": lambda: OpenFoldStyle(dataset, workloads.OpenFoldMethod(0)),
        "not seeded alike": lambda: OpenFoldStyle(dataset, workloads.OpenFoldMethod(process.rank)),
    }
    rates = {}
    for name, build in loaders.items():
        marks = []
        LOOPS[loop](MsaModel(width), build(), lambda marks=marks: marks.append(time.perf_counter()))
        rates[name] = STEPS / (marks[-1] - marks[WARMUP])
    return rates


def training_row(loop, width):
    ours, *rivals = (rates := on_ranks(2, steps_a_second, loop, width)[0]).values()
    label = {"loop": loop, "model width": width}
    return (
        label
        | {name: f"{rate:.1f}" for name, rate in rates.items()}
        | {"gain": " / ".join(f"{ours / rate:.2f}x" for rate in rivals)}
    )


def projection_row(ranks):
    slowest = sum(1 - (np.arange(1, 4) / 4) ** ranks)  # the expected largest of uniform counts
    shared, unshared = (FIXED_SECONDS + CYCLE_SECONDS * count for count in (1.5, slowest))
    return {
        "ranks": f"{ranks:,}",
        "shared counts": f"{shared:.2f} s",
        "unshared": f"{unshared:.2f} s",
        "gain": f"{unshared / shared:.2f}x",
    }


def validate(process):
    torch.manual_seed(0)
    proteins = Proteins(61, residues=256)
    model, dataset = Recycler(128).eval(), [proteins[index] for index in range(61)]

    @torch.no_grad()
    def losses(loader):
        return torch.cat([model(batch) for batch in loader])

    def sharded():
        loader = ddpsync.Loader(dataset, training=False)
        return loader.gather(losses(loader))

    def distributed_sampler():
        own = losses(DataLoader(dataset, sampler=DistributedSampler(dataset, shuffle=False)))
        parts = [torch.empty_like(own) for _ in range(process.world_size)]
        dist.all_gather(parts, own)
        return torch.stack(parts, 1).flatten()[: len(dataset)]  # without the repeated samples

    contenders = {
        "ddpsync": sharded,
        "`DistributedSampler` and `all_gather`": distributed_sampler,
        "all of it on each rank": lambda: losses(DataLoader(dataset)),
    }
    assert all(torch.equal(sharded(), each()) for each in contenders.values())
    return race(contenders, rounds=5, calls=1, wait=dist.barrier)


def main():
    rows = itertools.starmap(training_row, itertools.product(LOOPS, (16, 128)))
    table("Training steps a second: 2 CPU ranks, 1 worker each, 55 MB batches", rows)
    table(
        "A model, not a measurement: OpenFold's step on more ranks",
        map(projection_row, (8, 64, 1024)),
    )
    table(
        "Validation on 2 ranks, with the one-process result",
        [compared({"samples": 61}, on_ranks(2, validate)[0])],
    )
