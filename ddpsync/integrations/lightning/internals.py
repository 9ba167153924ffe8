"""Finding loaders in a `Trainer`, and wrapping its methods."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader

from ddpsync.data.loader import Loader


def version_of(trainer: Any) -> TorchVersion:
    package = type(trainer._data_connector).__module__.partition(".")[0]
    return TorchVersion(sys.modules[package].__version__)


def loader_in(iterable: Any) -> Loader | None:
    """The `Loader` that this is, or that it wraps and whose `sampler` it shows."""
    if isinstance(iterable, Loader | DataLoader):
        return iterable if isinstance(iterable, Loader) else None
    return getattr(getattr(iterable, "sampler", None), "ddpsync_loader", None)


def loaders_in(iterables: Iterable[Any]) -> list[Loader]:
    return [loader for loader in map(loader_in, iterables) if loader is not None]


def wrap_method(
    stack: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]
) -> None:
    """Until `stack` closes, `wrapper` is called in the method's place, with the method first."""
    if name in vars(owner):
        stack.callback(setattr, owner, name, getattr(owner, name))
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
