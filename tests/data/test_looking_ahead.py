"""Depth, the memory budget, and loading across the end of an epoch."""

import gc
import itertools
import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from ddpsync import ArgumentError, Loader
from ddpsync.data.depth import Depth
from ddpsync.data.memory import default_budget, free_bytes
from tests.helpers import (
    SPEC,
    STEP_SPEC,
    Cycles,
    Noisy,
    assert_same,
    everyone,
    refused,
    slab_bytes,
    wait_until,
)


@pytest.fixture(autouse=True)
def no_slabs_of_earlier_tests(request):
    if "budget_holds" in request.node.name:
        gc.collect()


def depth_after(took, waited, idle_share, prefetch_factor=None, load=1000):
    """Four workers, steps of 1/8 s, and a batch that is handed over after 100 seconds."""
    depth, ready = Depth(4, prefetch_factor), 100 + min(waited, 0)
    depth.steps.extend([0.125] * 32)
    depth.received(100, 400 * idle_share, 100 - max(waited, 0), ready - took, ready, load)
    return depth.batches


def test_depth_grows_only_if_the_step_has_waited_while_workers_were_idle():
    assert depth_after(took=2, waited=1, idle_share=0.4) == 6 * 16
    assert depth_after(took=2, waited=1, idle_share=0.02) == 8
    assert depth_after(took=1, waited=0.005, idle_share=0.9) == 8
    assert depth_after(took=2, waited=1, idle_share=0.4, prefetch_factor=3) == 12
    assert depth_after(took=90, waited=89, idle_share=0.4) == 256


def test_a_slow_sample_counts_if_only_a_wait_for_other_ranks_has_hidden_it():
    assert depth_after(took=2, waited=-1, idle_share=0.4) == 6 * 16
    assert depth_after(took=0.9, waited=-1, idle_share=0.4) == 8


def test_a_wait_for_fresh_shared_memory_does_not_ask_for_more_of_it():
    assert depth_after(took=2, waited=1, idle_share=0.4, load=0.001) == 8


def test_a_pause_does_not_count_as_idle_time_of_too_few_workers():
    depth = Depth(4, None)
    depth.steps.extend([0.01] * 31 + [5])
    depth.loads.extend([0.5] * 256)
    depth.received(now=10, idle=20, called=10, issued=4, ready=5, load=0.5)
    depth.steps.append(0.01)
    depth.received(now=10.6, idle=20, called=10.1, issued=10, ready=10.6, load=0.5)
    assert depth.batches == 8


class Stalling(Noisy):
    """Sample 8 takes until `ahead` samples are loaded, or else for `patience`."""

    def __init__(self, length, ahead, patience=60, size=0):
        super().__init__(length)
        self.ahead, self.patience, self.size = ahead, patience, size
        self.loaded = torch.zeros(length).share_memory_()
        self.own_generator = np.random.RandomState(0)

    def __getitem__(self, index):
        deadline = time.monotonic() + self.patience
        while index == 8 and self.loaded.sum() < self.ahead and time.monotonic() < deadline:
            time.sleep(0.01)
        self.loaded[index] = 1
        extra = {"own": self.own_generator.rand(), "bulk": torch.ones(self.size, dtype=torch.uint8)}
        return super().__getitem__(index) | extra


def test_idle_workers_read_on_past_a_slow_sample_and_nothing_changes():
    dataset = Stalling(100, ahead=50)
    batches, reference = iter(Loader(dataset, num_workers=2, seed=1)), Stalling(100, ahead=0)
    first = list(itertools.islice(batches, 9))
    assert dataset.loaded.sum() >= 50
    assert_same(first + list(batches), list(Loader(reference, num_workers=2, seed=1)))


def test_prefetch_factor_fixes_the_depth():
    dataset = Stalling(100, ahead=50, patience=0.5)
    batches = iter(Loader(dataset, num_workers=2, prefetch_factor=3))
    list(itertools.islice(batches, 9))
    assert dataset.loaded.sum() <= 9 + 6


def test_ranks_share_the_depth_that_one_has_needed(process):
    dataset = Stalling(120, ahead=30)
    loader = Loader(dataset, num_workers=2, check_data=False)
    list(loader)
    dataset.ahead, dataset.loaded[:] = 0, 0
    batches = iter(loader)
    next(batches)
    wait_until(lambda: dataset.loaded.sum() > 20)  # sample 8 was rank 0's
    assert everyone(len(list(batches))) == [59, 59]


@pytest.mark.parametrize("budget", [3, 6, 12])
def test_the_budget_holds_while_a_slow_sample_stalls(budget):
    size, peak = 1 << 20, 0
    dataset = Stalling(60, ahead=60, patience=0.4, size=size - 8192)
    for _ in Loader(dataset, num_workers=3, prefetch_bytes=budget * size):
        peak = max(peak, slab_bytes())
    assert min(budget - 2, 4) * size * 0.9 < peak <= budget * size + 8192


