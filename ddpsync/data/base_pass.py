"""The iterator over a loader: it starts an epoch, hands over its batches and reports each."""

import abc
import collections
import dataclasses
import functools
import pickle
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ddpsync import _C
from ddpsync.core import loading
from ddpsync.core.arguments import as_device
from ddpsync.core.loading import Loading, Properties
from ddpsync.core.ranks import Ranks
from ddpsync.core.seeds import derive_seed
from ddpsync.core.sync import own_values, take_from_source
from ddpsync.core.trimming import apply_properties
from ddpsync.data.agreement import agree, with_seeds
from ddpsync.data.context import BatchInfo, Context
from ddpsync.data.gather import SampleOrder
from ddpsync.data.position import Progress, Seeds
from ddpsync.data.serialization import UNPICKLABLE
from ddpsync.data.tasks import Header, Task
from ddpsync.data.workers import Results
from ddpsync.errors import DdpsyncError


class Received(NamedTuple):
    header: Header
    batch: Any
    number: int
    size: int
    real: int
    indices: list[Any] | None
    place: int


class Pass(Iterator[Any]):
    """It does nothing before its first `next`, so an iterator that is never used changes nothing.

    Frameworks stop at `len(loader)`, so all is settled before the last batch is handed over.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.settings
        self.is_exhausted = False
        self.length: int | None = None  # this rank's batches in the epoch, if that is known
        # Set by a reader that stays ahead of the step: the batches that it holds back.
        self.held_back: int | None = None
        self.is_receiving, self.received_at, self.loader = False, 0.0, id(context.history)
        self._latest: collections.deque[BatchInfo] = collections.deque(maxlen=2)
        self._is_started = False
        self._records = 0

    @abc.abstractmethod
    def _begin(self, progress: Progress, seeds: Seeds, is_nested: bool) -> Progress:
        """Agrees on the rest with the other ranks, and starts the workers."""

    @abc.abstractmethod
    def _receive(self) -> Received | None:
        """The next batch, or None at an end that was not known."""

    @abc.abstractmethod
    def _continue_after_peek(self, has_twin: bool) -> None:
        """This pass was taken for a peek. A twin is a live pass that repeats it."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Stops the workers and frees their slabs, unless they are to be kept."""

    def __del__(self) -> None:
        self._close()

    def __next__(self) -> Any:
        if self.is_exhausted:
            raise StopIteration
        position = self._context.position
        if not self._is_started:
            self._start()
        elif self._records == 1 and not position.is_held_by(self) and self._has_more():
            other = position.progress if position.running() is not None else None
            own = self._progress
            self._continue_after_peek(
                bool(other and (other.epoch, other.done) == (own.epoch, own.done))
            )

        self.is_receiving = True
        try:
            received = self._receive() if self._has_more() else None
        finally:
            self.is_receiving = False
        if received is None:
            self.is_exhausted = True
            self._record(self._progress.done, is_end=True)
            raise StopIteration
        header, batch, number, size, real, indices, place = received
        self._record(number + 1, is_end=number + 1 == self.length)
        history, spec = self._context.history, self._settings.spec
        properties: Properties | None = None
        history.sample_order = self._sample_order
        try:
            if spec:
                step = self._step_of(number)
                properties = functools.partial(spec.draw, step, self._settings.training)
            if self._syncs_later:
                batch, properties = self._sync(batch, step, header)
        finally:
            self.received_at = time.monotonic()
            seconds = header.seconds + header.seconds_storing
            info = BatchInfo(number, size, real, indices, seconds, self.received_at, properties)
            history.latest.append(info)
            self._latest.append(info)
        if header.error:
            header.raise_error()
        if self._context.fetcher.tracks_rows:
            self._sample_order.add(place, size, real, header.rows)
        return batch

    @property
    def is_live(self) -> bool:
        return bool(self._latest) and (not self.is_exhausted or self.held_back is not None)

    @property
    def is_finished(self) -> bool:
        """Whether it has handed over its last batch."""
        return not self._has_more()

    def properties_at_step(self) -> Properties | None:
        return self._latest[-1 - (self.held_back or 0)].properties

    def _start(self) -> None:
        context, position = self._context, self._context.position
        self.is_exhausted = True  # unless it starts: a loop that catches errors must not spin
        self._device = None if context.device is None else as_device(context.device)
        self._ranks = context.ranks()
        self._ranks.suggest_device(self._device)
        position.suggest(context.sampling.chosen_epoch())
        progress, is_nested = position.upcoming(), position.is_nested
        seeds, kept_seed = agree(context, progress, self._ranks)
        self.admitted_at = position.admit(seeds)
        if progress.noise_seed is None:
            seed = seeds.shared
            if is_nested and position.nested_passes:  # each is undone, yet they must differ
                seed = derive_seed(seed, "nested", position.nested_passes)
            progress = with_seeds(context, progress, seed)
            if kept_seed is not None and not is_nested:
                progress = progress._replace(order_seed=kept_seed)
        knows_step = not (context.sampling.is_stream and context.worker_count)
        step = 0 if knows_step or not self._settings.training else None
        self._loading = Loading(self._settings.spec, step, self._settings.training)
        if self._settings.spec:
            loading.passes.add(self)
        self._syncs_later = self._loading.syncs_later
        self._sample_order = context.history.sample_order = SampleOrder()
        self._progress = self._begin(progress, seeds, is_nested)._replace(
            world_size=self._ranks.size, batch_size=context.fetcher.batch_size
        )
        self._is_started, self.is_exhausted = True, False

    def _has_more(self) -> bool:
        done = self._progress.done
        return not self._progress.is_finished and (self.length is None or done < self.length)

    def _record(self, done: int, is_end: bool) -> None:
        total = self._progress.total
        if is_end:  # a rank that stops early has finished the others' epoch too
            done = total = done if total is None or self.length is None else total
        self._progress = self._progress._replace(done=done, total=total)
        if is_end:
            self._close()
        self._context.position.record(self, self._progress, is_first=self._records == 0)
        self._records += 1

    def _step_of(self, number: int) -> int:
        return max((self._progress.first_step or 0) + number // self._settings.accumulate, 0)

    def _sync(self, batch: Any, step: int, header: Header) -> tuple[Any, Properties | None]:
        """Applies what the workers could not. A rank whose batch has failed takes part too."""
        spec, training = self._settings.spec, self._settings.training
        assert spec is not None
        try:
            if training and spec.broadcast_names:
                batch, _, values = take_from_source(batch, spec, step, self._ranks)
            else:
                values = own_values(batch, spec, step, training)
            present = batch if isinstance(batch, Mapping) else {}
            held = {name: present[name] for name in spec.broadcast_names if name in present}
            mode = _C.VIEW if self._loading.trims_now else _C.PACK
            batch = apply_properties(batch, spec, values, self._device, mode)
        except DdpsyncError:
            if not header.error:
                raise
            return None, None
        return batch, lambda: {name: _as_python(each) for name, each in held.items()} | values

    def _start_workers(self, tasks: Iterable[Task], seed: int, is_persistent: bool) -> Results:
        context = self._context
        device: torch.device | None = None if self._syncs_later else self._device
        fetcher = dataclasses.replace(context.fetcher, rank=Ranks.of(None, needs_others=False).rank)
        if not context.worker_count:
            return context.workers.load_here(fetcher, tasks, device)
        try:
            return context.workers.start(fetcher, tasks, seed, device, is_persistent)
        except UNPICKLABLE:
            _require_picklable(self._settings.spec)
            raise


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _require_picklable(spec: Any) -> None:
    try:
        pickle.dumps(spec)
    except UNPICKLABLE as error:
        raise DdpsyncError(
            f"the spec cannot reach workers that are not forked ({error}). Define its functions at "
            "the top level of a module, or pass multiprocessing_context='fork'."
        ) from error
