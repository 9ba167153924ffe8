import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    default_collate,
    get_worker_info,
)

import ddpsync
from ddpsync import Broadcast, Choice, Loader, Spec, Uniform
from tests.helpers import (
    COUNT,
    SPEC,
    STEP_SPEC,
    Cycles,
    InPlaceBuckets,
    Noisy,
    count_of,
    everyone,
    generator_states,
    indices_of,
    joined,
    refused,
    seed_everything,
)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": RandomSampler(range(24))}])
def test_one_plan_however_ranks_are_seeded_or_used(process, order):
    seed_everything(process.rank)
    loader = Loader(range(24), batch_size=2, seed=0, **order)
    epochs = []
    for _ in range(3):
        if process.rank == 1:
            torch.rand(3), random.random(), iter(loader), len(loader)
        before = generator_states()
        epochs.append(indices_of(loader))
        assert generator_states() == before
        assert sorted(joined(everyone(epochs[-1]))) == list(range(24))
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.ranks(2, 3)
def test_a_bucketing_sampler_that_shuffles_with_the_global_random(process):
    seed_everything(process.rank)
    sampler = InPlaceBuckets(101)
    loader = Loader(range(101), batch_sampler=sampler)
    for _ in range(2):
        length, batches = len(loader), [batch.tolist() for batch in loader]
        assert length == len(batches) == -(-len(sampler) // process.world_size)
        steps = joined(zip(*everyone(batches), strict=True))
        assert sorted(joined(steps[: len(sampler)])) == list(range(101))


def test_a_plan_that_takes_more_than_one_message(process):
    loader = Loader(range(2000), 500, sampler=range(2000), from_rank_zero=True, training=False)
    assert loader.gather(indices_of(loader)) == list(range(2000))


def test_drop_last(process):
    assert (
        indices_of(Loader(range(11), batch_size=2, drop_last=True))
        == [[0, 1, 4, 5], [2, 3, 6, 7]][process.rank]
    )


class Strided:
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(range(self.rank, 8, 2))


def test_a_sampler_that_is_already_sharded(process):
    for sampler in (DistributedSampler(range(8), shuffle=False), Strided(process.rank)):
        with refused("shard=False"):
            list(Loader(range(8), batch_sampler=BatchSampler(sampler, 2, False)))
        assert indices_of(Loader(range(8), sampler=sampler, shard=False)) == list(
            range(process.rank, 8, 2)
        )


def test_uneven_shards_are_kept_with_a_warning_and_steps_stay_in_line(process):
    loader = Loader(
        range(5),
        sampler=range(process.rank, 5, 2),
        shard=False,
        spec=STEP_SPEC,
        collate_fn=lambda samples: {},
    )
    with pytest.warns(UserWarning, match="from 2 to 3 batches"):
        steps = [[batch["step"] for batch in loader] for _ in range(2)]
    assert steps == [[[0, 1, 2], [3, 4, 5]], [[0, 1], [3, 4]]][process.rank]


def test_a_sampler_with_randomness_of_its_own(process):
    sampler = RandomSampler(range(20), generator=torch.Generator().manual_seed(process.rank))
    with refused("plans for epoch 0 differ.*shard=False.*from_rank_zero=True"):
        list(Loader(range(20), sampler=sampler))
    assert sorted(
        joined(everyone(indices_of(Loader(range(20), sampler=sampler, from_rank_zero=True))))
    ) == list(range(20))


class Recording(list):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


def test_an_inner_sampler_sees_each_epoch_once():
    inner = Recording(range(4))
    loader = Loader(range(4), batch_sampler=BatchSampler(inner, 2, False))
    for _ in range(3):
        assert [len(loader) for _ in loader] == [2, 2]
    assert inner.epochs == [0, 1, 2]


def described(loader):
    return [(batch["index"].tolist(), batch["step"], batch["noise"].tolist()) for batch in loader]


@pytest.mark.parametrize("accumulate, steps", [(1, range(10)), (2, [0, 0, 1, 1, 2, 3, 3, 4, 4, 5])])
def test_rebuilding_each_epoch_is_the_same_as_going_on(accumulate, steps):
    def build():
        return Loader(Noisy(5), shuffle=True, spec=STEP_SPEC, accumulate=accumulate, seed=0)

    loader = build()
    epochs = [described(loader), described(loader)]
    assert [step for _, step, _ in joined(epochs)] == list(steps)
    fresh = build()
    fresh.sampler.set_epoch(1)
    assert described(fresh) == epochs[1]
    loader.set_epoch(1)
    assert described(loader) == epochs[1]


def noise_of(loader, epochs=2):
    return [
        value
        for _ in range(epochs)
        for batch in loader
        for value in batch["noise"].flatten().tolist()
    ]


def test_no_two_random_streams_are_alike_and_workers_change_nothing(process):
    noise = noise_of(Loader(Noisy(7), num_workers=2, seed=0))
    assert (
        noise
        == noise_of(Loader(Noisy(7), seed=0))
        == noise_of(Loader(Noisy(7), num_workers=1, persistent_workers=True, seed=0))
    )
    drawn = joined(everyone(noise + noise_of(Loader(Noisy(7), seed=1))))
    assert len(set(drawn)) == len(drawn)


def test_deliberate_repeats_are_kept_with_different_noise(process):
    batches = joined(
        everyone(list(Loader(Noisy(2), batch_sampler=[[0, 0], [0, 0], [1, 1], [1, 1]])))
    )
    assert sorted(indices_of(batch["index"] for batch in batches)) == [0] * 4 + [1] * 4
    assert len(torch.cat([batch["noise"] for batch in batches]).unique()) == 24


class BuildsWhatIsNeeded:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        properties = ddpsync.current_properties()
        return {
            "x": torch.zeros(properties["crop"], properties[COUNT] + 1),
            "full": torch.arange(4),
        }


def collate_and_sync(samples):
    return ddpsync.sync_and_trim(default_collate(samples))


CROPS = Spec({COUNT: Uniform(0, 3), "crop": Choice([6, 9])}, seed=3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate_fn", [None, collate_and_sync])
def test_properties_inside_workers(process, workers, collate_fn):
    loader = Loader(
        BuildsWhatIsNeeded(),
        2,
        num_workers=workers,
        spec=CROPS,
        collate_fn=collate_fn,
        device=process.device,
    )
    for step, batch in enumerate([*loader, *loader]):
        count, crop = CROPS.draw(step).values()
        assert batch["x"].shape == (2, crop, count + 1) and batch["x"].device == process.device
        assert batch["full"].tolist() == [list(range(count + 1))] * 2
        assert batch["crop"].tolist() == [[crop] * (count + 1)] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_collate_fn_takes_the_loaders_step_and_mode_without_a_spec(workers):
    loader = Loader(Cycles(4, rows=5), collate_fn=collate_and_sync, num_workers=workers)
    assert [count_of(batch) for batch in [*loader, *loader]] == [
        SPEC.draw(step)[COUNT] for step in range(8)
    ]
    loader = Loader(
        Cycles(4, rows=5), collate_fn=collate_and_sync, num_workers=workers, training=False
    )
    assert [count_of(batch) for batch in loader] == [3] * 4


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("count", [Broadcast(), Choice([1])])
def test_the_loader_broadcasts_in_the_main_process(process, workers, count):
    dataset = [
        {"x": torch.arange(4), COUNT: 1 + index % 2, "scale": float(index)} for index in range(4)
    ]
    spec = Spec({COUNT: count, "scale": Broadcast()}, cycles=4)
    batches = list(
        Loader(
            dataset,
            num_workers=workers,
            spec=spec,
            collate_fn=collate_and_sync,
            device=process.device,
        )
    )
    assert [(batch["x"].tolist(), batch["scale"].item()) for batch in batches] == [
        ([[0, 1]], 0),
        ([[0, 1]], 2),
    ]


def test_cost_matches_the_ranks_batches(process):
    costs = np.arange(40) ** 2
    for cost in (costs, lambda indices: costs[indices].sum()):
        first, second = everyone(indices_of(Loader(range(40), shuffle=True, cost=cost)))
        assert sorted(first + second) == list(range(40))
        assert all(abs(a - b) == 1 for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("order", [{}, {"sampler": range(100)}])
def test_short_epochs_carry_on_after_a_resume_on_more_ranks(process, order):
    alone = Loader(
        range(100),
        steps_per_epoch=5,
        group=[dist.new_group([rank]) for rank in range(2)][process.rank],
        **order,
    )
    assert indices_of([*alone, *alone]) == list(range(10))
    both = Loader(range(100), steps_per_epoch=5, **order)
    both.load_state_dict(alone.state_dict())
    assert sorted(joined(everyone(indices_of(both)))) == list(range(10, 20))


def test_len_between_epochs_does_not_fix_the_next_plan():
    sampler = [0, 1]
    loader = Loader(range(4), sampler=sampler)
    assert indices_of(loader) == [0, 1] and len(loader) == 2
    sampler[:] = [1, 2, 3]
    assert len(loader) == 3 and indices_of(loader) == [1, 2, 3]


def test_short_epochs_leave_no_sample_out(process):
    loader = Loader(range(12), shuffle=True, steps_per_epoch=2)
    assert len(loader) == 2
    assert sorted(joined(everyone(indices_of([*loader, *loader, *loader])))) == list(range(12))


@pytest.mark.parametrize(
    "sampler, expected", [(itertools.count(), range(10)), (range(4), [0, 1, 2, 3] * 2 + [0, 1])]
)
def test_steps_per_epoch_cuts_or_repeats_a_sampler(sampler, expected):
    assert indices_of(Loader(range(99), 2, sampler=sampler, steps_per_epoch=5)) == list(expected)


@pytest.mark.ranks(3)
def test_a_data_parallel_subgroup(process):
    group = dist.new_group([0, 2])
    if process.rank != 1:
        assert indices_of(Loader(range(4), group=group)) == [
            process.rank // 2,
            process.rank // 2 + 2,
        ]


class Keyed:
    def __getitem__(self, key):
        return key


def test_keys_of_any_kind_and_no_batching():
    keys = [("a", 1), ("b", 2)]
    assert list(Loader(Keyed(), sampler=keys, collate_fn=list)) == [[key] for key in keys]
    assert list(Loader(Keyed(), batch_size=None, sampler=[[0, 1], [2]])) == [[0, 1], [2]]


class Many(list):
    def __getitems__(self, indices):
        return [self.offset + index for index in indices]


def set_offset(worker):
    get_worker_info().dataset.offset = 100


def test_getitems_and_worker_init_fn_see_the_users_dataset():
    assert indices_of(Loader(Many(range(3)), 2, num_workers=1, worker_init_fn=set_offset)) == [
        100,
        101,
        102,
    ]


def test_a_loader_can_be_pickled_and_iterated_twice_at_once():
    loader = Loader(range(4), num_workers=1)
    assert [(a.item(), b.item()) for a, b in zip(loader, loader, strict=True)] == [
        (i, i) for i in range(4)
    ]
    assert indices_of(pickle.loads(pickle.dumps(loader))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options, message",
    [
        ([{}, {"dataset": range(9)}], "dataset lengths differ.*8.*9"),
        ([{}, {"batch_size": 2}], "plans.*differ"),
        ([{}, {"seed": 1}], "seeds differ"),
        ([{}, {"spec": SPEC}], "specs differ"),
        ([{}, {"sampler": []}], "epoch 0 is empty"),
        ([{"dataset": []}] * 2, "epoch 0 is empty"),
        ([{"batch_size": 8, "drop_last": True}] * 2, "epoch 0 is empty"),
        ([{"cost": [1] * 8}, {"cost": [1] * 7 + [float("nan")]}], "nan for sample 7"),
        ([{"cost": [1] * 7}] * 2, "7 numbers for 8 samples"),
        ([{"cost": sum}, {"cost": np.negative}], "one number for each batch"),
    ],
)
def test_bad_input_raises_on_every_rank(process, options, message):
    with refused(message):
        next(iter(Loader(**{"dataset": range(8)} | options[process.rank])))
    assert len(list(Loader(range(8)))) == 4


@pytest.mark.parametrize(
    "options, message",
    [
        ({"shuffle": True, "sampler": [0]}, "exclude each other"),
        ({"batch_size": 0}, "batch_size"),
        ({"accumulate": 0}, "accumulate"),
        ({"persistent_workers": True}, "num_workers"),
        ({"cost": [1], "shard": False}, "cost="),
    ],
)
def test_bad_arguments(options, message):
    with refused(message):
        Loader(range(1), **options)


def test_current_properties_outside_a_loader():
    with refused("pass it a default"):
        ddpsync.current_properties()


def divide_by_zero(samples):
    return 1 / 0


def stop(samples):
    raise StopIteration


@pytest.mark.parametrize("workers", [0, 1])
def test_errors_arrive_with_their_traceback(workers):
    with pytest.raises(ZeroDivisionError) as caught:
        list(Loader(range(2), num_workers=workers, collate_fn=divide_by_zero))
    assert "divide_by_zero" in str(caught.getrepr())
    with refused("StopIteration"):
        list(Loader(range(2), num_workers=workers, collate_fn=stop))


def test_it_has_the_attributes_of_a_data_loader(process):
    loader = Loader[int](range(9), 2, drop_last=False)
    assert (len(loader.sampler), len(loader.batch_sampler), len(iter(loader))) == (5, 3, 3)
    assert (loader.collate_fn, loader.drop_last, loader.timeout) == (default_collate, False, 0)
    loader.collate_fn, loader.num_workers = lambda samples: get_worker_info().id, 1
    assert list(loader) == [0] * 3
    for name in ("dataset", "batch_size", "sampler", "drop_last", "spec"):
        with pytest.raises(ValueError, match=f"{name} cannot be set"):
            setattr(loader, name, None)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_spec_that_cannot_reach_its_workers():
    with refused("spec cannot reach workers.*top level"):
        list(Loader(range(2), num_workers=1, spec=STEP_SPEC, multiprocessing_context="forkserver"))


def test_an_empty_evaluation_has_no_batches(process):
    loader = Loader([], training=False)
    assert (len(loader), list(loader), loader.gather([])) == (0, [], [])
