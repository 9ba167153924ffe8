"""The plan, for any number of ranks, without processes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ddpsync.core.seeds import permutation
from ddpsync.data.plan import Batches, Deal, Plan
from tests.helpers import joined

world_sizes = st.sampled_from([*range(1, 10), 1024])


@st.composite
def plans(draw):
    indices = permutation(draw(st.integers(1, 80)), draw(st.integers(0, 99)))
    if draw(st.booleans()):
        return Plan.of(Batches(indices, draw(st.integers(1, 5))))
    return Plan.of(Batches.of(np.split(indices, sorted(draw(st.lists(st.integers(0, 80)))))))


def hands(plan, world_size, tail="fill", steps=None):
    deals = [Deal(plan, world_size, rank, tail) for rank in range(world_size)]
    return [
        [(deal.place(step), deal.indices(step)) for step in range(len(deal))[:steps]]
        for deal in deals
    ]


def real(dealt):
    return sorted((place, batch) for place, batch in joined(dealt) if place >= 0)


def everything(plan):
    return [(number, plan.batches[number]) for number in range(len(plan.batches))]


@given(plans(), world_sizes)
def test_training_deals_each_batch_once_and_fills_only_the_last_step(plan, world_size):
    dealt = hands(plan, world_size)
    assert real(dealt) == everything(plan)
    assert len({len(hand) for hand in dealt}) == 1
    assert all(place >= 0 for hand in dealt for place, _ in hand[:-1])
    places = [place for place, _ in joined(dealt)]
    assert len(set(places)) == len(places)


@given(plans(), world_sizes)
def test_drop_last_drops_only_an_incomplete_step(plan, world_size):
    kept = len(plan.batches) // world_size * world_size
    assert sorted(joined(hands(plan, world_size, "drop"))) == everything(plan)[:kept]


@given(plans(), world_sizes)
def test_evaluation_has_filler_only_for_a_rank_with_nothing(plan, world_size):
    dealt = hands(plan, world_size, "leave")
    assert real(dealt) == everything(plan)
    assert len(joined(dealt)) == max(len(plan.batches), world_size) and all(dealt)


@given(
    plans(), st.lists(st.tuples(st.integers(1, 6), st.integers(0, 4)), max_size=3), st.booleans()
)
def test_resumes_on_any_ranks_repeat_and_miss_nothing(plan, stops, is_balanced):
    expected, seen = everything(plan), []
    for world_size, steps in [*stops, (3, 999)]:
        if is_balanced:
            plan = plan.balanced(plan.batches.sizes(), world_size, key=0)
        seen += hands(plan, world_size, steps=steps)
        if steps >= Deal(plan, world_size, 0).steps:
            break
        plan = plan.rest(plan.start + steps * world_size, spares=world_size - 1)
    assert real(seen) == expected


@given(plans(), st.integers(1, 6), st.data())
def test_a_resume_on_the_same_ranks_has_the_same_filler(plan, world_size, data):
    done = data.draw(st.integers(0, Deal(plan, world_size, 0).steps - 1))
    rest = plan.rest(done * world_size, spares=world_size - 1)
    assert hands(rest, world_size) == [hand[done:] for hand in hands(plan, world_size)]


@given(st.lists(plans(), min_size=1, max_size=4))
def test_ranks_that_shard_for_themselves_keep_their_batches(shards):
    dealt = hands(Plan.of_shards([shard.batches for shard in shards]), len(shards))
    assert [[batch for _, batch in hand] for hand in dealt] == [
        [batch for _, batch in everything(shard)] for shard in shards
    ]


def test_balancing_evens_out_steps_without_sorting_them_or_favouring_a_rank():
    costs = np.random.default_rng(0).uniform(60, 400, 8000) ** 2
    plan = Plan.of(Batches(np.arange(8000), 1)).balanced(costs, 8, key=0)
    steps = costs[plan.order].reshape(-1, 8)
    assert steps.max(axis=1).sum() / steps.mean(axis=1).sum() < 1.05
    assert 0.4 < (np.diff(steps.mean(axis=1)) > 0).mean() < 0.6
    assert np.bincount(steps.argmax(axis=1)).min() > 100
