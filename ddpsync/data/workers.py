"""Runs torch's `DataLoader` on tasks, and opens what comes back."""

import contextlib
import dataclasses
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddpsync import _torch_private
from ddpsync.core.trimming import rebuild
from ddpsync.data.fetch import Fetcher, Header, Task
from ddpsync.data.transport import SharedBatch, Slabs
from ddpsync.data.upload import Uploader
from ddpsync.errors import DdpsyncError


class _Tasks:
    """A sampler whose contents change from pass to pass, under persistent workers too."""

    current: Iterable[Task | None] = ()

    def __iter__(self) -> Iterator[Task | None]:
        yield from self.current


def _unchanged(result: Any) -> Any:
    return result


class _Route:
    """The way from workers to the training loop: slabs, and for a GPU their uploader."""

    def __init__(self, in_flight: int, device: torch.device | None) -> None:
        gpu = device if device and device.type == "cuda" else None
        self.slabs = Slabs(in_flight, is_pinned=gpu is not None)
        self.uploader = Uploader(self.slabs, gpu) if gpu else None


class Workers:
    """A loader's workers, for all its passes."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._persistent: _Pool | None = None
        # Each pool borrows the route, so that slabs are made and pinned once. A second pool that
        # runs at the same time makes its own.
        self._idle_routes: list[_Route] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._options,)

    def start(
        self, fetcher: Fetcher, tasks: Iterable[Task | None], seed: int, device: torch.device | None
    ) -> "Prefetcher":
        pool = self._persistent or _Pool(fetcher, self._options, device, self._idle_routes)
        if pool.is_persistent:
            self._persistent = pool
        return pool.start(tasks, seed)


class _Pool:
    """A `DataLoader` and its processes. It lasts one pass, or many with `persistent_workers`."""

    def __init__(
        self,
        fetcher: Fetcher,
        options: dict[str, Any],
        device: torch.device | None,
        idle_routes: list[_Route],
    ) -> None:
        self.count: int = options["num_workers"]
        self.device = device
        self.is_persistent: bool = options["persistent_workers"]
        self.passes = 0
        self.route: _Route | None = None
        if self.count:
            in_flight = self.count * (options["prefetch_factor"] or 2)
            self.route = idle_routes.pop() if idle_routes else _Route(in_flight, device)
        self._idle_routes = idle_routes
        self._tasks = _Tasks()
        self._generator = torch.Generator()  # or torch would draw from the global one
        fetcher = dataclasses.replace(
            fetcher,
            slabs=self.route.slabs if self.route else None,
            device=None if self.route else device,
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

    def start(self, tasks: Iterable[Task | None], seed: int) -> "Prefetcher":
        self._tasks.current = tasks
        self._generator.manual_seed(seed)
        self.passes += 1
        with _garbage_kept_from_children(), _on_the_host():
            return Prefetcher(self, iter(self._loader))

    def stop(self, results: Iterator[Any]) -> None:
        if self.route is None or self.is_persistent:
            return
        route, self.route = self.route, None
        # A worker that would not end might still write to its slab.
        if _torch_private.stop_workers(results) and not self._idle_routes:
            route.slabs.arena.reclaim()
            self._idle_routes.append(route)


def _on_the_host() -> contextlib.AbstractContextManager[Any]:
    """Undoes `torch.set_default_device`, which fails `DataLoader`'s seeding and forked workers."""
    cpu = torch.device("cpu")
    return contextlib.nullcontext() if torch.get_default_device() == cpu else cpu


_paused_collectors: list[bool] = []  # for each start under way, whether the collector was on


@contextlib.contextmanager
def _garbage_kept_from_children() -> Iterator[None]:
    """Collecting a parent's garbage could call CUDA, which aborts a forked child.

    So the collector pauses here until the child has frozen all that it inherits. Freezing in the
    parent would do too, but its undoing would also undo a `gc.freeze()` of the user's.
    """
    _paused_collectors.append(gc.isenabled())
    gc.disable()
    try:
        yield
    finally:
        if _paused_collectors.pop():
            gc.enable()


def _freeze_inheritance() -> None:
    if _paused_collectors:
        gc.freeze()
        if any(_paused_collectors):
            gc.enable()
        _paused_collectors.clear()


os.register_at_fork(after_in_child=_freeze_inheritance)

Delivery = tuple[Header, Callable[[], Any]]


class Prefetcher:
    """The batches of one pass. For a GPU it stays one batch ahead, to upload during the step."""

    def __init__(self, pool: _Pool, results: Iterator[Any]) -> None:
        self._pool = pool
        self._pass = pool.passes
        self._results = results
        self._ahead: Delivery | Exception | None = None

    def next(self) -> tuple[Header, Any]:
        """Returns the result of the next task."""
        if self._pass != self._pool.passes:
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
        header, batch = delivery[0], delivery[1]()  # first, as looking past the end stops workers
        if self._pool.route and self._pool.route.uploader:
            try:
                self._ahead = self._receive()
            except Exception as error:  # it belongs to the next batch, and must not cost this one
                self._ahead = error
        return header, batch

    def close(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Ends the pass. At exit the workers have ended already, and modules are half gone."""
        if not is_exiting():
            results, self._results, self._ahead = self._results, iter(()), None
            self._pool.stop(results)

    def _receive(self) -> Delivery:
        route, device = self._pool.route, self._pool.device
        header, batch = next(self._results)
        if route:
            route.slabs.arena.sweep()
        if route and isinstance(batch, SharedBatch):
            if route.uploader and device:
                return header, route.uploader.start(batch, device)
            batch = rebuild(batch.open(), device) if device else batch.open()
        return header, lambda: batch