@settings(max_examples=10)
@given(st.lists(st.integers(1, 40), min_size=20, max_size=60), st.integers(1, 3))
def test_the_budget_holds_for_batches_of_any_size(sizes, workers):
    unit = 1 << 16
    dataset = [torch.full((size * unit,), size, dtype=torch.uint8) for size in [40, *sizes]]
    loader = Loader(dataset, num_workers=workers, prefetch_factor=8, prefetch_bytes=200 * unit)
    for batch, expected in zip(loader, dataset, strict=True):
        assert torch.equal(batch[0], expected) and slab_bytes() <= 200 * unit + 8192


@pytest.mark.parametrize("budget", [0, 1000, 1e3])
def test_a_batch_larger_than_the_budget_arrives(device, budget):
    dataset = Cycles(9)
    loader = Loader(dataset, None, num_workers=2, prefetch_bytes=budget, device=device)
    for _ in range(2):
        assert_same(list(loader), [dataset[index] for index in range(9)])


def test_the_budget_holds_after_a_break():
    dataset, budget = [torch.ones(1 << 18)] * 30, 4 << 20
    loader = Loader(dataset, num_workers=4, prefetch_bytes=budget, persistent_workers=True)
    for length in (5, 30):
        assert all(slab_bytes() <= budget + 8192 for _ in itertools.islice(loader, length))


def test_persistent_workers_that_wait_for_the_budget_survive_a_break():
    loader = Loader(Cycles(12), num_workers=2, prefetch_bytes=1, persistent_workers=True)
    for length in (3, 12, 2, 12):
        found = [batch["index"][0, 0].item() for batch in itertools.islice(loader, length)]
        assert found == list(range(length))


