"""Slicing the recycling dimension of a whole batch."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from ddpsync import _C
from ddpsync.core import containers  # noqa: F401  (it gives the extension its hooks)
from ddpsync.core.arguments import Device, as_device, as_integer, as_patterns
from ddpsync.core.spec import SKIP, Spec

Batch = TypeVar("Batch")


def trim(
    batch: Batch,
    cycles: int,
    *,
    dim: int = -1,
    skip: Iterable[str] = SKIP,
    device: Device | None = None,
    pack: bool = False,
) -> Batch:
    """Keeps the first `cycles` entries of `dim` in every tensor of a batch.

    The results are views, or the tensors themselves if they lose nothing.

    Args:
        batch: A tree of mappings, lists, tuples, dataclasses, `TensorDict`s and whatever is
            registered with torch's pytree. Numeric numpy arrays are cut too if they have the
            batch's cycles. Other leaves pass through.
        cycles: How many entries to keep.
        dim: The dimension that holds the cycles.
        skip: Paths such as `"a/0/b"`, or glob patterns, of the subtrees that have no cycles.
        device: Where to put all tensors, and copies of all other leaves that have a `to` method.
            Tensors that move become cycle-major copies.
        pack: Whether to return cycle-major copies, in which each cycle is contiguous.

    >>> batch = {"msa": torch.zeros(2, 5, 4), "gt_features": {"xyz": torch.zeros(5, 3)}}
    >>> trimmed = trim(batch, 2, pack=True)
    >>> trimmed["msa"].shape, trimmed["msa"][..., 1].is_contiguous()
    (torch.Size([2, 5, 2]), True)
    """
    cycles = as_integer("cycles", cycles, least=1)
    dim, skip = as_integer("dim", dim), as_patterns(skip)
    target = None if device is None else as_device(device)
    return _C.trim(batch, cycles, dim, skip, target, _C.PACK if pack else _C.VIEW)


def apply_properties(
    batch: Batch,
    spec: Spec,
    values: dict[str, Any],
    device: torch.device | None,
    mode: int,
    batch_size: int = -1,
) -> Batch:
    """Trims to the count among `values`, and writes them all into a mapping batch."""
    keep = 0 if spec.recycles is None else spec.as_count(values[spec.recycles]) + 1
    expected, checks = spec.expected_cycles, spec.checks_cycles
    return _C.trim(
        batch,
        keep,
        spec.dim,
        spec.skip,
        device,
        mode,
        spec.names,
        expected,
        checks,
        batch_size,
        values,
    )


def rebuild(
    batch: Batch, device: torch.device | None = None, items: dict[str, Any] | None = None
) -> Batch:
    """Trims nothing: moves the batch to `device`, and writes `items` into the root mapping."""
    return _C.trim(batch, device=device, values=items)


def named_tensors(tree: Any) -> list[tuple[str, torch.Tensor]]:
    return [(path, leaf) for path, leaf in _C.named_leaves(tree) if isinstance(leaf, torch.Tensor)]
