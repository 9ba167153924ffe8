import functools
import itertools

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

from ddpsync import Loader
from tests.helpers import (
    SPEC,
    Cycles,
    count_of,
    counting_collectives,
    everyone,
    indices_of,
    is_unanimous,
    joined,
    refused,
)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("length, batch_size", [(21, 1), (21, 4), (3, 8)])
def test_every_sample_counts_once_in_the_samplers_order(process, length, batch_size):
    order = list(range(length))[::-1]
    loader = Loader(
        range(length),
        batch_size,
        sampler=order,
        training=False,
        cost=[index % 5 for index in order],
    )
    seen = torch.cat(list(loader)).to(process.device)
    assert sorted(joined(everyone(seen.tolist()))) == sorted(order)
    gathered = loader.gather(torch.stack([seen, -seen], 1))
    assert gathered.device == process.device and gathered.tolist() == [
        [index, -index] for index in order
    ]
    assert loader.gather([str(index) for index in seen.tolist()]) == list(map(str, order))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [1, 2, 7])
def test_padding_evens_the_steps_and_is_dropped(process, length):
    loader = Loader(range(length), training=False, pad=True)
    seen = [batch.item() for batch in loader if everyone(None)]
    assert is_unanimous(len(loader)) and loader.gather(seen) == list(range(length))


def test_fewer_samples_than_ranks_do_not_hang_ddp(process):
    model = DistributedDataParallel(torch.nn.BatchNorm1d(1).to(process.device)).eval()
    loader = Loader(torch.ones(1, 1), training=False, device=process.device)
    with torch.no_grad():
        assert loader.gather(torch.cat([model(batch) for batch in loader])).shape == (1, 1)


def test_a_partial_pass(process):
    loader = Loader(range(21), 2, training=False, num_workers=1)
    seen = indices_of(itertools.islice(loader, 1 + process.rank))
    assert loader.gather(seen) == [0, 1, 2, 3, 6, 7]


def test_validation_on_one_rank_never_communicates(process):
    with counting_collectives() as collectives:
        if process.rank == 1:
            loader = Loader(Cycles(5, rows=2), training=False, shard=False, spec=SPEC)
            assert loader.gather([count_of(batch) for batch in loader]) == [3] * 5
        assert collectives() == 0


def test_bad_values_raise_on_every_rank(process):
    loader = Loader(range(4), training=False)
    seen = indices_of(loader)
    with refused("1 values on rank 1, which has received 2"):
        loader.gather(seen[process.rank :])
    with refused("one kind of values"):
        loader.gather(torch.zeros(2, 1 + process.rank))
    with refused("training=False"):
        Loader(range(4)).gather([])
    assert loader.gather(seen) == [0, 1, 2, 3]


def test_arrays_of_text_and_with_masks(process):
    loader = Loader(range(4), training=False)
    seen = indices_of(loader)
    texts = loader.gather(np.array(["x" * index for index in seen]))
    assert texts.tolist() == ["", "x", "xx", "xxx"]
    assert loader.gather(np.ma.masked_equal(seen, 2)).tolist() == [0, 1, None, 3]
    with refused("can be pickled"):
        loader.gather([lambda: 0] * 2)


def in_place(samples):
    samples.sort(key=lambda sample: -len(sample["tokens"]))
    return {"lengths": torch.tensor([len(sample["tokens"]) for sample in samples])}


def padded(samples, batch_first=True, sorts=True):
    samples = sorted(samples, key=lambda sample: -len(sample["tokens"]) * sorts)
    tokens = pad_sequence([sample["tokens"] for sample in samples], batch_first)
    return {"tokens": tokens, "lengths": (tokens > 0).sum(int(batch_first))}


def as_list(samples):
    samples = sorted(samples, key=lambda sample: -len(sample["tokens"]))
    return {
        "names": [each["name"] for each in samples],
        "lengths": in_place(samples)["lengths"] + 0.0,
    }


@pytest.mark.parametrize(
    "collate_fn",
    [
        in_place,
        padded,
        as_list,
        functools.partial(padded, batch_first=False),
        functools.partial(padded, sorts=False),
    ],
)
def test_rows_that_collate_fn_has_sorted(process, collate_fn):
    lengths = [3, 9, 1, 7, 7, 2, 8, 5, 5, 4, 6]
    dataset = [
        {"name": f"chain {index}", "tokens": torch.full((length,), index + 1)}
        for index, length in enumerate(lengths)
    ]
    loader = Loader(dataset, 4, collate_fn=collate_fn, training=False)
    assert loader.gather(indices_of(batch["lengths"] for batch in loader)) == lengths
