import collections
import dataclasses
import math
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from ddpsync import all_reduce
from tests.gpus import occupy_the_stream
from tests.helpers import assert_same, counting_collectives, refused

LIMIT = 16 << 20
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
all_backends = pytest.mark.ranks(1, 2, 3, backends=["gloo", "nccl", "both"])
on_gpus = pytest.mark.ranks(2, backends=["nccl", "both"])


def in_python(op, values):
    """The reference for one number of each rank."""
    total = values[0] + 0
    for value in values[1:]:  # the built-in sum compensates for rounding
        total += value
    if op in ("sum", "mean"):
        return total if op == "sum" else float(total) / len(values)
    return {"min": min, "max": max, "any": any, "all": all}[op](values)


def in_torch(op, tensors):
    stack, dtype = torch.stack(tensors), tensors[0].dtype
    if op in ("sum", "mean"):
        total = stack.double().cumsum(0)[-1] / (len(tensors) if op == "mean" else 1)
        if op == "mean":
            return total.to(dtype if dtype.is_floating_point else torch.double)
        return total.to(torch.long if dtype == torch.bool else dtype)
    return getattr(stack, {"min": "amin", "max": "amax"}.get(op, op))(0).to(dtype)


def is_usable(process):
    return all_reduce(1, "sum") == process.world_size


@all_backends
def test_tensors_of_every_dtype_match_torch(process):
    def tensors(rank):
        values = 40 * torch.rand(3, 4, generator=torch.Generator().manual_seed(rank))
        values[values < 15] = 0
        return [values.to(dtype).T for dtype in (torch.bool, *INTEGERS, *FLOATS)]

    everyones = [tensors(rank) for rank in range(process.world_size)]
    ours = [tensor.to(process.device) for tensor in everyones[process.rank]]
    for op in ("any", "all", "sum", "mean", "min", "max"):
        results = all_reduce(ours, op)
        assert_same(results, [in_torch(op, each) for each in zip(*everyones, strict=True)])
        assert {result.device for result in results} == {process.device}
    assert_same(ours, tensors(process.rank))


@all_backends
def test_each_key_has_its_op(process):
    rank, size = process.rank, process.world_size
    loss = torch.tensor(float(rank), device=process.device, requires_grad=True) * 2
    tree = {"bad": rank == size - 1, "tokens": 2**55 + 1, "loss": loss, "n": {"a": [1], "b": 0.5}}
    ops = {"bad": "any", "tokens": "sum", "loss": "mean", "n": "sum"}
    result = all_reduce(dict(reversed(tree.items())) if rank else tree, ops)
    assert list(result) == list(tree)[:: -1 if rank else 1]
    assert_same(
        [result[key] for key in tree],
        [True, size * (2**55 + 1), torch.tensor(size - 1.0), {"a": [size], "b": size / 2}],
    )
    assert not result["loss"].requires_grad and result["loss"].device == process.device


def test_fifty_values_take_one_collective(process):
    with counting_collectives() as collectives:
        all_reduce(
            {"flags": [True] * 10, "numbers": [0.5] * 40}, {"flags": "any", "numbers": "sum"}
        )
        assert collectives() == 1


@pytest.mark.ranks(3, backends=["gloo"])
def test_python_numbers_match_python(process):
    rng = random.Random(0)
    kinds = [
        lambda: rng.random() < 0.5,
        lambda: rng.randint(-(2**61), 2**61) >> rng.randrange(62),
        lambda: rng.uniform(-1, 1) * 10.0 ** rng.randint(-20, 20),
    ]
    for op in ["sum", "mean", "min", "max"] * 25:
        rows = [[draw(), draw(), draw()] for draw in rng.choices(kinds, k=rng.randrange(100))]
        result = all_reduce([row[process.rank] for row in rows], op)
        assert_same(result, [in_python(op, row) for row in rows])


def test_numbers_take_the_widest_type_of_any_rank(process):
    for pair, op, expected in [
        ((0, 2.5), "sum", 2.5),
        ((3, 2.5), "max", 3.0),
        ((True, 2), "sum", 3),
        ((True, True), "sum", 2),
        ((True, False), "mean", 0.5),
        ((True, False), "min", False),
        ((1, 2), "mean", 1.5),
    ]:
        assert_same(all_reduce(pair[process.rank], op), expected)
    result = all_reduce([0, np.mean([1.5])][process.rank], "sum")
    assert_same(result, [1.5, np.float64(1.5)][process.rank])


