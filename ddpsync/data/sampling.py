"""Turns a loader's sampler, or its own shuffle, into the batches of an epoch."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, IterableDataset

from ddpsync.core.seeds import derive_seed, permutation
from ddpsync.data.plan import Array, Batches, as_indices
from ddpsync.data.seeding import globals_restored, seed_globals
from ddpsync.errors import DdpsyncError

Cost = Sequence[float] | Array | torch.Tensor | Callable[[list[Any]], float]

# Endless samplers often claim a huge length. There is no need to carry on where those stopped.
_ENDLESS = 2**31 - 1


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
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_custom(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def dataset_length(self) -> int | None:
        return known_length(self.dataset)

    def recipe(self, seed: int, epoch: int) -> Recipe:
        samples = self.dataset_length()
        if samples is None:
            raise DdpsyncError("the dataset has no __len__. Add one, or pass a sampler.")
        key = derive_seed(seed, "order", epoch, self.generator_seed) if self.shuffle else None
        return Recipe(samples, key, self.batch_size or 1, self.drop_last)

    def declared_batches(self) -> int | None:
        """How many batches there are by the sampler's or dataset's own account."""
        source = next(
            each for each in (self.batch_sampler, self.sampler, self.dataset) if each is not None
        )
        items, size = known_length(source), self.batch_size or 1
        if items is None or self.batch_sampler is not None:
            return items
        return items // size if self.drop_last else -(-items // size)

    def batches(self, seed: int, epoch: int, count: int | None, offset: int | None) -> Batches:
        """At most `count` batches. With `offset`, that many from there on, round and round."""
        size = self.batch_size or 1
        if not self.is_custom and count is not None and offset is not None:
            return Batches(self._stretch(seed, offset, count * size), size)
        if not self.is_custom:
            indices = self.recipe(seed, epoch).batches().indices
            return Batches(indices[: count and count * size], size)
        with globals_restored():
            seed_globals(derive_seed(seed, "sampler", epoch))
            for sampler in self.samplers():
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            if self.batch_sampler is not None:
                return Batches.of(_items(self.batch_sampler, count, offset, seed))
            keys = list(_items(self.sampler, count and count * size, offset, seed))
            return _cut(as_indices(keys), size, self.drop_last)

    def _stretch(self, seed: int, first: int, count: int) -> Array:
        """A stretch of one pass after another, so that short epochs leave no sample out."""
        samples = self.recipe(seed, 0).samples
        if samples == 0:
            return as_indices([])
        passes = range(first // samples, (first + count - 1) // samples + 1)
        joined = np.concatenate([self.recipe(seed, number).order() for number in passes])
        return joined[first % samples :][:count].copy()

    def samplers(self) -> list[Any]:
        return list(nested_samplers(self.sampler, self.batch_sampler))

    def sharded_sampler(self) -> DistributedSampler[Any] | None:
        sharded = (each for each in self.samplers() if isinstance(each, DistributedSampler))
        return next((each for each in sharded if each.num_replicas > 1), None)

    def detached(self) -> "Sampling":
        """A copy with samplers of its own, as far as they can be copied: they may have state."""
        try:
            return copy.deepcopy(self, {id(self.dataset): self.dataset, id(self.cost): self.cost})
        except TypeError:
            return self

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


def known_length(source: Any) -> int | None:
    """A wrapper may have a `__len__` that fails with the inner one's."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def _items(sampler: Any, count: int | None, offset: int | None, seed: int) -> Iterator[Any]:
    if offset is None or count is None:
        return itertools.islice(sampler, count)
    length = known_length(sampler) or _ENDLESS
    if length >= _ENDLESS:
        return itertools.islice(_rounds(sampler, itertools.repeat(None)), count)
    # Each round has its own seed, so an epoch that starts in its middle finds the same shuffle.
    first, skipped = divmod(offset, length)
    keys = (derive_seed(seed, "sampler", number) for number in itertools.count(first))
    return itertools.islice(_rounds(sampler, keys), skipped, skipped + count)


def _rounds(sampler: Any, keys: Iterable[int | None]) -> Iterator[Any]:
    for key in keys:
        if key is not None:
            seed_globals(key)
        is_empty = True
        for item in sampler:
            is_empty = False
            yield item
        if is_empty:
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
