"""Hooks on a model that tell when its forward and backward passes run.

Note [Hooks and torch.compile]
A hook that does anything inside a compiled region would break its graph, so there the forward hooks
trace to nothing. They keep their ids from epoch to epoch, or the model would be compiled again.
The backward pass is seen through hooks on parameters, which autograd runs outside any graph.
In a compiled step the compiler would still take each callback for code to compile, unless disabled.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ddpsync import _torch_private
from ddpsync.core.trimming import named_tensors
from ddpsync.diagnosis.timeline import Timeline

# For how many backward passes all parameters have hooks: at the very start, and after a step that
# showed none. It may have taken another branch, or really have had none, so retries are limited.
_FIRST_SEARCHES, _RETRY_SEARCHES, _RETRIES_A_LOOP = 4, 16, 4


class ModelHooks:
    """It hooks all parameters only for a few backward passes, since that is slow.

    After those, the parameters whose gradients came first and last keep their hooks.
    """

    def __init__(self, model: torch.nn.Module, timeline: Timeline) -> None:
        self._model, self._timeline = model, timeline
        self._forward_hooks: list[tuple[RemovableHandle, _ForwardHook]] = []
        self._parameter_hooks: dict[int, tuple[torch.Tensor, RemovableHandle]] = {}
        self._kept: set[int] = set()  # the ids of parameters
        self._fired: list[int] = []
        self._searches, self._retries = _FIRST_SEARCHES, 0
        self._note_gradient = torch.compiler.disable(self._on_gradient)

    def attach(self) -> None:
        if not self._forward_hooks:
            self._register_forward_hooks()
        for handle, hook in self._forward_hooks:
            handle.hooks_dict_ref()[handle.id] = hook  # type: ignore[index]
        self._retries = _RETRIES_A_LOOP
        self._search()

    def detach(self) -> None:
        for handle, _ in self._forward_hooks:
            handle.remove()
        self._unhook_parameters(keep=set())

    def end_step(self, missed_backward: bool) -> None:
        if self._searches and self._fired:
            self._kept |= {self._fired[0], self._fired[-1]}
            self._fired, self._searches = [], self._searches - 1
            if not self._searches:
                self._unhook_parameters(keep=self._kept)
        elif missed_backward and self._retries and not self._searches:
            self._searches, self._retries = _RETRY_SEARCHES, self._retries - 1
            self._search()

    def _register_forward_hooks(self) -> None:
        model, timeline = self._model, self._timeline
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        hooks = [
            (inner.register_forward_pre_hook, timeline.enter_forward),
            (inner.register_forward_hook, self._leave_forward),
        ]
        if inner is not model and next(model.buffers(), None) is not None:  # DDP broadcasts them
            hooks.append((model.register_forward_pre_hook, timeline.enter_wrapper))
            hooks.append((model.register_forward_hook, timeline.leave_wrapper))
        for register, method in hooks:
            hook = _ForwardHook(torch.compiler.disable(method))
            self._forward_hooks.append((register(hook), hook))

    def _search(self) -> None:
        self._searches = self._searches or 1
        for parameter in self._model.parameters():
            is_lazy = torch.nn.parameter.is_lazy(parameter)
            if (
                parameter.requires_grad
                and id(parameter) not in self._parameter_hooks
                and not is_lazy
            ):
                hook = functools.partial(self._note_gradient, id(parameter))
                self._parameter_hooks[id(parameter)] = parameter, parameter.register_hook(hook)

    def _unhook_parameters(self, keep: set[int]) -> None:
        for key in self._parameter_hooks.keys() - keep:
            parameter, handle = self._parameter_hooks.pop(key)
            handle.remove()
            _torch_private.drop_empty_hooks(parameter)

    def _leave_forward(self, module: Any, inputs: Any, output: Any) -> None:
        self._timeline.leave_forward()
        # Under FSDP the gradients go to other tensors than the parameters.
        for _, tensor in () if self._kept or self._fired else named_tensors(output):
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(functools.partial(self._note_gradient, None))

    def _on_gradient(self, parameter: int | None, gradient: Any) -> None:
        if self._searches and parameter is not None:
            self._fired.append(parameter)
        self._timeline.note_gradient()


class _ForwardHook:
    """It does nothing in copies and pickles of the model. See Note [Hooks and torch.compile]."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._method:
            self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ForwardHook, ()
