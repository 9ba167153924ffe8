"""Which batch each rank gets in each step. A plan never changes, and needs no processes."""

import dataclasses
import enum
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ddpsync import _C
from ddpsync.core.seeds import permutation
from ddpsync.data.batches import Array, Batches

# Batches are matched by cost within about this many steps. More balances better and mixes worse.
BALANCE_WINDOW = 128


class Tail(enum.Enum):
    """What becomes of a last step that has too little for all ranks. States store the values."""

    DROP = "drop"
    REPEAT = "repeat"  # equal batches, with at most one repeated sample a rank
    REPEAT_LAST = "repeat last"  # equal batches, with all the repeats on the last ranks
    PAD = "pad"  # smaller batches; a rank that still has none gets a batch of filler
    LEAVE = "leave"  # smaller batches; a rank that still has none stops early

    @property
    def repeats(self) -> bool:
        return self in (Tail.REPEAT, Tail.REPEAT_LAST)

    @property
    def evaluates(self) -> bool:
        return self in (Tail.PAD, Tail.LEAVE)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that it takes to make the loader's own order again. States store its fields."""

    samples: int
    shuffle_key: int | None
    skipped: int = 0

    def order(self) -> Array | range:
        seed = self.shuffle_key
        order = range(self.samples) if seed is None else permutation(self.samples, seed)
        return order[self.skipped :]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How samples are spread over ranks."""

    world_size: int
    batch_size: int | None  # None keeps the batches as they are
    drop_last: bool
    tail: Tail

    def plan(self, order: Batches | Array | range, recipe: Recipe | None = None) -> "Plan":
        if isinstance(order, Batches):
            return self._of_whole_batches(order)
        size = self.batch_size or 1
        if self.drop_last:
            plan = self._of_whole_batches(Batches.cut(order[: len(order) // size * size], size))
        else:
            plan = Plan(self._share_last_step(order, size), self.world_size, self.tail)
        return dataclasses.replace(plan, recipe=recipe)

    def _of_whole_batches(self, batches: Batches) -> "Plan":
        repeats = self.tail.repeats
        return Plan(batches, self.world_size, Tail.PAD if repeats else self.tail)

    def _share_last_step(self, indices: Array | range, size: int) -> Batches:
        ranks = self.world_size
        steps, left = divmod(len(indices), ranks * size)
        parts = ranks if left else 0
        if self.tail.evaluates and 0 < left < ranks:
            # Without repeats, every rank gets a batch only if the step before gives up samples.
            borrows = steps > 0 and size > 1
            steps, left = steps - borrows, left + borrows * ranks * size
            parts = 2 * ranks if borrows else left
        numbers = np.arange(1, parts + 1)
        least, extra = divmod(left, parts or 1)
        if self.tail is Tail.REPEAT_LAST:
            ends = np.minimum(numbers * (least + bool(extra)), left)
        else:
            ends = numbers * least + np.minimum(numbers, extra)
        return Batches(indices, steps * ranks * size + ends, size, steps * ranks)


class PlannedBatch(NamedTuple):
    indices: list[Any]
    real: int  # how many of them, from the first, are not filler
    place: int  # negative if all of it is filler


@dataclasses.dataclass(frozen=True)
class Plan:
    """Batches in the order of their turns: with W ranks, step s takes turns s * W to s * W + W - 1.

    A batch's place is its number in the sampler's own order. It seeds the batch's randomness and
    sorts `gather`'s results, so it survives every rearrangement.

    >>> plan = Layout(2, 2, False, Tail.REPEAT).plan(range(7))
    >>> [[plan.batch(step, rank).indices for step in range(plan.steps)] for rank in range(2)]
    [[[0, 1], [4, 5]], [[2, 3], [6, 0]]]
    """

    batches: Batches
    world_size: int
    tail: Tail
    start: int = 0  # the turns before this one are done, and serve only as filler
    first_place: int = 0
    places: Array | None = None  # None if they count up from `first_place`
    recipe: Recipe | None = None  # makes the indices again, if that can be done

    @property
    def steps(self) -> int:
        """The largest number of steps that any rank takes."""
        whole, left = divmod(max(len(self.batches) - self.start, 0), self.world_size)
        return whole + (left > 0 and self.tail is not Tail.DROP)

    def steps_of(self, rank: int) -> int:
        if self.tail is not Tail.LEAVE or self.steps == 0:
            return self.steps
        # A rank with no batch would miss DDP's first forward, which communicates: it gets filler.
        return max(len(range(self.start + rank, len(self.batches), self.world_size)), 1)

    def batch(self, step: int, rank: int) -> PlannedBatch:
        batches, turn = self.batches, self.start + step * self.world_size + rank
        if turn >= len(batches):
            return PlannedBatch(batches[turn % len(batches)], 0, len(batches) - 1 - turn)
        indices = batches[turn]
        real = len(indices)
        if self.tail.repeats and step == self.steps - 1:
            size = len(batches[turn - rank])
            used = rank * size - (batches.begin(turn) - batches.begin(turn - rank))
            for spare in range(used, used + size - real):
                position = spare % len(batches.indices)
                indices += batches.keys(position, position + 1)
        place = self.first_place + turn if self.places is None else int(self.places[turn])
        return PlannedBatch(indices, real, place)

    def real_in_last_step(self) -> int:
        """The samples of all ranks that are not filler."""
        first = self.start + (self.steps - 1) * self.world_size
        end = min(first + self.world_size, len(self.batches))
        return self.batches.begin(end) - self.batches.begin(first)

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.batches.size, len(self.batches), self.start)).encode())
        for part in (self.batches.indices, self.batches.ends, self.places):
            if isinstance(part, np.ndarray):
                digest.update(repr(part.tolist()).encode() if part.dtype == object else part.data)
        return digest.hexdigest()[:12]

    def after(self, steps: int) -> "Plan":
        start = min(self.start + steps * self.world_size, len(self.batches))
        return dataclasses.replace(self, start=start)

    def rest(self, spares: int = 0) -> "Plan":
        """Forgets the turns that are done, except the first `spares`."""
        spares = min(spares, self.start)
        turns = np.r_[:spares, self.start : len(self.batches)]
        return Plan(
            self.batches.select(turns),
            self.world_size,
            self.tail,
            spares,
            self.first_place + self.start - spares,
            None if self.places is None else self.places[turns],
        )

    def resized(self, layout: Layout, keeps_places: bool) -> "Plan":
        """What is left, for another batch size or number of ranks."""
        if layout.batch_size is None:
            rest = self.rest()
            plan = layout.plan(rest.batches)
            return dataclasses.replace(plan, first_place=rest.first_place, places=rest.places)
        done, recipe = self.batches.begin(self.start), self.recipe
        if recipe:
            recipe = dataclasses.replace(recipe, skipped=recipe.skipped + done)
        first_place = self.first_place + (self.start if keeps_places else len(self.batches))
        if self.places is not None:
            first_place = int(self.places.max(initial=0)) + 1
        plan = layout.plan(self.batches.indices[done:], recipe)
        return dataclasses.replace(plan, first_place=first_place)

    def balanced(self, costs_of: Callable[[Batches], Array], seed: int) -> "Plan":
        """Puts batches of like cost in one step. The steps of a window come in random order."""
        ranks, steps = self.world_size, self._whole_steps()
        costs = costs_of(self.batches.select(steps.ravel()))
        for number, window in enumerate(
            np.array_split(steps, max(len(steps) // BALANCE_WINDOW, 1))
        ):
            ranked = window.ravel()[np.argsort(costs[window.ravel() - self.start], kind="stable")]
            rows = permutation(len(window), _C.random_bits(seed, number))[:, None]
            # Rotating each step keeps any one rank from always getting the dearest batch.
            window[:] = ranked[rows * ranks + (rows + np.arange(ranks)) % ranks]
        return self._rearranged(steps) if ranks > 1 else self

    def contiguous(self, keeps_batches: bool) -> "Plan":
        """Gives each rank one stretch of the order, in as many batches as it had."""
        batches, ranks = self.batches, self.world_size
        if ranks == 1:
            return self
        turns = np.arange(len(batches))
        taken = turns[: self.steps * ranks]
        by_rank = np.concatenate([np.argsort(taken % ranks, kind="stable"), turns[len(taken) :]])
        numbers = np.argsort(by_rank)  # of each turn's batch, counted rank after rank
        if keeps_batches:
            return self._with_batches(batches.select(numbers), numbers)
        # They are cut afresh, so that the short ones stay in the last step.
        cut = Batches(batches.indices, np.cumsum(batches.sizes()[by_rank])).select(numbers)
        return self._with_batches(dataclasses.replace(batches, indices=cut.indices), numbers)

    def in_order(self) -> "Plan":
        """What is left, in the sampler's own order."""
        rest = self.rest()
        if rest.places is None:
            return rest
        turns = np.argsort(rest.places)
        return rest._with_batches(rest.batches.select(turns), turns)

    def shuffled(self, seed: int) -> "Plan":
        """The same steps in a random order."""
        steps = self._whole_steps()
        return self._rearranged(steps[permutation(len(steps), seed)])

    def _whole_steps(self) -> Array:
        """The turns, a row for each step, up to a last step that is shared out or incomplete."""
        batches = self.batches
        is_shared_out = batches.regular > 0 or self.tail.repeats
        end = batches.regular if is_shared_out else len(batches)
        count = max(end - self.start, 0) // self.world_size
        return self.start + np.arange(count * self.world_size).reshape(count, self.world_size)

    def _rearranged(self, steps: Array) -> "Plan":
        turns = np.arange(len(self.batches))
        turns[self.start : self.start + steps.size] = steps.ravel()
        return self._with_batches(self.batches.select(turns), turns)

    def _with_batches(self, batches: Batches, turns: Array) -> "Plan":
        """`turns` has the turn whose place each batch takes."""
        places = self.first_place + turns if self.places is None else self.places[turns]
        return dataclasses.replace(self, batches=batches, places=places, recipe=None)
