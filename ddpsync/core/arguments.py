"""Checks of the arguments that several public calls share."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from ddpsync.errors import ArgumentError

Device = torch.device | str | int
INT64_MAX = 2**63 - 1


def as_integer(name: str, value: Any, least: int = -INT64_MAX, most: int = INT64_MAX) -> int:
    """Accepts the integers of Python, numpy and torch, but no bool or float."""
    if type(value) is int and least <= value <= most:
        return value
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:
        raise ArgumentError(f"{name} must be an integer, not {value!r}.")
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ArgumentError(f"{name} must be {bound}, not {number}.")
    return number


def as_seed(value: Any) -> int:
    return as_integer("seed", value, most=2**64 - 1)


def as_patterns(skip: Iterable[str] | str | None) -> tuple[str, ...]:
    if not isinstance(skip, Iterable | None):
        raise ArgumentError(f"expected a list of names, not {skip!r}.")
    return (skip,) if isinstance(skip, str) else tuple(skip or ())


def as_device(device: Device) -> torch.device:
    """Resolves "cuda" to the current GPU, so that it compares equal to a tensor's device."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device={device!r} is not a device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        return device
    if not torch.cuda.is_initialized() and not torch.cuda.is_available():
        raise ArgumentError(f"device='{device}', but torch finds no GPU. Pass device=None.")
    current = torch.cuda.current_device()  # this also starts CUDA, which the extension relies on
    return torch.device("cuda", current) if device.index is None else device
