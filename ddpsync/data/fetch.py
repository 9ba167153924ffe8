"""Builds one batch, in a worker or in the main process: dataset, collate, trim, pack."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    Dataset,
    IterDataPipe,
    default_collate,
    get_worker_info,
    graph_settings,
)

from ddpsync import _C, _torch_private
from ddpsync.core import loading
from ddpsync.core.seeds import derive_seed
from ddpsync.core.spec import Spec
from ddpsync.core.trimming import apply_properties, rebuild
from ddpsync.data import seeding
from ddpsync.data.collate import collate_in_private_memory, collate_lazily, row_order
from ddpsync.data.data_check import FIRST_SAMPLES, summarize
from ddpsync.data.epochs import EpochReceiver
from ddpsync.data.fingerprint import digest, readable_arrays
from ddpsync.data.transport import Slabs
from ddpsync.errors import DdpsyncError


class StreamStart(NamedTuple):
    """Has a stream begin."""

    rank: int
    world_size: int
    shared_seed: int  # the same on all ranks and workers
    own_seeds: seeding.Triple  # for the generators, if there are no workers
    reseeds_worker: bool  # a persistent one, which torch has seeded only once
    reports_samples: bool


class Task(NamedTuple):
    """All that varies from batch to batch, so that workers need no position of their own."""

    number: int
    indices: list[Any] | None  # None asks a stream for its next batch
    step: int | None
    seed: int | None  # for the global generators; a stream's run on without one
    epoch: tuple[int, int] | None  # for the dataset's `set_epoch`, with a seed for that call
    mixes_seed: bool = False  # with what worker_init_fn has set
    start: StreamStart | None = None
    is_probe: bool = False  # asks for a summary of one sample in place of a batch


@dataclasses.dataclass(slots=True)
class Header:
    """What comes back with a batch, or in place of one."""

    number: int = -1
    size: int = 0
    error: Any = None
    rows: list[int] | None = None  # which sample each row holds, if collate_fn has moved them
    worker: int = 0
    samples: Any = None  # a probe's summary, or the digests of a stream's first samples
    seconds: float = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Header, tuple(getattr(self, name) for name in self.__slots__)

    def raise_error(self) -> None:
        error, self.error = self.error, None
        try:
            if isinstance(error, _torch_private.ExceptionWrapper):
                error.reraise()
            raise error
        finally:
            del error  # or its traceback would keep it, this frame and a batch in a cycle


@dataclasses.dataclass
class Fetcher(Dataset[Any]):
    """The dataset that torch's `DataLoader` sees. It maps a task to a header and a batch."""

    dataset: Any
    batch_size: int | None
    is_batched: bool
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    spec: Spec | None
    training: bool
    tracks_rows: bool
    receivers: list[EpochReceiver]  # the dataset, if it has `set_epoch`
    slabs: Slabs | None = None  # set if there are workers
    device: torch.device | None = None  # set only if there are none

    def __post_init__(self) -> None:
        self._stream: Iterator[Any] = iter(())
        self._stream_globals = seeding.PrivateGlobals()
        self._samples_to_report = 0
        self._worker_seeds: seeding.Triple = (0, 0, 0)
        self._seed_of_init = 0

    @functools.cached_property
    def _set_aside(self) -> seeding.GlobalsSetAside:
        return seeding.GlobalsSetAside()

    def start_worker(self, worker: int) -> None:
        _torch_private.set_worker_dataset(self.dataset)
        collate_in_private_memory()
        before = after = seeding.state_digests()
        if self.worker_init_fn:
            self.worker_init_fn(worker)
            after = seeding.state_digests()
        if changed := [new for old, new in zip(before, after, strict=True) if new != old]:
            self._seed_of_init = derive_seed(*changed)
        self._worker_seeds = (after[0], after[1], torch.initial_seed())

    def __getitem__(self, task: Task | None) -> tuple[Header, Any]:
        if task is None:  # it only passes the turn to the next worker
            return Header(), None
        header, began = Header(task.number), time.perf_counter()
        token = loading.current.set(loading.Loading(self.spec, task.step, self.training))
        try:
            with self._own_generators(task):
                batch = self._build(task, header)
            header.seconds = time.perf_counter() - began
            return header, batch
        except Exception as error:
            header.error = self._as_result(error)
            try:
                return header, None
            finally:
                del header  # the error's traceback holds this frame
        finally:
            loading.current.reset(token)

    def _own_generators(self, task: Task) -> contextlib.AbstractContextManager[None]:
        if self.slabs:
            return contextlib.nullcontext()
        return self._stream_globals.in_place() if task.seed is None else self._set_aside

    def _as_result(self, error: Exception) -> Any:
        if isinstance(error, StopIteration):
            return DdpsyncError(
                "the dataset or collate_fn raised StopIteration, which would cut the epoch short."
            )
        if worker := get_worker_info():
            return _torch_private.ExceptionWrapper(
                where=f"in DataLoader worker process {worker.id}"
            )
        return error

    def _build(self, task: Task, header: Header) -> Any:
        for receiver in self.receivers:
            # A persistent worker is behind, or another loader has moved the dataset.
            if task.epoch and not receiver.is_in(task.epoch[0]):
                with seeding.globals_restored():
                    seeding.seed_globals(task.epoch[1])
                    receiver.send(task.epoch[0])
        if task.seed is not None:
            seeding.seed_globals(task.seed ^ (self._seed_of_init if task.mixes_seed else 0))
        if task.indices is None:
            samples = self._read_stream(task, header)
        else:
            samples, header.size = self._read(task.indices), len(task.indices)
        if task.is_probe:
            header.samples = summarize(samples[0] if isinstance(samples, list) else samples)
        if task.is_probe or header.size == 0:
            return None
        batch = self._collate_and_trim(samples if self.is_batched else samples[0], task, header)
        return self.slabs.send(batch) if self.slabs else batch

    def _read(self, indices: list[Any]) -> Any:
        if self.is_batched and (read_many := getattr(self.dataset, "__getitems__", None)):
            return read_many(indices)
        return [self.dataset[index] for index in indices]

    def _read_stream(self, task: Task, header: Header) -> list[Any]:
        if task.start:
            self._start_stream(task.start, seeds_generators=task.seed is None)
        size = self.batch_size or 1
        samples = list(itertools.islice(self._stream, size))
        if len(samples) < size:
            self._stream = iter(())
        header.size = 0 if len(samples) < size and self.drop_last else len(samples)
        if self._samples_to_report:
            header.worker = getattr(get_worker_info(), "id", 0)
            header.samples = [
                {path: digest(array) for path, array in readable_arrays(sample).items()}
                for sample in samples[: min(self._samples_to_report, header.size)]
            ]
            self._samples_to_report -= len(header.samples)
        return samples

    def _start_stream(self, start: StreamStart, seeds_generators: bool) -> None:
        worker = get_worker_info()
        if seeds_generators and not self.slabs:
            seeding.seed_each(start.own_seeds)
        elif seeds_generators and start.reseeds_worker:
            # One shift for all keeps alike whatever torch or worker_init_fn has seeded alike.
            python, numpy, of_torch = (
                (seed + start.shared_seed) % 2**62 for seed in self._worker_seeds
            )
            seeding.seed_each((python, numpy, of_torch))
        if isinstance(self.dataset, IterDataPipe):
            number, count = (worker.id, worker.num_workers) if worker and self.slabs else (0, 1)
            graph_settings.apply_sharding(
                self.dataset, count * start.world_size, number * start.world_size + start.rank
            )
            generator = torch.Generator().manual_seed(start.shared_seed)
            graph_settings.apply_random_seed(self.dataset, generator)
        self._samples_to_report = FIRST_SAMPLES if start.reports_samples else 0
        self._stream = iter(())
        # islice calls iter() for each batch, which restarts a dataset that is its own iterator.
        self._stream = map(next, itertools.repeat(iter(self.dataset)))

    def _collate_and_trim(self, samples: Any, task: Task, header: Header) -> Any:
        trims = loading.Loading(self.spec, task.step, self.training).trims_now
        stacks: list[_C.Deferred] = []
        is_stacked = self.is_batched and self.collate_fn is default_collate
        if is_stacked:
            batch = collate_lazily(samples, stacks)
        elif self.tracks_rows and header.size > 1 and isinstance(samples, list):
            original = samples.copy()
            batch = self.collate_fn(samples)
            with contextlib.suppress(Exception):  # rows that cannot be read stay in their order
                header.rows = row_order(original, samples, batch)
        else:
            batch = self.collate_fn(samples)
        if not (trims or stacks or self.device):
            return batch

        def finish(batch: Any) -> Any:
            if self.spec is None or not trims:
                return batch if self.slabs else rebuild(batch, self.device)
            values = self.spec.draw(task.step or 0, self.training)
            mode, size = _C.DEFER if self.slabs else _C.PACK, header.size if is_stacked else -1
            return apply_properties(batch, self.spec, values, self.device, mode, size)

        finished = finish(batch)
        if self.slabs or all(stack.reached for stack in stacks):
            return finished
        return finish(default_collate(samples))  # some stacks lay outside the tree
