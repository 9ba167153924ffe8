"""`shard="contiguous"`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpsync import ArgumentError, Loader
from ddpsync.data.batches import Batches
from ddpsync.data.plan import Layout, Tail
from tests.helpers import everyone, indices_of, joined


def real_by_rank(plan):
    by_rank = [
        [plan.batch(step, rank) for step in range(plan.steps_of(rank))]
        for rank in range(plan.world_size)
    ]
    return [[each.indices[: each.real] for each in batches] for batches in by_rank]


@given(
    st.integers(1, 60), st.integers(1, 5), st.integers(1, 6), st.sampled_from(Tail), st.booleans()
)
def test_each_rank_gets_one_stretch_in_batches_of_the_usual_sizes(length, ranks, size, tail, whole):
    layout = Layout(ranks, None if whole else size, tail is Tail.DROP, tail)
    usual = layout.plan(Batches.cut(range(length), size) if whole else range(length))
    found, expected = real_by_rank(usual.contiguous(whole)), real_by_rank(usual)
    assert joined(joined(found)) == sorted(joined(joined(expected)))
    assert list(map(len, found)) == list(map(len, expected))
    assert whole or [list(map(len, each)) for each in found] == [
        list(map(len, each)) for each in expected
    ]


class Files:
    """Six files of ten samples. It keeps the latest one open."""

    def __init__(self):
        self.opened = []

    def __len__(self):
        return 60

    def __getitem__(self, index):
        if self.opened[-1:] != [index // 10]:
            self.opened.append(index // 10)
        return index


@pytest.mark.ranks(2, 3)
def test_each_file_is_read_once_and_results_come_back_in_order(process):
    dataset = Files()
    loader = Loader(dataset, 4, training=False, shard="contiguous")
    values = torch.cat(list(loader))
    if process.rank > 0:
        assert dataset.opened.pop(0) == 0  # for the check that all ranks hold the same data
    assert joined(everyone(dataset.opened)) == list(range(6))
    assert loader.gather(values).tolist() == list(range(60))
    assert list(loader.sampler) == values.tolist()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("size", [3, 2])
def test_a_resume_keeps_the_stretches(process, size):
    loader, resumed = (Loader(range(54), each, shard="contiguous") for each in (3, size))
    batches = iter(loader)
    seen = joined(everyone(indices_of([next(batches), next(batches)])))
    resumed.load_state_dict(loader.state_dict())
    assert joined(everyone(indices_of(resumed))) == sorted(set(range(54)) - set(seen))


@pytest.mark.parametrize("options", [{"shard": "blocks"}, {"shard": "contiguous", "cost": [1, 2]}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ArgumentError, match="shard"):
        Loader(range(2), **options)
