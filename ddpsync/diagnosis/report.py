"""What `Monitor` found: a table, a dict, a plot and a verdict."""

import functools
import os
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ddpsync.diagnosis.data_waits import LoaderOptions, advice_for, split_waits
from ddpsync.diagnosis.timing import (
    STEPS_A_LOOP,
    Matrix,
    critical_path,
    recycling_counts,
    seconds_per_cycle,
    separate_waiting,
)
from ddpsync.errors import DdpsyncError

KINDS = ("data", "compute", "straggler", "other")
# A smaller saving is not worth advice.
_NOTABLE = 0.05
_LARGE = 0.25  # a share outside the model that is worth a remark
_ADVICE = {
    "shared_counts": (
        "Ranks recycle different numbers of times: sharing the count with sync_and_trim would "
        "save {}."
    ),
    "slow_rank": (
        "Rank {rank} is slower than the others: check its device, its samples and what only it "
        "does, to save {}."
    ),
    "balanced_steps": (
        "The slowest rank changes from step to step: evening out the work, as with Loader(cost=), "
        "would save up to {}."
    ),
}


class StepReport:
    """What `Monitor.report` returns. It is the same on every rank, and prints as a table.

    Args:
        rows: Each rank's recorded steps. The report covers those that all ranks have.
        warmup: How many of the first steps to leave out.
        loaders: What is known of each rank's loader.
    """

    def __init__(
        self, rows: dict[int, Matrix], warmup: int, loaders: Sequence[LoaderOptions] = ()
    ) -> None:
        common = functools.reduce(np.intersect1d, [each["number"] for each in rows.values()])
        if len(common) == 0:
            raise DdpsyncError(
                "no step was recorded on all ranks (they have "
                f"{[len(each) for each in rows.values()]}). Loop over monitor.watch(loader) on "
                "every rank before calling report()."
            )
        if common[-1] >= warmup:
            common = common[common >= warmup]
        self.ranks = list(rows)
        self._steps = steps = np.stack(
            [each[np.isin(each["number"], common)] for each in rows.values()]
        )
        self._times = times = separate_waiting(steps)
        self._total: Matrix = np.sum(times, axis=0)
        parts = (times.data, times.compute, times.waiting, times.before + times.after)
        self._parts = dict(zip(KINDS, parts, strict=True))
        self._counts = recycling_counts(steps)
        self._per_cycle = seconds_per_cycle(self._counts, times.compute)
        self._loaders = loaders or [LoaderOptions()] * len(rows)
        self._savings, self._loading = self._replay()

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON. `fractions` sum to 1; `savings` are shares of step time."""
        counts, compute = self._counts, self._times.compute
        return {
            "steps": self._steps.shape[1],
            "step_seconds": float(self._total.mean()),
            "fractions": self._fractions(np.s_[:]),
            "ranks": [
                {"rank": rank, "fractions": self._fractions(row)}
                for row, rank in enumerate(self.ranks)
            ],
            "recycling": {
                "seconds_per_cycle": self._per_cycle,
                "compute_seconds_by_count": {
                    int(count): float(compute[counts == count].mean())
                    for count in np.unique(counts)
                    if count >= 0
                },
                "steps_with_unequal_counts": float((counts != counts[0]).any(axis=0).mean()),
            },
            "savings": dict(self._savings),
            "loading": dict(self._loading),
            "unseen": self.unseen,
            "verdict": self.verdict,
        }

    @property
    def verdict(self) -> str:
        """Each notable cause of lost time with its cure, the largest first."""
        savings, total = self._savings, self._total.sum()
        loader = self._loaders[self._steps["data"].sum(axis=1).argmax()]
        # Several small causes of waiting for data may be notable together.
        least = min(_NOTABLE, max(self._loading.values()))
        advice = [
            (share, advice_for(cause, loader))
            for cause, share in self._loading.items()
            if share >= least and savings["faster_loading"] >= _NOTABLE
        ]
        slowest = self.ranks[self._slowest()]
        advice += [
            (savings[cause], text.format("{:.0%}", rank=slowest))
            for cause, text in _ADVICE.items()
            if savings[cause] >= _NOTABLE
        ]
        sentences = [text.format(share) for share, text in sorted(advice, reverse=True)]
        if not self._times.compute.any():
            sentences.append(
                "The model was never called, as far as its hooks show: give Monitor the module "
                "that the loop trains."
            )
        else:
            if (share := self._times.before.sum() / total) > _LARGE:
                sentences.append(f"{share:.0%} goes to the loop's code before it calls the model.")
            if (share := self._times.after.sum() / total) > _LARGE:
                sentences.append(
                    f"{share:.0%} goes to the optimizer, communication and the loop's code after "
                    "the model."
                )
        compute = self._times.compute.sum() / total
        return " ".join(sentences) or f"Little time is lost: {compute:.0%} of a step is compute."

    @property
    def unseen(self) -> list[str]:
        """What the hooks could not see, and how that time was counted."""
        steps, notes = self._steps, []
        forward, backward = steps["saw_forward"], steps["saw_backward"]
        if count := (backward & ~forward).any(axis=0).sum():
            notes.append(
                f"The forward pass in {count} steps, as it is compiled or bypasses the module's "
                "__call__. Their compute is counted from the arrival of the batch."
            )
        if backward.any() and (count := (~backward).any(axis=0).sum()):
            notes.append(
                f"A backward pass in {count} steps. If they had one, it is counted as other."
            )
        gaps = np.diff(steps["number"][0] % STEPS_A_LOOP) - 1
        if count := gaps[gaps > 0].sum():
            notes.append(f"{count} steps, in which the host was too far ahead of the GPU.")
        if self._savings["faster_loading"] >= _NOTABLE and np.isnan(steps["load"]).all():
            notes.append(
                "How long batches take to load, which only ddpsync.Loader tells. The cause of the "
                "waits for data is judged from their pattern."
            )
        return notes

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a timeline of the last steps for each rank. It needs matplotlib.

        Args:
            path: The image to write. Its suffix chooses the format.
        """
        try:
            from ddpsync.diagnosis.plot import save_timeline
        except ImportError as error:
            raise DdpsyncError(
                f"plot() needs matplotlib ({error}). Run `pip install matplotlib`."
            ) from None
        save_timeline(
            path,
            self.ranks,
            self._counts,
            self._times,
            self._fractions(np.s_[:]),
            self.verdict,
        )

    def __str__(self) -> str:
        summary = self.to_dict()
        lines = [
            f"{summary['steps']} steps on {len(self.ranks)} rank(s), "
            f"{summary['step_seconds'] * 1000:.1f} ms each",
            f"{'rank':>6}" + "".join(f"{kind:>11}" for kind in KINDS),
        ]
        # Of many ranks, those that wait least are the ones that the others wait for.
        shown = sorted(np.argsort(self._parts["straggler"].sum(axis=1))[:16])
        rows = [(self.ranks[row], self._fractions(row)) for row in shown]
        for name, fractions in [*rows, ("all", summary["fractions"])]:
            lines.append(f"{name:>6}" + "".join(f"{fractions[kind]:>11.1%}" for kind in KINDS))
        if self._per_cycle is not None:
            by_count = summary["recycling"]["compute_seconds_by_count"]
            listed = ", ".join(
                f"{count}: {seconds * 1000:.1f}" for count, seconds in by_count.items()
            )
            lines.append(f"Compute by recycling count, in ms: {listed}")
        lines += [self.verdict, *(f"Not seen: {note}" for note in self.unseen)]
        return "\n".join(textwrap.fill(line, 100) for line in lines)

    def _fractions(self, rows: Any) -> dict[str, float]:
        seconds = {kind: float(part[rows].sum()) for kind, part in self._parts.items()}
        return {kind: part / sum(seconds.values()) for kind, part in seconds.items()}

    def _work(self) -> Matrix:
        """What each rank does itself. Its logging after one step delays the others in the next."""
        times = self._times
        return np.asarray(
            times.data + times.before + times.compute + np.roll(times.after, 1, axis=1)
        )

    def _slowest(self) -> int:
        return int((self._work() - self._steps["data"]).sum(axis=1).argmax())

    def _replay(self) -> tuple[dict[str, float], dict[str, float]]:
        """Removes one cause after another from the measured steps, and times what is left.

        Returns the savings, and that of faster loading by cause.
        """
        steps = self._steps
        syncs = steps["syncs"].all(axis=0) | ~steps["saw_backward"].any()
        work = self._work()
        without = {"faster_loading": work - steps["data"]}
        surplus = self._counts - self._counts.mean(axis=0)
        evened = without["shared_counts"] = (
            without["faster_loading"] - (self._per_cycle or 0) * surplus
        )
        lag = evened.mean(axis=1, keepdims=True)
        is_slowest = np.arange(len(lag))[:, None] == self._slowest()
        usual = np.median(lag[~is_slowest]) if len(lag) > 1 else lag
        evened = without["slow_rank"] = evened - is_slowest * np.maximum(lag - usual, 0)
        without["balanced_steps"] = evened.mean(axis=0, keepdims=True)
        paths = [critical_path(each, syncs) for each in (work, *without.values())]
        measured = self._total.sum(axis=1).mean()
        savings = {
            name: max(float((before - after) / measured), 0.0)
            for name, before, after in zip(without, paths, paths[1:], strict=False)
        }
        seconds = split_waits(
            steps, self._loaders, lambda waits: critical_path(work - steps["data"] + waits, syncs)
        )
        return savings, {cause: float(each / measured) for cause, each in seconds.items()}
