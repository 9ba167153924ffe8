"""The layers, and the private names of torch that they rely on."""

import ast
import graphlib
import inspect
import random
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, get_worker_info

import ddpsync
from ddpsync import _torch_private
from tests.helpers import ROOT, everyone

LAYERS = ["core", "data", "cache", "diagnosis", "integrations"]
DOCUMENTED_METHODS = ("set_epoch", "load_state_dict", "gather", "get", "watch", "plot")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    later = tuple(f"ddpsync.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    for path in (ROOT / "ddpsync" / layer).rglob("*.py"):
        imports = [
            node
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        ]
        assert not [node.module for node in imports if node.module.startswith(later)], path


def test_no_import_is_circular():
    imports = {}
    for path in (ROOT / "ddpsync").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        imports[name] = {
            target
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for target in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
        }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) >= len(imports)


def test_no_code_reads_its_callers_frames():
    for path in (ROOT / "ddpsync").rglob("*.py"):
        assert not re.search(
            r"_getframe|walk_stack|currentframe|inspect\.stack", path.read_text()
        ), path


@pytest.mark.parametrize("name", [name for name in ddpsync.__all__ if "Error" not in name])
def test_docstrings_describe_every_argument(name):
    public = getattr(ddpsync, name)
    methods = inspect.getmembers(public, inspect.isfunction) if inspect.isclass(public) else []
    for each in [public, *(method for own, method in methods if own in DOCUMENTED_METHODS)]:
        described = re.findall(r"^ +(\w+): ", each.__doc__, re.MULTILINE)
        assert set(inspect.signature(each).parameters) - {"self"} <= set(described), each


def test_private_names_of_torch_are_in_one_file():
    users = [
        path.name
        for path in (ROOT / "ddpsync").rglob("*.py")
        if re.search(r"\b(torch|dist)(\.\w+)*\._[a-zA-Z]", path.read_text())
    ]
    assert users == ["_torch_private.py"]


def test_the_backends_and_store_of_a_group(process):
    assert _torch_private.has_cpu_backend(dist.group.WORLD) == (process.device.type == "cpu")
    winners = everyone(_torch_private.default_store().compare_set("test", "", str(process.rank)))
    assert winners[0] == winners[1]


def test_callbacks_run_after_the_gradients_in_order():
    weight, events = torch.ones(1, requires_grad=True), []

    def first():
        _torch_private.after_backward(lambda: events.append("last"))

    def queue(_):
        _torch_private.after_backward(first)
        _torch_private.after_backward(lambda: events.append(weight.grad.item()))

    output = 2 * weight
    output.register_hook(queue)
    output.backward()
    assert events == [2, "last"]


def test_collation_takes_our_functions():
    functions = _torch_private.collate_functions | {
        torch.Tensor: lambda batch, collate_fn_map: "ours"
    }
    collated = _torch_private.collate([{"x": torch.ones(1).numpy()}], collate_fn_map=functions)
    assert collated == {"x": "ours"} and _torch_private.pin_memory(collated) == collated


def test_datasets_can_be_swapped():
    original = DataLoader([0], num_workers=1, collate_fn=list)
    assert list(_torch_private.with_dataset(original, [7])) == [[7]] and original.dataset == [0]


def test_workers_are_set_up_as_torch_sets_them_up():
    def look(_):
        info = get_worker_info()
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        return info.id, info.num_workers, info.seed, info.dataset, torch.get_num_threads(), draws

    def become_worker(_):
        _torch_private.become_worker(1, 2, expected[2] - 1, [0, 1])

    _, expected = DataLoader([0, 1], num_workers=2, collate_fn=look)
    (found,) = DataLoader([7], num_workers=1, collate_fn=look, worker_init_fn=become_worker)
    assert found == expected