@pytest.mark.parametrize("budget", [-1, 1.5, "1G"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ArgumentError, match="prefetch_bytes"):
        Loader(range(3), num_workers=1, prefetch_bytes=budget)


@pytest.mark.parametrize(
    "membership, mount, names, stat",
    [
        ("0::/job/step", "", ("memory.max", "memory.current"), "active_file 7\ninactive_file 3"),
        (
            "5:cpu:/\n4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_inactive_file 10",
        ),
    ],
)
def test_free_memory_counts_every_cgroup_above_the_process(
    tmp_path, membership, mount, names, stat
):
    job = f"sys/fs/cgroup/{mount}/job"
    files = {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 2 kB", "proc/self/cgroup": membership}
    for folder, limit in ((job, "1000"), (f"{job}/step", "max")):
        files |= {f"{folder}/{names[0]}": limit, f"{folder}/{names[1]}": "400"}
        files[f"{folder}/memory.stat"] = stat
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_bytes(tmp_path) == 610
    (tmp_path / job / names[0]).write_text("99999")
    assert free_bytes(tmp_path) == 2048


def test_the_default_budget_is_divided_among_the_machines_ranks(monkeypatch):
    monkeypatch.setattr("ddpsync.data.memory.free_bytes", lambda: 6400)
    assert default_budget(held=0) == 1600
    monkeypatch.setenv("WORLD_SIZE", "128")
    assert default_budget(held=0) == 200
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert default_budget(held=40) == 410


class Rerolled(Noisy):
    """Its epochs depend on all earlier calls, and it counts its loads in each epoch."""

    def __init__(self, length):
        super().__init__(length)
        self.epoch, self.generator, self.roll = 0, np.random.RandomState(0), 0.0
        self.loads = torch.zeros(100, length).share_memory_()

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch, self.roll = epoch, self.generator.rand()

    def __getitem__(self, index):
        self.loads[self.epoch, index] += 1
        return super().__getitem__(index) | {"epoch": self.epoch, "roll": self.roll}


def seeded():
    return torch.Generator().manual_seed(5)


ORDERS = {
    "shuffle": lambda data: {"shuffle": True, "batch_size": 2},
    "weighted": lambda data: {"sampler": WeightedRandomSampler(range(1, 13), 10)},
    "own generator": lambda data: {"sampler": RandomSampler(data, generator=seeded())},
    "batch sampler": lambda data: {"batch_sampler": BatchSampler(RandomSampler(data), 2, False)},
    "short epochs": lambda data: {"shuffle": True, "steps_per_epoch": 4},
    "short epochs of a sampler": lambda data: {
        "sampler": RandomSampler(data),
        "steps_per_epoch": 4,
    },
    "own shards": lambda data: {"sampler": DistributedSampler(data), "shard": False},
    "contiguous": lambda data: {"shuffle": True, "shard": "contiguous", "accumulate": 2},
    "cost": lambda data: {"shuffle": True, "cost": range(12)},
}


@pytest.mark.ranks(2, backends=["gloo"])
@pytest.mark.parametrize("order", ORDERS)
def test_the_next_epoch_is_loaded_early_and_once_and_nothing_changes(process, order):
    def build(**options):
        data = Rerolled(12)
        options |= ORDERS[order](data) | {"spec": STEP_SPEC, "seed": 3, "check_data": False}
        return Loader(data, num_workers=2, **options)

    ours, plain = build(prefetch_next_epoch=True), build(persistent_workers=True)
    for epoch in range(4):
        assert_same(list(ours), list(plain))
        assert ours.dataset.epoch == epoch
        wait_until(lambda: ours.dataset.loads[epoch + 1].any())  # noqa: B023
    assert torch.equal(ours.dataset.loads[:4], plain.dataset.loads[:4])


def own_process(samples):
    return os.getpid()


def test_guesses_reach_over_several_short_epochs_with_the_same_workers():
    dataset = Rerolled(2)
    options = {"num_workers": 2, "prefetch_factor": 5, "collate_fn": own_process}
    loader = Loader(dataset, prefetch_next_epoch=True, **options)
    first = list(loader)
    wait_until(lambda: dataset.loads[5].all())
    assert [list(loader) for _ in range(8)] == [first] * 8
    del loader
    assert not set(first) & {child.pid for child in multiprocessing.active_children()}


def other_collate(samples):
    return [sample["noise"] for sample in samples]


CHANGES = {
    "another epoch": lambda loader: loader.set_epoch(7),
    "the same epoch": lambda loader: loader.set_epoch(0),
    "other weights": lambda loader: loader.sampler.weights[:6].zero_(),
    "the dataset's own epoch": lambda loader: loader.dataset.set_epoch(5),
    "a peek": lambda loader: next(iter(loader)),
    "a break": lambda loader: list(itertools.islice(loader, 9)),
    "a state": lambda loader: loader.load_state_dict(loader.state_dict()),
    "another collate_fn": lambda loader: setattr(loader, "collate_fn", other_collate),
    "more workers": lambda loader: setattr(loader, "num_workers", 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_work_for_an_epoch_that_turns_out_different_is_dropped(change):
    def run(**options):
        sampler = WeightedRandomSampler(range(1, 13), 10)
        loader = Loader(
            Rerolled(12), sampler=sampler, num_workers=2, seed=3, spec=STEP_SPEC, **options
        )
        first = list(loader)
        CHANGES[change](loader)
        return [first, list(loader), list(loader)]

    assert_same(run(prefetch_next_epoch=True), run())


def test_a_resume_is_exact_while_later_epochs_are_loading(device):
    def build():
        options = {"num_workers": 2, "seed": 3, "prefetch_factor": 9, "device": device}
        return Loader(Cycles(7, 9), shuffle=True, spec=SPEC, prefetch_next_epoch=True, **options)

    loader, resumed = build(), build()
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert_same([list(resumed), list(resumed)], [list(batches), list(loader)])


def test_a_loop_that_always_breaks_keeps_its_workers_and_their_generators(caplog):
    loader = Loader(Stalling(20, ahead=0), num_workers=1, prefetch_next_epoch=True)
    draws = [batch["own"].item() for _ in range(6) for batch in itertools.islice(loader, 3)]
    assert len(set(draws)) == 18 and caplog.text.count("cut short") == 1


def test_a_wrapper_that_hides_set_epoch_is_refused():
    with refused("the Subset holds a dataset that has set_epoch"):
        list(Loader(Subset(Rerolled(4), [0, 1]), num_workers=1, prefetch_next_epoch=True))


class SharedEpoch:
    def __init__(self):
        self.shared = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.shared.value = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.shared.value


def test_an_epoch_in_shared_memory_is_not_set_early(caplog):
    loader = Loader(SharedEpoch(), None, num_workers=2, prefetch_next_epoch=True)
    assert [list(loader) for _ in range(3)] == [[0] * 4, [1] * 4, [2] * 4]
    assert "shared memory" in caplog.text


def test_a_sampler_that_changes_the_dataset_is_refused():
    class Rerolling(RandomSampler):
        def set_epoch(self, epoch):
            self.data_source.chains = [epoch]

    dataset = Noisy(4)
    with refused("the sampler changes the dataset"):
        list(Loader(dataset, sampler=Rerolling(dataset), num_workers=1, prefetch_next_epoch=True))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("count, size, budget", [(64, 1, None), (1, 1 << 18, 8 << 20)])
def test_tensors_that_travel_outside_the_slabs_limit_the_depth_too(count, size, budget):
    def collate(samples):
        return [torch.ones(size).as_subclass(Tagged) for _ in range(count)]

    dataset = Stalling(100, ahead=50, patience=0.7)
    batches = iter(Loader(dataset, num_workers=2, collate_fn=collate, prefetch_bytes=budget))
    assert type(list(itertools.islice(batches, 9))[-1][0]) is Tagged
    assert dataset.loaded.sum() <= 9 + 8
