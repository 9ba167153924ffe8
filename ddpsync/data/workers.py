"""Runs torch's `DataLoader` on tasks, and opens what comes back."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddpsync import _torch_private
from ddpsync.core.trimming import rebuild
from ddpsync.data.fetch import Fetcher, Task
from ddpsync.data.transport import SharedBatch, Slabs
from ddpsync.data.upload import Uploader
from ddpsync.errors import DdpsyncError


class _Tasks:
    """A sampler whose contents change from pass to pass, under persistent workers too."""

    current: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        yield from self.current


def _unchanged(result: Any) -> Any:
    return result


class Workers:
    """A loader's workers, for all its passes."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._persistent: _Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._options,)

    def start(
        self, fetcher: Fetcher, tasks: Iterable[Task], seed: int, device: torch.device | None
    ) -> "Prefetcher":
        pool = self._persistent or _Pool(fetcher, self._options, device)
        if pool.is_persistent:
            self._persistent = pool
        return pool.start(tasks, seed)


class _Pool:
    """A `DataLoader` with its slabs. It lasts one pass, or many with `persistent_workers`."""

    def __init__(
        self, fetcher: Fetcher, options: dict[str, Any], device: torch.device | None
    ) -> None:
        self.count: int = options["num_workers"]
        self.device = device
        self.slabs = Slabs(self.count * (options["prefetch_factor"] or 2)) if self.count else None
        self.uploader = (
            Uploader(device) if self.count and device and device.type == "cuda" else None
        )
        self.is_persistent: bool = options["persistent_workers"]
        self.passes = 0
        self._tasks = _Tasks()
        self._generator = torch.Generator()  # or torch would draw from the global one
        fetcher = dataclasses.replace(
            fetcher, slabs=self.slabs, device=None if self.count else device
        )
        self._loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            worker_init_fn=fetcher.start_worker,
            generator=self._generator,
            **options,
        )

    def start(self, tasks: Iterable[Task], key: int) -> "Prefetcher":
        self._tasks.current = tasks
        self._generator.manual_seed(key)
        self.passes += 1
        return Prefetcher(self, iter(self._loader))


Delivery = tuple[int, Callable[[], Any]]


class Prefetcher:
    """The batches of one pass. For a GPU it stays one batch ahead, to upload during the step."""

    def __init__(self, workers: _Pool, results: Iterator[Any]) -> None:
        self._workers = workers
        self.device = workers.device
        self._pass = workers.passes
        self._results = results
        self._ahead: Delivery | Exception | None = None

    def next(self) -> tuple[int, Any]:
        """Returns the next batch and its size, or (0, None) at the end."""
        if self._pass != self._workers.passes:
            raise DdpsyncError(
                "a newer iterator has taken over this loader's persistent workers. Use one "
                "iterator at a time, or pass persistent_workers=False."
            )
        delivery, self._ahead = self._ahead or self._receive(), None
        if isinstance(delivery, Exception):
            try:
                raise delivery
            finally:
                del delivery  # or its traceback would keep it, this frame and a batch in a cycle
        if self._workers.uploader and delivery[0]:
            try:
                self._ahead = self._receive()
            except Exception as error:  # it belongs to the next batch, and must not cost this one
                self._ahead = error
        return delivery[0], delivery[1]()

    def close(self) -> None:
        if self._workers.count and not self._workers.is_persistent:
            _torch_private.stop_workers(self._results)

    def _receive(self) -> Delivery:
        workers = self._workers
        # A stream has ended once all its workers in a row have nothing.
        for _ in range(max(workers.count, 1)):
            size, batch = next(self._results, (0, None))
            if size:
                break
        if workers.slabs:
            workers.slabs.arena.sweep()
        if isinstance(batch, SharedBatch):
            if workers.uploader:
                return size, workers.uploader.start(batch)
            batch = rebuild(batch.open(), workers.device) if workers.device else batch.open()
        return size, lambda: batch
