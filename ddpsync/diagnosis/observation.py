"""Runs a few batches of any loader on all ranks, and notes what came out on this one."""

import contextlib
import dataclasses
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from ddpsync import _C, _torch_private
from ddpsync.core.ranks import Ranks
from ddpsync.core.spec import COUNT, SKIP
from ddpsync.core.trimming import named_tensors
from ddpsync.data.batches import Array, Batches, read_indices
from ddpsync.data.data_check import varies
from ddpsync.data.fingerprint import fingerprint
from ddpsync.data.loader import Loader
from ddpsync.data.sampling import known_length, nested_samplers
from ddpsync.diagnosis.recording import PROBED_SAMPLES, Probe, Recorder, Sample
from ddpsync.diagnosis.snapshot import unchanged
from ddpsync.errors import DdpsyncError

USUAL_BATCHES = 32
MOST_INDICES = 10_000_000  # over all ranks, since each of them receives all
# Without indices, only samples that two ranks have both read show an overlap. Of n samples from a
# dataset of N, those are about n² / N, so it takes many.
_EXTRA_SAMPLES = 2048
_DATASET_SECONDS = 10.0  # that they may take in the dataset
_WALL_SECONDS = 120.0  # and with collation and communication
_END = object()


class Cycles(NamedTuple):
    stated: int  # the count in the batch
    held: int  # the size of its last dimension
    is_certain: bool  # that this dimension holds cycles


class BatchNotes(NamedTuple):
    content: int  # a fingerprint, as are the next two
    floats: dict[str, int]  # of each leaf that could be noise
    labels: int  # of the other tensors together
    properties: dict[str, str]
    cycles: Cycles | None


@dataclasses.dataclass
class Epoch:
    """What one rank saw in one epoch. A worker's number is None for the main process."""

    batches: list[BatchNotes]
    batches_run: int
    steps: int | None  # of the whole epoch, if that is known
    indices: Batches | None  # of the whole epoch, if they can be seen
    probe: Probe | None  # of a map-style dataset
    draws: list[tuple[int | None, str, int]]  # a worker, a generator and the state it drew from
    # Each worker's samples: a fingerprint of all their leaves, and one without the noise.
    samples: dict[int | None, Array] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Observation:
    epochs: list[Epoch]
    stream_probes: dict[int | None, Probe]  # by worker, if the stream draws random numbers
    noise: set[str]  # the leaves of a stream that its draws change, while others stay
    batch_size: int
    dataset_length: int | None
    samples_to_cover: int | None  # None if an epoch is not meant to cover them all
    has_replacement: bool
    is_recorded: bool  # whether the dataset is within reach
    is_stream: bool
    is_ours: bool
    is_training: bool
    shares_one_plan: bool  # a Loader that deals one order out to all ranks


class _Copy:
    """The user's loader as it is audited: a copy that reads a recorded dataset, if possible."""

    def __init__(self, loader: Any, recorder: Recorder) -> None:
        self.recorder = recorder
        self.inspection = None
        if isinstance(loader, Loader):
            self.inspection = loader.inspect(recorder.wrap(loader.dataset))
            self.loader = self.inspection.copy
            self.loader.timeout *= 2 * PROBED_SAMPLES + 2
        else:
            self.loader = _with_recorded_dataset(loader, recorder)

    def batches(self, epoch: int) -> Generator[Any, None, None]:
        """Calls `set_epoch` as training loops and frameworks do."""
        self.recorder.clear()
        parts = [getattr(self.loader, name, None) for name in ("sampler", "batch_sampler")]
        parts += [getattr(parts[-1], "sampler", None), getattr(self.loader, "dataset", None)]
        for owner in (self.loader, *(() if self.inspection else parts)):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(epoch)
        yield from self.loader

    def index_batches(self) -> Iterable[Any] | None:
        loader = self.loader
        if self.inspection:
            return self.inspection.latest_indices()
        if not isinstance(loader, data.DataLoader) or _is_stream(loader):
            return None
        if type(loader).__name__ == "DataLoaderDispatcher":  # Accelerate reads all on one rank
            return None
        return zip(loader.sampler) if loader.batch_sampler is None else loader.batch_sampler


