"""From one rank's marks to a step's times, and from all ranks' times to who waited for whom."""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[Any]  # [rank, step]


class Phase(enum.IntEnum):
    DATA = 0  # waiting for the batch
    BEFORE = 1  # the loop's own code, before the model
    COMPUTE = 2
    SYNC = 3  # inside DDP's collectives
    AFTER = 4  # the optimizer, logging, and any collectives of the loop's own
    BETWEEN = 5  # after a forward: the loss and further cycles if more follows, or else AFTER


TIMES = ("data", "before", "compute", "sync", "after")
STEP = np.dtype(
    [("number", "i8"), ("count", "i8"), ("syncs", "?"), *((name, "f8") for name in TIMES)]
)


def split_step(phases: list[Phase], seconds: list[float]) -> list[float]:
    """The time spent in each of TIMES. The last mark ends the step."""
    times = [0.0] * len(Phase)
    for phase, begin, end in zip(phases, seconds, seconds[1:], strict=False):
        times[phase] += end - begin
    between = times.pop()
    trailing = seconds[-1] - seconds[-2] if phases[-2] is Phase.BETWEEN else 0.0
    times[Phase.COMPUTE] += between - trailing
    times[Phase.AFTER] += trailing
    return times


def waiting_for_others(steps: Matrix) -> Matrix:
    """The time that each rank spent waiting for the slowest one, in each step.

    The ranks leave a collective together, so whatever a rank spends there beyond the least that
    any does is waiting. That needs no common clock, and follows a straggler from rank to rank.
    """
    in_ddp = steps["sync"] - steps["sync"].min(axis=0)
    # A loop may have collectives of its own. Time after the model is waiting only as far as another
    # rank was still at work; otherwise it is this rank's own logging or saving.
    busy = steps["data"] + steps["before"] + steps["compute"]
    unexplained = np.maximum(busy.max(axis=0) - busy - in_ddp, 0)
    return np.asarray(in_ddp + np.minimum(steps["after"] - steps["after"].min(axis=0), unexplained))


def seconds_per_cycle(steps: Matrix) -> float | None:
    """The slope of compute time over the recycling count, within each rank."""
    counts = steps["count"] - steps["count"].mean(axis=1, keepdims=True)
    if not counts.any():
        return None
    return max(float((counts * steps["compute"]).sum() / (counts**2).sum()), 0.0)


def critical_path(work: Matrix, syncs: Any) -> float:
    """The time that `work` takes when the ranks meet after each step that syncs gradients."""
    starts = np.flatnonzero(np.concatenate([[True], syncs[:-1]]))
    return float(np.add.reduceat(work, starts, axis=1).max(axis=0).sum())
