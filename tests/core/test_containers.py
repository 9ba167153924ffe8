import collections
import dataclasses
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree

from ddpsync import Bernoulli, Broadcast, Choice, Spec, Uniform, broadcast, sync_and_trim, trim
from tests.containers import (
    BATCHES,
    Moving,
    Registered,
    TensorDict,
    assert_cut,
    every_batch,
    every_target,
    graph,
    graphs,
    tensordict,
)
from tests.helpers import COUNT, SPEC, assert_same, is_unanimous, python, refused

both_modes = pytest.mark.parametrize("pack", [False, True])
MAPPINGS = [kind for kind in BATCHES if "tensorclass" not in kind]


@every_batch
@both_modes
@pytest.mark.parametrize("size", [1, 4])  # as many samples as cycles, so the labels look like them
def test_tensordicts_are_cut_whole(kind, pack, size):
    batch = BATCHES[kind](range(size))
    for keep in (1, 3, 4):
        result = trim(batch, keep, pack=pack)
        assert_cut(result, batch, keep)
        shares = result[0].get("x").data_ptr() == batch[0].get("x").data_ptr()
        assert shares != pack
    assert_cut(batch, BATCHES[kind](range(size)), 4)


@every_batch
@every_target
def test_tensordicts_move_whole(kind, target):
    batch = BATCHES[kind](range(3))
    assert_cut(
        trim({"in": [batch]}, 2, skip=["*gt_features"], device=target)["in"][0], batch, 2, target
    )
    assert_cut(batch, BATCHES[kind](range(3)), 4)


@every_batch
def test_the_result_and_the_input_are_locked_separately(kind):
    batch = BATCHES[kind](range(2)).unlock_()
    result = trim(batch, 4).lock_()
    assert not batch.get("gt_features").is_locked and not batch[0].get("inner").is_locked
    batch.lock_().unlock_()
    assert result.is_locked


@settings(max_examples=60)
@given(st.data())
def test_any_nesting_of_stacks_matches_the_dense_slice(data):
    shape = data.draw(st.lists(st.integers(2, 4), min_size=2, max_size=4))
    batch_dims = data.draw(st.integers(0, len(shape)))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    keep = data.draw(st.integers(1, shape[dim]))
    x = torch.arange(np.prod(shape)).view(shape)
    stacked = []

    def stack(part, dims):
        if not dims or len(stacked) == depth:
            return part
        own = order[len(stacked)] % len(dims)
        stacked.append(dims[own])
        lazy.add(dims[own])
        members = [stack(each, dims[:own] + dims[own + 1 :]) for each in part.unbind(own)]
        stacked.pop()
        return tensordict.lazy_stack(members, own)

    depth, order, lazy = data.draw(st.integers(0, 2)), data.draw(st.permutations(range(4))), set()
    dense = TensorDict({"x": x, "deep": {"y": -x}, "name": "a"}, shape[:batch_dims])
    batch = stack(dense, list(range(batch_dims)))
    if dim % len(shape) in lazy:
        with refused("stacked lazily.*contiguous"):
            trim(batch, keep, dim=dim)
        return
    result, expected = (
        trim(batch, keep, dim=dim, pack=data.draw(st.booleans())),
        x.narrow(dim, 0, keep),
    )
    assert type(result) is type(batch) and result.batch_size == expected.shape[:batch_dims]
    assert result.get("name").batch_size == result.batch_size
    assert_same([result["x"], result["deep", "y"]], [expected, -expected])


def test_cycles_may_be_a_batch_dimension():
    batch = BATCHES["named and locked"](range(4))
    result = sync_and_trim(batch, Spec({COUNT: Choice([1])}, dim=0, skip=(), cycles=4), step=0)
    assert (result.batch_size, result.names) == ((2,), ["sample"])
    assert result["name"] == ["chain 0", "chain 1"] and result[COUNT].tolist() == [1, 1]
    assert_same(result["x"], batch["x"][:2])
    with refused(r"TensorDict at the root.*cut to \[2\].*'gt_features' has the shape \[4\]"):
        trim(batch, 2, dim=0)


