"""From one rank's marks to a step's times, and from all ranks' times to who waited for whom."""

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[Any]  # [rank, step]


class Phase(enum.IntEnum):
    DATA = 0  # waiting for the batch
    BEFORE = 1  # the loop's own code, before the model
    FORWARD = 2
    BETWEEN = 3  # after a forward: the loss and further cycles if more follows, or else AFTER
    BACKWARD = 4
    SYNC = 5  # inside DDP's collectives or ours
    AFTER = 6  # the optimizer and logging


TIMES = tuple(phase.name.lower() for phase in Phase)
STEP = np.dtype(
    [("number", "i8"), ("count", "i8"), ("syncs", "?"), *((name, "f8") for name in TIMES)]
)


def split_step(phases: list[Phase], seconds: list[float]) -> list[float]:
    """The time spent in each phase. The last mark ends the step."""
    times, undecided = [0.0] * len(TIMES), 0.0
    for phase, begin, end in zip(phases, seconds, seconds[1:], strict=False):
        if phase is Phase.BETWEEN:
            undecided += end - begin
            continue
        times[phase] += end - begin
        if phase is Phase.FORWARD or phase is Phase.BACKWARD:
            times[Phase.BETWEEN] += undecided
            undecided = 0.0
    times[Phase.AFTER] += undecided
    return times


class Times(NamedTuple):
    """Seconds by rank and step, which add up to the step."""

    data: Matrix
    before: Matrix
    compute: Matrix
    waiting: Matrix
    after: Matrix  # with the communication itself


def separate_waiting(steps: Matrix) -> Times:
    """Finds the time that each rank spent waiting for the slowest one.

    The ranks leave a collective together, so whatever a rank spends there beyond the least that
    any does is waiting. That needs no common clock, and follows a straggler from rank to rank.
    A loop may have collectives of its own, too. Extra time in its code is waiting only as far as
    another rank was still at work by then; otherwise it is this rank's own logging or saving.
    """
    waiting = _beyond_least(steps["sync"])
    worked, own = np.zeros(steps.shape), {}
    for name in TIMES:
        own[name] = steps[name].min(axis=0) if name == "sync" else steps[name]
        if name in ("before", "between", "after"):
            lead = np.maximum(worked.max(axis=0) - worked - waiting, 0)
            hidden = np.minimum(_beyond_least(steps[name]), lead)
            own[name], waiting = steps[name] - hidden, waiting + hidden
        worked = worked + own[name]
    compute = own["forward"] + own["between"] + own["backward"]
    return Times(own["data"], own["before"], compute, waiting, own["sync"] + own["after"])


def _beyond_least(seconds: Matrix) -> Matrix:
    return np.asarray(seconds - seconds.min(axis=0))


def seconds_per_cycle(counts: Matrix, compute: Matrix) -> float | None:
    """The slope of compute time over the recycling count, within each rank."""
    counts = counts - counts.mean(axis=1, keepdims=True)
    if not counts.any():
        return None
    return max(float((counts * compute).sum() / (counts**2).sum()), 0.0)


def critical_path(work: Matrix, syncs: Any) -> float:
    """The time that `work` takes when the ranks meet after each step that syncs gradients."""
    starts = np.flatnonzero(np.concatenate([[True], syncs[:-1]]))
    return float(np.add.reduceat(work, starts, axis=1).max(axis=0).sum())
