"""The step that is under way on this rank: each call marks the start of one of its phases."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ddpsync import _torch_private
from ddpsync.diagnosis.clocks import HostClock
from ddpsync.diagnosis.timing import Phase, split_step


class Step:
    number = 0
    count: Any = None  # the batch's own leaf, and its value once the step has ended
    no_grad_forwards = 0  # of a model in training mode, before its first forward with gradients
    has_grad_forward = False
    syncs = False  # false while gradients only accumulate
    load = np.nan  # the seconds that its batch took to load, if the loader tells

    def __init__(self, clock: HostClock) -> None:
        self.clock = clock
        self.phases = [Phase.DATA]  # each begins at its stamp and lasts until the next
        self.stamps = [clock.stamp()]

    def mark(self, phase: Phase) -> None:
        self.phases.append(phase)
        self.stamps.append(self.clock.stamp())

    def end(self) -> None:
        self.mark(Phase.AFTER)
        self.count = _read_count(self.count)

    def as_row(self) -> tuple[Any, ...]:
        """For `timing.STEP`, once the stamps have been read."""
        inferred = self.no_grad_forwards if self.has_grad_forward else -1
        return (
            self.number,
            inferred if self.count is None else self.count,
            self.count is None,
            self.syncs,
            Phase.FORWARD in self.phases,
            Phase.BACKWARD in self.phases,
            self.load,
            *split_step(self.phases, self.stamps),
        )


class Timeline:
    def __init__(self, model: torch.nn.Module, recycles: str) -> None:
        self.step: Step | None = None
        self._recycles = recycles
        self._ddp: Any = model if hasattr(model, "require_backward_grad_sync") else None
        self._depth = 0  # a model may call itself
        self._in_backward = False
        # See Note [Hooks and torch.compile].
        self._after_gradients = torch.compiler.disable(self._enter_all_reduce)
        self._after_all_reduce = torch.compiler.disable(self._leave_backward)

    def begin(self, clock: HostClock) -> Step:
        self._depth, self._in_backward = 0, False
        self.step = Step(clock)
        return self.step

    def note_batch(self, step: Step, batch: Any) -> None:
        if isinstance(batch, dict | Mapping) and (count := batch.get(self._recycles)) is not None:
            step.count = count

    def around_collective(self, is_entering: bool) -> None:
        if step := self.step:
            if step.phases[-1] is Phase.BEFORE:  # it may be what replaces the batch's count
                step.count = None
            step.mark(Phase.SYNC if is_entering else step.phases[-2])

    def enter_wrapper(self, module: Any, inputs: Any) -> None:
        if step := self.step:
            step.mark(Phase.SYNC)

    def leave_wrapper(self, module: Any, inputs: Any, output: Any) -> None:
        if (step := self.step) and step.phases[-1] is Phase.SYNC:  # the model inside is compiled
            step.phases[-1] = Phase.FORWARD
            step.mark(Phase.BETWEEN)

    def enter_forward(self, module: Any, inputs: Any) -> None:
        self._depth += 1
        if (step := self.step) and self._depth == 1 and not self._in_backward:
            step.mark(Phase.FORWARD)
            if step.has_grad_forward:
                return
            if torch.is_grad_enabled():
                step.has_grad_forward = True
                if inputs:
                    self.note_batch(step, inputs[0])
            elif module.training:
                step.no_grad_forwards += 1

    def leave_forward(self) -> None:
        self._depth = max(self._depth - 1, 0)
        if (step := self.step) and self._depth == 0 and not self._in_backward:
            step.mark(Phase.BETWEEN)

    def note_gradient(self) -> None:
        if (step := self.step) and not self._in_backward:
            self._in_backward = True
            step.mark(Phase.BACKWARD)
            _torch_private.after_backward(self._after_gradients)

    def _enter_all_reduce(self) -> None:
        # DDP waits for its all-reduce in a callback that it queues between this one and the next.
        if step := self.step:
            step.mark(Phase.SYNC)
            step.syncs |= self._ddp is None or self._ddp.require_backward_grad_sync
        _torch_private.after_backward(self._after_all_reduce)

    def _leave_backward(self) -> None:
        self._in_backward, self._depth = False, 0
        if step := self.step:
            step.mark(Phase.AFTER)


def _read_count(value: Any) -> int | None:
    if isinstance(value, torch.Tensor) and value.numel():
        if value.is_cpu:
            return int(value.numpy(force=True).item(0))
        # Reading it would wait for the GPU, and its shape tells as much.
        return value.shape[-1] - 1 if value.ndim > 1 else None
    return int(value) if isinstance(value, int | np.integer) else None