def test_a_vector_along_the_batch_is_never_cut():
    labels = TensorDict(label=torch.arange(4), batch_size=[4])
    result = trim([labels, torch.rand(7, 4)], 2)
    assert result[0]["label"].tolist() == [0, 1, 2, 3] and result[1].shape == (7, 2)


def test_an_error_in_a_lazy_stack_names_a_path_that_skip_takes():
    batch = BATCHES["lazy"](range(2))
    batch["xyz"] = torch.rand(2, 5, 3)
    with refused(r"leaf '0/xyz' of shape \[2, 5, 3\].*add 'xyz' to skip="):
        trim(batch, 2)
    assert trim(batch, 2, skip=["xyz", "gt_features"])["xyz"].shape == (2, 5, 3)


def test_a_tensorclass_is_not_initialised_again():
    @tensordict.tensorclass
    class Scaled:
        x: torch.Tensor

        def __post_init__(self):
            self.x = 2 * self.x

    assert trim(Scaled(torch.ones(1, 4), batch_size=[1]), 2).x.tolist() == [[2, 2]]


def test_rarer_tensordicts(tmp_path):
    class Typed(tensordict.TypedTensorDict):
        x: torch.Tensor

    x = torch.rand(3, 4)
    plain = TensorDict(x=x, batch_size=[3])
    assert type(trim(Typed(x=x, batch_size=[3]), 2)) is Typed
    for batch in (
        Typed(x=x, batch_size=[3]),
        plain.memmap(tmp_path),
        plain.consolidate(),
        plain.clone().share_memory_(),
    ):
        assert torch.equal(trim(batch, 2, pack=True)["x"], x[:, :2])

    plain["each_cycle"] = tensordict.UnbatchedTensor(torch.arange(4))
    plain["atoms"] = tensordict.Packed(
        TensorDict(y=torch.ones(6, 4), batch_size=[6]), counts=[1, 2, 3]
    )
    result = trim(plain, 2)
    assert result["each_cycle"].tolist() == [0, 1] and result["atoms"].rows["y"].shape == (6, 2)


def test_gradients_flow_through_a_tensordict():
    leaf = torch.rand(1, 4, requires_grad=True)
    trim(TensorDict(x=leaf, batch_size=[1]), 2, pack=True)["x"].sum().backward()
    assert leaf.grad.tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize("kind", MAPPINGS)
def test_properties_are_written_into_a_tensordict(kind):
    batch = BATCHES[kind](range(3))
    others = {"coin": Bernoulli(0), "mode": Choice(["a"]), "noise": lambda rng, step: torch.ones(7)}
    spec = Spec({COUNT: Uniform(0, 3), **others})
    result = sync_and_trim(batch, spec, step=1)
    keep = SPEC.draw(1)[COUNT] + 1
    assert_cut(result, batch, keep)
    assert_same(result[COUNT], torch.full((3, keep), keep - 1))
    assert_same(result["coin"], torch.zeros(3, keep, dtype=torch.bool))
    assert result["mode"] == "a" and result["noise"].shape == (7,)
    assert_cut(sync_and_trim(result, spec), batch, keep)  # its count is kept

    untrimmed = sync_and_trim(batch, Spec(others), step=1)
    assert untrimmed["coin"] is False and untrimmed[0]["coin"] is False
    assert_cut(untrimmed, batch, 4)
    assert not {COUNT, "coin"} & {*batch.keys(), *batch[0].keys()}


def test_properties_start_with_the_whole_batch_size():
    batch = TensorDict(x=torch.rand(2, 3, 5, 4), batch_size=[2, 3])
    result = sync_and_trim(batch, training=False)
    assert result[COUNT].shape == (2, 3, 4) and result[COUNT][..., 0].is_contiguous()


@pytest.mark.parametrize("kind", ["dense", "named and locked", "lazy", "tensorclass"])
def test_broadcast_sends_tensors_and_non_tensor_data(process, kind):
    own = BATCHES[kind]([process.rank, 5])
    assert_cut(broadcast(own), BATCHES[kind]([0, 5]), 4)
    assert_cut(own, BATCHES[kind]([process.rank, 5]), 4)
    with refused("layout") if process.rank else pytest.MonkeyPatch.context():
        broadcast(BATCHES[kind](range(1 + process.rank)))


