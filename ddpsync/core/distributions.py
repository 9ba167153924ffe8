"""Where a property's value comes from."""

import abc
import bisect
import copy
import enum
import inspect
import itertools
import math
import numbers
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ddpsync import _C
from ddpsync.core.arguments import as_integer
from ddpsync.core.seeds import permutation
from ddpsync.errors import DdpsyncError


class _Default(enum.Enum):
    """None is a fine value to evaluate with. An enum keeps its identity when it is pickled."""

    LARGEST = enum.auto()


LARGEST = _Default.LARGEST


class Distribution(abc.ABC):
    """Gives a value for each step. `evaluate` is the value when not training."""

    def __init__(self, arguments: str, extremes: Sequence[Any], evaluate: Any) -> None:
        self._arguments = arguments
        self._evaluate = _plain(evaluate)
        # Enough of the possible values to tell their types and their range.
        self.extremes = list(extremes)
        self.has_evaluate = evaluate is not LARGEST
        if self.has_evaluate:
            self._arguments += f", evaluate={self._evaluate!r}"

    @abc.abstractmethod
    def draw(self, seed: int, step: int) -> Any:
        """A pure function of the property's seed and the step."""

    def evaluate(self, name: str) -> Any:
        if self.has_evaluate:
            return _own_copy(self._evaluate)
        try:
            return _own_copy(max(self.extremes))
        except (TypeError, ValueError, RuntimeError):
            raise DdpsyncError(
                f"property {name!r} is {self!r}, which has no largest value to use with "
                f"training=False. Give it one: {type(self).__name__}(..., evaluate=value)."
            ) from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"


class Uniform(Distribution):
    """An integer from `low` to `high`, both included.

    Args:
        low: The smallest value.
        high: The largest value.
        evaluate: The value with `training=False`. The default is the largest value.
    """

    def __init__(self, low: int, high: int, *, evaluate: Any = LARGEST) -> None:
        self._low = as_integer("Uniform's low", low)
        high = as_integer("Uniform's high", high, least=self._low)
        self._count = high - self._low + 1
        super().__init__(f"{self._low}, {high}", (self._low, high), evaluate)

    def draw(self, seed: int, step: int) -> int:
        return self._low + (_C.random_bits(seed, step) * self._count >> 64)


class Bernoulli(Distribution):
    """A coin that all ranks share.

    Args:
        p: The probability of `True`.
        evaluate: The value with `training=False`. The default is `True`, unless `p` is 0.
    """

    def __init__(self, p: float, *, evaluate: Any = LARGEST) -> None:
        p = _plain(p)
        if not isinstance(p, int | float) or not 0 <= p <= 1:
            raise DdpsyncError(f"Bernoulli takes a probability from 0 to 1, not {p!r}.")
        self._threshold = int(float(p) * 2**64)
        super().__init__(repr(float(p)), (p == 1, p > 0), evaluate)

    def draw(self, seed: int, step: int) -> bool:
        return _C.random_bits(seed, step) < self._threshold


class Choice(Distribution):
    """One of several values.

    Args:
        values: The values to choose from.
        weights: One weight for each value. By default all values are equally likely.
        evaluate: The value with `training=False`. The default is the largest value.
    """

    def __init__(
        self,
        values: Iterable[Any],
        weights: Iterable[float] | None = None,
        *,
        evaluate: Any = LARGEST,
    ) -> None:
        self._values = _ordered("Choice", values)
        shares = [1] * len(self._values) if weights is None else _ordered("weights=", weights)
        if (
            len(shares) != len(self._values)
            or not all(isinstance(share, numbers.Real) and float(share) >= 0 for share in shares)
            or not 0 < sum(shares) < math.inf
        ):
            raise DdpsyncError(
                f"Choice needs one finite, non-negative weight for each of its {len(self._values)} "
                f"values, and at least one above zero. It got weights={shares!r}."
            )
        totals = list(itertools.accumulate(map(float, shares)))
        self._thresholds = [int(total / totals[-1] * 2**64) for total in totals]
        possible = list(itertools.compress(self._values, shares))
        super().__init__(f"{self._values!r}, weights={[*map(float, shares)]}", possible, evaluate)

    def draw(self, seed: int, step: int) -> Any:
        return _own_copy(
            self._values[bisect.bisect_right(self._thresholds, _C.random_bits(seed, step))]
        )


class Shuffled(Distribution):
    """Each value once in every block of `len(values)` steps, in a new order each block.

    Args:
        values: The values of one block.
        evaluate: The value with `training=False`. The default is the largest value.
    """

    def __init__(self, values: Iterable[Any], *, evaluate: Any = LARGEST) -> None:
        self._values = _ordered("Shuffled", values)
        super().__init__(repr(self._values), self._values, evaluate)

    def draw(self, seed: int, step: int) -> Any:
        block, turn = divmod(step, len(self._values))
        order = permutation(len(self._values), _C.random_bits(seed, block))
        return _own_copy(self._values[int(order[turn])])


class Computed(Distribution):
    """The result of a function of your own.

    Args:
        function: Called as `function(rng, step)`, where `rng` is a `random.Random` that is seeded
            for that step. The result must depend on these two alone.
        evaluate: The value with `training=False`. A function has no largest value, so evaluation
            needs this.
    """

    def __init__(
        self, function: Callable[[random.Random, int], Any], *, evaluate: Any = LARGEST
    ) -> None:
        try:
            inspect.signature(function).bind("rng", "step")
        except (TypeError, ValueError):
            raise DdpsyncError(
                f"a property's function must take (rng, step): {function!r}."
            ) from None
        self._function = function
        super().__init__(getattr(function, "__qualname__", type(function).__name__), (), evaluate)

    def draw(self, seed: int, step: int) -> Any:
        return _plain(self._function(random.Random(_C.random_bits(seed, step)), step))


class Broadcast:
    """A value that is already in the batch. The source rank's wins."""

    def __repr__(self) -> str:
        return "Broadcast()"


def _plain(value: Any) -> Any:
    is_scalar = isinstance(value, np.generic | torch.Tensor) and value.ndim == 0
    return value.item() if is_scalar else value


def _own_copy(value: Any) -> Any:
    """Editing a drawn value must not change later draws."""
    return (
        copy.deepcopy(value)
        if isinstance(value, list | dict | np.ndarray | torch.Tensor)
        else value
    )


def _ordered(owner: str, values: Iterable[Any]) -> list[Any]:
    # A set's order differs between processes, and a dict's values would be ignored.
    values = _plain(values)
    is_ordered = isinstance(values, Iterable) and not isinstance(
        values, set | frozenset | str | Mapping
    )
    listed = [_plain(value) for value in values] if is_ordered else []
    if not listed:
        raise DdpsyncError(f"{owner} takes a list with at least one value, not {values!r}.")
    return listed