def test_any_scalar_can_be_a_flag_beside_any_other(process):
    on_device = torch.tensor([0.0, math.nan], device=process.device)
    flags = [
        (False, True),
        (0, 2**70),
        (0.0, 0.1),
        (np.False_, np.True_),
        on_device,
        on_device != 0,
    ]
    for ours in flags:
        no, yes = ours[0], ours[1]
        for theirs in flags:
            if process.rank == 0:
                results = all_reduce([no, no], "any") + all_reduce([yes, yes], "all")
                assert [float(each) for each in results] == [0, 1, 0, 1]
                assert {type(each) for each in results} == {type(no)}
            else:
                all_reduce([theirs[0], theirs[1]], "any")
                all_reduce([theirs[0], theirs[1]], "all")


@pytest.mark.ranks(3)
def test_floats_are_summed_in_rank_order_and_rounded_once(process):
    assert all_reduce([1e16, 1.0, -1e16][process.rank], "sum") == 0
    assert all_reduce([1e16, -1e16, 1.0][process.rank], "sum") == 1
    small = torch.tensor([256.0, 1, 1][process.rank], dtype=torch.bfloat16)
    assert all_reduce(small, "sum") == 258
    assert all_reduce(torch.tensor(60000.0).half(), "mean") == 60000


@pytest.mark.ranks(3)
def test_a_nan_on_any_rank_survives(process):
    values = [math.nan if process.rank == rank else 1.0 for rank in range(3)]
    for op in ("min", "max", "sum", "mean"):
        numbers, tensor = all_reduce((values, torch.tensor(values, device=process.device)), op)
        assert all(map(math.isnan, numbers)) and tensor.isnan().all()


@pytest.mark.ranks(3)
def test_only_a_result_can_overflow(process):
    assert all_reduce([2**63 - 1, 2**63 - 1, -(2**63)][process.rank], "sum") == 2**63 - 2
    assert all_reduce(2**63 - 1, "mean") == 2.0**63
    for value, message in [
        (2**62, "sum of leaf 'n' overflows 64-bit"),
        (-(2**62), "overflows 64-bit"),
        (torch.tensor([1, 100], dtype=torch.uint8), "sum of leaf 'n' overflows Byte"),
        (np.int32(2**30), "overflows Int"),
    ]:
        with refused(message):
            all_reduce({"n": value}, "sum")
        assert is_usable(process)


def test_numpy_values_keep_their_type(process):
    grid = np.arange(6, dtype=np.int32).reshape(2, 3)
    arrays = [grid, grid.T, grid[::-1], grid.astype(">f4"), np.broadcast_to(1.5, 3), np.array(2)]
    for result, array in zip(all_reduce(arrays, "sum"), arrays, strict=True):
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, np.asarray(array + array), strict=True)
    scalars = [np.float32(1.5), np.float64(2), np.int64(3), np.uint64(2**62), np.complex64(1j)]
    assert_same(all_reduce(scalars, "sum"), [each + each for each in scalars])


def test_unusual_tensors(process):
    def tensors(scale):
        return [
            torch.tensor([scale * (1 + 2j)]).conj(),
            torch.tensor([scale * 2**61], dtype=torch.uint64),
            torch.tensor([scale * 1.5]).to(torch.float8_e4m3fn),
            torch.tensor(scale * 1.0).expand(2, 2),
            torch.empty(0, 3),
        ]

    assert_same(all_reduce(tensors(1), "sum"), tensors(2))
    assert_same(all_reduce(torch.nn.Parameter(torch.ones(2)), "sum"), torch.full((2,), 2.0))
    assert all_reduce(torch.tensor([1j * process.rank, 0]), "any").tolist() == [1, 0]


@dataclasses.dataclass
class Totals:
    loss: float
    worst: float


def test_containers_and_their_keys(process):
    rank = process.rank
    ops = types.MappingProxyType({"loss": "sum", "worst": "max"})
    assert all_reduce(Totals(rank + 1.0, rank + 1.0), ops) == Totals(3.0, 2.0)
    assert_same(all_reduce(collections.Counter(a=rank + 1), "sum"), collections.Counter(a=3))
    alike = {1: 1, "1": 10} if rank else {"1": 20, 1: 2}
    assert all_reduce(alike, "sum") == {1: 3, "1": 30}
    assert all_reduce({}, {}) == {} and all_reduce([], "sum") == []


