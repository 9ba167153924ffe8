"""Watches a dataset from inside, in workers too: what it returns and which generators it uses."""

import os
import pickle
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ddpsync.data.fingerprint import fingerprint

_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_GLOBAL_GENERATORS = {
    "random": random,
    "numpy.random": np.random,
    "torch's generator": torch.default_generator,
}
_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 64


def find_generators(owner: Any, name: str, depth: int = _SEARCH_DEPTH) -> dict[str, Any]:
    """The generators among an object's attributes, by path."""
    if isinstance(owner, _GENERATOR_TYPES):
        return {} if isinstance(owner, random.SystemRandom) else {name: owner}
    found: dict[str, Any] = {}
    children = (
        dict(enumerate(owner[:_SEARCH_WIDTH]))
        if isinstance(owner, list | tuple)
        else getattr(owner, "__dict__", None)
    )
    if depth and type(children) is dict and not isinstance(owner, type | type(os)):
        for key, child in list(children.items())[:_SEARCH_WIDTH]:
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


class Sighting(NamedTuple):
    """One sample as the dataset built it."""

    worker: int | None
    key: int | None  # its index, if it has one
    content: int
    draws: dict[str, int]  # the generators that it used, and the states that it found them in


def index_key(index: Any) -> int:
    is_integer = isinstance(index, int | np.integer) or (torch.is_tensor(index) and index.ndim == 0)
    return int(index) if is_integer else fingerprint(index)


class Spy:
    """Stands in for a dataset. Workers share no memory with us, so it writes its log to files."""

    def __init__(self, dataset: Any, folder: Path) -> None:
        vars(self).update(_dataset=dataset, _folder=folder)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)  # as a worker_init_fn does through get_worker_info()

    def __len__(self) -> int:
        return len(self._dataset)

    def _states(self) -> dict[str, int]:
        generators = _GLOBAL_GENERATORS | find_generators(self._dataset, "dataset")
        states = {name: get_state(generator) for name, generator in generators.items()}
        # Python's state is 625 integers, which hash() folds far faster.
        return {
            name: hash(state[1])
            if type(state) is tuple and type(state[1]) is tuple
            else fingerprint(state)
            for name, state in states.items()
        }

    def _log(self, key: int | None, sample: Any, before: dict[str, int]) -> None:
        after = self._states()
        draws = {name: state for name, state in before.items() if after.get(name, state) != state}
        sighting = Sighting(getattr(get_worker_info(), "id", None), key, fingerprint(sample), draws)
        with (self._folder / str(os.getpid())).open("ab") as log:
            pickle.dump(sighting, log)


class _MapSpy(Spy):
    def __getitem__(self, index: Any) -> Any:
        before = self._states()
        sample = self._dataset[index]
        self._log(index_key(index), sample, before)
        return sample


class _BatchSpy(_MapSpy):
    def __getitems__(self, indices: list[Any]) -> Any:
        before = self._states()
        samples = self._dataset.__getitems__(indices)
        self._log(index_key(indices[0]), samples, before)
        return samples


class _StreamSpy(Spy, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        # Streams often shuffle with one seed on all ranks, on purpose, before their first sample.
        before: dict[str, int] = {}
        for sample in self._dataset:
            self._log(None, sample, before)
            yield sample
            before = self._states()


def spy_on(dataset: Any, folder: Path) -> Spy:
    if isinstance(dataset, IterableDataset):
        return _StreamSpy(dataset, folder)
    return (_BatchSpy if getattr(dataset, "__getitems__", None) else _MapSpy)(dataset, folder)


def collect_sightings(folder: Path) -> list[Sighting]:
    """Reads and empties the logs."""
    sightings: list[Sighting] = []
    for path in folder.iterdir():
        with path.open("rb") as log:
            while log.peek(1):
                sightings.append(pickle.load(log))
        path.unlink()
    return sorted(sightings, key=lambda sighting: sighting.worker or 0)
