"""Reads a task's samples from a map-style dataset, and replaces those that fail."""

import itertools
import time
import traceback
from typing import Any

from torch.utils.data import Subset

from ddpsync.data.tasks import ALL_SAMPLES, NO_SAMPLE, Header, Spares, Status, Task
from ddpsync.errors import DdpsyncError

Loaded = tuple[Any, Any]  # an index and its sample


class SampleReader:
    """Its status always says which sample it is on. Only a watched one keeps that up to date."""

    def __init__(self, dataset: Any, is_batched: bool, watched: Status | None) -> None:
        self._dataset, self._is_watched = dataset, watched is not None
        self._reads_many = is_batched and _has_own_getitems(dataset)
        self.status = watched or Status(sample=NO_SAMPLE)

    def read(self, task: Task, header: Header) -> Any:
        indices, spares = task.indices or [], task.spares
        header.size = len(indices)
        samples: list[Any] = []
        cause = None
        try:
            if not (spares and (spares.bad or spares.one_by_one)):
                return self._read_all(indices, samples)
        except Exception:
            if spares is None:
                raise
            cause = traceback.format_exc()
        assert spares is not None
        if cause and not self._reads_many:
            header.failures = ((indices[len(samples)], cause),)
        header.indices, samples = self._replace(task, spares, samples, header)
        if cause and not header.failures:  # no single sample has failed
            header.failures = ((None, cause),)
        header.size = len(samples)
        self.mark(NO_SAMPLE)
        if not self._reads_many:
            return samples
        if all(isinstance(part, list) for part in samples):
            return list(itertools.chain(*samples))
        return self._read_all(header.indices, [])  # it collates, so its parts cannot be joined

    def mark(self, sample: int) -> None:
        self.status.sample, self.status.since = sample, time.monotonic()

    def _read_all(self, indices: list[Any], samples: list[Any]) -> Any:
        dataset, is_watched = self._dataset, self._is_watched
        if self._reads_many:
            self.mark(ALL_SAMPLES if len(indices) > 1 else 0)
            samples = dataset.__getitems__(indices)
        else:
            try:
                for index in indices:
                    if is_watched:
                        self.mark(len(samples))
                    samples.append(dataset[index])
            except Exception:
                self.mark(len(samples))
                raise
        self.mark(NO_SAMPLE)
        return samples

    def _replace(
        self, task: Task, spares: Spares, first_samples: list[Any], header: Header
    ) -> tuple[list[Any], list[Any]]:
        """See Note [Failures] in failures.py."""
        candidates, size = task.candidates(), header.size
        names = list(map(repr, candidates))  # an index need not be hashable
        bad = {names[each] for each in spares.bad} | {repr(each[0]) for each in header.failures}

        def load(position: int) -> Loaded | None:
            if names[position] in bad:
                return None
            index, dataset = candidates[position], self._dataset
            self.mark(position)
            try:
                return index, dataset.__getitems__([index]) if self._reads_many else dataset[index]
            except Exception:
                bad.add(names[position])
                header.failures += ((index, traceback.format_exc()),)
                return None

        batch = range(size)
        loaded: list[Loaded | None] = list(zip(candidates, first_samples, strict=False))
        loaded += map(load, batch[len(loaded) :])
        ends = spares.ends or range(1, len(spares.indices) + 1)
        others = [range(size + begin, size + end) for begin, end in itertools.pairwise([0, *ends])]
        others = _rotated(others, task.number)
        while spares.ends and others and not any(loaded):
            batch = others.pop(0)
            loaded = list(map(load, batch))
        own = set(names[:size])
        strangers = [] if spares.ends else [each[0] for each in others if names[each[0]] not in own]
        neighbours = _rotated(list(itertools.compress(batch, loaded)), task.seed or 0)
        supply = filter(None, map(load, strangers + neighbours * len(batch)))
        filled = list(filter(None, (each or next(supply, None) for each in loaded)))
        if len(filled) < len(batch):
            self.mark(NO_SAMPLE)
            raise DdpsyncError(
                f"all {len(bad)} samples that were tried for this batch have failed, so none is "
                "left as a replacement. Their tracebacks are in the log."
            )
        return [index for index, _ in filled], [sample for _, sample in filled]


def _rotated(values: list[Any], by: int) -> list[Any]:
    by %= len(values) or 1
    return values[by:] + values[:by]


def _has_own_getitems(dataset: Any) -> bool:
    """A `Subset`'s only loops, and would hide which sample fails."""
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            return True
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
