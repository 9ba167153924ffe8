import io
import itertools
import pickle
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import RandomSampler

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
    seed_everything,
)

ORDERS = {
    "shuffle": lambda: {"shuffle": True, "batch_size": 2},
    "cost": lambda: {"shuffle": True, "batch_size": 2, "cost": list(range(61))},
    "in place": lambda: {"batch_sampler": InPlaceBuckets(61)},
}
FIXTURES = Path(__file__).parent.parent / "fixtures"
FIXTURE_2 = torch.load(FIXTURES / "loader_state_2.pt", weights_only=True)
each_order = pytest.mark.parametrize("order", ORDERS)


def build(order, **options):
    return Loader(Noisy(61), spec=STEP_SPEC, seed=0, **ORDERS[order]() | options)


def take(loader, count=None):
    return [
        (batch["index"].tolist(), batch["step"], batch["noise"].tolist())
        for batch in itertools.islice(loader, count)
    ]


class NoisyStream(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (Noisy(0)[index] for index in torch.randperm(self.length).tolist())


def format_1_arguments(order, rank):
    """As they were when the fixture was made."""
    return {
        "shuffle": {"dataset": Noisy(61), "shuffle": True, "batch_size": 4},
        "in place": {"dataset": Noisy(61), "batch_sampler": InPlaceBuckets(61)},
        "own shards": {"dataset": Noisy(61), "sampler": range(rank, 20, 2), "shard": False},
        "stream": {"dataset": NoisyStream(9 + 3 * rank), "num_workers": 1},
    }[order]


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
    fixture = torch.load(FIXTURES / "loader_state_1.pt", weights_only=True)[order]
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


@pytest.mark.parametrize("order", FIXTURE_2)
def test_states_of_format_2_still_open(order):
    torch.manual_seed(99)
    loader = Loader(Noisy(61), spec=STEP_SPEC, **ORDERS[order]())
    loader.load_state_dict(FIXTURE_2[order]["state"])
    assert [list(row) for row in take(loader)] == FIXTURE_2[order]["rest"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("order", ["shuffle", "in place", "own shards", "stream"])
def test_format_1_finishes_its_epoch_with_the_same_batches_and_noise(process, order):
    fixture = torch.load(FIXTURES / "loader_state_1_on_two_ranks.pt", weights_only=True)[order]
    state, seen = fixture["state"], []
    for count in (2, None):  # the state is saved again on the way
        torch.manual_seed(0)
        loader = Loader(spec=STEP_SPEC, **format_1_arguments(order, process.rank))
        loader.load_state_dict(state)
        seen += take(loader, count)
        state = saved(loader)
    assert [list(row) for row in seen] == fixture["rest"][process.rank]


class Rerolled:
    """Each epoch picks other items, by a global generator."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.items[index]

    def reroll(self):
        self.items = random.sample(range(10**6), 40)


class Rerolling:
    def __init__(self, dataset, moment):
        self.dataset, self.moment = dataset, moment

    def set_epoch(self, epoch):
        if self.moment == "set_epoch":
            self.dataset.reroll()

    def __iter__(self):
        if self.moment == "iter":
            self.dataset.reroll()
        return iter(range(40))


class Counting(Rerolled):
    """Its items depend on all the epochs before."""

    items = range(40)

    def set_epoch(self, epoch):
        self.items = range(self.items.stop, self.items.stop + 40)

    def state_dict(self):
        return {"first": self.items.start}

    def load_state_dict(self, state):
        self.items = range(state["first"], state["first"] + 40)


class OwnGenerator:
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(range(40), 40))

    def state_dict(self):
        return {"generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.generator.setstate(state["generator"])


class KnowsItsPlace:
    """Resumes by itself, as torchdata's samplers do."""

    place = first = 0

    def __iter__(self):
        first, self.first = self.first, 0
        for self.place in range(first + 1, 41):
            yield self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.first = self.place = state["place"]


class Picking(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (random.randrange(10**6) for _ in range(20))


def rerolling(moment):
    dataset = Rerolled()
    return {"dataset": dataset, "sampler": Rerolling(dataset, moment)}


WITH_STATE = {
    "reroll in set_epoch": lambda: rerolling("set_epoch"),
    "reroll in __iter__": lambda: rerolling("iter"),
    "a dataset's state": lambda: {"dataset": Counting(), "num_workers": 1},
    "a sampler's state": lambda: {"dataset": range(40), "sampler": OwnGenerator()},
    "a sampler's place": lambda: {"dataset": range(40), "sampler": KnowsItsPlace()},
    "generator=": lambda: {
        "dataset": range(40),
        "sampler": RandomSampler(range(40), generator=torch.Generator().manual_seed(1)),
    },
    "from_rank_zero": lambda: {
        "dataset": range(40),
        "sampler": RandomSampler(
            range(40), generator=torch.Generator().manual_seed(random.getrandbits(31))
        ),
        "from_rank_zero": True,
    },
    "a stream that picks": lambda: {"dataset": Picking()},
    "the same in a worker": lambda: {"dataset": Picking(), "num_workers": 1},
}


@pytest.mark.parametrize("name", WITH_STATE)
@pytest.mark.parametrize("done", [3, 10])
def test_a_state_holds_all_that_a_resume_needs(process, name, done):
    seed_everything(process.rank)
    loader = Loader(batch_size=2, **WITH_STATE[name]())
    indices_of(loader)
    batches = iter(loader)
    list(itertools.islice(batches, done))
    state = everyone(saved(loader))[0]
    expected = indices_of([*batches, *loader, *loader])

    seed_everything(7 + 3 * process.rank)
    loader = Loader(batch_size=2, **WITH_STATE[name]())
    loader.load_state_dict(state)
    seen = []
    while len(seen) < len(expected):
        seen += [index for batch in loader for index in batch.tolist()]
    assert seen == expected


def test_own_data_stays_on_its_rank_when_the_batch_size_changes(process):
    def fresh(size, **options):
        own = range(100 * process.rank, 100 * process.rank + 24)
        return Loader(own, size, shuffle=True, shard=False, **options)

    loader, smaller = fresh(4), fresh(2)
    seen = indices_of(itertools.islice(loader, 2))
    smaller.load_state_dict(state := everyone(saved(loader))[0])
    assert sorted(seen + indices_of(smaller)) == list(loader.dataset)
    alone = fresh(4, group=dist.new_subgroups(1)[0])
    alone.load_state_dict(state)
    with refused("cannot be finished on 1.*set_epoch"):
        list(alone)


def test_drop_last_holds_after_the_batch_size_changes():
    loader, larger = (Loader(range(40), size, drop_last=True) for size in (4, 5))
    next(iter(loader))
    larger.load_state_dict(saved(loader))
    assert [len(batch) for batch in larger] == [5] * 7


@pytest.mark.ranks(2, backends=["gloo"])
@pytest.mark.parametrize(
    "name", ["reroll in set_epoch", "a sampler's state", "a stream that picks"]
)
@pytest.mark.parametrize("done", [0, 3, 10])
def test_torch_distributed_checkpoint(process, tmp_path, name, done):
    import torch.distributed.checkpoint as checkpoint

    seed_everything(process.rank)
    loader, fresh = (Loader(batch_size=2, seed=0, **WITH_STATE[name]()) for _ in range(2))
    batches = iter(loader)
    list(itertools.islice(batches, done))
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": fresh}, checkpoint_id=tmp_path)
    expected = [batch.tolist() for batch in itertools.chain(batches, loader)][:10]
    assert [batch.tolist() for batch in itertools.chain(fresh, fresh)][:10] == expected
