"""Simulates workers and ranks, and checks that the verdict names the argument that does help."""

import numpy as np
import pytest

from ddpsync import StepReport
from ddpsync.diagnosis.data_waits import LoaderOptions
from ddpsync.diagnosis.timing import STEPS_A_LOOP
from tests.diagnosis.test_monitor import blank_steps

RANKS, STEPS = 4, 1200
CURES = {
    "num_workers": {"workers": 32},
    "prefetch_bytes": {"depth": 200},
    "prefetch_next_epoch=True": {"looks_across": True},
    "collate_fn": {"receiving": 0.0},
}


def run(loads, workers=4, depth=2, epoch=STEPS, looks_across=False, receiving=0.0, is_ours=True):
    """A step computes for 1 s. Workers take turns, and each is up to `depth` batches ahead."""
    rows, now, start = blank_steps(RANKS, STEPS), 0.0, 0
    rows["number"] = np.arange(STEPS) // epoch * STEPS_A_LOOP + np.arange(STEPS) % epoch
    rows["forward"], rows["load"] = 1, loads if is_ours else np.nan
    free, taken = np.zeros((RANKS, max(workers, 1))), np.zeros((RANKS, STEPS))
    for at, step in enumerate(rows.T):
        if not workers or (at % epoch == 0 and not looks_across):
            free[:], start = now, at
        worker, earlier = at % max(workers, 1), at - depth * workers
        asked = taken[:, earlier] if earlier >= start else 0
        free[:, worker] = np.maximum(free[:, worker], asked) + loads[:, at]
        taken[:, at] = np.maximum(free[:, worker], now) + receiving
        step["data"], step["sync"] = taken[:, at] - now, taken[:, at].max() - taken[:, at]
        now = taken[:, at].max() + 1
    options = LoaderOptions(workers, is_ours, is_ours and depth == 2, looks_across)
    return StepReport(dict(enumerate(rows)), 1, [options] * RANKS)


def even(seconds, rng):
    return seconds * rng.uniform(0.9, 1.1, (RANKS, STEPS))


def lognormal(seconds, rng):
    loads = np.exp(1.2 * np.minimum(rng.normal(size=(RANKS, STEPS)), 3.3))
    return seconds * loads / loads.mean()


def rarely_slow(seconds, rng):
    return np.where(rng.random((RANKS, STEPS)) < 0.01, 40 * seconds, seconds)


WORKERS, DEPTH, ACROSS, COLLATE = CURES
SETUPS = {
    "fast loading": (even, 0.5, {}, []),
    "busy workers that keep up": (even, 3.6, {}, []),
    "slow samples, far ahead": (lognormal, 2, {"depth": 200}, []),
    "short epochs of quick samples": (even, 0.5, {"epoch": 20}, []),
    "no workers": (even, 0.5, {"workers": 0, "epoch": 20}, [WORKERS]),
    "no workers and slow samples": (lognormal, 0.5, {"workers": 0}, [WORKERS]),
    "one worker": (even, 2, {"workers": 1}, [WORKERS]),
    "too few workers": (even, 8, {}, [WORKERS]),
    "barely too few": (even, 4.6, {}, [WORKERS]),
    "slow samples": (lognormal, 2, {}, [DEPTH]),
    "slow samples on many workers": (lognormal, 4.8, {"workers": 8}, [DEPTH]),
    "rare slow samples": (rarely_slow, 1, {}, [DEPTH]),
    "short epochs": (even, 3, {"epoch": 12}, [ACROSS]),
    "epochs of one turn": (even, 3, {"epoch": 4}, [ACROSS]),
    "too few workers and short epochs": (even, 8, {"epoch": 12}, [WORKERS, ACROSS]),
    "slow samples and short epochs": (lognormal, 2, {"epoch": 40}, [DEPTH, ACROSS]),
}


def cures_named(report):
    return [cure for cure in CURES if cure in report.verdict]


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("name", SETUPS)
def test_the_verdict_names_the_cure(name, is_ours):
    kind, seconds, options, cures = SETUPS[name]
    loads = kind(seconds, np.random.default_rng(0))
    report = run(loads, **options, is_ours=is_ours)
    assert cures_named(report) == cures, report
    assert ("switching to ddpsync.Loader" in report.verdict) == (
        not is_ours and cures not in ([], [WORKERS])
    )
    summary = report.to_dict()
    assert sum(summary["loading"].values()) == pytest.approx(summary["savings"]["faster_loading"])

    for cure in cures:
        options = options | CURES[cure]
    assert run(loads, **options).to_dict()["step_seconds"] < 1.06


def test_a_data_loaders_time_to_receive_is_not_blamed_on_its_workers():
    loads = rarely_slow(1, np.random.default_rng(0))
    assert cures_named(run(loads, receiving=0.2, is_ours=False)) == [DEPTH]


def test_what_only_a_loader_of_ours_can_tell():
    rng = np.random.default_rng(0)
    assert cures_named(run(even(0.5, rng), receiving=0.3)) == [COLLATE]
    assert cures_named(run(lognormal(6, rng))) == [WORKERS, DEPTH]
    assert "removing prefetch_factor" in run(lognormal(2, rng)).verdict
    assert "raising prefetch_bytes" in run(lognormal(2, rng), depth=3).verdict
