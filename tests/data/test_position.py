"""Peeks, caught errors, epochs that the user sets, and epochs that carry on."""

import contextlib
import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from ddpsync import Broadcast, Loader, Spec
from tests.helpers import STEP_SPEC, everyone, indices_of, joined, refused

KINDS = [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]
each_kind = pytest.mark.parametrize("options", KINDS)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.items[worker.id :: worker.num_workers] if worker else self.items)


def build(is_stream, **options):
    return Loader(
        Stream(range(12)) if is_stream else range(12), shuffle=not is_stream, seed=0, **options
    )


@each_kind
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("at", [0, 1, 5, 11])
def test_a_peek_in_a_pass_changes_nothing(options, is_stream, at):
    if at == 0 and is_stream and "persistent_workers" in options:
        pytest.skip("a stream's persistent workers serve one iterator")
    reference, loader, seen = build(is_stream), build(is_stream, **options), []
    for number, batch in enumerate(loader):
        if number == at:
            before = loader.state_dict()
            next(iter(loader))
            assert loader.state_dict() == before
        seen.append(batch.item())
    assert [seen, indices_of(loader)] == [indices_of(reference), indices_of(reference)]


@each_kind
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_peek_before_a_pass_or_after_a_restore_is_undone(options, is_stream, is_kept):
    expected, loader = indices_of(build(is_stream)), build(is_stream, **options)
    for done in (0, 5):
        peek = iter(loader)
        assert next(peek).item() == expected[done]
        peek = peek if is_kept else None
        assert indices_of(itertools.islice(loader, 5)) == expected[done : done + 5]
        loader.load_state_dict(loader.state_dict())


def test_a_state_leaves_out_a_peek_inside_a_pass_that_was_then_broken_off():
    loader = Loader(range(10))
    for batch in loader:
        if batch == 3:
            next(iter(loader))
            break
    assert [loader.state_dict()[name] for name in ("epoch", "done")] == [0, 4]


def test_one_batch_after_another_are_different_batches():
    loader = Loader(range(1000), shuffle=True, seed=0)
    assert len({next(iter(loader)).item() for _ in range(20)}) >= 18
    assert len({next(iter(loader)).item() for _ in itertools.islice(loader, 20)}) >= 18


@pytest.mark.ranks(1, 2)
@each_kind
def test_a_loader_zipped_with_itself_is_not_paired(process, options):
    loader = Loader(range(200), shuffle=True, **options)
    pairs = [(one.item(), other.item()) for one, other in zip(loader, loader, strict=True)]
    assert sum(one == other for one, other in pairs) < 10
    for side in zip(*joined(everyone(pairs)), strict=True):
        assert sorted(side) == list(range(200))


def test_a_stream_zipped_with_itself_is_refused():
    loader = build(is_stream=True)
    with refused("Build a Loader for each"):
        list(zip(loader, loader, strict=True))


class Flaky:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 7:
            raise OSError("unreadable")
        return {"index": index, "scale": 1.0}


def catching(loader):
    batches, seen = iter(loader), []
    while True:
        try:
            seen.append(next(batches))
        except OSError:
            seen.append(None)
        except StopIteration:
            return seen