def _with_recorded_dataset(loader: Any, recorder: Recorder) -> Any:
    attributes = getattr(loader, "__dict__", {})
    if (base := attributes.get("base_dataloader")) is not None:  # Accelerate's wrapper
        wrapper = object.__new__(type(loader))
        vars(wrapper).update(attributes, base_dataloader=_with_recorded_dataset(base, recorder))
        # Accelerate tracks the loader that is running, and an unfinished pass would stay on record.
        wrapper.begin = wrapper.end = lambda: None
        return wrapper
    if isinstance(loader, data.DataLoader):
        copy = _torch_private.with_dataset(loader, recorder.wrap(loader.dataset))
        copy.timeout *= 2 * PROBED_SAMPLES + 2
        return copy
    for name, inner in attributes.items():  # `unchanged` puts the original back
        if isinstance(inner, Loader):
            attributes[name] = inner.inspect(inner.dataset).copy
    return loader


def _is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), data.IterableDataset)


def observe(
    loader: Any, epochs: int, batches: int | None, names: Sequence[str], ranks: Ranks
) -> Observation:
    """Every rank calls it. If one of them raises, all do."""
    with tempfile.TemporaryDirectory(prefix="ddpsync-audit-", ignore_cleanup_errors=True) as folder:
        with unchanged(loader):
            copy = _Copy(loader, Recorder(Path(folder)))
            runs, needs_contents = [], _is_stream(loader)
            for number in range(epochs):
                reads_on = batches is None and needs_contents and number == epochs - 1
                runs.append(_run(copy, number, batches or USUAL_BATCHES, reads_on, names, ranks))
                probes = ranks.exchange(lambda: fingerprint(runs[-1][0].probe))
                needs_contents |= len(set(probes)) > 1
        draws = _is_stream(loader) and ranks.count(any(epoch.draws for epoch, _ in runs))
        seeds = (0, 1) if draws else ()
        starts = [_probe_stream(loader, Recorder(Path(folder), seed), ranks) for seed in seeds]
    noise = _noisy_leaves(*starts) if starts else set()
    for epoch, samples in runs:
        epoch.samples = {worker: _fingerprints(each, noise) for worker, each in samples.items()}

    ours, length = copy.inspection, known_length(getattr(loader, "dataset", ()))
    outer = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    samplers = loader.samplers if ours else list(nested_samplers(*outer))
    return Observation(
        [epoch for epoch, _ in runs],
        stream_probes=starts[0] if starts else {},
        noise=noise,
        batch_size=_batch_size(loader),
        dataset_length=length,
        samples_to_cover=_to_cover(length, samplers) if not ours or ours.covers_dataset else None,
        has_replacement=any(getattr(sampler, "replacement", False) for sampler in samplers),
        is_recorded=copy.loader is not loader,
        is_stream=_is_stream(loader),
        is_ours=bool(ours),
        is_training=not ours or loader.training,
        shares_one_plan=bool(ours and ours.shares_one_plan),
    )


def _batch_size(loader: Any) -> int:
    size = getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else 1


def _to_cover(length: int | None, samplers: list[Any]) -> int | None:
    for sampler in samplers:
        if isinstance(sampler, data.SubsetRandomSampler):
            return len(set(read_indices(sampler.indices).tolist()))
        if isinstance(sampler, data.RandomSampler):
            return None if sampler.replacement else len(sampler)
        if isinstance(sampler, data.WeightedRandomSampler):
            return None
    return length


def _read_in_step(
    batches: Generator[Any, None, None], take: Callable[[Any], bool], ranks: Ranks
) -> bool:
    """Reads until `take` returns false on some rank. Returns whether the epoch has ended here.

    A loader may communicate for each batch, so no rank may stop, or raise, before the others.
    """

    def advance() -> bool | None:
        batch = next(batches, _END)
        return None if batch is _END else take(batch)

    with contextlib.closing(batches):
        while True:
            answers = ranks.exchange(advance)
            if False in answers or True not in answers:
                return answers[ranks.rank] is None


