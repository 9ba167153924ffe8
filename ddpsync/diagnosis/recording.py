"""Stands in for a dataset, in workers too, and records its samples and their random draws."""

import contextlib
import itertools
import os
import pickle
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from ddpsync.data.data_check import Columns, Summaries, repeating_leaves, summarize, varies
from ddpsync.data.fingerprint import digest, fingerprint, readable_arrays
from ddpsync.data.sampling import known_length
from ddpsync.diagnosis.snapshot import find_generators, get_state, set_seed, set_state

GLOBAL_GENERATORS = {
    "random": random,
    "numpy.random": np.random,
    "torch's generator": torch.default_generator,
}
PROBED_SAMPLES = 6
_SAMPLES_WITH_DRAWS = 64  # of a worker in an epoch, since reading the generators is slow


class Sample(NamedTuple):
    leaves: dict[str, int]  # a digest of each
    draws: dict[str, int]  # the generators that it used, and the states that it found them in
    seconds: float  # that the dataset took


class Probe(NamedTuple):
    """A few samples, each loaded under one seed, so that ranks and epochs can be compared."""

    columns: Columns
    is_complete: bool = True  # false if a leaf is left out because it differs from load to load
    reseeded: frozenset[str] = frozenset()  # generators that the dataset seeds for each sample


class Recorder:
    """Workers share no memory with the main process, so each process writes a file."""

    def __init__(self, folder: Path, probe_seed: int | None = None) -> None:
        self._folder, self.probe_seed, self._reads = folder, probe_seed, 0

    def wrap(self, dataset: Any) -> Any:
        if isinstance(dataset, IterDataPipe):
            return _RecordedPipe(dataset, _RecordedStream(dataset, self))
        if isinstance(dataset, IterableDataset):
            return _RecordedStream(dataset, self)
        reads_batches = getattr(dataset, "__getitems__", None)
        return (_RecordedBatches if reads_batches else _RecordedMap)(dataset, self)

    def claim_probe(self) -> bool:
        """True once an epoch, even if the probe ends its worker and another takes over."""
        if self._reads or getattr(get_worker_info(), "id", 0) or (self._folder / "probed").exists():
            return False
        (self._folder / "probed").touch()
        return True

    def read(self, dataset: Any, load: Callable[[], Any], notes_draws: bool, is_many: bool) -> Any:
        self._reads += 1
        generators = _generators(dataset) if self._reads <= _SAMPLES_WITH_DRAWS else {}
        before = _states(generators if notes_draws else {})
        began = time.perf_counter()
        loaded = load()
        seconds = time.perf_counter() - began
        after = _states(generators) if before else {}
        draws = {name: state for name, state in before.items() if after[name] != state}
        samples = loaded if is_many and isinstance(loaded, list) else [loaded]
        for sample in samples:
            leaves = {path: digest(array) for path, array in readable_arrays(sample).items()}
            self.write(Sample(leaves, draws, seconds / len(samples)))
        return loaded

    def write(self, record: Sample | Probe) -> None:
        with (self._folder / str(os.getpid())).open("ab") as log:
            log.write(pickle.dumps((getattr(get_worker_info(), "id", None), record)))

    def clear(self) -> None:
        self._reads = 0
        for path in self._folder.iterdir():
            path.unlink()

    def records(self) -> tuple[dict[int | None, list[Sample]], dict[int | None, Probe]]:
        """The samples and the probes so far, by worker."""
        records = []
        for path in self._folder.iterdir():
            # A worker may have written half a record.
            with path.open("rb") as log, contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    records.append(pickle.load(log))
        records.sort(key=lambda record: record[0] or 0)
        samples: dict[int | None, list[Sample]] = {}
        for worker, record in records:
            if isinstance(record, Sample):
                samples.setdefault(worker, []).append(record)
        return samples, {worker: each for worker, each in records if isinstance(each, Probe)}


def _generators(dataset: Any) -> dict[str, Any]:
    return GLOBAL_GENERATORS | find_generators(dataset, "dataset")


def _states(generators: dict[str, Any]) -> dict[str, int]:
    states = {name: get_state(generator) for name, generator in generators.items()}
    # Python's state is 625 integers, which hash() folds far faster.
    return {
        name: hash(state[1])
        if type(state) is tuple and type(state[1]) is tuple
        else fingerprint(state)
        for name, state in states.items()
    }


