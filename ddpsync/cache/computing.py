"""Calls the `compute` of a miss, and notices what would make its value the wrong one to keep."""

import builtins
import inspect
import pickle
import random
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from ddpsync.errors import ArgumentError

T = TypeVar("T")


def compute_value(compute: Callable[..., T], key: Any, name: str) -> T:
    arguments = [key] if _takes_key(compute) else []
    before = _generator_states()
    value = compute(*arguments)
    if _generator_states() != before:
        warnings.warn(
            f"compute() of the cache {name!r} used a global random generator. Caching freezes its "
            "draws, so every epoch gets the same ones. Cache only what never changes and draw "
            "afterwards, or use a generator of its own if the draws are meant to be fixed.",
            stacklevel=4,
        )
    return value


def _takes_key(compute: Callable[..., Any]) -> bool:
    try:
        parameters = list(inspect.signature(compute).parameters.values())
    except ValueError:  # a builtin that has no signature
        return False
    except TypeError:
        raise ArgumentError(
            f"compute must be a function, not a {type(compute).__name__}. Pass `lambda: load(key)`."
        ) from None
    if not parameters or parameters[0].kind not in (
        inspect.Parameter.POSITIONAL_ONLY,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
    ):
        return False
    first = parameters[0]
    if first.default is first.empty:
        return True
    # `lambda i=i: ...` is how Python captures a value, and `list` makes an empty one.
    if getattr(compute, "__name__", "") == "<lambda>" or inspect.getmodule(compute) is builtins:
        return False
    raise ArgumentError(
        f"the parameter {first.name!r} of compute has a default, so it is unclear whether it is to "
        f"get the key. Pass `lambda {first.name}: compute({first.name})` if so, and "
        "`lambda: compute()` if not."
    )


def _generator_states() -> tuple[Any, ...]:
    """In a form that compares quickly."""
    numpy = pickle.dumps(np.random.get_state(legacy=False))
    return random.getstate(), numpy, torch.get_rng_state().numpy().tobytes()
