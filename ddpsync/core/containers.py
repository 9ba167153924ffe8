"""The containers that the tree walk in csrc/core/tree.cpp cannot open or copy by itself.

These are torch's pytree nodes, tensordict's classes and objects with a `to` method. tensordict is
never imported here: whoever has made a `TensorDict` has imported it already.
"""

import abc
import collections
import copy
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ddpsync import _C, _torch_private
from ddpsync.errors import DdpsyncError


class Container(NamedTuple):
    values: list[Any]
    keys: list[Any] | None  # None numbers the values
    # Takes new values, and the device to which they have been moved, if any.
    rebuild: Callable[[list[Any], torch.device | None], Any]
    batch_dims: int = -1  # of a TensorDict
    stack_dim: int = -1  # of a lazy stack, whose values are its members


def is_tensordict(value: Any) -> bool:
    """Whether it is a `TensorDict` of any kind, or a tensorclass."""
    library = sys.modules.get("tensordict")
    return bool(library and library.is_tensor_collection(type(value)))


def _open(value: Any) -> Container | None:
    """None for a leaf, and for the containers that the walk knows."""
    if not is_tensordict(value):
        return _open_pytree_node(value)
    library = sys.modules["tensordict"]
    # A Packed entry has more rows than its batch size says, which only its pytree node tells.
    if isinstance(value, getattr(library, "Packed", ())):
        return _open_pytree_node(value)
    if isinstance(value, library.LazyStackedTensorDict) and value.tensordicts:
        rebuild = functools.partial(_rebuild_lazy_stack, value)
        return Container(value.tensordicts, None, rebuild, value.batch_dims, value.stack_dim)
    if _is_non_tensor_data(value):
        return Container([value.data], ["data"], functools.partial(_rebuild_non_tensor, value))
    if library.is_tensorclass(value):
        return _open_tensorclass(value)
    entries = dict(value.items())
    rebuild = functools.partial(_rebuild_tensordict, value, entries)
    return Container(list(entries.values()), list(entries), rebuild, value.batch_dims)


def _open_pytree_node(value: Any) -> Container | None:
    node = _torch_private.pytree_nodes.get(type(value))
    # A registered dataclass may leave out fields, which a copy keeps.
    if not node or type(value) in _STANDARD_MAPPINGS or dataclasses.is_dataclass(value):
        return None
    keys = None
    if node.flatten_with_keys_fn:
        keys = [_plain_key(key) for key, _ in node.flatten_with_keys_fn(value)[0]]
    elif isinstance(value, MutableMapping):  # skip= needs its keys
        return None
    children, context = node.flatten_fn(value)
    children = list(children)

    def rebuild(values: list[Any], device: torch.device | None) -> Any:
        is_unchanged = all(map(operator.is_, values, children))
        return value if is_unchanged else node.unflatten_fn(values, context)

    return Container(children, keys, rebuild)


_STANDARD_MAPPINGS = (collections.OrderedDict, collections.defaultdict)


def _plain_key(entry: Any) -> Any:
    """What a pytree's `MappingKey`, `GetAttrKey` or `SequenceKey` holds."""
    held = (getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))
    return next(held, entry)


def _is_non_tensor_data(value: Any) -> bool:
    return getattr(type(value), "_is_non_tensor", False) and not isinstance(value, Mapping)


def _open_tensorclass(original: Any) -> Container:
    """Copies go the way of a pickle, which does not run `__post_init__` again."""
    state = original.__getstate__()
    inner = _open(state["tensordict"])
    assert inner

    def rebuild(values: list[Any], device: torch.device | None) -> Any:
        result = object.__new__(type(original))
        entries, others = inner.rebuild(values, device), dict(state["non_tensordict"])
        result.__setstate__(state | {"tensordict": entries, "non_tensordict": others})
        return result

    return inner._replace(rebuild=rebuild)


# All parts of a TensorDict are made anew, since locking the result would also lock a shared one.
def _rebuild_non_tensor(original: Any, values: list[Any], device: torch.device | None) -> Any:
    device = device or original.device
    return type(original)(data=values[0], batch_size=original.batch_size, device=device)


def _rebuild_lazy_stack(original: Any, members: list[Any], device: torch.device | None) -> Any:
    dim = original.stack_dim
    result = type(original)(*members, stack_dim=dim, stack_dim_name=original.names[dim])
    return result.lock_() if original.is_locked else result


def _rebuild_tensordict(
    original: Any, before: dict[str, Any], values: list[Any], device: torch.device | None
) -> Any:
    entries, size = dict(zip(before, values, strict=True)), original.batch_size
    dims = len(size)
    cut = [key for key in entries if entries[key].shape[:dims] != size == before[key].shape[:dims]]
    if cut:  # the cycles lie in a batch dimension
        size = entries[cut[0]].shape[:dims]
        entries = {key: _with_batch_size(size, key, entry) for key, entry in entries.items()}
    result = original.empty(batch_size=size, device=device or original.device).update(entries)
    return result.lock_() if original.is_locked else result


def _with_batch_size(size: torch.Size, key: str, entry: Any) -> Any:
    if entry.shape[: len(size)] == size:
        return entry
    if isinstance(entry, torch.Tensor) or list(entry.keys(include_nested=True, leaves_only=True)):
        raise DdpsyncError(
            f"its batch_size is cut to {list(size)}, but its entry {key!r} has the shape "
            f"{list(entry.shape)}. Leave the cycles out of batch_size, or cut all entries alike"
        )
    return entry[tuple(map(slice, size))]  # it holds no tensors


def _write(result: Any, items: dict[str, Any]) -> None:
    """Writes into a TensorDict that has just been rebuilt. Python values stay what they are."""
    library, is_locked = sys.modules["tensordict"], result.is_locked
    if is_locked:
        result.unlock_()
    size = result.batch_size
    for name, value in items.items():
        is_entry = isinstance(value, torch.Tensor) or is_tensordict(value)
        if is_entry and value.shape[: len(size)] == size:
            result.set(name, value)
        elif isinstance(result, library.LazyStackedTensorDict):
            # Other non-tensor data would be read back as a list, and [False] is true.
            result.set(name, library.MetaData(value, batch_size=size))
        else:
            result.set_non_tensor(name, value)
    if is_locked:
        result.lock_()


class Movable(abc.ABC):  # noqa: B024
    """Has a `to` method. That of an array, such as astropy's, converts units."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None)) and not issubclass(kind, np.ndarray)


class _SharingTensors(TorchFunctionMode):
    """Keeps `deepcopy` from copying the memory of tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        # An alias is safe from `tensor.data = ...`, but loses a class, attributes or gradients.
        tensor = args[0]
        is_plain = type(tensor) is torch.Tensor and not vars(tensor) and not tensor.requires_grad
        return tensor.detach() if is_plain else tensor


def _move(value: Any, device: torch.device) -> Any:
    """`to` may change the object, or any object inside it, so it runs on a deep copy."""
    with _SharingTensors():
        value = copy.deepcopy(value)
    moved = value.to(device)
    return value if moved is None else moved


_C.set_container_hooks(open=_open, write=_write, movable=Movable, move=_move)
