"""Batches in containers other than dicts, each with the plain dict that holds the same."""

import warnings

import pytest
import torch
from torch.utils import _pytree

from tests.helpers import assert_same

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # PyG compiles TorchScript, which torch has deprecated
    tensordict = pytest.importorskip("tensordict", "0.17")
    graphs = pytest.importorskip("torch_geometric.data")
TensorDict = tensordict.TensorDict
EdgeIndex = pytest.importorskip("torch_geometric").EdgeIndex


@tensordict.tensorclass
class Protein:
    x: torch.Tensor
    label: torch.Tensor
    inner: TensorDict
    gt_features: TensorDict
    name: str
    absent: torch.Tensor | None = None


class Typed(tensordict.TensorClass["frozen"]):
    x: torch.Tensor
    label: torch.Tensor
    inner: TensorDict
    gt_features: TensorDict
    name: str


class Registered:
    """Known only through its pytree node."""

    def __init__(self, parts, note):
        self.parts, self.note = parts, note


_pytree.register_pytree_node(
    Registered,
    lambda node: (list(node.parts.values()), (list(node.parts), node.note)),
    lambda values, context: Registered(dict(zip(context[0], values, strict=True)), context[1]),
    flatten_with_keys_fn=lambda node: (
        [(_pytree.GetAttrKey(name), part) for name, part in node.parts.items()],
        (list(node.parts), node.note),
    ),
)


class Moving:
    """Changes itself and a dict inside it in `to`, which leaves `lengths` on the host."""

    def __init__(self, x):
        self.store, self.lengths, self.moves = {"x": x}, torch.arange(20_000), 0

    def to(self, device):
        self.store["x"] = self.store["x"].to(device)
        self.moves += 1


def fields(index, rows=5):
    x = torch.arange(rows * 4.0).view(rows, 4) + 100 * index
    return {
        "x": x,
        "label": torch.tensor(index),
        "inner": {"y": x[0].long(), "static": x[:, :1].clone()},
        "gt_features": {"frames": x.clone()},
        "name": f"chain {index}",
    }


def sample(index, rows=5):
    return TensorDict(fields(index, rows))


def named_and_locked(indices):
    batch = torch.stack(list(map(sample, indices))).to("cpu")
    batch.names = ["sample"]
    return batch.lock_()


def as_class(kind, stack):
    return lambda indices: stack([kind(**sample(index)) for index in indices])


# Each makes a batch of the samples with the given indices.
BATCHES = {
    "dense": lambda indices: torch.stack(list(map(sample, indices))),
    "named and locked": named_and_locked,
    "lazy": lambda indices: tensordict.lazy_stack(list(map(sample, indices))),
    "ragged and locked": lambda indices: tensordict.lazy_stack(
        [sample(index, rows=2 + index) for index in indices], stack_dim_name="sample"
    ).lock_(),
    "tensorclass": as_class(Protein, torch.stack),
    "lazy tensorclass": as_class(Protein, tensordict.lazy_stack),
    "frozen tensorclass": as_class(Typed, torch.stack),
}
every_batch = pytest.mark.parametrize("kind", BATCHES)


def rows_of(batch, keep=4):
    """The samples as plain dicts, cut to `keep` cycles."""
    rows = []
    for row in batch.unbind(0):
        entries = dict(row.items())
        rows.append(
            {
                "x": entries["x"][:, :keep],
                "label": entries["label"],
                "y": entries["inner"]["y"][:keep],
                "static": entries["inner"]["static"],
                "frames": entries["gt_features"]["frames"],
                "name": entries["name"].data,
            }
        )
    return rows


def assert_cut(result, batch, keep, device=None):
    """`result` is `batch` with `keep` cycles, on `device`, and otherwise the same."""
    assert type(result) is type(batch)
    for name in ("batch_size", "names", "is_locked"):
        assert getattr(result, name) == getattr(batch, name), name
    assert result.device == result.get("inner").device == (device or batch.device)
    for row, expected in zip(rows_of(result), rows_of(batch, keep), strict=True):
        assert row.pop("name") == expected.pop("name")
        assert {leaf.device for leaf in row.values()} == {device or torch.device("cpu")}
        if row["x"].is_meta:
            assert [leaf.shape for leaf in row.values()] == [e.shape for e in expected.values()]
        else:
            assert_same(row, expected)


def graph(index, nodes=3):
    return graphs.Data(
        x=torch.full((nodes + index, 4), float(index)),
        edge_index=torch.tensor([[0, 1], [1, 2]]),
        name=f"graph {index}",
    )


every_target = pytest.mark.parametrize(
    "target",
    [
        torch.device("cpu"),
        torch.device("meta"),
        pytest.param(torch.device("cuda", 0), marks=pytest.mark.needs_cuda),
    ],
    ids=str,
)
