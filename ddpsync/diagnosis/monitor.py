"""`Monitor`: records the steps of this rank. Ranks are compared only in `report()`."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ddpsync.core.arguments import as_integer
from ddpsync.core.ranks import Group, Ranks, wait_listeners
from ddpsync.core.spec import COUNT
from ddpsync.diagnosis.clocks import GpuClock, HostClock
from ddpsync.diagnosis.data_waits import LoaderOptions
from ddpsync.diagnosis.hooks import ModelHooks
from ddpsync.diagnosis.report import StepReport
from ddpsync.diagnosis.timeline import Step, Timeline
from ddpsync.diagnosis.timing import STEP, STEPS_A_LOOP, Phase
from ddpsync.errors import DdpsyncError

# Steps whose events the GPU has not reached. If the host gets further ahead, steps go unrecorded.
_MOST_PENDING = 256


class _Log:
    """The latest steps of the loops that train, or of those that do not."""

    def __init__(self, history: int) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=history)
        self.loops = 0
        self.loader = LoaderOptions()  # of the latest loop

    def add_loop(self, loader: Any) -> int:
        """Returns the number of its first step."""
        self.loader, self.loops = LoaderOptions.of(loader), self.loops + 1
        return (self.loops - 1) * STEPS_A_LOOP

    def offer(self) -> tuple[Any, LoaderOptions]:
        return np.array([step.as_row() for step in self.steps], STEP), self.loader


class Monitor:
    """Splits step time into data, compute, waiting for the slowest rank, and the rest.

    Args:
        model: The module that is trained, with its DDP or `torch.compile` wrapper if it has one.
        recycles: The batch's key for the count. If a batch lacks it, the count is the number of
            forward calls without gradients before the first one with them.
        history: How many of the latest steps to keep.
        warmup: How many of the first steps to leave out.
        group: The ranks that `report` compares. The default is all of them.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        recycles: str = COUNT,
        history: int = 2048,
        warmup: int = 1,
        group: Group = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise DdpsyncError(f"Monitor takes the torch.nn.Module that is trained, not {model!r}.")
        self._model, self._group = model, group
        self._warmup = as_integer("warmup", warmup, least=0)
        history = as_integer("history", history, least=1)
        # Ranks may evaluate unequal numbers of batches, so once there is training, only it counts.
        self._training, self._evaluation = _Log(history), _Log(history)
        self._pending: collections.deque[Step] = collections.deque()
        self._timeline = Timeline(model, recycles)
        self._hooks = ModelHooks(model, self._timeline)
        self._around_collective = torch.compiler.disable(self._timeline.around_collective)
        self._open_steps: dict[object, Step] = {}  # one for each loop that is under way

    def watch(self, loader: Iterable[Any]) -> "Watched":
        """Returns the loader's batches. A step lasts from one request for a batch to the next.

        Args:
            loader: Any iterable of batches.
        """
        return (_WatchedWithState if hasattr(loader, "state_dict") else Watched)(self, loader)

    def report(self) -> StepReport:
        """Compares the ranks. Every rank calls it, and gets the same report."""
        self._read_stamps(wait=True)
        ranks = Ranks.of(self._group)
        log = self._training if ranks.count(bool(self._training.steps)) else self._evaluation
        rows, loaders = zip(*ranks.exchange(log.offer), strict=True)
        return StepReport(dict(zip(ranks.members, rows, strict=True)), self._warmup, loaders)

    def _iterate(self, loader: Any) -> Iterator[Any]:
        device = next((weight.device for weight in self._model.parameters()), None)
        clock = GpuClock(device) if device and device.type == "cuda" else HostClock()
        timeline, loop, tells_load = self._timeline, object(), hasattr(loader, "latest_batches")
        log, first = self._evaluation, self._evaluation.add_loop(loader)
        self._enter_loop()
        try:
            step = self._open_steps[loop] = timeline.begin(clock)
            batches = iter(loader)
            for number in itertools.count():
                try:
                    batch = next(batches)
                except StopIteration:
                    return
                step.mark(Phase.BEFORE)
                timeline.note_batch(step, batch)
                if tells_load:
                    step.load = loader.latest_batches[-1].seconds
                try:
                    yield batch
                finally:  # a loop that is left early ends its step too
                    del batch
                    step.end()
                    has_backward = Phase.BACKWARD in step.phases
                    if has_backward and log is self._evaluation:
                        log, first = self._training, self._training.add_loop(loader)
                    self._hooks.end_step(log is self._training and not has_backward)
                    step.number = first + number
                    self._record(step, log)
                step = self._open_steps[loop] = timeline.begin(clock)
        finally:
            self._leave_loop(loop)

    def _enter_loop(self) -> None:
        if outer := self._timeline.step:  # as for validation in the middle of an epoch
            outer.mark(Phase.PAUSED)
        else:
            wait_listeners.append(self._around_collective)
        self._hooks.attach()

    def _leave_loop(self, loop: object) -> None:
        self._open_steps.pop(loop, None)
        outer = self._timeline.step = next(reversed(self._open_steps.values()), None)
        if outer is None:
            wait_listeners.remove(self._around_collective)
            self._hooks.detach()
        elif outer.phases[-1] is Phase.PAUSED:
            outer.mark(outer.phases[-2])

    def _record(self, step: Step, log: _Log) -> None:
        if len(self._pending) < _MOST_PENDING:
            log.steps.append(step)
            self._pending.append(step)
        self._read_stamps(wait=False)

    def _read_stamps(self, wait: bool) -> None:
        pending = self._pending
        while pending and (wait or pending[0].clock.is_ready(pending[0].stamps[-1])):
            step = pending.popleft()
            step.stamps = step.clock.read(step.stamps)


class Watched:
    """The loader, timed. Its length and attributes are the loader's."""

    def __init__(self, monitor: Monitor, loader: Any) -> None:
        self._monitor, self.watched = monitor, loader

    @property
    def __wrapped__(self) -> Any:
        return self.watched

    def __iter__(self) -> Iterator[Any]:
        return self._monitor._iterate(self.watched)

    def __len__(self) -> int:
        return len(self.watched)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "watched":
            raise AttributeError(name)
        return getattr(self.watched, name)


class _WatchedWithState(Watched):
    """Lightning looks for these two methods on the class."""

    def state_dict(self) -> Any:
        return self.watched.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.watched.load_state_dict(state)
