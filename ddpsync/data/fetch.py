"""Builds one batch, in a worker or in the main process: dataset, collate, trim, pack."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import (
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
from ddpsync.data.collate import collate_lazily, gains_from_lazy_collation, row_order
from ddpsync.data.data_check import FIRST_SAMPLES, summarize
from ddpsync.data.epochs import EpochReceiver
from ddpsync.data.fingerprint import digest, readable_arrays
from ddpsync.data.samples import SampleReader
from ddpsync.data.tasks import NO_SAMPLE, Header, Status, StreamStart, Task, describe_sample
from ddpsync.errors import DdpsyncError


@dataclasses.dataclass
class Fetcher:
    """Maps a task to a header and a batch."""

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
    rank: int = 0
    device: torch.device | None = None  # set only if there are no workers

    def __post_init__(self) -> None:
        self._stream: Iterator[Any] = iter(())
        self._stream_globals = seeding.PrivateGlobals()
        self._samples_to_report = 0
        self._worker_seeds: seeding.Triple = (0, 0, 0)
        self._seed_of_init = 0
        self._worker: int | None = None
        self._collates_lazily: bool | None = None
        self._error_of_init: Any = None

    @functools.cached_property
    def _set_aside(self) -> seeding.GlobalsSetAside:
        return seeding.GlobalsSetAside()

    @functools.cached_property
    def _samples(self) -> SampleReader:
        return SampleReader(self.dataset, self.is_batched, watched=None)

    def start_worker(self, worker: int, status: Status) -> None:
        self._worker = worker
        before = after = seeding.state_digests()
        if self.worker_init_fn:
            try:
                self.worker_init_fn(worker)
            except Exception:
                where = f"in worker_init_fn of DataLoader worker process {worker}"
                self._error_of_init = _torch_private.ExceptionWrapper(where=where)
            after = seeding.state_digests()
        if changed := [new for old, new in zip(before, after, strict=True) if new != old]:
            self._seed_of_init = derive_seed(*changed)
        self._worker_seeds = (after[0], after[1], torch.initial_seed())
        self._samples = SampleReader(self.dataset, self.is_batched, status)

    def fetch(self, task: Task) -> tuple[Header, Any]:
        header, began = Header(task.number), time.perf_counter()
        if self._error_of_init:
            header.error = self._error_of_init
            return header, None
        now = loading.Loading(self.spec, task.step, self.training)
        token = loading.current.set(now)
        try:
            with self._own_generators(task):
                batch = self._build(task, header, now.trims_now)
            header.seconds = time.perf_counter() - began
            return header, batch
        except Exception as error:
            header.error = self.as_result(error, task)
            try:
                return header, None
            finally:
                del header  # the error's traceback holds this frame
        finally:
            loading.current.reset(token)

    def as_result(self, error: Exception, task: Task) -> Any:
        """The error that is being handled, with its sample and rank, in a form that can travel."""
        what = describe_sample(task, self._samples.status.sample)
        self._samples.mark(NO_SAMPLE)
        where = f"on rank {self.rank}, while loading {what}"
        if isinstance(error, StopIteration):
            return DdpsyncError(
                f"the dataset or collate_fn raised StopIteration {where}, which would cut the "
                "epoch short."
            )
        if self._worker is not None:
            return _torch_private.ExceptionWrapper(
                where=f"in DataLoader worker process {self._worker} {where}"
            )
        # The program may catch this very object, so it only gets a note.
        vars(error).setdefault("__notes__", []).append(f"ddpsync: raised {where}.")
        if sys.version_info < (3, 11):  # which shows no notes
            logging.getLogger("ddpsync").error("ddpsync: %r was raised %s.", error, where)
        return error

    def _own_generators(self, task: Task) -> contextlib.AbstractContextManager[None]:
        if self._worker is not None:
            return contextlib.nullcontext()
        return self._stream_globals.in_place() if task.seed is None else self._set_aside

    def _build(self, task: Task, header: Header, trims: bool) -> Any:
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
            samples = self._samples.read(task, header)
        if task.is_probe:
            header.samples = summarize(samples[0] if isinstance(samples, list) else samples)
        if task.is_probe or header.size == 0:
            return None
        samples = samples if self.is_batched else samples[0]
        return self._collate_and_trim(samples, task, header, trims)

    def _read_stream(self, task: Task, header: Header) -> list[Any]:
        if task.start:
            self._start_stream(task.start, seeds_generators=task.seed is None)
        size = self.batch_size or 1
        samples = list(itertools.islice(self._stream, size))
        if len(samples) < size:
            self._stream = iter(())
        header.size = 0 if len(samples) < size and self.drop_last else len(samples)
        if self._samples_to_report:
            header.worker = self._worker or 0
            header.samples = [
                {path: digest(array) for path, array in readable_arrays(sample).items()}
                for sample in samples[: min(self._samples_to_report, header.size)]
            ]
            self._samples_to_report -= len(header.samples)
        return samples

    def _start_stream(self, start: StreamStart, seeds_generators: bool) -> None:
        worker = None if self._worker is None else get_worker_info()
        if seeds_generators and not worker:
            seeding.seed_each(start.own_seeds)
        elif seeds_generators and start.reseeds_worker:
            # One shift for all keeps alike whatever torch or worker_init_fn has seeded alike.
            python, numpy, of_torch = (
                (seed + start.shared_seed) % 2**62 for seed in self._worker_seeds
            )
            seeding.seed_each((python, numpy, of_torch))
        if isinstance(self.dataset, IterDataPipe):
            number, count = (worker.id, worker.num_workers) if worker else (0, 1)
            graph_settings.apply_sharding(
                self.dataset, count * start.world_size, number * start.world_size + start.rank
            )
            generator = torch.Generator().manual_seed(start.shared_seed)
            graph_settings.apply_random_seed(self.dataset, generator)
        self._samples_to_report = FIRST_SAMPLES if start.reports_samples else 0
        self._stream = iter(())
        # islice calls iter() for each batch, which restarts a dataset that is its own iterator.
        self._stream = map(next, itertools.repeat(iter(self.dataset)))

    def _collate_and_trim(self, samples: Any, task: Task, header: Header, trims: bool) -> Any:
        in_worker = self._worker is not None
        stacks: list[_C.Deferred] = []
        is_stacked = self.is_batched and self.collate_fn is default_collate
        if is_stacked and self._collates_lazily is None:  # the first batch stands for the pass
            copies_anyway = in_worker or trims or self.device
            self._collates_lazily = bool(copies_anyway) or gains_from_lazy_collation(samples)
        if is_stacked and not self._collates_lazily:
            return default_collate(samples)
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
                return batch if in_worker else rebuild(batch, self.device)
            values = self.spec.draw(task.step or 0, self.training)
            mode, size = _C.DEFER if in_worker else _C.PACK, header.size if is_stacked else -1
            return apply_properties(batch, self.spec, values, self.device, mode, size)

        finished = finish(batch)
        if in_worker or all(stack.reached for stack in stacks):
            return finished
        return finish(default_collate(samples))  # some stacks lay outside the tree