@pytest.mark.parametrize("kind", ["named and locked", "lazy"])
def test_ranks_take_properties_from_the_sources_tensordict(process, kind):
    batch = BATCHES[kind]([process.rank, 5])
    spec = Spec({COUNT: Uniform(0, 3), "label": Broadcast(), "name": Broadcast()})
    result = sync_and_trim(batch, spec)
    assert result["label"].tolist() == [0, 5] and result["name"] == ["chain 0", "chain 5"]
    assert result[0]["name"] == "chain 0" and batch[0]["name"] == f"chain {process.rank}"
    assert is_unanimous(result["x"].shape) and result["x"].shape[-1] == result[COUNT][0, 0] + 1


class Unnamed:
    def __init__(self, *parts):
        self.parts = parts


_pytree.register_pytree_node(
    Unnamed, lambda node: (node.parts, None), lambda parts, _: Unnamed(*parts)
)


@dataclasses.dataclass
class Exported:
    x: torch.Tensor
    note: str = "default"


_pytree.register_pytree_node(
    Exported, lambda node: ([node.x], None), lambda parts, _: Exported(*parts)
)


@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (
            lambda x: Registered({"x": x}, "kept"),
            lambda tree: tree.note == "kept" and tree.parts["x"],
        ),
        (lambda x: Exported(x, "kept"), lambda tree: tree.note == "kept" and tree.x),
        (lambda x: Unnamed(1, [x]), lambda tree: tree.parts[1][0]),
        (lambda x: collections.deque([x], 3), lambda tree: tree.maxlen == 3 and tree[0]),
        (lambda x: immutable_list([x]), lambda tree: tree[0]),
        (lambda x: immutable_dict(x=x), lambda tree: tree["x"]),
        (lambda x: torch.return_types.max([x, x]), lambda tree: tree.indices),
    ],
)
def test_pytree_nodes_are_trees(wrap, unwrap):
    leaf = torch.rand(3, 4)
    tree = wrap(leaf)
    for result in (trim(tree, 2), trim(broadcast(tree), 2)):
        assert type(result) is type(tree)
        assert_same(unwrap(result), leaf[:, :2])
    assert unwrap(trim(tree, 2, device="meta")).is_meta and unwrap(tree) is leaf


def test_skip_takes_the_keys_of_a_pytree_node():
    batch = Registered(
        {"x": torch.rand(4), "gt_features": torch.rand(3), "y": Unnamed(torch.rand(3))}, ""
    )
    result = trim(batch, 2, skip=["gt_features", "y/0"])
    assert result.parts["x"].shape == (2,) and result.parts["y"] is batch.parts["y"]


def test_a_node_that_cannot_be_rebuilt_or_read_is_named():
    class Broken(Unnamed):
        pass

    _pytree.register_pytree_node(Broken, lambda node: (node.parts, None), lambda parts, _: 1 / 0)
    with refused("cannot make a copy of the Broken at 'a/0'.*ZeroDivisionError"):
        trim({"a": [Broken(torch.rand(4))]}, 2)
    with refused("cannot read the Broken at 'a'.*parts"):
        trim({"a": object.__new__(Broken)}, 2)


@both_modes
@pytest.mark.parametrize("dim", [-1, 1])
def test_arrays_with_the_batchs_cycles_are_cut(pack, dim):
    values = np.arange(48).reshape(3, 4, 4)
    cut = [values, values.astype(">f4"), values > 9, np.ma.masked_less(values, 5), values[::-1]]
    left = [np.ones((3, 5, 5)), np.ones((3, 1, 1)), np.array(4), np.arange(3), values.astype(str)]
    batch = {"x": torch.rand(3, 4, 4), "cut": cut, "left": left, "gt_features": values}
    result = trim(batch, 2, dim=dim, pack=pack)
    for actual, whole in zip(result["cut"], cut, strict=True):
        assert (type(actual), actual.dtype) == (type(whole), whole.dtype)
        assert actual.tolist() == whole.take([0, 1], dim).tolist()
        assert np.shares_memory(actual, whole) != pack
    assert all(a is b for a, b in zip(result["left"], left, strict=True))
    assert result["gt_features"] is values


