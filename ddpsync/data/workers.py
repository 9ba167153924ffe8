"""A loader's way of turning tasks into batches on their device, with or without workers."""

import concurrent.futures
import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
import torch.multiprocessing

from ddpsync import _torch_private
from ddpsync.core.trimming import rebuild
from ddpsync.data.depth import Depth
from ddpsync.data.fetch import Fetcher
from ddpsync.data.pool import Pool
from ddpsync.data.seat import Limits
from ddpsync.data.tasks import Header, Task
from ddpsync.data.transport import SharedBatch, Slabs
from ddpsync.data.upload import Uploader
from ddpsync.data.worker import Setup
from ddpsync.errors import ArgumentError, DdpsyncError


class WorkerOptions(NamedTuple):
    """The arguments of `Loader` that may be assigned between passes."""

    num_workers: int
    pin_memory: bool
    pin_memory_device: str
    timeout: float
    multiprocessing_context: Any
    prefetch_factor: int | None
    persistent_workers: bool
    prefetch_bytes: int | None
    prefetch_next_epoch: bool
    max_failures: int
    device: Any


class Results(Protocol):
    def next(self) -> tuple[Task, Header, Any]:
        """The next task, and what has come of it."""

    def close(self) -> None: ...


class Workers:
    """What a loader keeps of its workers from pass to pass."""

    def __init__(self, options: WorkerOptions) -> None:
        self.options = options
        self.depth = Depth(options.num_workers, options.prefetch_factor)
        self._persistent: _Run | None = None
        # Each pool borrows the route, so that slabs are made and pinned once. A second pool that
        # runs at the same time makes its own.
        self._idle_routes: list[_Route] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.options,)

    def load_here(
        self, fetcher: Fetcher, tasks: Iterable[Task], device: torch.device | None
    ) -> Results:
        if self.options.timeout:
            raise ArgumentError("timeout= needs workers. Pass num_workers=, or timeout=0.")
        return _Unprefetched(dataclasses.replace(fetcher, device=device), tasks, self._pinning())

    def start(
        self,
        fetcher: Fetcher,
        tasks: Iterable[Task],
        seed: int,
        device: torch.device | None,
        is_persistent: bool,
    ) -> "Prefetcher":
        run = self._persistent if is_persistent else None
        if run and not run.suits(fetcher):
            self.restart()
            run = None
        if run is None:
            route = self._take_route(device)
            pool = self._pool(fetcher, route.slabs, seed)
            run = _Run(pool, route, self._idle_routes, fetcher, is_persistent)
        if is_persistent:
            self._persistent = run
        run.passes += 1
        run.pool.start(tasks)
        return Prefetcher(run, device)

    def restart(self) -> None:
        """Has the next pass start new workers, with a new copy of the dataset."""
        if self._persistent:
            self._persistent.end()
        self._persistent = None

    def _take_route(self, device: torch.device | None) -> "_Route":
        if self._idle_routes and (route := self._idle_routes.pop()).is_ours:
            return route
        return _Route(self.depth, device, self._pinning())

    def _pool(self, fetcher: Fetcher, slabs: Slabs, seed: int) -> Pool:
        options, context = self.options, self.options.multiprocessing_context
        if context is None or isinstance(context, str):
            context = torch.multiprocessing.get_context(context)
        # The workers' seeds are those that `DataLoader` would derive from this one.
        generator = torch.Generator().manual_seed(seed)
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        setup = Setup(fetcher, slabs, options.num_workers, seed, context)
        limits = Limits(options.timeout, options.prefetch_bytes, options.max_failures)
        return Pool(setup, self.depth, limits)

    def _pinning(self) -> Callable[[Any], Any] | None:
        options = self.options
        if not options.pin_memory or options.device is not None:
            return None
        if not (options.pin_memory_device or _ACCELERATOR.is_available()):
            warnings.warn("pin_memory=True is ignored, as no accelerator is found.", stacklevel=2)
            return None
        return functools.partial(
            _torch_private.pin_memory, device=options.pin_memory_device or None
        )


_ACCELERATOR: Any = getattr(torch, "accelerator", torch.cuda)  # from torch 2.6


