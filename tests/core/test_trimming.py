import collections
import dataclasses
import gc
import io
import pickle
import sys
import types
import weakref
from collections.abc import MutableMapping

import numpy as np
import psutil
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from ddpsync import trim
from tests.helpers import assert_same, openfold_batch, refused, sliced

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.long,
    torch.cfloat,
    torch.cdouble,
]
both_modes = pytest.mark.parametrize("pack", [False, True])


@st.composite
def leaves(draw, cycles, dim):
    """Any dtype, with odd strides, empty dimensions and storage that is not aligned."""
    sizes = st.sampled_from([0, 1, 2, 3, 5, 17, 70])
    needed = dim if dim >= 0 else -dim - 1
    shape = draw(st.lists(sizes, min_size=needed, max_size=3))
    shape.insert(dim if dim >= 0 else len(shape) + 1 + dim, cycles)
    dtype = draw(st.sampled_from(DTYPES))
    order = draw(st.one_of(st.just(list(range(len(shape)))), st.permutations(range(len(shape)))))
    strides, stride = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in reversed(order):
        strides[axis] = stride * draw(st.sampled_from([1, 1, 1, 1, 1, 0]))
        stride *= max(shape[axis], 1) + draw(st.sampled_from([0, 0, 0, 1]))
    offset = draw(st.integers(0, 3))
    extent = (
        offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    )
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    high = 2 if dtype is torch.bool else 256
    memory = torch.randint(high, (extent * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return memory.view(dtype), shape, strides, offset


@st.composite
def cases(draw):
    cycles, dim = draw(st.sampled_from([1, 2, 3, 4, 4, 5, 8, 21])), draw(st.integers(-3, 2))
    recipes = draw(st.lists(leaves(cycles, dim), min_size=1, max_size=4))
    shapes = [shape for _, shape, *_ in recipes]
    # A vector that is as long as the batch is never cut.
    assume([cycles] not in shapes or {shape[0] for shape in shapes if len(shape) > 1} != {cycles})
    return recipes, draw(st.integers(1, cycles)), dim


def place(recipes, move):
    return [move(memory).as_strided(*layout) for memory, *layout in recipes]


def assert_cycle_major(tensor, dim):
    assert tensor.movedim(dim, 0).is_contiguous()
    assert tensor.untyped_storage().nbytes() == tensor.nbytes


@both_modes
@given(cases())
def test_matches_plain_slices(device, pack, case):
    recipes, keep, dim = case
    batch = place(recipes, lambda memory: memory.to(device))
    result = trim(batch, keep, dim=dim, pack=pack)
    expected = [leaf.narrow(dim, 0, keep) for leaf in batch]
    assert_same(result, expected)
    for actual, reference in zip(result, expected, strict=True):
        if pack:
            assert_cycle_major(actual, dim)
        else:
            assert (actual.stride(), actual.data_ptr()) == (
                reference.stride(),
                reference.data_ptr(),
            )


@pytest.mark.needs_cuda
@pytest.mark.parametrize("pinned", [False, True])
@given(cases())
def test_upload_and_download_match_plain_slices(pinned, case):
    recipes, keep, dim = case
    batch = place(recipes, torch.Tensor.pin_memory if pinned else torch.clone)
    expected = [leaf.narrow(dim, 0, keep) for leaf in batch]
    uploaded = trim(batch, keep, dim=dim, device="cuda")
    assert all(leaf.is_cuda and leaf.movedim(dim, 0).is_contiguous() for leaf in uploaded)
    assert_same(uploaded, expected)
    assert_same(trim(uploaded, keep, dim=dim, device="cpu"), expected)


@pytest.mark.parametrize(
    "shape, dim", [((301, 1001, 4), -1), ((3, 5, 100_003), 1), ((21, 70_001), 0), ((50_001, 21), 1)]
)
def test_large_leaves_split_over_threads(device, shape, dim):
    batch = [torch.rand(shape, device=device), torch.rand(shape, device=device).half()]
    assert_same(trim(batch, 3, dim=dim, pack=True), [leaf.narrow(dim, 0, 3) for leaf in batch])


@pytest.mark.parametrize("rows", [1 << 19, (1 << 19) + 1])
def test_a_pack_larger_than_the_cpus_cache(rows):
    batch = [torch.rand(rows, 21), torch.rand(rows, 21) > 0.5]
    assert_same(trim(batch, 20, pack=True), [leaf[:, :20] for leaf in batch])


def test_a_thousand_leaves(device):
    batch = [torch.rand(index % 7, 4, device=device) for index in range(1000)]
    assert_same(trim(batch, 3, pack=True), [leaf[..., :3] for leaf in batch])


def test_sizes_beyond_32_bits(device):
    row = torch.arange(2**16, device=device).to(torch.uint8)
    row[-1] = 77
    leaf = row.expand(2**15 + 1, 2, 2**16)
    packed = trim(leaf, 1, dim=1, pack=True)
    assert packed.numel() > 2**31
    assert torch.equal(packed[-1, 0], row)


Point = collections.namedtuple("Point", "x label")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    label: str = "kept"


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Wrapper(MutableMapping):
    def __init__(self, store, label):
        self.store, self.label = store, label

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Listing(list):
    pass


@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (lambda x: Point(x, "a"), lambda tree: tree.x),
        (Frozen, lambda tree: tree.x),
        (lambda x: collections.OrderedDict(b=1, x=x), lambda tree: tree["x"]),
        (lambda x: collections.defaultdict(list, x=x), lambda tree: tree["x"]),
        (lambda x: collections.UserDict(x=x), lambda tree: tree["x"]),
        (lambda x: types.MappingProxyType({"x": x}), lambda tree: tree["x"]),
        (lambda x: Attributes(x=x), lambda tree: tree.x),
        (lambda x: Wrapper({"x": x}, "a"), lambda tree: tree["x"]),
        (lambda x: Listing([x]), lambda tree: tree[0]),
        (lambda x: (None, [{3: x, "\udc80": 1}], torch.Size([2])), lambda tree: tree[1][0][3]),
    ],
)
def test_containers_keep_their_type_and_the_input_is_unchanged(wrap, unwrap):
    leaf = torch.rand(3, 4)
    tree = wrap(leaf)
    result = trim(tree, 2)
    assert type(result) is type(tree)
    assert_same(unwrap(result), leaf[:, :2])
    assert unwrap(tree) is leaf


