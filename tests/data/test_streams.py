import itertools

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import ddpsync
from ddpsync import Loader
from tests.helpers import (
    COUNT,
    SPEC,
    assert_same,
    everyone,
    indices_of,
    is_unanimous,
    joined,
    refused,
)

any_workers = pytest.mark.parametrize("workers", [0, 2])


class Shard(IterableDataset):
    def __init__(self, indices):
        self.indices = list(indices)

    def __iter__(self):
        worker = get_worker_info()
        for index in self.indices[worker.id :: worker.num_workers] if worker else self.indices:
            yield {"index": torch.full((4,), index), "noise": torch.rand(1, dtype=torch.double)}


def indices(batches):
    return joined(batch["index"][:, 0].tolist() for batch in batches)


@any_workers
def test_drop_last_ends_on_all_ranks_when_the_first_runs_dry(process, workers):
    torch.manual_seed(process.rank)
    own = range(100 * process.rank, 100 * process.rank + 5 + 3 * process.rank)
    loader = Loader(
        Shard(own),
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        spec=SPEC,
        device=process.device,
    )
    batches = [*loader, *loader]
    assert indices(batches) == list(own[:5]) * 2
    assert [batch["index"].shape[-1] - 1 for batch in batches] == [
        SPEC.draw(step)[COUNT] for step in range(10)
    ]
    assert len(set(joined(everyone([batch["noise"].item() for batch in batches])))) == 20


def test_workers_with_unequal_shares_lose_nothing():
    class Lopsided(IterableDataset):
        def __iter__(self):
            return iter([[0], [], [1, 2, 3, 4, 5]][get_worker_info().id])

    assert sorted(indices_of(Loader(Lopsided(), 2, num_workers=3))) == list(range(6))


@pytest.mark.parametrize("pad", [False, True])
def test_evaluation_reads_every_shard_to_its_end(process, pad):
    loader = Loader(Shard([[0, 2, 3], [1]][process.rank]), training=False, pad=pad)
    seen = indices(loader)
    assert is_unanimous(len(seen)) == pad and loader.gather(seen) == [0, 1, 2, 3]


@any_workers
def test_resume(process, workers):
    def build(workers):
        torch.manual_seed(0)
        return Loader(
            Shard(range(process.rank, 18, 2)), num_workers=workers, spec=SPEC, steps_per_epoch=6
        )

    expected = list(build(workers))
    loader = build(workers)
    seen = list(itertools.islice(loader, 2))
    state, loader, other = loader.state_dict(), build(workers), build(1)
    loader.load_state_dict(state)
    assert_same(seen + list(loader), expected)
    other.load_state_dict(state)
    with refused("same .ranks, num_workers"):
        list(other)


@pytest.mark.parametrize("pad", [False, True])
def test_a_rank_with_nothing_to_evaluate_gets_filler(process, pad):
    loader = Loader(Shard([7] * process.rank), training=False, pad=pad, device=process.device)
    seen = indices(loader)
    assert seen == [7] and loader.gather(seen) == [7]


def test_an_empty_shard(process):
    with refused("epoch 0 is empty"):
        list(Loader(Shard(range(process.rank))))


def test_length_and_properties_in_workers_are_unknown():
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(Loader(Shard([0])))
    with refused("cannot know which step"):
        list(
            Loader(
                Shard([0]),
                num_workers=1,
                spec=SPEC,
                collate_fn=lambda samples: ddpsync.current_properties(),
            )
        )