def _seed(generators: dict[str, Any], seed: int) -> None:
    for number, generator in enumerate(generators.values()):
        set_seed(generator, 1000 * seed + number)


class _Recorded:
    _dataset: Any
    _recorder: Recorder

    def __init__(self, dataset: Any, recorder: Recorder) -> None:
        vars(self).update(_dataset=dataset, _recorder=recorder)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)  # as a worker_init_fn does through get_worker_info()

    def __len__(self) -> int:
        return len(self._dataset)


class _RecordedMap(_Recorded):
    def __getitem__(self, index: Any) -> Any:
        return self._read(lambda: self._dataset[index], is_many=False)

    def _read(self, load: Callable[[], Any], is_many: bool) -> Any:
        # A dataset that has workers may not be ready to be read in the main process.
        if self._recorder.claim_probe():
            self._probe()
        return self._recorder.read(self._dataset, load, notes_draws=True, is_many=is_many)

    def _load_one(self, index: int) -> Any:
        return self._dataset[index]

    def _probe(self) -> None:
        length, generators = known_length(self._dataset) or 0, _generators(self._dataset)
        # Uneven gaps, so that labels which come round regularly do not all look alike.
        indices = sorted({int(length * (at * 0.618034 % 1)) for at in range(PROBED_SAMPLES)})

        def load(index: int, seed: int = 0) -> tuple[Summaries, dict[str, int]]:
            _seed(generators, seed)
            return summarize(self._load_one(index)), _states(generators)

        # A dataset may have other keys than positions. Then there is no probe.
        with contextlib.ExitStack() as undo, contextlib.suppress(Exception):
            for generator in generators.values():
                undo.callback(set_state, generator, get_state(generator))
            first, states = zip(*map(load, indices), strict=True)
            columns = repeating_leaves(first, [load(index)[0] for index in indices])
            other, other_states = load(indices[0], seed=1)
            reseeded = frozenset(
                name
                for name, state in other_states.items()
                if state == states[0][name] != states[-1][name]
            )
            # A dataset that picks its samples at random gives an index no meaning.
            is_random = len(repeating_leaves(first, [other])) < len(columns)
            if not is_random or any(map(varies, columns.values())):
                self._recorder.write(Probe(columns, 0 < len(columns) == len(first[0]), reseeded))


class _RecordedBatches(_RecordedMap):
    def __getitems__(self, indices: list[Any]) -> Any:
        return self._read(lambda: self._dataset.__getitems__(indices), is_many=True)

    def _load_one(self, index: int) -> Any:
        samples = self._dataset.__getitems__([index])
        return samples[0] if isinstance(samples, list) else samples


class _RecordedStream(_Recorded, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        seed = self._recorder.probe_seed
        return self._samples() if seed is None else self._probed_samples(seed)

    def _samples(self) -> Iterator[Any]:
        load = iter(self._dataset).__next__
        with contextlib.suppress(StopIteration):
            for number in itertools.count():
                # Streams often shuffle with one seed on all ranks before their first sample.
                yield self._recorder.read(self._dataset, load, number > 0, is_many=False)

    def _probed_samples(self, seed: int) -> Iterator[Any]:
        """The stream starts alike in every probe, and only the later samples get `seed`."""
        generators, loaded, summaries = _generators(self._dataset), [], []
        _seed(generators, 0)
        stream = map(next, itertools.repeat(iter(self._dataset)))
        for sample in itertools.islice(stream, PROBED_SAMPLES + 1):
            loaded.append(sample)
            summaries.append(summarize(sample))
            _seed(generators, seed)
        self._recorder.write(Probe(repeating_leaves(summaries[1:], summaries[1:])))
        yield from itertools.chain(loaded, stream)


class _RecordedPipe(IterDataPipe[Any]):
    """torch seeds and shards a DataPipe only if it can reach it through other DataPipes."""

    def __init__(self, pipe: Any, stream: _RecordedStream) -> None:
        self.pipe, self._stream = pipe, stream

    def __iter__(self) -> Iterator[Any]:
        yield from self._stream

    def __len__(self) -> int:
        return len(self.pipe)
