"""Samples missed and repeated in one epoch, as each library would shard and resume it."""

import itertools
import random
import warnings

import torch.distributed as dist
from accelerate import skip_first_batches
from accelerate.data_loader import prepare_data_loader
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ddpsync
from benchmarks.tools import on_ranks, table

DATA = range(1200)


class Shuffling:
    """A custom sampler that uses the global `random`."""

    def __iter__(self):
        return iter(random.sample(DATA, len(DATA)))

    def __len__(self):
        return len(DATA)


# Each returns a loader at the start of its epoch, or at `done` batches with the `state` saved
# there.


def ours(sampler, rank, size, group, state, done):
    loader = ddpsync.Loader(DATA, shuffle=sampler is None, sampler=sampler, group=group)
    if state:
        loader.load_state_dict(state)
    return loader


def lightning(sampler, rank, size, group, state, done):
    """The Trainer restarts a DataLoader, and ends the epoch after the batches that are left."""
    sharded = DistributedSamplerWrapper(sampler or DATA, num_replicas=size, rank=rank, shuffle=True)
    return itertools.islice(DataLoader(DATA, sampler=sharded), len(sharded) - done)


def accelerate(sampler, rank, size, group, state, done):
    loader = DataLoader(DATA, shuffle=sampler is None, sampler=sampler)
    prepared = prepare_data_loader(
        loader, num_processes=size, process_index=rank, use_seedable_sampler=True, data_seed=0
    )
    return skip_first_batches(prepared, done)


def stateful(sampler, rank, size, group, state, done):
    """It does not shard a custom sampler, so Lightning's wrapper does that."""
    sharded = (
        DistributedSamplerWrapper(sampler, num_replicas=size, rank=rank)
        if sampler
        else StatefulDistributedSampler(DATA, size, rank)
    )
    loader = StatefulDataLoader(DATA, sampler=sharded)
    if state:
        loader.load_state_dict(state)
    return loader


LIBRARIES = {
    "ddpsync": ours,
    "Lightning": lightning,
    "Accelerate": accelerate,
    "`StatefulDataLoader`": stateful,
}
# A sampler, and the stretches of an epoch as (ranks, steps).
SCENARIOS = {
    "custom sampler, 2 ranks": (Shuffling(), [(2, None)]),
    "shuffle, two resumes": (None, [(2, 100), (2, 100), (2, None)]),
    "shuffle, resumed from 2 to 4 ranks": (None, [(2, 200), (4, None)]),
    "custom sampler, resumed from 4 to 2": (Shuffling(), [(4, 100), (2, None)]),
}


def run_epoch(process, build, sampler, stretches, groups):
    seen, state, done = [], None, 0
    for size, steps in stretches:
        random.seed(process.rank)
        if process.rank < size:
            loader = build(sampler, process.rank, size, groups[size], state, done)
            seen += [int(batch) for batch in itertools.islice(loader, steps)]
            state = loader.state_dict() if build in (ours, stateful) else None
        done += steps or 0
        box = [state]
        dist.broadcast_object_list(box)
        state = box[0]
    return seen


def measure(process):
    warnings.simplefilter("ignore")
    groups = {size: dist.new_group(range(size)) for size in (2, 4)}
    return {
        (scenario, name): run_epoch(process, build, *SCENARIOS[scenario], groups)
        for scenario in SCENARIOS
        for name, build in LIBRARIES.items()
    }


def main():
    by_rank = on_ranks(4, measure)

    def cell(scenario, name):
        seen = [index for each in by_rank for index in each[scenario, name]]
        return f"{len(DATA) - len(set(seen))} / {len(seen) - len(set(seen))}"

    rows = (
        {"epoch": scenario} | {name: cell(scenario, name) for name in LIBRARIES}
        for scenario in SCENARIOS
    )
    table("Missed / repeated of 1,200 samples, ranks seeded `seed + rank`", rows)
