"""`Monitor`: marks the phases of each step on this rank. Ranks are compared only in `report()`."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from ddpsync import _torch_private
from ddpsync.core.arguments import as_integer
from ddpsync.core.ranks import Group, Ranks, wait_listeners
from ddpsync.core.spec import COUNT
from ddpsync.core.trimming import named_tensors
from ddpsync.diagnosis.clocks import GpuClock, HostClock
from ddpsync.diagnosis.report import StepReport
from ddpsync.diagnosis.timing import STEP, Phase, split_step
from ddpsync.errors import DdpsyncError

# Steps whose events the GPU has not reached. If the host gets further ahead, steps go unrecorded.
_MOST_PENDING = 256


class _Step:
    def __init__(self) -> None:
        self.number = 0
        self.phases: list[Phase] = []  # each begins at its stamp and lasts until the next
        self.stamps: list[Any] = []
        self.count: int | None = None
        self.forwards = 0
        self.syncs = True  # false while gradients only accumulate


class Monitor:
    """Splits step time into data, compute, waiting for the slowest rank, and the rest.

    Args:
        model: The module that the loop calls.
        recycles: The batch's key for the count. If a batch lacks it, forward calls are counted.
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
        self._model = model
        self._recycles = recycles
        self._warmup = as_integer("warmup", warmup, least=0)
        self._group = group
        self._clock = HostClock()
        self._rows: collections.deque[tuple[float, ...]] = collections.deque(
            maxlen=as_integer("history", history, least=1)
        )
        self._pending: collections.deque[_Step] = collections.deque()
        self._step: _Step | None = None
        self._ended = 0
        self._has_trained = False
        self._depth = 0  # a model may call itself
        self._in_backward = False

    def watch(self, loader: Iterable[Any]) -> "Watched":
        """Returns the loader's batches. A step lasts from one request for a batch to the next.

        Args:
            loader: Any iterable of batches.
        """
        return (_WatchedWithState if hasattr(loader, "state_dict") else Watched)(self, loader)

    def report(self) -> StepReport:
        """Compares the ranks. Every rank calls it, and gets the same report."""
        self._record(wait=True)
        ranks = Ranks.of(self._group)
        rows = ranks.exchange(lambda: np.array(list(self._rows), STEP))
        return StepReport(dict(zip(ranks.members, rows, strict=True)), self._warmup)

    def _iterate(self, loader: Iterable[Any]) -> Iterator[Any]:
        device = next((weight.device for weight in self._model.parameters()), None)
        self._record(wait=True)
        self._clock = GpuClock(device) if device and device.type == "cuda" else HostClock()
        handles = self._add_hooks()
        wait_listeners.append(self._around_collective)
        try:
            self._begin_step()
            for batch in loader:
                self._mark(Phase.BEFORE)
                self._note_count(batch)
                yield batch
                del batch
                self._end_step()
                self._begin_step()
        except GeneratorExit:
            self._end_step()
            raise
        finally:
            self._step = None
            wait_listeners.remove(self._around_collective)
            for handle in handles:
                handle.remove()

    def _add_hooks(self) -> list[Any]:
        model = self._model
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        handles = [
            inner.register_forward_pre_hook(_Hook(self._enter_forward)),
            model.register_forward_hook(_Hook(self._leave_forward), always_call=True),
        ]
        if inner is not model:  # DDP may broadcast buffers before it calls the model
            handles.append(model.register_forward_pre_hook(_Hook(self._enter_wrapper)))
        return handles

    # Steps

    def _begin_step(self) -> None:
        self._step, self._depth, self._in_backward = _Step(), 0, False
        self._mark(Phase.DATA)

    def _end_step(self) -> None:
        self._mark(Phase.AFTER)
        if (step := self._step) is None:
            return
        # Ranks may evaluate unequal numbers of batches, so once there is training, only it counts.
        trains = Phase.BACKWARD in step.phases
        if trains and not self._has_trained:
            self._has_trained, self._ended = True, 0
            self._rows.clear()
            self._pending.clear()
        if trains == self._has_trained:
            step.number, self._ended = self._ended, self._ended + 1
            if len(self._pending) < _MOST_PENDING:
                self._pending.append(step)
        self._record(wait=False)

    def _mark(self, phase: Phase) -> None:
        if step := self._step:
            step.phases.append(phase)
            step.stamps.append(self._clock.stamp())

    def _record(self, wait: bool) -> None:
        pending = self._pending
        while pending and (wait or self._clock.is_ready(pending[0].stamps[-1])):
            step = pending.popleft()
            count = step.forwards - 1 if step.count is None else step.count
            self._rows.append(
                (
                    step.number,
                    count,
                    step.syncs,
                    *split_step(step.phases, self._clock.read(step.stamps)),
                )
            )

    def _note_count(self, batch: Any) -> None:
        value = batch.get(self._recycles) if isinstance(batch, dict | Mapping) else None
        if value is None or self._step is None:
            return
        if isinstance(value, int):
            self._step.count = value
        elif isinstance(value, torch.Tensor) and value.numel():
            if value.is_cpu:
                self._step.count = int(value.numpy(force=True).item(0))
            elif value.ndim > 1:  # reading it would wait for the GPU, and its shape tells as much
                self._step.count = value.shape[-1] - 1

    # Hooks

    def _around_collective(self, is_entering: bool) -> None:
        if step := self._step:
            self._mark(Phase.SYNC if is_entering else step.phases[-2])

    def _enter_wrapper(self, model: Any, inputs: Any) -> None:
        self._mark(Phase.SYNC)

    def _enter_forward(self, model: Any, inputs: Any) -> None:
        self._depth += 1
        if (step := self._step) and self._depth == 1 and not self._in_backward:
            self._mark(Phase.FORWARD)
            step.forwards += 1
            step.syncs = getattr(self._model, "require_backward_grad_sync", True)
            if inputs and step.count is None:
                self._note_count(inputs[0])

    def _leave_forward(self, model: Any, inputs: Any, output: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._step and self._depth == 0 and not self._in_backward:
            self._mark(Phase.BETWEEN)
            for _, tensor in named_tensors(output):
                if tensor.grad_fn:
                    tensor.grad_fn.register_prehook(self._enter_backward)

    def _enter_backward(self, gradients: Any) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._mark(Phase.BACKWARD)
            _torch_private.after_backward(self._finish_gradients)

    def _finish_gradients(self) -> None:
        # DDP waits for its all-reduce in a callback that it queued after this one and before the
        # next.
        self._mark(Phase.SYNC)
        _torch_private.after_backward(self._leave_backward)

    def _leave_backward(self) -> None:
        self._in_backward = False
        self._mark(Phase.AFTER)


class _Hook:
    """Keeps the monitor out of copies and pickles of the model, where it does nothing."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._method:
            self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Watched:
    """The loader, timed. Its length and attributes are the loader's."""

    def __init__(self, monitor: Monitor, loader: Any) -> None:
        self._monitor, self.watched = monitor, loader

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
