"""The plan, for any number of ranks, without processes."""

import collections
import dataclasses

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from ddpsync.core.seeds import permutation
from ddpsync.data.batches import Batches, read_indices
from ddpsync.data.plan import Layout, Tail
from tests.helpers import joined

world_sizes = st.sampled_from([*range(1, 10), 1024])
sizes = st.integers(1, 5)
orders = st.builds(permutation, st.integers(1, 80), st.integers(0, 99))


@st.composite
def plans(draw, tails):
    indices, size = draw(orders), draw(st.none() | sizes)
    layout = Layout(draw(world_sizes), size, False, draw(st.sampled_from(tails)))
    cuts = sorted(draw(st.lists(st.integers(0, 80))))
    return layout.plan(indices if size else Batches.read(np.split(indices, cuts))), layout


def hands(plan, steps=None):
    return [
        [plan.batch(step, rank) for step in range(plan.steps_of(rank))[:steps]]
        for rank in range(plan.world_size)
    ]


def real(dealt):
    """The samples that are not filler, in the order of their batches' places."""
    batches = sorted(joined(dealt), key=lambda batch: batch.place)
    return joined(batch.indices[: batch.real] for batch in batches)


@given(plans(list(set(Tail) - {Tail.DROP})))
def test_each_sample_comes_once_and_filler_only_in_the_last_step(planned):
    plan, _ = planned
    dealt = hands(plan)
    assert real(dealt) == plan.batches.indices.tolist() and all(dealt)
    assert all(batch.real == len(batch.indices) for hand in dealt for batch in hand[:-1])
    assert plan.tail is Tail.LEAVE or len(set(map(len, dealt))) == 1
    places = [batch.place for batch in joined(dealt)]
    assert len(set(places)) == len(places)
    last = [hand[-1].real for hand in dealt if len(hand) == plan.steps]
    assert plan.real_in_last_step() == sum(last)


@given(orders, world_sizes, sizes)
def test_training_gives_the_samples_and_sizes_of_a_distributed_sampler(order, world_size, size):
    dealt = hands(Layout(world_size, size, False, Tail.REPEAT).plan(order))
    theirs = [
        order[list(DistributedSampler(order, world_size, rank, False))]
        for rank in range(world_size)
    ]
    ours = [joined(batch.indices for batch in hand) for hand in dealt]
    assert collections.Counter(joined(ours)) == collections.Counter(joined(theirs))
    assert set(map(len, ours)) == {len(theirs[0])}
    assert all(len(hand[-1].indices) - hand[-1].real <= 1 for hand in dealt)


@given(orders, world_sizes, sizes)
def test_repeats_can_be_cut_off_the_end(order, world_size, size):
    plan = Layout(world_size, size, False, Tail.REPEAT_LAST).plan(order)
    last = [hand[-1].indices for hand in hands(plan)]
    count = plan.real_in_last_step()
    assert len(set(map(len, last))) == 1 and joined(last)[:count] == order[-count:].tolist()


@given(orders, world_sizes, sizes)
def test_drop_last_drops_only_an_incomplete_step(order, world_size, size):
    kept = len(order) // (world_size * size) * world_size * size
    assert (
        real(hands(Layout(world_size, size, True, Tail.DROP).plan(order))) == order[:kept].tolist()
    )


@given(orders, world_sizes, sizes)
def test_evaluation_evens_the_steps_where_it_can(order, world_size, size):
    dealt = hands(Layout(world_size, size, False, Tail.LEAVE).plan(order))
    assert all(0 < len(batch.indices) <= size for batch in joined(dealt))
    assert size == 1 or len(set(map(len, dealt))) == 1
    has_filler = any(batch.real == 0 for batch in joined(dealt))
    assert has_filler == (len(order) < world_size)


@given(
    plans([Tail.REPEAT, Tail.LEAVE]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(1, 6), sizes), max_size=3),
    st.booleans(),
)
def test_resumes_on_any_ranks_and_sizes_repeat_and_miss_nothing(planned, stops, is_balanced):
    (plan, layout), seen = planned, []
    expected = sorted(plan.batches.indices.tolist())
    for steps, world_size, size in [*stops, (999, 1, 1)]:
        if is_balanced:
            plan = plan.balanced(Batches.sizes, seed=0)
        seen += hands(plan, steps)
        if steps >= plan.steps:
            break
        layout = dataclasses.replace(
            layout, world_size=world_size, batch_size=layout.batch_size and size
        )
        plan = plan.after(steps).rest(plan.world_size - 1).resized(layout, keeps_places=False)
    assert sorted(real(seen)) == expected
    places = [batch.place for batch in joined(seen) if batch.real]
    assert len(set(places)) == len(places)


@given(plans([Tail.REPEAT, Tail.REPEAT_LAST, Tail.PAD]), st.data())
def test_a_resume_on_the_same_ranks_has_the_same_filler(planned, data):
    plan, _ = planned
    done = data.draw(st.integers(0, plan.steps - 1))
    assert hands(plan.after(done).rest(plan.world_size - 1)) == [
        hand[done:] for hand in hands(plan)
    ]


def test_balancing_evens_out_steps_without_sorting_them_or_favouring_a_rank():
    costs = np.random.default_rng(0).uniform(60, 400, 8000) ** 2
    plan = Layout(8, 1, False, Tail.REPEAT).plan(range(8000))
    steps = costs[plan.balanced(lambda batches: costs, seed=0).batches.indices].reshape(-1, 8)
    assert steps.max(axis=1).sum() / steps.mean(axis=1).sum() < 1.05
    assert 0.4 < (np.diff(steps.mean(axis=1)) > 0).mean() < 0.6
    assert np.bincount(steps.argmax(axis=1)).min() > 100


def test_indices_take_the_narrowest_form_that_holds_them():
    many = list(range(20_000))
    for keys, dtype in [
        (torch.arange(20_000), np.int32),
        ([*many, 2**40, 5], np.int64),
        ([*many, "last"], object),
        ([*many, 2**70], object),
        ([0.5], object),
    ]:
        indices = read_indices(keys)
        assert indices.dtype == dtype and indices.tolist() == list(keys)