def test_static_skipped_and_other_leaves_pass_through():
    batch = {
        "x": torch.rand(2, 4),
        "static": torch.rand(2, 1),
        "scalar": torch.tensor(1),
        "array": np.ones(5),
        "gt_features": [torch.rand(3)],
    }
    result = trim(batch, 2)
    assert all(result[key] is batch[key] for key in ("static", "scalar", "array"))
    assert trim(batch, 4)["x"] is batch["x"]
    assert result["gt_features"][0] is batch["gt_features"][0]


@pytest.mark.parametrize("skip", [["a/b[0]"], "a", ("a/b*",), {"*/0"}, ["a/?[[]0]/0"]])
def test_skip_takes_paths_and_patterns(skip):
    result = trim({"a": {"b[0]": [torch.rand(3)]}, "ab": torch.rand(4)}, 2, skip=skip)
    assert (result["a"]["b[0]"][0].shape, result["ab"].shape) == ((3,), (2,))


def test_a_view_is_a_real_view(device):
    base = torch.zeros(3, 4, device=device)
    view = trim(base, 2)
    weight = torch.ones(3, 2, device=device, requires_grad=True)
    loss = (weight * view).sum()
    base.add_(1)
    assert view._base is base and view._version == base._version == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    view.add_(weight)
    assert base.requires_grad


@both_modes
def test_gradients_flow(device, pack):
    leaf = torch.rand(3, 4, device=device, requires_grad=True)
    trim([leaf], 2, pack=pack)[0].sum().backward()
    assert leaf.grad.tolist() == [[1, 1, 0, 0]] * 3


class Tagged(torch.Tensor):
    pass


@both_modes
def test_leaves_that_raw_copying_would_get_wrong(device, pack):
    values = torch.rand(3, 4, dtype=torch.cfloat, device=device)
    batch = [values.conj(), values.conj().imag, values.as_subclass(Tagged)]
    for actual, leaf in zip(trim(batch, 2, pack=pack), batch, strict=True):
        assert type(actual) is type(leaf) and torch.equal(actual, leaf[:, :2])
        assert not pack or actual.T.is_contiguous()


