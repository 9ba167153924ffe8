import io
import itertools
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ddpsync import Loader
from tests.helpers import (
    STEP_SPEC,
    InPlaceBuckets,
    Noisy,
    assert_same,
    everyone,
    indices_of,
    joined,
    refused,
)

ORDERS = {
    "shuffle": lambda: {"shuffle": True, "batch_size": 2},
    "cost": lambda: {"shuffle": True, "batch_size": 2, "cost": list(range(61))},
    "in place": lambda: {"batch_sampler": InPlaceBuckets(61)},
}
each_order = pytest.mark.parametrize("order", ORDERS)


def build(order, **options):
    torch.manual_seed(0)
    return Loader(Noisy(61), spec=STEP_SPEC, **ORDERS[order]() | options)


def take(loader, count=None):
    return [
        (batch["index"].tolist(), batch["step"], batch["noise"].tolist())
        for batch in itertools.islice(loader, count)
    ]


def saved(loader):
    stored = io.BytesIO()
    torch.save(loader.state_dict(), stored)
    stored.seek(0)
    return torch.load(stored, weights_only=True)


def resumed(state, order, **options):
    loader = build(order, **options)
    loader.load_state_dict(state)
    return loader


@pytest.mark.ranks(1, 3)
@each_order
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "persistent_workers": True, "accumulate": 2}]
)
def test_two_resumes_in_one_epoch_are_exact(process, order, options):
    reference = build(order, **options)
    take(reference)
    expected = take(reference)

    loader = build(order, **options)
    take(loader)
    seen = []
    for count in (3, 2):
        seen += take(loader, count)
        states = everyone(saved(loader))
        assert_same(states[process.rank], states[0])
        loader = resumed(states[0], order, **options)
        assert_same(saved(loader), states[0])
        iter(loader), loader.set_epoch(1)
        assert len(loader) == len(expected)
    assert seen + take(loader) == expected
    assert take(loader, 1)[0][1] == expected[-1][1] + 1


@pytest.mark.ranks(3)
@each_order
@pytest.mark.parametrize("sizes", [(1, 3, 2), (3, 2, 1), (2, 1, 3)])
def test_resuming_on_other_numbers_of_ranks(process, order, sizes):
    state, steps = build(order).state_dict(), []
    for size, count in zip(sizes, (2, 3, None), strict=True):
        group, outcome = dist.new_group(range(size)), (None, [])
        if process.rank < size:
            loader = resumed(state, order, group=group)
            batches = take(loader, count)
            outcome = saved(loader), batches
        states, hands = zip(*everyone(outcome), strict=True)
        state = states[0]
        steps += zip(*hands[:size], strict=True)
    before_last = [index for step in steps[:-1] for indices, _, _ in step for index in indices]
    assert len(set(before_last)) == len(before_last)
    assert {*before_last, *(index for indices, _, _ in steps[-1] for index in indices)} == set(
        range(61)
    )
    assert [step[0][1] for step in steps] == list(range(len(steps)))


@pytest.mark.parametrize("order", ["shuffle", "cost"])
def test_resuming_with_another_batch_size(order):
    loader = build(order)
    seen = take(loader, 4)
    for size, count in [(5, 2), (3, None)]:
        loader = resumed(saved(loader), order, batch_size=size)
        seen += take(loader, count)
    assert sorted(joined(indices for indices, _, _ in seen)) == list(range(61))
    assert len(seen[4][0]) == 5 and len(seen[6][0]) == 3


def test_a_state_from_the_last_batch_goes_on_with_the_next_epoch():
    loader = build("shuffle")
    take(loader, len(loader))
    state = saved(loader)
    assert take(resumed(state, "shuffle")) == take(loader)
    again = resumed(state, "shuffle")
    again.set_epoch(0)
    assert take(again) == [] and len(take(again)) == 31


def test_a_sampler_that_shards_itself_resumes_from_the_first_ranks_state(process):
    def own():
        buckets = InPlaceBuckets(20)
        buckets.buckets = [
            [index + 20 * process.rank for index in bucket] for bucket in buckets.buckets
        ]
        return {"batch_sampler": buckets, "shard": False}

    loader = build("in place", **own())
    take(loader)
    seen = take(loader, 3)
    seen += take(resumed(everyone(saved(loader))[0], "in place", **own()))
    assert sorted(joined(indices for indices, _, _ in seen)) == list(
        range(20 * process.rank, 20 * process.rank + 20)
    )


def test_keys_that_are_not_integers_are_stored():
    keys = [("a", torch.tensor(1).numpy()[()]), ("b", 2)]
    loader, other = (Loader(dict.fromkeys(keys, 0) | {keys[1]: 7}, sampler=keys) for _ in range(2))
    next(iter(loader))
    other.load_state_dict(saved(loader))
    assert indices_of(other) == [7]


def test_the_state_of_the_built_in_shuffle_is_small():
    loader = Loader(range(1_000_000), shuffle=True)
    next(iter(loader))
    assert len(pickle.dumps(loader.state_dict())) < 500


@pytest.mark.parametrize("order", ["shuffle", "in place"])
def test_states_of_format_1_still_open(order):
    fixture = torch.load(
        Path(__file__).parent.parent / "fixtures" / "loader_state_1.pt", weights_only=True
    )[order]
    assert [
        [indices, step] for indices, step, _ in take(resumed(fixture["state"], order))
    ] == fixture["rest"]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"dataset_length": 60}, "another dataset.*60.*61"),
        ({"format": 3}, "format 3.*Upgrade"),
        ({"format": None}, "not the state"),
        ({"plan": {"start": 0}}, "damaged"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    loader = build("shuffle")
    with refused(message):
        loader.load_state_dict(loader.state_dict() | {"epoch": 5} | change)
    assert take(loader) == take(build("shuffle"))


def test_short_epochs_cover_a_shuffling_sampler():
    loader = Loader(
        range(40), sampler=torch.utils.data.RandomSampler(range(40)), steps_per_epoch=10
    )
    first, second = ([index for _ in range(4) for index in indices_of(loader)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(40)) and first != second
