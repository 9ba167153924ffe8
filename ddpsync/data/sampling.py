"""Turns a loader's sampler, or its own shuffle, into the batches of an epoch."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ddpsync.core.streams import derive_key, permutation
from ddpsync.data.plan import Array, Batches, as_indices
from ddpsync.data.seeding import globals_restored, seed_globals
from ddpsync.errors import DdpsyncError

Cost = Sequence[float] | Array | torch.Tensor | Callable[[list[Any]], float]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that it takes to make the loader's own order again. Part of the stored state."""

    samples: int
    shuffle_key: int | None
    batch_size: int
    drop_last: bool

    def order(self) -> Array:
        if self.shuffle_key is None:
            return np.arange(self.samples, dtype=np.int32 if self.samples < 2**31 else np.int64)
        return permutation(self.samples, self.shuffle_key)

    def batches(self) -> Batches:
        return _cut(self.order(), self.batch_size, self.drop_last)


@dataclasses.dataclass
class Sampling:
    """The arguments of `Loader` that decide which samples form which batches."""

    dataset: Any
    batch_size: int | None
    shuffle: bool
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Iterable[Any]] | None
    drop_last: bool
    generator_seed: int
    cost: Cost | None

    @property
    def is_custom(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def dataset_length(self) -> int | None:
        return len(self.dataset) if isinstance(self.dataset, Sized) else None

    def recipe(self, seed: int, epoch: int) -> Recipe:
        samples = self.dataset_length()
        if samples is None:
            raise DdpsyncError("the dataset has no __len__. Add one, or pass a sampler.")
        key = derive_key(seed, "order", epoch, self.generator_seed) if self.shuffle else None
        return Recipe(samples, key, self.batch_size or 1, self.drop_last)

    def batches(self, seed: int, epoch: int, count: int | None, repeats: bool) -> Batches:
        """At most `count` batches. With `repeats`, the data comes round again to make that many."""
        size = self.batch_size or 1
        if not self.is_custom and count is not None and repeats:
            return Batches(self._stretch(seed, epoch * count * size, count * size), size)
        if not self.is_custom:
            indices = self.recipe(seed, epoch).batches().indices
            return Batches(indices[: count and count * size], size)
        with globals_restored():
            seed_globals(derive_key(seed, "sampler", epoch))
            for sampler in nested_samplers(self.sampler, self.batch_sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            repeats = repeats and count is not None
            if self.batch_sampler is not None:
                return Batches.of(itertools.islice(_rounds(self.batch_sampler, repeats), count))
            keys = itertools.islice(_rounds(self.sampler, repeats), count and count * size)
            return _cut(as_indices(list(keys)), size, self.drop_last)

    def _stretch(self, seed: int, first: int, count: int) -> Array:
        """A stretch of one pass after another, so that short epochs leave no sample out."""
        samples = self.recipe(seed, 0).samples
        if samples == 0:
            return as_indices([])
        passes = range(first // samples, (first + count - 1) // samples + 1)
        joined = np.concatenate([self.recipe(seed, number).order() for number in passes])
        return joined[first % samples :][:count].copy()

    def refuse_sharded_sampler(self) -> None:
        for sampler in nested_samplers(self.sampler, self.batch_sampler):
            if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
                raise DdpsyncError(
                    f"{type(sampler).__name__} shards itself over {sampler.num_replicas} ranks, "
                    "and sharding it again would drop data. Remove it, or pass shard=False."
                )

    def costs(self, batches: Batches) -> Array:
        if callable(self.cost):
            with globals_restored():
                costs = [self.cost(batches[number]) for number in range(len(batches))]
            return _checked_costs(costs, "batch")
        costs_by_sample = _checked_costs(self.cost, "sample")
        expected = self.dataset_length()
        if expected not in (None, len(costs_by_sample)):
            raise DdpsyncError(
                f"cost= has {len(costs_by_sample)} numbers for {expected} samples. Give one for "
                "each."
            )
        if batches.indices.dtype == object or batches.indices.max() >= len(costs_by_sample):
            raise DdpsyncError(
                "the sampler's indices are not positions in cost=. Pass a function of a batch's "
                "indices."
            )
        sizes = batches.sizes()
        return np.add.reduceat(costs_by_sample[batches.indices], np.cumsum(sizes) - sizes)


def nested_samplers(*outer: Any) -> Iterator[Any]:
    """The given samplers and those that they wrap, each once."""
    seen = {id(None)}
    waiting = list(outer)
    while waiting:
        sampler = waiting.pop(0)
        if id(sampler) not in seen:
            seen.add(id(sampler))
            yield sampler
            waiting += [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]


def _rounds(sampler: Any, repeats: bool) -> Iterator[Any]:
    while True:
        is_empty = True
        for item in sampler:
            is_empty = False
            yield item
        if is_empty or not repeats:
            return


def _cut(indices: Array, size: int, drop_last: bool) -> Batches:
    return Batches(indices[: len(indices) // size * size] if drop_last else indices, size)


def _checked_costs(values: Any, unit: str) -> Array:
    try:
        costs = np.asarray(
            values.detach().cpu().double().numpy() if torch.is_tensor(values) else values,
            np.float64,
        )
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
