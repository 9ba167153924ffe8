"""Why the steps waited for their batches, and which argument cures it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from ddpsync.diagnosis.timing import STEPS_A_LOOP, Matrix

CAUSES = ("cold_start", "too_few_workers", "slow_samples", "receiving")


class LoaderOptions(NamedTuple):
    workers: int | None = None  # None if the loader is of an unknown kind
    is_ours: bool = False
    has_fixed_depth: bool = False
    prefetches_next_epoch: bool = False

    @staticmethod
    def of(loader: Any) -> "LoaderOptions":
        if hasattr(loader, "latest_batches"):
            is_fixed = loader.prefetch_factor is not None
            return LoaderOptions(loader.num_workers, True, is_fixed, loader.prefetch_next_epoch)
        return LoaderOptions(loader.num_workers if isinstance(loader, DataLoader) else None)


def split_waits(
    steps: Matrix, loaders: Sequence[LoaderOptions], duration: Callable[[Matrix], float]
) -> dict[str, float]:
    """The seconds that each cause costs. `duration` gives the run's with other waits for data."""
    waits = steps["data"]
    pace = duration(np.zeros_like(waits)) / waits.shape[1]
    warm = np.stack([_warm(*each, pace) for each in zip(steps, loaders, strict=True)])
    seconds = dict.fromkeys(CAUSES, 0.0)
    seconds["cold_start"] = max(duration(waits) - duration(warm), 0.0)
    lost = min(duration(warm), duration(waits)) - pace * waits.shape[1]

    # The ranks go at the pace of the one whose workers are the slowest. That loss is the workers',
    # however far they look ahead.
    lags = [_lag(*each, pace) for each in zip(steps, loaders, strict=True)]
    seconds["too_few_workers"] = few = min(max(lags) * waits.shape[1], max(lost, 0.0))
    row = warm.sum(axis=1).argmax()
    seconds[_other_cause(warm[row], steps[row]["load"], loaders[row], pace)] += max(lost - few, 0.0)
    return seconds


def _is_cold(steps: Matrix, loader: LoaderOptions) -> Matrix:
    """The steps that take each worker's first batch. A `Loader` also stops them in its last."""
    places = steps["number"] % STEPS_A_LOOP
    if loader.workers is None or loader.prefetches_next_epoch:
        return np.asarray(places == 0)
    is_last = np.diff(places, append=0) <= 0
    return np.asarray((places < loader.workers) | (is_last & loader.is_ours & (loader.workers > 0)))


def _warm(steps: Matrix, loader: LoaderOptions, pace: float) -> Matrix:
    """One rank's waits if an epoch's first steps had waited no longer than the others."""
    waits, is_cold = steps["data"], _is_cold(steps, loader)
    if not waits[is_cold].any():
        return np.asarray(waits)
    usual = _lag(steps, loader, pace) if is_cold.all() else waits[~is_cold].mean()
    return np.where(is_cold, waits * min(usual / waits[is_cold].mean(), 1), waits)


def _lag(steps: Matrix, loader: LoaderOptions, pace: float) -> float:
    """The seconds a step by which one rank's workers fall behind."""
    if loader.workers == 0:
        return float(steps["data"].mean())
    workers = loader.workers or 1
    if loader.is_ours:
        return max(float(steps["load"].mean()) / workers - pace, 0.0)
    # Too few workers make a step wait in each of their turns, and slow samples only in some.
    waits = steps["data"][~_is_cold(steps, loader)]
    if len(waits) < workers:
        return 0.0
    if workers > 1 and _comes_in_bursts(waits, workers):
        # After a long wait the next batches are ready, so the least waits are for receiving them.
        waits = np.maximum(waits - np.quantile(waits, 0.25), 0)
    turns = waits[: len(waits) // workers * workers].reshape(-1, workers)
    return float(np.median(turns.mean(axis=1)))


def _other_cause(waits: Matrix, loads: Matrix, loader: LoaderOptions, pace: float) -> str:
    if not loader.workers:
        return "too_few_workers"
    if not loader.is_ours:
        return "slow_samples" if _comes_in_bursts(waits, loader.workers) else "too_few_workers"
    if waits[loads > 2 * np.median(loads)].sum() > waits.sum() / 2:
        return "slow_samples"
    return "too_few_workers" if loads.mean() / loader.workers > pace / 2 else "receiving"


def _comes_in_bursts(waits: Matrix, workers: int) -> bool:
    turns = np.add.reduceat(waits, np.arange(0, len(waits), workers))
    return bool(turns[turns > 3 * np.median(turns)].sum() > waits.sum() / 4)


def advice_for(cause: str, loader: LoaderOptions) -> str:
    """It has a place for the share of step time that would be saved."""
    if loader.workers is None and cause != "cold_start":
        return "Loading holds the steps up: more workers, or a cache, would save {:.0%}."
    if cause == "too_few_workers":
        return (
            f"With num_workers={loader.workers}, loading cannot keep up: more workers, or a cache, "
            "would save {:.0%}."
        )
    if cause == "receiving":
        return (
            "The workers keep up, but taking over their batches costs {:.0%}: have collate_fn "
            "return a few tensors in place of many Python objects."
        )
    if cause == "slow_samples":
        if not loader.is_ours:
            cure = "switching to ddpsync.Loader, which looks ahead as far as prefetch_bytes allows,"
        elif loader.has_fixed_depth:
            cure = (
                "removing prefetch_factor, so that it looks ahead as far as prefetch_bytes allows,"
            )
        else:
            cure = "raising prefetch_bytes"
        return f"Slow samples hold the steps up while workers idle: {cure} would save {{:.0%}}."
    if loader.prefetches_next_epoch:
        return (
            "Each epoch starts by waiting for data, which costs {:.0%}, although the loader looks "
            "across its end. Keep the same loader and run its epochs in order and to their end."
        )
    cure = "passing" if loader.is_ours else "switching to ddpsync.Loader with"
    return f"Each epoch has a cold start: {cure} prefetch_next_epoch=True would save {{:.0%}}."
