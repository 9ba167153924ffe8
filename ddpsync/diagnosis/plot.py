"""Draws a timeline of the last steps, one row a rank."""

import os
import textwrap

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ddpsync.diagnosis.timing import Matrix, Times

_COLOURS = {"data": "#E69F00", "compute": "#0072B2", "straggler": "#D55E00", "other": "#BBBBBB"}
_MOST_STEPS = 12
_MOST_RANKS = 32


def save_timeline(
    path: str | os.PathLike[str],
    ranks: list[int],
    counts: Matrix,
    times: Times,
    fractions: dict[str, float],
    verdict: str,
) -> None:
    rows = np.sort(np.argsort(times.waiting.sum(axis=1))[:_MOST_RANKS])
    kinds = ["data", "other", "compute", "straggler", "other"]
    counts, widths = counts[rows, -_MOST_STEPS:], 1000 * np.stack(times, -1)[rows, -_MOST_STEPS:]
    starts = widths.reshape(len(rows), -1).cumsum(axis=1).reshape(widths.shape) - widths
    shows_counts = counts.max() > 0

    figure = Figure(figsize=(10, 1.9 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row in range(len(rows)):
        for part, kind in enumerate(kinds):
            spans = list(zip(starts[row, :, part], widths[row, :, part], strict=True))
            axes.broken_barh(spans, (row - 0.4, 0.8), facecolor=_COLOURS[kind])
        middles = starts[row, :, 2] + widths[row, :, 2] / 2
        for middle, count in zip(middles, counts[row] if shows_counts else (), strict=False):
            axes.text(middle, row, str(count), color="white", ha="center", va="center", size=8)
    axes.set_yticks(range(len(rows)), [f"rank {ranks[row]}" for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    note = "; numbers are recycling counts" if shows_counts else ""
    axes.set_xlabel(f"milliseconds over the last {counts.shape[1]} steps{note}")
    axes.set_title(textwrap.fill(verdict, 120), loc="left", size=10)
    legend = [
        Patch(color=colour, label=f"{kind} {fractions[kind]:.0%}")
        for kind, colour in _COLOURS.items()
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(os.fspath(path), dpi=120)
