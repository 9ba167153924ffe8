"""What the training process and a worker tell each other."""

import ctypes
import dataclasses
from typing import Any, NamedTuple

from ddpsync import _torch_private
from ddpsync.data.seeding import Triple

# Values of `Status.sample` that are no position in `Task.candidates()`.
NO_SAMPLE, ALL_SAMPLES = -1, -2


class StreamStart(NamedTuple):
    """Has a stream begin."""

    rank: int
    world_size: int
    shared_seed: int  # the same on all ranks and workers
    own_seeds: Triple  # for the generators, if there are no workers
    reseeds_worker: bool  # a persistent one, which has been seeded only once
    reports_samples: bool


class Spares(NamedTuple):
    """What may replace a sample that fails. See Note [Failures] in failures.py."""

    indices: list[Any]
    ends: list[int] | None  # with a batch sampler they are whole batches, which end here
    bad: tuple[int, ...] = ()  # the candidates that have stopped an earlier worker
    one_by_one: bool = False  # whether `__getitems__` has done so, on a sample not yet known


class Task(NamedTuple):
    """All that varies from batch to batch, so that workers need no position of their own."""

    number: int  # it also decides the worker, as they take turns
    indices: list[Any] | None  # None asks a stream for its next batch
    step: int | None
    seed: int | None  # for the global generators; a stream's run on without one
    epoch: tuple[int, int] | None  # for the dataset's `set_epoch`, with a seed for that call
    mixes_seed: bool = False  # with what worker_init_fn has set
    spares: Spares | None = None
    place: int = 0  # as in PlannedBatch
    real: int = 0
    start: StreamStart | None = None
    is_probe: bool = False  # asks for a summary of one sample in place of a batch

    def candidates(self) -> list[Any]:
        return (self.indices or []) + (self.spares.indices if self.spares else [])


@dataclasses.dataclass(slots=True)
class Header:
    """What comes back with a batch, or in place of one."""

    number: int = -1
    size: int = 0
    error: Any = None
    rows: list[int] | None = None  # which sample each row holds, if collate_fn has moved them
    worker: int = 0
    samples: Any = None  # a probe's summary, or the digests of a stream's first samples
    seconds: float = 0.0  # to build the batch
    seconds_storing: float = 0.0  # to write it to a slab, without waiting for the budget
    failures: tuple[tuple[Any, str], ...] = ()  # an index and a traceback each
    indices: list[Any] | None = None  # if some have been replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return Header, tuple(getattr(self, name) for name in self.__slots__)

    def raise_error(self) -> None:
        error, self.error = self.error, None
        try:
            if isinstance(error, _torch_private.ExceptionWrapper):
                error.reraise()
            raise error
        finally:
            del error  # or its traceback would keep it, this frame and a batch in a cycle


class Status(ctypes.Structure):
    """It lies in shared memory, so it can be read while a worker hangs and after it has died.

    A ticket is a task's number among all that a pool has issued.
    """

    _fields_ = (
        # Written by the worker.
        ("ticket", ctypes.c_int64),
        ("sample", ctypes.c_int64),
        ("since", ctypes.c_double),  # when it began on that sample, or 0 while it is not loading
        # Written by the training process.
        ("needed", ctypes.c_int64),  # the latest ticket that the step has waited for
        ("dropped", ctypes.c_int64),  # nobody wants the batches of the tickets before this one
        ("skipped", ctypes.c_int64),  # and from this one on, those need not be loaded
    )


def describe_sample(task: Task, sample: int) -> str:
    """Names what a `Status.sample` stands for."""
    if sample >= 0:
        return f"sample {task.candidates()[sample]!r}"
    if task.indices is None:
        return "a batch of the stream"
    more = " and more" if len(task.indices) > 16 else ""
    return f"the batch of samples {task.indices[:16]!r}{more}"
