"""The properties that all ranks share in a step."""

import enum
import random
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ddpsync.core.arguments import INT64_MAX, as_integer, as_patterns, as_seed
from ddpsync.core.distributions import Broadcast, Computed, Distribution
from ddpsync.core.seeds import derive_seed
from ddpsync.errors import DdpsyncError

COUNT = "no_recycling_iters"
SKIP = ("gt_features",)

Property = Distribution | Broadcast | Callable[[random.Random, int], Any]


class _Default(enum.Enum):
    COUNT_IF_PRESENT = enum.auto()


class Spec:
    """Names the properties that all ranks share in a step, and says how their count trims a batch.

    Args:
        properties: Maps each name to a distribution, a function `(rng, step)` or `Broadcast()`.
        recycles: The property that holds the count. A count of n keeps n + 1 cycles. The default is
            `"no_recycling_iters"` if there is such a property. With `None` nothing is trimmed.
        dim: The dimension that holds the cycles.
        skip: Paths or glob patterns of the leaves that have no cycles.
        seed: Seeds the draws. It must be the same on all ranks.
        cycles: A number of cycles that batches may hold, besides one more than the count's largest
            value, its `evaluate=` value or the count drawn. A batch with any other is refused.

    >>> from ddpsync import Bernoulli, Uniform
    >>> spec = Spec({"no_recycling_iters": Uniform(0, 3), "self_condition": Bernoulli(0.5)})
    >>> spec.draw(7) == spec.draw(7)
    True
    >>> spec.draw(7, training=False)
    {'no_recycling_iters': 3, 'self_condition': True}
    """

    def __init__(
        self,
        properties: Mapping[str, Property],
        recycles: str | _Default | None = _Default.COUNT_IF_PRESENT,
        dim: int = -1,
        skip: Iterable[str] = SKIP,
        seed: int = 0,
        cycles: int | None = None,
    ) -> None:
        if not isinstance(properties, Mapping):
            raise DdpsyncError(f"Spec takes a dict of names and distributions, not {properties!r}.")
        self.properties = {name: _as_property(name, kind) for name, kind in properties.items()}
        self.names = tuple(self.properties)
        if recycles is _Default.COUNT_IF_PRESENT:
            recycles = COUNT if COUNT in self.names else None
        if recycles is not None and recycles not in self.names:
            raise DdpsyncError(
                f"recycles={recycles!r} is none of the properties {list(self.names)}. Name the one "
                "that holds the count, or pass recycles=None to trim nothing."
            )
        self.recycles = recycles
        self._count_name = f"the count {recycles!r}"
        self.cycles = None if cycles is None else as_integer("cycles", cycles, least=1)
        self.dim = as_integer("dim", dim)
        self.skip = as_patterns(skip)
        self.seed = as_seed(seed)
        self.broadcast_names = tuple(
            name for name, kind in self.properties.items() if isinstance(kind, Broadcast)
        )
        self._drawn = [
            (name, kind, derive_seed(self.seed, name))
            for name, kind in self.properties.items()
            if isinstance(kind, Distribution)
        ]
        count = self.properties.get(recycles or "")
        # Without a largest count, any number of cycles may be meant.
        self.checks_cycles = bool(self.cycles or getattr(count, "extremes", ()))
        self.expected_cycles = self._expected_cycles(count)
        listed = ", ".join(f"{name!r}: {self.properties[name]!r}" for name in sorted(self.names))
        self.description = comparable(
            f"Spec({{{listed}}}, recycles={self.recycles!r}, dim={self.dim}, "
            f"skip={sorted(self.skip, key=str)}, seed={self.seed}, cycles={self.cycles})"
        )

    def draw(self, step: int, training: bool = True) -> dict[str, Any]:
        """Returns the values of all but the `Broadcast()` properties: a pure function.

        Args:
            step: The step to draw for.
            training: If false, each property gives its `evaluate=` value.
        """
        if not training:
            return {name: kind.evaluate(name) for name, kind, _ in self._drawn}
        step = as_integer("step", step, least=0)
        return {name: kind.draw(seed, step) for name, kind, seed in self._drawn}

    def shown_draw(self, step: int) -> str:
        """Functions cannot be compared, but what they give can."""
        return comparable(repr(sorted(self.draw(step).items())))

    def as_count(self, value: Any) -> int:
        return as_integer(self._count_name, value, 0, INT64_MAX - 1)

    def _expected_cycles(self, count: Distribution | Broadcast | None) -> tuple[int, ...]:
        sizes = {self.cycles} if self.cycles else set()
        if isinstance(count, Distribution) and count.extremes:
            sizes.add(max(map(self.as_count, count.extremes)) + 1)
        if isinstance(count, Distribution) and count.has_evaluate:
            sizes.add(self.as_count(count.evaluate(self.recycles or "")) + 1)
        return tuple(sorted(sizes))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Spec)
            and self.description == other.description
            and all(self.shown_draw(step) == other.shown_draw(step) for step in range(4))
        )

    def __hash__(self) -> int:
        return hash(self.description)

    def __repr__(self) -> str:
        return self.description


def comparable(text: str) -> str:
    """Drops the addresses from a repr, so that ranks can compare it."""
    return re.sub(" at 0x[0-9a-f]+", "", text)


def _as_property(name: str, kind: Property) -> Distribution | Broadcast:
    if not isinstance(name, str):
        raise DdpsyncError(f"a property's name must be a string, not {name!r}.")
    if isinstance(kind, Distribution | Broadcast):
        return kind
    if callable(kind) and not isinstance(kind, type):
        return Computed(kind)
    raise DdpsyncError(
        f"property {name!r} is {kind!r}. Use Uniform(low, high), Bernoulli(p), Choice(values), "
        "Shuffled(values), Broadcast() or a function (rng, step); a constant is Choice([value])."
    )
