"""Builds one batch, in a worker or in the main process: dataset, collate, trim, pack."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate, default_convert

from ddpsync import _C, _torch_private
from ddpsync.core import loading
from ddpsync.core.spec import Spec
from ddpsync.core.trimming import apply_properties, rebuild
from ddpsync.data.seeding import globals_restored, seed_globals
from ddpsync.data.transport import Slabs

_SMALL_BYTES = 8192


class Task(NamedTuple):
    """All that varies from batch to batch, so that workers need no state of their own."""

    indices: list[Any] | None  # None asks a stream for its next batch
    step: int | None
    key: int  # seeds the global generators
    starts_epoch: int | None = None  # has a stream begin that epoch first


@dataclasses.dataclass
class Fetcher(Dataset[Any]):
    """The dataset that torch's `DataLoader` sees. It maps a task to (size, batch)."""

    dataset: Any
    batch_size: int | None
    is_batched: bool
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], None] | None
    spec: Spec | None
    training: bool
    slabs: Slabs | None = None  # set if there are workers
    device: torch.device | None = None  # set only if there are none
    _stream: Iterator[Any] | None = None

    def start_worker(self, worker: int) -> None:
        _torch_private.set_worker_dataset(self.dataset)
        if self.worker_init_fn:
            self.worker_init_fn(worker)

    def __getitem__(self, task: Task) -> tuple[int, Any]:
        if self.slabs:
            return self._build(task)
        with globals_restored():
            return self._build(task)

    def _build(self, task: Task) -> tuple[int, Any]:
        seed_globals(task.key)
        token = loading.current.set(loading.Loading(self.spec, task.step, self.training))
        try:
            samples = self._read_stream(task) if task.indices is None else self._read(task.indices)
            if samples is None:
                return 0, None
            size = len(samples if task.indices is None else task.indices)
            batch = self._collate_and_trim(samples if self.is_batched else samples[0], task.step)
            return size, self.slabs.send(batch) if self.slabs else batch
        finally:
            loading.current.reset(token)

    def _read(self, indices: list[Any]) -> Any:
        if self.is_batched and (read_many := getattr(self.dataset, "__getitems__", None)):
            return read_many(indices)
        return [self.dataset[index] for index in indices]

    def _read_stream(self, task: Task) -> list[Any] | None:
        if task.starts_epoch is not None:
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(task.starts_epoch)
            self._stream = iter(self.dataset)
        size = self.batch_size or 1
        samples = list(itertools.islice(self._stream or (), size))
        if len(samples) < size:
            self._stream = None
        return samples if samples and (len(samples) == size or not self.drop_last) else None

    def _collate_and_trim(self, samples: Any, step: int | None) -> Any:
        spec = self.spec
        if spec and (step is None or spec.recycles in spec.broadcast_names):
            spec = None  # the main process has to learn the count first
        stacks: list[_C.Deferred] = []
        if not self.is_batched:
            batch = (self.collate_fn or default_convert)(samples)
        elif self.collate_fn in (None, default_collate):
            batch = _collate_lazily(samples, stacks)
        else:
            batch = self.collate_fn(samples)
        if not (spec or stacks or self.device):
            return batch
        trimmed = self._trim(batch, spec, step)
        if self.slabs or all(stack.reached for stack in stacks):
            return trimmed
        return self._trim(default_collate(samples), spec, step)  # some lay outside the tree

    def _trim(self, batch: Any, spec: Spec | None, step: int | None) -> Any:
        if spec is None:
            return batch if self.slabs else rebuild(batch, self.device)
        values = spec.draw(step or 0, self.training)
        return apply_properties(
            batch, spec, values, self.device, _C.DEFER if self.slabs else _C.PACK
        )


def _collate_lazily(samples: Any, stacks: list[_C.Deferred]) -> Any:
    """`default_collate`, but tensors are stacked later, by the pass that trims and packs them."""
    functions = _torch_private.collate_functions

    def stack_later(tensors: Any, *, collate_fn_map: Any) -> Any:
        if (stack := _C.defer_stack(tensors)) is None:
            return torch.stack(tensors)
        stacks.append(stack)
        return stack

    def stack_arrays(arrays: Any, *, collate_fn_map: Any) -> Any:
        if _are_small_and_alike(arrays):  # converting each one would cost more than the copies
            return torch.from_numpy(
                np.array(arrays)
            ).clone()  # a borrowed storage cannot be resized
        return functions[np.ndarray](arrays, collate_fn_map=collate_fn_map)

    ours = {torch.Tensor: stack_later, np.ndarray: stack_arrays}
    # Functions that the user has registered expect real tensors from the collation of their parts.
    is_stock = all(
        function.__module__ == _torch_private.collate.__module__ for function in functions.values()
    )
    return _torch_private.collate(
        samples, collate_fn_map=functions | ours if is_stock else functions
    )


def _are_small_and_alike(arrays: Sequence[Any]) -> bool:
    first = arrays[0]
    dtype, shape = first.dtype, first.shape
    return (
        first.nbytes <= _SMALL_BYTES
        and dtype.kind in "biufc"
        and dtype.isnative
        and all(
            type(each) is np.ndarray and each.dtype == dtype and each.shape == shape
            for each in arrays
        )
    )
