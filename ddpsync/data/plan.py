"""An epoch's batches and how they are dealt to ranks. It needs no processes or samplers."""

import array
import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ddpsync import _C
from ddpsync.core.seeds import permutation

Array = NDArray[Any]

# In a plan's order: a turn on which a rank that shards for itself has run out of batches.
NO_BATCH = -1
# Batches are matched by cost within about this many steps. More balances better and mixes worse.
BALANCE_WINDOW = 128


def as_indices(keys: Sequence[Any]) -> Array:
    """A compact array of integers if the keys are integers, and an array of objects if not."""
    try:
        if len(keys) == 0 or getattr(keys[0], "ndim", 0) == 0:
            indices = np.frombuffer(array.array("q", keys), np.int64)
            return indices.astype(np.int32) if np.abs(indices).max(initial=0) < 2**31 else indices
    except (TypeError, OverflowError):
        pass
    return np.fromiter(keys, object, len(keys))


@dataclasses.dataclass(frozen=True)
class Batches:
    """`indices` cut every `size` entries or, if `size` is None, at `ends`."""

    indices: Array
    size: int | None
    ends: Array | None = None

    @staticmethod
    def of(batches: Iterable[Iterable[Any]]) -> "Batches":
        keys: list[Any] = []
        ends = [0]
        for batch in batches:
            keys.extend(batch)
            if len(keys) > ends[-1]:
                ends.append(len(keys))
        return Batches(as_indices(keys), None, np.array(ends[1:], np.int64))

    @staticmethod
    def joined(parts: Sequence["Batches"]) -> "Batches":
        indices = np.concatenate([part.indices for part in parts])
        return Batches(indices, None, np.cumsum(np.concatenate([part.sizes() for part in parts])))

    def __len__(self) -> int:
        return (
            len(self.ends) if self.ends is not None else -(-len(self.indices) // (self.size or 1))
        )

    def __getitem__(self, number: int) -> list[Any]:
        if self.ends is not None:
            begin, end = self.ends[number - 1] if number else 0, self.ends[number]
        else:
            begin, end = number * (self.size or 1), (number + 1) * (self.size or 1)
        return list(self.indices[begin:end].tolist())

    def sizes(self) -> Array:
        ends = self.ends
        if ends is None:
            ends = np.minimum(np.arange(1, len(self) + 1) * (self.size or 1), len(self.indices))
        return np.diff(ends, prepend=0)

    def select(self, numbers: Array) -> "Batches":
        sizes = self.sizes()
        begins, chosen = (np.cumsum(sizes) - sizes)[numbers], sizes[numbers]
        ends = np.cumsum(chosen)
        positions = np.repeat(begins - (ends - chosen), chosen) + np.arange(chosen.sum())
        return Batches(self.indices[positions], None, ends)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Batches in the order of their turns: with W ranks, step s takes turns s * W to s * W + W - 1.

    A batch's place is its number in the sampler's own order. It seeds the batch's randomness and
    sorts `gather`'s results, so it survives every rearrangement.
    """

    batches: Batches
    order: range | Array
    places: Array | None = None  # None if each batch's place is its number
    start: int = 0  # the turns before this one are done, and serve only as filler

    @staticmethod
    def of(batches: Batches) -> "Plan":
        return Plan(batches, range(len(batches)))

    @staticmethod
    def of_shards(shards: Sequence[Batches]) -> "Plan":
        """The plan that gives each rank the batches that it chose for itself."""
        order = np.full((max(map(len, shards)), len(shards)), NO_BATCH)
        first = 0
        for rank, shard in enumerate(shards):
            order[: len(shard), rank] = np.arange(first, first + len(shard))
            first += len(shard)
        return Plan(Batches.joined(shards), order.ravel())

    def turns(self) -> Array:
        order = self.order
        return np.arange(len(order)) if isinstance(order, range) else order.copy()

    def place(self, number: int) -> int:
        return number if self.places is None else int(self.places[number])

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.batches.size, self.start)).encode())
        for part in (self.batches.indices, self.batches.ends, self.order):
            if isinstance(part, np.ndarray):
                digest.update(repr(part.tolist()).encode() if part.dtype == object else part.data)
        return digest.hexdigest()[:12]

    def rest(self, start: int, spares: int) -> "Plan":
        """Forgets the turns before `start`, except the first `spares`, kept as filler."""
        spares = min(spares, start)
        order = np.delete(self.turns(), np.s_[spares:start])
        is_real = order != NO_BATCH
        numbers = order[is_real]
        order[is_real] = np.arange(len(numbers))
        places = numbers if self.places is None else self.places[numbers]
        return Plan(self.batches.select(numbers), order, places, spares)

    def without_gaps(self) -> "Plan":
        if isinstance(self.order, range):
            return self
        is_real = self.order != NO_BATCH
        return dataclasses.replace(
            self, order=self.order[is_real], start=int(is_real[: self.start].sum())
        )

    def recut(self, size: int) -> "Plan":
        """The samples that are left, in batches of another size and with places of their own."""
        left = self.rest(self.start, spares=0)
        batches = Batches(left.batches.indices, size)
        first_place = len(self.batches) if self.places is None else int(self.places.max()) + 1
        return Plan(batches, range(len(batches)), first_place + np.arange(len(batches)))

    def balanced(self, costs: Array, world_size: int, key: int) -> "Plan":
        """Puts batches of like cost in one step. The steps of a window come in random order."""
        order = self.turns()
        count = (len(order) - self.start) // world_size
        steps = order[self.start : self.start + count * world_size].reshape(count, world_size)
        for number, window in enumerate(np.array_split(steps, max(count // BALANCE_WINDOW, 1))):
            ranked = window.ravel()[np.argsort(costs[window.ravel()], kind="stable")]
            rows = permutation(len(window), _C.random_bits(key, number))[:, None]
            # Rotating each step keeps any one rank from always getting the dearest batch.
            window[:] = ranked[rows * world_size + (rows + np.arange(world_size)) % world_size]
        return dataclasses.replace(self, order=order)


# What happens when the last step has too few batches for all ranks.
Tail = Literal["fill", "drop", "leave"]


def count_steps(turns: int, world_size: int, tail: Tail) -> int:
    return turns // world_size if tail == "drop" else -(-turns // world_size)


def count_own_steps(turns: int, world_size: int, rank: int, tail: Tail) -> int:
    if tail != "leave" or turns == 0:
        return count_steps(turns, world_size, tail)
    # A rank with no batch at all would miss DDP's first forward, which communicates: it gets
    # filler.
    return max(len(range(rank, turns, world_size)), 1)


@dataclasses.dataclass(frozen=True)
class Deal:
    """One rank's share of a plan.

    >>> plan = Plan.of(Batches(np.arange(5), size=1))
    >>> deal = Deal(plan, world_size=2, rank=1)
    >>> [(deal.place(step), deal.indices(step)) for step in range(len(deal))]
    [(1, [1]), (3, [3]), (-1, [0])]
    """

    plan: Plan
    world_size: int
    rank: int
    tail: Tail = "fill"

    @property
    def steps(self) -> int:
        """The largest number of steps that any rank takes."""
        return count_steps(len(self.plan.order) - self.plan.start, self.world_size, self.tail)

    def __len__(self) -> int:
        order, start = self.plan.order, self.plan.start
        steps = count_own_steps(len(order) - start, self.world_size, self.rank, self.tail)
        if isinstance(order, range):
            return steps
        return steps - int((order[start + self.rank :: self.world_size] == NO_BATCH).sum())

    def indices(self, step: int) -> list[Any]:
        order = self.plan.order
        return self.plan.batches[int(order[self._turn(step) % len(order)])]

    def place(self, step: int) -> int:
        """Negative for filler."""
        order, turn = self.plan.order, self._turn(step)
        return self.plan.place(int(order[turn])) if turn < len(order) else len(order) - 1 - turn

    def _turn(self, step: int) -> int:
        return self.plan.start + step * self.world_size + self.rank
