"""torch's default collation with the stacking put off, and the order that another one leaves."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from ddpsync import _C, _torch_private
from ddpsync.core.containers import Movable, is_tensordict
from ddpsync.errors import DdpsyncError

_STOCK = _torch_private.collate.__module__
_SMALL_BYTES, _SMALL_BATCH_BYTES = 8192, 1 << 17
_LARGE_BYTES = 4 << 20  # of a batch, whose page faults then cost more than a function mode
_LEADING = 8  # entries of a leaf, by which a row is told from the others


def collate_in_private_memory() -> None:
    """For a worker, where torch and PyG would collate into fresh shared memory for each tensor.

    The batch is copied to a slab anyway, and memory that is reused takes no page faults.
    """
    _torch_private.replace_shared_storages(lambda size: _C.reusable_bytes(size).untyped_storage())


def gains_from_lazy_collation(samples: Any) -> bool:
    """Even if nothing is trimmed or moved: large batches get reused memory, and arrays one copy."""
    if not isinstance(samples, list):
        return True
    try:
        leaves = [leaf for _, leaf in _C.named_leaves(samples[0])]
    except DdpsyncError:
        return False
    size = sum(leaf.numel() * leaf.element_size() for leaf in leaves if torch.is_tensor(leaf))
    return size * len(samples) > _SMALL_BATCH_BYTES or any(
        type(each) is np.ndarray for each in leaves
    )


def collate_lazily(samples: Any, stacks: list[_C.Deferred]) -> Any:
    """`default_collate`, but tensors are stacked later, by the pass that trims and packs them."""
    functions = _torch_private.collate_functions

    def stack_later(tensors: Any, *, collate_fn_map: Any) -> Any:
        if tensors[0].is_nested or tensors[0].layout is not torch.strided:
            return functions[torch.Tensor](tensors, collate_fn_map=collate_fn_map)  # it explains
        if (stack := _C.defer_stack(tensors)) is None:
            return torch.stack(tensors)
        stacks.append(stack)
        return stack

    def stack_arrays(arrays: Any, *, collate_fn_map: Any) -> Any:
        if not _are_small_and_alike(arrays):
            return functions[np.ndarray](arrays, collate_fn_map=collate_fn_map)
        # Converting each would cost more than the copies. A borrowed storage cannot be resized.
        return torch.from_numpy(np.array(arrays)).clone()

    # Functions that others have registered, and an object's `to`, expect real tensors.
    eager = {kind: _collate_now for kind, each in functions.items() if each.__module__ != _STOCK}
    if torch.Tensor in eager or np.ndarray in eager:
        return _torch_private.collate(samples, collate_fn_map=functions)
    ours = {torch.Tensor: stack_later, np.ndarray: stack_arrays, Movable: _collate_now}
    return _torch_private.collate(samples, collate_fn_map=functions | eager | ours)


def _collate_now(samples: Any, *, collate_fn_map: Any) -> Any:
    is_large = (
        get_worker_info()
        and isinstance(samples, list | tuple)
        and is_tensordict(samples[0])
        and len(samples) * samples[0].bytes() > _LARGE_BYTES
    )
    with _StackingInReusedMemory() if is_large else contextlib.nullcontext():
        return _torch_private.collate(samples, collate_fn_map=_torch_private.collate_functions)


class _StackingInReusedMemory(TorchFunctionMode):
    """Leaves it to tensordict what is stacked, and only gives `torch.stack` its memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.stack or kwargs or args[1:] != (0,) or not _C.defer_stack(args[0]):
            return func(*args, **(kwargs or {}))
        count, first = len(args[0]), args[0][0]
        memory = _C.reusable_bytes(count * first.nbytes).untyped_storage()
        return torch.stack(args[0], out=first.new(memory).resize_(count, *first.shape))


def _are_small_and_alike(arrays: Sequence[Any]) -> bool:
    first = arrays[0]
    dtype, shape = first.dtype, first.shape
    return (
        first.nbytes <= _SMALL_BYTES
        and dtype.kind in "biufc"
        and dtype.isnative
        and all(
            type(each) is np.ndarray and each.dtype == dtype and each.shape == shape
            for each in arrays
        )
    )


def row_order(samples: list[Any], after: list[Any], batch: Any) -> list[int] | None:
    """Which sample each row of the batch holds, if `collate_fn` has moved them, as by sorting.

    `after` is the list that it was given. Rows are known by a leaf that differs in all samples.
    """
    positions = {id(sample): position for position, sample in enumerate(samples)}
    unmoved = list(range(len(samples)))
    in_place = [positions.get(id(sample), -1) for sample in after]
    if in_place != unmoved and sorted(in_place) == unmoved:
        return in_place
    found = None
    candidates = list(_rows(batch, len(samples)))
    for keys in _columns(samples):
        width = min(map(len, keys))
        positions_by_key = {key[:width]: position for position, key in enumerate(keys)}
        for rows in candidates if len(positions_by_key) == len(keys) else ():
            order = [positions_by_key.get(row[:width], -1) for row in rows]
            if order == unmoved:
                return None
            found = order if sorted(order) == unmoved else found
    return found


def _leading(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor | np.ndarray) and getattr(leaf, "layout", None) in _DENSE:
        while leaf.ndim > 1 and len(leaf):  # padding may lie between the later rows
            leaf = leaf[0]
        return tuple(leaf.reshape(-1)[:_LEADING].tolist())
    return (leaf,) if isinstance(leaf, int | float | str | np.generic) else ()


_DENSE = (None, torch.strided)


def _columns(samples: list[Any]) -> Iterator[list[tuple[Any, ...]]]:
    """For each leaf, what it starts with in each sample, and how long it is."""
    leaves = [dict(_C.named_leaves(sample)) for sample in samples]
    for path in list(leaves[0])[:_LEADING]:
        column = [each.get(path) for each in leaves]
        yield [_leading(leaf) for leaf in column]
        yield [tuple(getattr(leaf, "shape", ()))[:1] for leaf in column]


def _rows(batch: Any, count: int) -> Iterator[list[tuple[Any, ...]]]:
    """The same for each leaf or list of the batch that has one row for each sample."""
    lists = collections.defaultdict(list)
    for path, leaf in _C.named_leaves(batch):
        parts = path.split("/")
        for depth, part in enumerate(parts):
            if part.isdecimal():
                lists[(*parts[:depth], "*", *parts[depth + 1 :])].append(leaf)
        for dim, size in enumerate(
            leaf.shape[:2] if _leading(leaf) and hasattr(leaf, "shape") else ()
        ):
            if size == count:
                yield [_leading(row) for row in (leaf.swapaxes(0, 1) if dim else leaf)]
    yield from (list(map(_leading, leaves)) for leaves in lists.values() if len(leaves) == count)