def test_an_array_of_labels_is_never_cut():
    for x in (torch.rand(4, 7, 4), np.ones((4, 7, 4))):
        result = trim({"x": x, "labels": np.arange(4), "others": torch.arange(4)}, 2)
        assert [leaf.shape for leaf in result.values()] == [(4, 7, 2), (4,), (4,)]


def test_arrays_alone_are_checked_like_tensors():
    result = sync_and_trim({"x": np.ones((2, 7, 4))}, step=1)
    assert result["x"].shape[-1] == result[COUNT][0, 0] + 1
    with refused("leaf 'xyz'.*size 3.*skip="):
        trim({"a": np.ones((2, 4)), "b": np.ones((2, 4)), "xyz": np.ones((2, 3))}, 2)


def test_an_array_at_full_length_is_cut_beside_tensors_that_were_built_short():
    keep = SPEC.draw(1)[COUNT] + 1
    result = sync_and_trim({"x": torch.rand(2, keep), "a": np.ones((2, 4))}, SPEC, step=1)
    assert keep < 4 and result["a"].shape == (2, keep)


@every_target
def test_objects_are_moved_as_copies(target):
    nested = graph(0)
    nested.parent = graph(1)
    objects = [Moving(torch.ones(3)), graphs.Batch.from_data_list([graph(0), graph(1)]), nested]
    objects += [torch.nn.Linear(2, 2), Moving]
    hidden = TensorDict().set_non_tensor("graph", graph(0))
    result = trim({"x": torch.rand(4), "objects": objects, "hidden": hidden}, 2, device=target)

    def devices(moving, batch, nested, layer, _, hidden):
        tensors = moving.store["x"], batch.x, batch.ptr, nested.parent.x, layer.weight
        return {tensor.device for tensor in (*tensors, hidden["graph"].x)}

    assert devices(*result["objects"], result["hidden"]) == {target}
    assert devices(*objects, hidden) == {torch.device("cpu")}
    moving, batch, *_, kind = result["objects"]
    assert (moving.moves, objects[0].moves) == (1, 0) and kind is Moving
    assert moving.lengths.data_ptr() == objects[0].lengths.data_ptr()  # no tensor was copied
    assert batch[1].x.shape == (4, 4) and batch.name == ["graph 0", "graph 1"]


def test_objects_are_left_alone_without_a_device():
    moving = Moving(torch.ones(4))
    assert trim([torch.rand(4), moving], 2, pack=True)[1] is moving


def test_an_object_that_cannot_be_moved_is_named():
    class Quantity:
        def to(self, unit):
            raise ValueError(f"no unit {unit}")

    with refused("cannot move the Quantity at 'a'.*no unit meta.*move the batch in the loop"):
        trim({"x": torch.rand(4), "a": Quantity()}, 2, device="meta")
    with refused("cannot move the Moving at '1'.*lock"):
        trim([torch.rand(4), Moving(threading.Lock())], 2, device="meta")


def test_a_spec_on_a_graph():
    batch = graph(0)
    assert sync_and_trim(batch, Spec({"coin": Bernoulli(0.5)}), step=0, device="meta").x.is_meta
    with refused("no tensors to trim.*recycles=None"):
        sync_and_trim(batch, SPEC, step=0)


def test_nothing_is_kept_alive():
    batch = [
        BATCHES["lazy"](range(2)),
        Registered({"x": torch.rand(2, 4)}, ""),
        Moving(torch.ones(1)),
    ]
    gc.disable()
    try:
        result = trim(batch, 2, skip=["*gt_features"], device="cpu")
        references = list(map(weakref.ref, batch + result))
        del batch, result
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_neither_library_is_imported():
    program = (
        "import collections, sys, torch, ddpsync; "
        "ddpsync.trim(collections.deque([torch.ones(4), object()]), 2, device='meta'); "
        "print({'tensordict', 'torch_geometric'} & set(sys.modules))"
    )
    assert python("-c", program).stdout.strip() == "set()"
