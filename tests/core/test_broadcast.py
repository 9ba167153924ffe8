import enum
import struct

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from ddpsync import broadcast
from ddpsync.core.ranks import Ranks
from tests.gpus import occupy_the_stream
from tests.helpers import assert_same, counting_collectives, refused


class Stage(enum.IntEnum):
    WARM = 0
    TUNE = 1


def mixed(rank, device):
    return {
        "int": 2**70 + rank,
        "flag": rank == 0,
        "text": "é\0" * (1 + 3 * rank),
        "others": (None if rank else 0.1, np.float32(rank), b"\xff" * rank, Stage(rank % 2)),
        "half": torch.full((3,), rank + 0.1, dtype=torch.bfloat16, device=device),
        "strided": (torch.arange(6, device=device).view(2, 3) + rank).T,
        "host": [torch.tensor(rank == 0), torch.tensor([1j + rank]).conj(), torch.empty(0, 2)],
    }


@pytest.mark.ranks(1, 2, 3, backends=["gloo", "nccl", "both"])
def test_values_arrive_with_their_type_dtype_and_device(process):
    for src in range(process.world_size):
        tree = mixed(process.rank, process.device)
        received = broadcast(tree, src=src)
        assert_same(received, mixed(src, process.device))
        assert_same(tree, mixed(process.rank, process.device))
        assert received["half"].device == process.device and received["host"][0].is_cpu


def test_it_is_one_collective(process):
    with counting_collectives() as collectives:
        broadcast(mixed(process.rank, process.device))
        assert collectives() == 1


def test_floats_arrive_bit_for_bit(process):
    bits = struct.pack("Q", 0x7FF8_0000_0000_1234)
    value = broadcast(struct.unpack("d", bits)[0] if process.rank == 0 else None)
    assert struct.pack("d", value) == bits


def test_the_order_of_keys_does_not_matter(process):
    tree = {"a": 1, "b": 2} if process.rank == 0 else {"b": 0, "a": 0}
    assert list(broadcast(tree).items()) == [(key, {"a": 1, "b": 2}[key]) for key in tree]


def test_keys_that_read_alike(process):
    tree = {1: "number", "1": "text"} if process.rank == 0 else {"1": None, 1: None}
    assert broadcast(tree) == {1: "number", "1": "text"}


def test_every_length_around_the_fixed_part_and_up_to_the_limit(process):
    for length in [*range(4005, 4025), 16 << 20]:
        values = torch.full((length,), process.rank + 1, dtype=torch.uint8, device=process.device)
        assert_same(broadcast(values), torch.ones_like(values))


@pytest.mark.ranks(3)
def test_subgroups_take_global_ranks(process):
    group = dist.new_group([1, 2])
    if process.rank == 0:
        with refused("not a process group that this rank belongs to"):
            broadcast(0, group=group)
        return
    assert broadcast(process.rank, group=group) == 1
    assert broadcast(process.rank, src=2, group=group) == 2
    with refused(r"src=0 is not in the group.*\[1, 2\]"):
        broadcast(0, src=0, group=group)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [2, 50_000])
def test_a_receiver_that_disagrees_raises_and_the_group_lives_on(process, length):
    good = {"x": torch.zeros(length), "y": 1}
    for bad, message in [
        (
            {"x": torch.zeros(3), "y": 1},
            rf"source rank 0.*'x' \(Float tensor \[{length}\]\).*\[3\]",
        ),
        ({"x": torch.zeros(length, dtype=torch.int), "y": 1}, "Int tensor"),
        ({"x": good["x"]}, "'y'.*no further leaf"),
        ({"x": object()}, "'x' is a object"),
    ]:
        if process.rank == 1:
            with refused(message):
                broadcast(bad)
        else:
            assert_same(broadcast(good), good)
        assert broadcast(process.rank) == 0


@pytest.mark.ranks(1, 2)
def test_a_bad_source_raises_on_every_rank(process):
    for bad, message in [
        ({"big": torch.empty((16 << 20) + 1, dtype=torch.uint8)}, "16 MiB.*'big'"),
        ({"big": {1}}, "'big' is a set"),
    ]:
        with refused(message):
            broadcast(bad if process.rank == 0 else {"big": None})
        assert broadcast(process.rank) == 0


@pytest.mark.ranks(2, backends=["nccl", "both"])
def test_host_values_do_not_wait_for_queued_kernels(process):
    ranks = Ranks.of(None)
    for is_warm in (False, True):  # loading kernels may wait
        busy = occupy_the_stream(is_warm)
        assert broadcast(process.rank) == ranks.share(process.rank) == 0
        assert ranks.exchange(lambda: process.rank) == [0, 1]
        assert not (is_warm and busy.query())
        busy.synchronize()


@pytest.mark.ranks(2, backends=["nccl", "both"])
def test_gpu_tensors_are_sent_after_the_kernels_that_write_them(process):
    values = torch.zeros(3, device=process.device)
    broadcast(values)
    occupy_the_stream(0.3)
    assert broadcast(values.fill_(process.rank + 5)).tolist() == [5] * 3


@pytest.mark.ranks(2, backends=["both"])
def test_the_sources_tensors_decide_between_gloo_and_nccl(process):
    nccl = dist.group.WORLD._get_backend(torch.device("cuda"))
    for devices, by_nccl in [(("cuda", "cuda"), 1), (("cuda", "cpu"), 1), (("cpu", "cuda"), 0)]:
        before, device = nccl._get_sequence_number_for_group(), devices[process.rank]
        received = broadcast(torch.full((3,), process.rank + 7, device=device))
        assert received.tolist() == [7] * 3 and received.device.type == device
        assert nccl._get_sequence_number_for_group() - before == by_nccl
    if process.rank == 0:
        broadcast(torch.ones(2, device="cuda"))
    else:
        with refused("is a object"):
            broadcast(object())
    assert broadcast(process.rank) == 0


@pytest.mark.ranks(3)
def test_the_collectives_of_the_other_layers(process):
    ranks = Ranks.of(None)
    for length in (0, 900, 970, 100_000):
        texts = [str(rank) * length * (rank % 2) for rank in range(3)]
        assert ranks.exchange(lambda texts=texts: texts[process.rank]) == texts
        assert ranks.share(str(process.rank) * 5 * length) == "0" * 5 * length
    assert [ranks.count(process.rank >= least) for least in range(4)] == [3, 2, 1, 0]


simple = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@given(
    st.recursive(
        simple, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner)
    )
)
def test_any_tree_survives_encoding(tree):
    assert_same(broadcast(tree), tree)