def _run(
    copy: _Copy, number: int, batches: int, reads_on: bool, names: Sequence[str], ranks: Ranks
) -> tuple[Epoch, dict[int | None, list[Sample]]]:
    notes: list[BatchNotes] = []
    count, most, deadline = 0, batches, time.monotonic() + _WALL_SECONDS

    def take(batch: Any) -> bool:
        nonlocal count, most
        count += 1
        if count <= batches:
            notes.append(_batch_notes(batch, names))
        if count == batches and reads_on:
            most = _affordable_batches(copy)
        return count < batches or (count < most and time.monotonic() < deadline)

    has_ended = _read_in_step(copy.batches(number), take, ranks)
    samples, probes = copy.recorder.records()
    probe = None if _is_stream(copy.loader) else next(iter(probes.values()), None)
    listed: list[Batches | None] = []  # a sampler that fails on one rank has to stop them all
    ranks.exchange(lambda: listed.append(_list_indices(copy, MOST_INDICES // ranks.size)))
    (indices,) = listed
    steps = count if has_ended else len(indices) if indices else known_length(copy.loader)
    draws = [
        (worker, name, state)
        for worker, each in samples.items()
        for sample in each
        for name, state in sample.draws.items()
        if not (probe and name in probe.reseeded)
    ]
    return Epoch(notes, count, steps, indices, probe, draws), samples


def _affordable_batches(copy: _Copy) -> int:
    workers = copy.recorder.records()[0].values()
    seconds = [sample.seconds for samples in workers for sample in samples[1:]]  # after start-up
    samples = _DATASET_SECONDS * len(workers) * len(seconds) / max(sum(seconds), 1e-9)
    return math.ceil(min(samples, _EXTRA_SAMPLES) / _batch_size(copy.loader))


def _probe_stream(loader: Any, recorder: Recorder, ranks: Ranks) -> dict[int | None, Probe]:
    turns, workers = itertools.count(1), getattr(loader, "num_workers", 0)
    with unchanged(loader):
        _read_in_step(_Copy(loader, recorder).batches(0), lambda _: next(turns) < workers, ranks)
    return recorder.records()[1]


def _noisy_leaves(one: dict[int | None, Probe], other: dict[int | None, Probe]) -> set[str]:
    """Draws that add noise change some leaves of every sample. Those that shuffle change all."""
    if not (workers := [worker for worker in one if worker in other]):
        return set()
    ours, theirs = one[workers[0]].columns, other[workers[0]].columns
    changes = {
        path: {a.digest != b.digest for a, b in zip(ours[path], theirs[path], strict=False)}
        for path in ours.keys() & theirs.keys()
    }
    stays = any(changed == {False} and varies(ours[path]) for path, changed in changes.items())
    has_noise = stays and {True} in changes.values()
    return {path for path, changed in changes.items() if has_noise and True in changed}


def _fingerprints(samples: list[Sample], noise: set[str]) -> Array:
    def of(sample: Sample, without: Iterable[str]) -> int:
        return hash(tuple(each for path, each in sample.leaves.items() if path not in without))

    return np.array([(of(sample, ()), of(sample, noise)) for sample in samples], np.int64)


def _list_indices(copy: _Copy, most: int) -> Batches | None:
    batches = copy.index_batches()
    if batches is None or len((listed := Batches.read(batches, most + 1)).indices) > most:
        return None
    keys = listed.index_array()
    keys = np.array(list(map(fingerprint, keys))) if keys.dtype == object else keys
    return dataclasses.replace(listed, indices=keys.astype(np.int64))


def _batch_notes(batch: Any, names: Sequence[str]) -> BatchNotes:
    tensors = {
        path: leaf
        for path, leaf in named_tensors(batch)
        if leaf.layout is torch.strided and path.partition("/")[0] not in names
    }
    floats = {path: fingerprint(leaf) for path, leaf in tensors.items() if _could_be_noise(leaf)}
    labels = fingerprint([leaf for path, leaf in tensors.items() if path not in floats])
    held = batch if isinstance(batch, Mapping) else {}
    values = {name: _distinct(held[name]) for name in names if name in held}
    shown = {name: repr(each[0] if len(each) == 1 else each[:8]) for name, each in values.items()}
    return BatchNotes(fingerprint(batch), floats, labels, shown, _cycles(held, values.get(COUNT)))


def _could_be_noise(leaf: torch.Tensor) -> bool:
    return (
        leaf.is_floating_point()
        and leaf.numel() > 1
        and bool((leaf != leaf.round()).any() and leaf.min() < leaf.max())
    )


def _distinct(value: Any) -> list[Any]:
    """Leaves out the shape, which differs when one rank's batch is smaller."""
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    return sorted(set(value.flatten().tolist())) if is_array else [value]


def _cycles(batch: Mapping[str, Any], counts: list[Any] | None) -> Cycles | None:
    if not counts or len(counts) > 1 or not isinstance(counts[0], int | float):
        return None
    # As in OpenFold, the count may be repeated for each cycle.
    own = batch[COUNT].shape[-1] if getattr(batch[COUNT], "ndim", 0) > 1 else None
    features = {key: value for key, value in batch.items() if key != COUNT}
    try:
        held = _C.count_cycles(features, SKIP)
    except DdpsyncError:  # its leaves do not share a last dimension
        return None if own is None else Cycles(int(counts[0]), own, own > 1)
    alike = sum(leaf.shape[1:][-1:] == (held,) for _, leaf in named_tensors(features))
    is_certain = held > 1 and (held == own or alike > 1)
    return Cycles(int(counts[0]), held, is_certain) if alike else None
