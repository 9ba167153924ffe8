"""Puts back what running a loader changes in the user's objects."""

import contextlib
import io
import itertools
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, Sampler

from ddpsync.core.ranks import Ranks
from ddpsync.data.epochs import notes_of
from ddpsync.data.loader import Loader
from ddpsync.data.seeding import globals_restored

_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_PART_TYPES = (Dataset, Sampler, DataLoader, Loader)
_CONTAINER_TYPES = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
_SEARCH_DEPTH, _SEARCH_WIDTH = 4, 64
# Anything larger is taken for the data itself, which no epoch changes.
_MOST_ARRAY_BYTES, _MOST_NESTED_LISTS = 2**26, 2**17


@contextlib.contextmanager
def unchanged(loader: Any) -> Iterator[None]:
    """Restores the attributes and generators of the loader, its datasets and its samplers."""
    with globals_restored(), contextlib.ExitStack() as undo:
        _save(undo, Ranks.of(None).calls)  # a collate_fn may call sync_and_trim
        for part in parts_of(loader):
            for generator in find_generators(part, "").values():
                undo.callback(set_state, generator, get_state(generator))
            if set_epoch := getattr(part, "set_epoch", None):
                _save(undo, vars(notes_of(getattr(set_epoch, "__self__", part))))
            attributes = getattr(part, "__dict__", {})
            for value in (attributes, *attributes.values()):
                _save(undo, value)
        yield


def parts_of(loader: Any) -> list[Any]:
    """The loader, and the loaders, datasets and samplers in it. A `Loader` is run as a copy."""
    parts, waiting = {}, [loader]
    while waiting:
        part = waiting.pop()
        if isinstance(part, Loader):
            waiting += [part.dataset, *part.samplers, part.generator, part.collate_fn]
        elif id(part) not in parts:
            parts[id(part)] = part
            for name, value in getattr(part, "__dict__", {}).items():
                children = value[:_SEARCH_WIDTH] if type(value) in (list, tuple) else ()
                waiting += filter(_is_part, children)
                if _is_part(value) or name in ("dataset", "sampler", "batch_sampler", "collate_fn"):
                    waiting.append(value)
    return list(parts.values())


def _is_part(value: Any) -> bool:
    return isinstance(value, _PART_TYPES) or hasattr(type(value), "set_epoch")


def find_iterator(loader: Any) -> str | None:
    """Names an iterator or open file that a pass would read from, and that cannot be rewound."""
    for part in parts_of(loader):
        is_read_by_index = hasattr(part, "__getitem__") and not isinstance(part, IterableDataset)
        keeps_none = is_read_by_index or isinstance(part, IterDataPipe)
        for value in (part, *(() if keeps_none else getattr(part, "__dict__", {}).values())):
            if isinstance(value, io.IOBase):
                if not value.closed and value.readable():
                    return "file"
            elif isinstance(value, Iterator) and not hasattr(value, "__dict__"):
                return type(value).__name__
    return None


def _save(undo: contextlib.ExitStack, value: Any) -> None:
    if type(value) in _CONTAINER_TYPES:
        undo.callback(_refill, value, value.copy())
        if isinstance(value, list) and len(value) <= _MOST_NESTED_LISTS:  # such as buckets
            for inner in value:
                if type(inner) is list:
                    undo.callback(_refill, inner, inner.copy())
    elif isinstance(value, Synchronized):
        undo.callback(setattr, value, "value", value.value)
    elif type(value) is torch.Tensor and value.is_cpu and not value.is_floating_point():
        with contextlib.suppress(TypeError):  # numpy cannot view every kind of tensor
            _save(undo, value.numpy(force=True))
    elif type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_ARRAY_BYTES:
        undo.callback(_overwrite, value, value.copy())


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _overwrite(array: Any, saved: Any) -> None:
    if array.tobytes() != saved.tobytes():  # it may be mapped from a file
        array[...] = saved


def find_generators(owner: Any, name: str, depth: int = _SEARCH_DEPTH) -> dict[str, Any]:
    """The generators among an object's attributes, by path."""
    if isinstance(owner, _GENERATOR_TYPES):
        return {} if isinstance(owner, random.SystemRandom) else {name: owner}
    found: dict[str, Any] = {}
    if depth and not isinstance(owner, type | types.ModuleType):
        is_sequence = isinstance(owner, list | tuple)
        children = enumerate(owner) if is_sequence else getattr(owner, "__dict__", {}).items()
        for key, child in itertools.islice(children, _SEARCH_WIDTH):
            found |= find_generators(child, f"{name}.{key}", depth - 1)
    return found


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def set_seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(seed).state)
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)
