"""The `cost=` of a loader's batches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ddpsync.data.batches import Array, Batches
from ddpsync.data.seeding import globals_restored
from ddpsync.errors import DdpsyncError

Cost = Sequence[float] | Array | torch.Tensor | Callable[[list[Any]], float]


def costs_of(cost: Cost, dataset_length: int | None, batches: Batches) -> Array:
    if callable(cost):
        with globals_restored():
            return _checked([cost(batches[number]) for number in range(len(batches))], "batch")
    by_sample, indices = _checked(cost, "sample"), batches.index_array()
    if dataset_length not in (None, len(by_sample)):
        raise DdpsyncError(
            f"cost= has {len(by_sample)} numbers for {dataset_length} samples. Give one for each."
        )
    if indices.dtype == object or indices.max(initial=0) >= len(by_sample):
        raise DdpsyncError(
            "the sampler's indices are not positions in cost=. Pass a function of a batch's "
            "indices."
        )
    sizes = batches.sizes()
    return np.add.reduceat(by_sample[indices], np.cumsum(sizes) - sizes)


def _checked(values: Any, unit: str) -> Array:
    if torch.is_tensor(values):
        values = values.detach().cpu().double().numpy()
    try:
        costs = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise DdpsyncError(f"cost= must give one number for each {unit}: {error}.") from None
    if costs.ndim != 1:
        raise DdpsyncError(f"cost= must give one number for each {unit}, not shape {costs.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(costs) | (costs < 0))):
        raise DdpsyncError(
            f"cost= gives {costs[bad[0]]} for {unit} {bad[0]}. Costs must be finite and not "
            "negative."
        )
    return costs
