"""What decides the order and the noise, and what does not."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, WeightedRandomSampler, get_worker_info

from ddpsync import Loader
from tests.helpers import (
    InPlaceBuckets,
    Noisy,
    everyone,
    generator_states,
    indices_of,
    is_unanimous,
    joined,
    seed_everything,
)


def rows(loader):
    return [(batch["index"].tolist(), batch["noise"].tolist()) for batch in loader]


def test_two_loaders_are_unrelated():
    first, second = (Loader(Noisy(300), shuffle=True) for _ in range(2))
    pairs = list(zip(rows(first), rows(second), strict=True))
    assert sum(one[0] == other[0] for one, other in pairs) < 10
    assert not any(one[1] == other[1] for one, other in pairs)


def test_a_rebuilt_loader_draws_other_samples():
    def epoch():
        return indices_of(Loader(range(1000), 50, sampler=WeightedRandomSampler([1] * 1000, 200)))

    assert len(set(joined(epoch() for _ in range(20)))) > 960


@pytest.mark.ranks(1, 2)
def test_the_first_ranks_run_seed_decides(process):
    def run(seed):
        torch.manual_seed(seed + 100 * process.rank)
        return everyone(rows(Loader(Noisy(20), shuffle=True)))

    runs = [run(seed) for seed in range(5)]
    assert len(set(map(str, runs))) == 5 and run(0) == runs[0]


def test_one_draw_is_all_that_changes_the_generators():
    torch.manual_seed(0)
    loader = Loader(Noisy(4), shuffle=True)
    before = generator_states()
    len(loader), iter(loader)
    assert generator_states() == before
    rows(loader), rows(loader)
    after = generator_states()
    torch.manual_seed(0)
    torch.empty((), dtype=torch.int64).random_()
    assert generator_states() == after


def test_numpys_spare_normal_draw_survives_loading():
    np.random.seed(0)
    expected = [np.random.randn() for _ in range(3)]
    np.random.seed(0)
    assert [np.random.randn() for _ in Loader(Noisy(3), seed=0)] == expected


def test_a_generator_stands_in_for_torchs():
    def run(seed):
        return rows(Loader(Noisy(9), shuffle=True, generator=torch.Generator().manual_seed(seed)))

    before = generator_states()
    assert run(1) == run(1) != run(2) and generator_states() == before


def test_seed_0_keeps_its_order():
    loader = Loader(range(10), 10, shuffle=True, seed=0)
    assert [indices_of(loader), indices_of(loader)] == [
        [4, 0, 3, 9, 6, 2, 7, 5, 1, 8],
        [6, 1, 8, 5, 7, 3, 0, 2, 4, 9],
    ]


@pytest.mark.parametrize("seed", [7, None])
@pytest.mark.parametrize("workers", [0, 1])
def test_model_parallel_peers_get_identical_batches(process, seed, workers):
    seed_everything(process.rank)
    group = dist.new_subgroups(1)[0]
    assert is_unanimous(
        rows(Loader(Noisy(6), 2, True, num_workers=workers, seed=seed, group=group))
    )


@pytest.mark.parametrize("seed_one", [random.seed, np.random.seed, torch.manual_seed])
def test_what_worker_init_fn_seeds_is_mixed_into_the_noise(seed_one):
    def run(data_seed):
        loader = Loader(
            Noisy(4), num_workers=1, seed=0, worker_init_fn=lambda _: seed_one(data_seed)
        )
        return rows(loader)

    assert run(1) == run(1) != run(2)


def seed_like_the_docs(worker):
    np.random.seed(torch.initial_seed() % 2**32)


@pytest.mark.parametrize("persistent", [False, True])
def test_noise_from_worker_init_fn_resumes_exactly(persistent):
    def build():
        return Loader(
            Noisy(6),
            num_workers=2,
            persistent_workers=persistent,
            worker_init_fn=seed_like_the_docs,
        )

    loader, other = build(), build()
    rows(loader)
    batches = iter(loader)
    [next(batches) for _ in range(3)]
    other.load_state_dict(loader.state_dict())
    assert rows(other) == rows(batches) and rows(other) == rows(loader)


def test_seeding_before_each_validation_gives_the_same_noise(process):
    loader = Loader(Noisy(6), shuffle=True, training=False)

    def run(seed):
        torch.manual_seed(seed)
        return rows(loader)

    assert run(123) == run(123) != run(124)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_may_hold_the_seed(workers):
    seeds = Loader(
        range(20), num_workers=workers, collate_fn=lambda _: torch.tensor([torch.initial_seed()])
    )
    assert len(set(indices_of(seeds))) == 20


def test_len_on_one_rank_leaves_the_ranks_in_agreement(process):
    class Unsized:
        __iter__ = InPlaceBuckets(40).__iter__

    loader = Loader(range(40), batch_sampler=Unsized())
    assert process.rank or len(loader) == 8
    seen = [index for batch in loader for index in batch.tolist()]
    assert sorted(joined(everyone(seen))) == list(range(40))


@pytest.mark.parametrize("are_alike", [False, True])
def test_unsharded_ranks_shuffle_as_they_are_seeded(process, are_alike):
    torch.manual_seed(0 if are_alike else process.rank)
    assert is_unanimous(indices_of(Loader(range(30), shuffle=True, shard=False))) == are_alike


class Draws(IterableDataset):
    def __iter__(self):
        for _ in range(3):
            yield torch.tensor([random.random(), np.random.random(), torch.rand(()).item()])


@pytest.mark.parametrize("are_alike", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_streams_draw_alike_on_ranks_that_are_seeded_alike(process, are_alike, options):
    seed_everything(0 if are_alike else process.rank)
    loader = Loader(Draws(), shard=False, **options)
    drawn = torch.cat([*loader, *loader]).flatten().tolist()
    assert len(set(drawn)) == len(drawn)
    assert len(set(joined(everyone(drawn)))) == len(drawn) * (1 if are_alike else 2)


class ShufflesThenShards(IterableDataset):
    def __iter__(self):
        worker, order = get_worker_info(), list(range(60))
        random.shuffle(order)
        order = order[dist.get_rank() :: 2]
        return iter(order[worker.id :: worker.num_workers] if worker else order)


@pytest.mark.parametrize("workers, alike", [(0, "all"), (0, "random"), (1, "torch")])
def test_a_stream_may_shuffle_and_then_shard(process, workers, alike):
    seed_everything(process.rank)
    {"all": seed_everything, "random": random.seed, "torch": torch.manual_seed}[alike](0)
    loader = Loader(ShufflesThenShards(), num_workers=workers)
    for _ in range(2):
        assert sorted(joined(everyone(indices_of(loader)))) == list(range(60))


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_init_fn_may_give_all_workers_one_shuffle(process, persistent):
    seed_everything(process.rank)
    loader = Loader(
        ShufflesThenShards(),
        num_workers=2,
        persistent_workers=persistent,
        worker_init_fn=lambda _: random.seed(5),
    )
    for _ in range(2):
        assert sorted(joined(everyone(indices_of(loader)))) == list(range(60))
