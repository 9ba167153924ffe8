"""Every use of a name that torch does not promise to keep. Each has a test."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import _pytree
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker
from torch.utils.data.datapipes import datapipe

collate = _collate.collate
collate_functions = _collate.default_collate_fn_map
pin_memory = _pin_memory.pin_memory
pytree_nodes = _pytree.SUPPORTED_NODES
ExceptionWrapper = torch._utils.ExceptionWrapper


def has_cpu_backend(group: dist.ProcessGroup) -> bool:
    return any(device.type == "cpu" for device in group._device_types)


def collectives_so_far() -> int:
    """How many collectives this rank has started on the default group."""
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group())


def picklable_pipe(dataset: Any) -> Any:
    """Wraps a DataPipe as `DataLoader` does, so that dill can take its lambdas to a worker."""
    if isinstance(dataset, datapipe.IterDataPipe):
        return datapipe._IterDataPipeSerializationWrapper(dataset)
    is_pipe = isinstance(dataset, datapipe.MapDataPipe)
    return datapipe._MapDataPipeSerializationWrapper(dataset) if is_pipe else dataset


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: runs `callback` at its end, after those queued before."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def drop_empty_hooks(tensor: torch.Tensor) -> None:
    """Once a tensor has had a hook, every backward pass takes the GIL for it, until this is run."""
    if not tensor._backward_hooks:
        tensor._backward_hooks = None


def become_worker(number: int, count: int, base_seed: int, dataset: Any) -> None:
    """Sets this process up as `DataLoader` does a worker: signals, threads, seeds and its info."""
    torch._C._set_worker_signal_handlers()
    torch.set_num_threads(1)
    seed = base_seed + number
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(_worker._generate_state(base_seed, number))
    _worker._worker_info = _worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


def replace_shared_storages(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Has `allocate` stand in for the shared memory that collate functions ask for in a worker."""
    original = torch.UntypedStorage._new_shared

    def new_storage(size: int, *, device: Any = "cpu") -> Any:
        is_on_host = torch.device(device).type == "cpu"
        return allocate(size) if is_on_host else original(size, device=device)

    torch.UntypedStorage._new_shared = staticmethod(new_storage)  # type: ignore[method-assign]


def with_dataset(loader: DataLoader[Any], dataset: Any) -> DataLoader[Any]:
    """A copy of `loader`, of the same class, that reads `dataset` with workers of its own."""
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), dataset=dataset, persistent_workers=False, _iterator=None)
    return copy