@both_modes
def test_transforms_and_modes_see_the_slice(pack):
    leaf = torch.rand(2, 3, 4)
    assert_same(torch.vmap(lambda x: trim(x, 2, pack=pack))(leaf), leaf[..., :2])
    with torch.inference_mode():
        assert_same(trim([leaf, leaf + 1], 2, pack=pack), [leaf[..., :2], leaf[..., :2] + 1])


def test_any_other_device_gets_cycle_major_tensors_and_skipped_ones_too():
    result = trim(openfold_batch(), 3, device="meta")
    assert result["msa_feat"].is_meta and result["gt_features"]["frames"].is_meta
    assert result["msa_feat"].movedim(-1, 0).is_contiguous()
    assert result["gt_features"]["frames"].shape == (2, 7, 4, 4)


def test_the_same_device_gives_views(device):
    leaf = torch.rand(3, 4, device=device)
    assert trim(leaf, 2, device=device.type).data_ptr() == leaf.data_ptr()


def test_packed_strides_are_the_same_for_every_count(device):
    batch = openfold_batch(device=device)
    assert len({trim(batch, keep, pack=True)["msa_feat"].stride() for keep in (1, 2, 3, 4)}) == 1


def test_packed_tensors_are_independent_and_ordinary(device):
    batch = openfold_batch(device=device) | {
        "large": torch.rand(2, 50_000, 4, device=device),
        "static": torch.rand(2, 1, device=device),
    }
    expected = pickle.loads(pickle.dumps(sliced(batch, 3)))
    packed = trim(batch, 3, pack=True)
    saved = io.BytesIO()
    torch.save(packed, saved)
    saved.seek(0)
    assert_same(torch.load(saved, weights_only=True), expected)
    packed["static"].zero_()
    packed["large"].resize_(1_000_000).zero_()
    assert_same(sliced(batch, 3), expected)
    assert packed["aatype"]._version == 0 and packed["aatype"]._base is None


@both_modes
def test_nothing_leaks(pack):
    batch = {"x": torch.rand(100_000, 4), "nested": [Frozen(torch.rand(4))], "name": object()}
    counts = [sys.getrefcount(value) for value in batch.values()]
    memory = psutil.Process().memory_info().rss
    for step in range(1000):
        result = weakref.ref(trim(batch, 1 + step % 3, pack=pack)["x"])
        with refused("5 are to be kept"):
            trim(batch, 5, pack=pack)
    gc.collect()
    assert result() is None
    assert [sys.getrefcount(value) for value in batch.values()] == counts
    assert psutil.Process().memory_info().rss - memory < 32 << 20


def nested(depth):
    tree = torch.rand(4)
    for _ in range(depth):
        tree = [tree]
    return tree


def containing_itself():
    tree = {"x": torch.rand(4), "loop": []}
    tree["loop"].append(tree)
    return tree


@pytest.mark.parametrize(
    "batch, cycles, options, message",
    [
        (
            {"xyz": torch.rand(5, 3), "a": torch.rand(4), "b": torch.rand(4)},
            2,
            {},
            "leaf 'xyz'.*size 3.*'xyz' to skip=",
        ),
        ({"a": {"b": [torch.rand(4)]}}, 5, {}, "'a/b/0'.*holds 4 cycles"),
        ({"a": torch.rand(2, 1)}, 2, {}, "holds 1 cycles"),
        ({"a": torch.rand(4)}, 2, {"dim": 1}, "'a'.*no dim 1"),
        ({"a": torch.rand(4).to_sparse()}, 2, {}, "'a' is a sparse"),
        ({"a": "text", "gt_features": torch.rand(4)}, 1, {}, "no tensors"),
        (torch.rand(4), 0, {}, "at least 1"),
        (torch.rand(4), 2**70, {}, "at most"),
        (torch.rand(4), 2.0, {}, "integer"),
        (torch.rand(4), True, {}, "integer"),
        (torch.rand(4), 1, {"skip": [0]}, "skip= takes paths"),
        (torch.rand(4), 1, {"device": "gpu"}, "not a device"),
        (containing_itself(), 1, {}, "contains itself at 'loop/0'"),
        (nested(65), 1, {}, "deeper than 64"),
    ],
)
def test_bad_input(batch, cycles, options, message):
    with refused(message):
        trim(batch, cycles, **options)


def test_the_limits_themselves_are_allowed():
    assert len(trim(nested(64), np.int64(2))) == 1
    assert trim(torch.rand(4), torch.tensor(4)).shape == (4,)
