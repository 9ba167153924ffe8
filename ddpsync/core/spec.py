"""The properties that all ranks share in a step."""

import random
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ddpsync.core.arguments import INT64_MAX, as_integer, as_patterns, as_seed
from ddpsync.core.distributions import Broadcast, Computed, Distribution
from ddpsync.core.streams import derive_key
from ddpsync.errors import DdpsyncError

COUNT = "no_recycling_iters"
SKIP = ("gt_features",)

Property = Distribution | Broadcast | Callable[[random.Random, int], Any]


class Spec:
    """Names the shared properties, and says how their count trims a batch.

    `recycles` is the property that holds the count: n keeps n + 1 entries of dimension `dim` in
    every tensor whose path is not in `skip`.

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
        recycles: str | None = COUNT,
        dim: int = -1,
        skip: Iterable[str] = SKIP,
        seed: int = 0,
    ) -> None:
        if not isinstance(properties, Mapping):
            raise DdpsyncError(f"Spec takes a dict of names and distributions, not {properties!r}.")
        self.properties = {name: _as_property(name, kind) for name, kind in properties.items()}
        self.names = tuple(self.properties)
        if not isinstance(recycles, str | None):
            raise DdpsyncError(f"recycles must be a property's name or None, not {recycles!r}.")
        self.recycles = recycles if recycles in self.properties else None
        self.dim = as_integer("dim", dim)
        self.skip = as_patterns(skip)
        self.seed = as_seed(seed)
        self.broadcast_names = tuple(
            name for name, kind in self.properties.items() if isinstance(kind, Broadcast)
        )
        self._drawn = [
            (name, kind, derive_key(self.seed, name))
            for name, kind in self.properties.items()
            if isinstance(kind, Distribution)
        ]
        counts = getattr(self.properties.get(self.recycles or ""), "extremes", ())
        # How many cycles the largest count keeps, or 0 if that is not known.
        self.full_cycles: int = max((self.as_count(count) + 1 for count in counts), default=0)
        listed = ", ".join(f"{name!r}: {self.properties[name]!r}" for name in sorted(self.names))
        self.description = comparable(
            f"Spec({{{listed}}}, recycles={self.recycles!r}, dim={self.dim}, "
            f"skip={sorted(self.skip, key=str)}, seed={self.seed})"
        )

    def draw(self, step: int, training: bool = True) -> dict[str, Any]:
        """Returns the values of all but the `Broadcast()` properties: a pure function."""
        if not training:
            return {name: kind.evaluate(name) for name, kind, _ in self._drawn}
        if type(step) is not int or not 0 <= step <= INT64_MAX:
            step = as_integer("step", step, least=0)
        values = {}
        for name, kind, key in self._drawn:  # a comprehension would cost a call on every step
            values[name] = kind.draw(key, step)
        return values

    def as_count(self, value: Any) -> int:
        return as_integer(f"the count {self.recycles!r}", value, least=0, most=INT64_MAX - 1)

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