@each_kind
@pytest.mark.parametrize("properties", [{}, {"scale": Broadcast()}])
def test_a_pass_goes_on_after_a_caught_error(process, options, properties):
    spec = Spec({"step": lambda rng, step: step} | properties)
    seen = catching(Loader(Flaky(), spec=spec, **options))
    assert [batch and (batch["index"].item(), batch["step"]) for batch in seen] == [
        None if index == 7 else (index, index // 2) for index in range(process.rank, 20, 2)
    ]


@each_kind
def test_a_stream_goes_on_after_a_caught_error(process, options):
    def collate(samples):
        return Flaky()[samples[0]]["index"]

    own = range(process.rank, 20, 2)
    seen = catching(Loader(Stream(own), collate_fn=collate, **options))
    assert seen == [None if index == 7 else index for index in own]


def test_weights_that_are_set_after_len_are_used():
    sampler = WeightedRandomSampler([1, 0], 5)
    loader = Loader(range(2), sampler=sampler)
    assert len(loader) == 5
    loader.sampler.weights = torch.tensor([0.0, 1.0])
    assert indices_of(loader) == [1] * 5


class Epochs:
    """Yields its epoch, which it keeps under `name`."""

    def __init__(self, name):
        self.name = name
        setattr(self, name, 0)

    def set_epoch(self, epoch):
        setattr(self, self.name, epoch)

    def __len__(self):
        return 2

    def __iter__(self):
        return iter([getattr(self, self.name)] * 2)


class EpochStream(Epochs, IterableDataset):
    pass


class EpochDataset(Epochs):
    def __getitem__(self, index):
        return getattr(self, self.name)


def loader_around(kind, name, **options):
    receiver = kind(name)
    if kind is Epochs:
        return Loader(range(99), sampler=receiver, **options), receiver
    return Loader(receiver, **options), receiver


each_receiver = pytest.mark.parametrize("kind", [Epochs, EpochStream, EpochDataset])


@each_kind
@each_receiver
def test_set_epoch_arrives_in_workers_and_after_a_resume(kind, options):
    loader, other = (loader_around(kind, "number", **options)[0] for _ in range(2))
    assert [set(indices_of(loader)) for _ in range(2)] == [{0}, {1}]
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    assert [set(indices_of(other)) for _ in range(2)] == [{2}, {3}]


@each_receiver
@pytest.mark.parametrize("name", ["epoch", "number"])
def test_an_epoch_that_the_user_sets_directly_stands(kind, name):
    loader, receiver = loader_around(kind, name)
    for epoch in (37, 38, 5, 5, 0, 0):
        receiver.set_epoch(epoch)
        assert indices_of(loader) == [epoch] * 2


@each_receiver
@pytest.mark.parametrize("name", ["epoch", "number"])
def test_what_an_earlier_loader_has_set_is_not_taken_for_the_users_choice(kind, name):
    _, receiver = loader_around(kind, name)
    for epoch in range(4):
        loader = Loader(range(99), sampler=receiver) if kind is Epochs else Loader(receiver)
        loader.set_epoch(epoch)
        assert indices_of(loader) == [epoch] * 2


class Forwards:
    """Keeps its epoch out of sight."""

    def __init__(self):
        self.inner = EpochDataset("number")

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.inner[index]


@each_kind
@pytest.mark.parametrize("validates_first", [False, True])
def test_loaders_that_share_a_dataset_keep_to_the_users_epochs(options, validates_first):
    dataset = Forwards()
    loaders = [Loader(dataset, **options), *[Loader(dataset, training=False, **options)] * 2]
    for epoch in (0, 0, 3, 1):
        dataset.set_epoch(epoch)
        for loader in loaders[::-1] if validates_first else loaders:
            assert indices_of(loader) == [epoch] * 2
    assert vars(dataset).keys() == {"inner"}


def test_a_set_epoch_that_needs_more_than_the_epoch_is_left_to_the_user():
    class Annealed(EpochDataset):
        def set_epoch(self, epoch, total):
            self.epoch = total - epoch

    loader = Loader(Annealed("epoch"))
    loader.dataset.set_epoch(1, 9)
    assert indices_of(loader) == [8, 8]


@each_kind
def test_a_stream_that_is_its_own_iterator(options):
    class Restarts(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            self.rest = iter(range(worker.id, 9, worker.num_workers) if worker else range(9))
            return self

        def __next__(self):
            return next(self.rest)

    loader = Loader(Restarts(), batch_size=2, **options)
    for _ in range(2):
        assert sorted(indices_of(itertools.islice(loader, 99))) == list(range(9))


def test_a_peek_does_not_move_a_samplers_generator():
    def fresh():
        generator = torch.Generator().manual_seed(0)
        return Loader(range(20), sampler=RandomSampler(range(20), generator=generator))

    loader, reseeded = fresh(), fresh()
    next(iter(loader)), next(iter(reseeded))
    reseeded.sampler.generator.manual_seed(1)
    assert indices_of(loader) == indices_of(fresh()) != indices_of(reseeded)


def test_a_copy_has_its_own_position():
    loader = Loader(range(20), shuffle=True, seed=0)
    twin = copy.copy(loader)
    assert [indices_of(loader) for _ in range(2)] == [indices_of(twin) for _ in range(2)]


def test_the_view_of_the_batching_cannot_be_changed_in_vain():
    with refused("batch_sampler="):
        Loader(range(8), batch_size=2).batch_sampler.batch_size = 4


def test_two_loaders_keep_their_own_epochs_on_one_dataset():
    dataset = EpochDataset("epoch")
    training, evaluation, seen = Loader(dataset), Loader(dataset, training=False), []
    for _ in range(3):
        for batch in training:
            seen.append(batch.item())
            indices_of(evaluation)
    assert seen == [0, 0, 1, 1, 2, 2]


def test_a_warm_start_before_the_loader_is_built_goes_on():
    sampler = DistributedSampler(range(9), 1, 0)
    sampler.set_epoch(37)
    expected = list(sampler)
    loader = Loader(range(9), sampler=sampler)
    assert indices_of(loader) == expected
    assert indices_of(loader) != expected and sampler.epoch == 38


class Endless:
    def __iter__(self):
        generator = np.random.default_rng(0)
        while True:
            yield from generator.permutation(120)


class CountsRounds:
    """Its state says nothing of its place within a round."""

    def __init__(self):
        self.rounds = self.epoch = self.items = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.rounds += 1
        return iter(np.random.default_rng([self.rounds, self.epoch]).permutation(120))

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsItems(CountsRounds):
    def __iter__(self):
        while True:
            self.items += 1
            yield self.items * 7 % 120


@pytest.mark.parametrize("kind", [CountsRounds, CountsItems, DistributedSampler])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("stop", range(1, 7))
def test_short_epochs_resume_whatever_the_samplers_state_knows(kind, sets_epoch, stop):
    def run(epochs, state=None):
        sampler = kind(range(120), 1, 0) if kind is DistributedSampler else kind()
        loader, seen = Loader(range(120), sampler=sampler, steps_per_epoch=50, seed=0), []
        if state:
            loader.load_state_dict(state)
            loader.load_state_dict(loader.state_dict())
        for epoch in epochs:
            if sets_epoch:
                sampler.set_epoch(epoch)
            seen += indices_of(loader)
            sampler.learned = getattr(sampler, "learned", 0) + 1
        return seen, loader.state_dict(), sampler

    whole, _, _ = run(range(8))
    before, state, _ = run(range(stop))
    after, _, sampler = run(range(stop, 8), state)
    assert before + after == whole
    assert kind is DistributedSampler or sampler.learned == 8


CARRYING_ON = {
    "endless": lambda own: {"dataset": range(120), "sampler": Endless()},
    "generator=": lambda own: {
        "dataset": range(120),
        "sampler": RandomSampler(range(120), generator=torch.Generator().manual_seed(0)),
    },
    "global": lambda own: {"dataset": range(120), "sampler": RandomSampler(range(120))},
    "by epoch": lambda own: {
        "dataset": range(120),
        "sampler": DistributedSampler(range(120), 1, 0),
    },
    "stream": lambda own: {"dataset": Stream(own)},
    "stream with workers": lambda own: {"dataset": Stream(own), "num_workers": 2},
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", CARRYING_ON)
def test_short_epochs_carry_on_through_resumes_and_rebuilds(process, name):
    def fresh():
        own = range(process.rank, 120, process.world_size)
        return Loader(**CARRYING_ON[name](own), steps_per_epoch=24 // process.world_size, seed=3)

    loader, states, epochs = fresh(), [], []
    for _ in range(10):
        epochs.append([])
        for number, batch in enumerate(loader):
            epochs[-1].append(batch.item())
            states += [loader.state_dict()] if number == 2 else []
    for half in (epochs[:5], epochs[5:]):
        assert sorted(joined(everyone(joined(half)))) == list(range(120))
    for epoch in (3, 6):
        resumed, rebuilt = fresh(), fresh()
        resumed.load_state_dict(states[epoch])
        rebuilt.set_epoch(epoch)
        assert [indices_of(resumed) for _ in range(3)] == [
            epochs[epoch][3:],
            *epochs[epoch + 1 :][:2],
        ]
        assert indices_of(rebuilt) == epochs[epoch]


def test_the_steps_of_a_stream_that_carries_on():
    loader = Loader(Stream([{}] * 5), spec=STEP_SPEC, steps_per_epoch=3)
    assert [batch["step"] for _ in range(4) for batch in loader] == list(range(12))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": itertools.count()},
        {"batch_sampler": itertools.repeat([0] * 64)},
        {"sampler": RandomSampler(range(9), True, 10**10)},
    ],
)
def test_an_endless_sampler_is_refused(options):
    with refused("steps_per_epoch="):
        next(iter(Loader(range(9), **options)))


@pytest.mark.parametrize("options", [{}, {"sampler": range(10**12)}])
def test_a_short_epoch_of_a_huge_dataset(options):
    loader = Loader(range(10**12), steps_per_epoch=10, **options)
    assert indices_of([*loader, *loader]) == list(range(20))


class Unseeded(Stream):
    def __iter__(self):
        return ({"key": key, "shard": 0} for key in random.Random().sample(self.items, 1000))


class Augmented(Stream):
    def __iter__(self):
        return ({"key": key, "image": random.Random().random()} for key in self.items)


@pytest.mark.parametrize("kind", [Unseeded, Augmented])
def test_a_stream_resumes_only_if_it_repeats_its_order(process, kind):
    loader, other = (Loader(kind(range(process.rank, 2000, 2)), 10) for _ in range(2))
    list(itertools.islice(loader, 30))
    other.load_state_dict(loader.state_dict())
    with refused("Seed its shuffle") if kind is Unseeded else contextlib.nullcontext():
        assert len(list(other)) == 70
