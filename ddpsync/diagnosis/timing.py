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
    BACKWARD = 4  # from the first gradient that a hook sees
    SYNC = 5  # inside DDP's collectives or ours
    AFTER = 6  # the optimizer and logging
    PAUSED = 7  # while a watched loop runs inside this step; it is left out


TIMES = tuple(phase.name.lower() for phase in Phase if phase is not Phase.PAUSED)
STEPS_A_LOOP = 2**32  # a step's number is its loop's times this, plus its place in the loop
STEP = np.dtype(
    [
        ("number", "i8"),
        ("count", "i8"),  # -1 if there is none
        *((name, "?") for name in ("is_inferred", "syncs", "saw_forward", "saw_backward")),
        *((name, "f8") for name in ("load", *TIMES)),
    ]
)


def split_step(phases: list[Phase], seconds: list[float]) -> list[float]:
    """The time spent in each phase. The last mark ends the step."""
    times = [0.0] * len(Phase)
    upcoming = None  # the next pass of the model
    for at in reversed(range(len(phases) - 1)):
        phase = phases[at]
        if phase is Phase.FORWARD or phase is Phase.BACKWARD:
            upcoming = phase
        elif phase is Phase.BETWEEN and upcoming is None:
            phase = Phase.AFTER
        elif phase in (Phase.BEFORE, Phase.AFTER) and upcoming is Phase.BACKWARD:
            phase = Phase.BETWEEN  # it holds a forward that no hook saw, or part of the backward
        times[phase] += seconds[at + 1] - seconds[at]
    return times[: len(TIMES)]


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


def recycling_counts(steps: Matrix) -> Matrix:
    """Forward calls that only some ranks ever make are no recycling, but validation or the like."""
    counts = np.where((steps["count"] < 0).any(axis=0), -1, steps["count"])
    least = counts.min(axis=0)
    is_shared = steps["is_inferred"].any() and not (counts > least).any(axis=1).all()
    return np.broadcast_to(least, counts.shape) if is_shared else counts


def seconds_per_cycle(counts: Matrix, compute: Matrix) -> float | None:
    """The slope of compute time over the recycling count, within each rank."""
    counts, compute = counts[:, counts[0] >= 0], compute[:, counts[0] >= 0]
    if not (counts != counts[:, :1]).any():
        return None
    counts = counts - counts.mean(axis=1, keepdims=True)
    return max(float((counts * compute).sum() / (counts**2).sum()), 0.0)


def critical_path(work: Matrix, syncs: Any) -> float:
    """The time that `work` takes when the ranks meet after each step that syncs gradients."""
    starts = np.flatnonzero(np.concatenate([[True], syncs[:-1]]))
    return float(np.add.reduceat(work, starts, axis=1).max(axis=0).sum())