@pytest.mark.ranks(2)
def test_every_length_around_the_fixed_part_and_up_to_the_limit(process):
    for length in [*range(445, 467), LIMIT // 2]:
        values = torch.full((length,), process.rank + 1, dtype=torch.uint8, device=process.device)
        assert_same(all_reduce(values, "sum"), torch.full_like(values, 3))


BAD_INPUT = [
    ({"x": 1}, "median", "'median' is not an op"),
    ({}, dist.ReduceOp.SUM, "SUM.* is not an op"),
    ({"x": 1}, {"x": "Sum"}, "'Sum' is not an op"),
    ({"x": 1, "y": 2}, {"x": "sum"}, "no entry for the key 'y'"),
    ({"x": 1}, {"x": "sum", "y": "sum"}, "op has the key 'y'"),
    ([1], {0: "sum"}, "list, which has no keys"),
    (1, {"x": "sum"}, "int, which has no keys"),
    ({"x": ["text"]}, "sum", "'x/0' is a str"),
    ({"x": None}, "any", "'x' is a NoneType"),
    ({"x": np.array(["text"])}, "max", "'x' is a numpy.ndarray of <U4"),
    ({"x": np.ma.masked_array([1], [True])}, "sum", "'x' is a MaskedArray"),
    ({"x": 2**63}, "max", "'x' overflows 64-bit"),
    ({"x": torch.tensor(1j)}, "min", "'x' is complex"),
    ({"x": torch.empty(1, device="meta")}, "sum", "'x' is a sparse, .* meta tensor"),
    ({"x": torch.zeros(1).expand(2**60)}, "any", "'x' takes the values over the limit of 16 MiB"),
    ({"x": np.broadcast_to(0, 2**50)}, "sum", "'x' takes the values over the limit"),
]


@pytest.mark.ranks(1, 3)
def test_bad_input_on_any_rank_raises_on_all(process):
    last = process.world_size - 1
    over = torch.empty(LIMIT // process.world_size + 1, dtype=torch.uint8)
    for tree, op, message in [*BAD_INPUT, (over, "max", f"{len(over) - 1} bytes for each of")]:
        with refused(message):
            all_reduce(tree, op)
        with refused(message if process.rank == last else f"rank {last} failed: .*{message}"):
            all_reduce(tree, op) if process.rank == last else all_reduce(torch.ones(999), "sum")
        assert is_usable(process)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [2, 5000])
def test_layouts_that_differ_raise_on_all_ranks(process, length):
    good = {"x": torch.zeros(length, device=process.device), "y": 1}
    for bad, op, message in [
        (good | {"x": torch.zeros(3)}, "sum", rf"Float \[{length}\]\) where rank 2 .*\[3\]"),
        (good | {"x": good["x"].int()}, "sum", r"rank 2 has 'x' \(sum of Int"),
        (good | {"y": torch.tensor(1)}, "sum", r"rank 0 has 'y' \(sum of a Python number\)"),
        ({"x": good["x"]}, "sum", "'y'.*rank 2 has no further leaf"),
        ({"x": good["x"], "z": 1}, "sum", "'y'.*rank 2 has 'z'"),
        (good, "max", r"\(sum of .*rank 2 has 'x' \(max of"),
    ]:
        with refused(f"differs between ranks.*{message}"):
            all_reduce(bad, op) if process.rank == 2 else all_reduce(good, "sum")
        assert is_usable(process)


@pytest.mark.ranks(3)
def test_subgroups_name_global_ranks(process):
    group = dist.new_group([1, 2])
    if process.rank > 0:
        assert all_reduce(process.rank, "sum", group) == 3
        with refused("rank 1 has 'a'.*rank 2 has 'b'"):
            all_reduce({" ab"[process.rank]: 1}, "sum", group)


@pytest.mark.ranks(2, backends=["gloo"])
def test_a_dtensor_is_refused(process):
    from torch.distributed.tensor import DTensor

    with refused("is a DTensor.*to_local"):
        all_reduce(DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (2,))), "sum")


def test_without_a_group_there_is_one_rank(monkeypatch):
    tensor = torch.ones(2)
    result = all_reduce({"x": tensor, "n": 3}, {"x": "sum", "n": "mean"})
    assert_same(result, {"x": tensor, "n": 3.0})
    assert result["x"].data_ptr() != tensor.data_ptr()
    with refused("worker cannot all_reduce"):
        list(DataLoader([1], num_workers=1, collate_fn=lambda batch: all_reduce(batch, "sum")))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with refused("no process group"):
        all_reduce(1, "sum")


@on_gpus
def test_host_values_do_not_wait_for_queued_kernels(process):
    for is_warm in (False, True):  # loading kernels may wait
        busy = occupy_the_stream(is_warm)
        assert all_reduce(process.rank, "max") == 1
        assert not (is_warm and busy.query())
        busy.synchronize()


@on_gpus
def test_gpu_tensors_are_read_after_the_kernels_that_write_them(process):
    values = torch.zeros(3, device=process.device if process.rank else "cpu")
    all_reduce(values, "sum")
    occupy_the_stream(0.3)
    result = all_reduce(values.fill_(process.rank + 5), "sum")
    assert result.tolist() == [11] * 3 and result.device == values.device