class _Unprefetched:
    def __init__(
        self, fetcher: Fetcher, tasks: Iterable[Task], pin: Callable[[Any], Any] | None
    ) -> None:
        self._fetcher, self._tasks, self._pin = fetcher, iter(tasks), pin

    def next(self) -> tuple[Task, Header, Any]:
        header, batch = self._fetcher.fetch(task := next(self._tasks))
        return task, header, self._pin(batch) if self._pin else batch

    def close(self) -> None:
        """There is nothing to stop."""


class _Route:
    """The way from workers to the training loop: slabs, and then an upload or a pinned copy."""

    def __init__(
        self, depth: Depth, device: torch.device | None, pin: Callable[[Any], Any] | None
    ) -> None:
        gpu = device if device and device.type == "cuda" else None
        self.slabs = Slabs(depth.most, is_pinned=gpu is not None)
        self._uploader = Uploader(self.slabs, gpu, depth.least) if gpu else None
        self._pin = pin
        self._pinner = concurrent.futures.ThreadPoolExecutor(1) if pin else None
        self.overlaps_step, self._process = bool(gpu or pin), os.getpid()

    @property
    def is_ours(self) -> bool:
        return self._process == os.getpid()

    def start(self, batch: SharedBatch, device: torch.device | None) -> Callable[[], Any]:
        """Calling the result gives the batch as the loop is to have it."""
        if self._uploader and device:
            return self._uploader.start(batch, device)
        if self._pinner and self._pin:
            gpu = torch.cuda.current_device() if torch.cuda.is_available() else -1
            return self._pinner.submit(_pinned, batch, self._pin, gpu).result
        return (lambda: rebuild(batch.open(), device)) if device else batch.open


def _pinned(batch: SharedBatch, pin: Callable[[Any], Any], gpu: int) -> Any:
    torch.set_num_threads(1)  # for this thread alone
    with torch.cuda.device(gpu):  # or pinning would make a context on GPU 0
        return pin(batch.open())


@dataclasses.dataclass
class _Run:
    """A pool and its route. They last one pass, or many with `persistent_workers`."""

    pool: Pool
    route: _Route
    idle_routes: list[_Route]
    fetcher: Fetcher
    is_persistent: bool
    passes: int = 0
    latest_task: Task | None = None  # whose batch has been handed over

    def suits(self, fetcher: Fetcher) -> bool:
        """Whether its workers can serve another pass."""
        issued, received = self.pool.latest_task, self.latest_task
        # A wrong guess may have moved their datasets to another epoch.
        is_ahead = issued and received and issued.indices and issued.epoch != received.epoch
        return (
            self.pool.is_usable and not is_ahead and fetcher.collate_fn == self.fetcher.collate_fn
        )

    def end(self) -> None:
        self.passes += 1
        self.pool.abandon()
        self.pool.stop()
        if not self.idle_routes:
            self.idle_routes.append(self.route)


Delivery = tuple[Task, Header, Callable[[], Any]]


class Prefetcher:
    """Results from workers. It starts a batch's upload or pinning during the step before."""

    def __init__(self, run: _Run, device: torch.device | None) -> None:
        self._run: _Run | None = run
        self._pass, self._device = run.passes, device
        self._ahead: Delivery | None = None

    def next(self) -> tuple[Task, Header, Any]:
        run = self._own_run()
        (task, header, finish), self._ahead = self._ahead or self._receive(run), None
        run.latest_task, batch = task, None
        try:
            batch = finish()
        except Exception as error:
            header.error = error
        if run.route.overlaps_step and run.pool.is_ready:
            self._ahead = self._receive(run)
        try:
            return task, header, batch
        finally:
            del header  # an error's traceback holds this frame

    def extend(self, tasks: Iterable[Task]) -> None:
        self._own_run().pool.extend(tasks)

    def close(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """At exit the workers have ended already, and modules are half gone."""
        run, self._run, self._ahead = self._run, None, None
        if run is None or run.passes != self._pass or is_exiting():
            return
        if run.is_persistent:
            run.pool.abandon()
        else:
            run.end()

    def _own_run(self) -> _Run:
        if self._run is None or self._run.passes != self._pass:
            raise DdpsyncError(
                "a newer iterator has taken over this loader's persistent workers. Use one "
                "iterator at a time, or pass persistent_workers=False."
            )
        return self._run

    def _receive(self, run: _Run) -> Delivery:
        task, header, batch = run.pool.next()
        try:
            return task, header, run.route.start(batch, self._device) if batch else lambda: None
        except Exception as error:  # it may belong to the next batch, and must not cost this one
            header.error = error
            return task, header, lambda: None
