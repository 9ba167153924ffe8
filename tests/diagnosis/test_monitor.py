"""Times are made up here, so the sums are exact. benchmarks/monitor.py injects real delays."""

import contextlib
import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ddpsync import Loader, Monitor, StepReport, broadcast
from ddpsync.diagnosis import clocks
from ddpsync.diagnosis.timing import STEP, Phase
from tests.gpus import occupy_the_stream
from tests.helpers import (
    COUNT,
    counting_collectives,
    is_unanimous,
    refused,
)


def simulated(data=0.0, compute=1.0, after=0.0, counts=0, every=1):
    """Two ranks that meet in DDP's all-reduce on every `every`-th of 40 steps."""
    data, compute, after, counts = (
        np.broadcast_to(each, (2, 40)) for each in (data, compute, after, counts)
    )
    now, rows = np.zeros(2), [[], []]
    for step in range(40):
        syncs = (step + 1) % every == 0
        ready = now + data[:, step] + compute[:, step]
        waits = syncs * (ready.max() - ready)
        now = ready + waits + after[:, step]
        for rank in range(2):
            rows[rank].append(
                (
                    step,
                    counts[rank, step],
                    syncs,
                    data[rank, step],
                    0,
                    compute[rank, step],
                    0,
                    0,
                    waits[rank],
                    after[rank, step],
                )
            )
    return StepReport({rank: np.array(each, STEP) for rank, each in enumerate(rows)}, warmup=0)


ROTATING = (np.arange(40) + np.array([[0], [1]])) % 2


@pytest.mark.parametrize(
    "delays, fractions, cause, saving, words",
    [
        ({"data": 3.0}, [0.75, 0.25, 0, 0], "faster_loading", 0.75, "more workers"),
        ({"compute": [[1], [2]]}, [0, 0.75, 0.25, 0], "slow_rank", 0.5, "Rank 1 is slower"),
        ({"after": [[1], [0]]}, [0, 0.5, 0.25, 0.25], "slow_rank", 0.5, "Rank 0 is slower"),
        (
            {"compute": 1 + ROTATING},
            [0, 0.75, 0.25, 0],
            "balanced_steps",
            0.25,
            "changes from step to step",
        ),
        (
            {"compute": 1 + 2 * ROTATING, "counts": 2 * ROTATING},
            [0, 2 / 3, 1 / 3, 0],
            "shared_counts",
            1 / 3,
            "sync_and_trim",
        ),
        (
            {"compute": 1 + ROTATING, "counts": ROTATING, "every": 2},
            [0, 1, 0, 0],
            "shared_counts",
            0,
            "Little time is lost",
        ),
    ],
)
def test_each_cause_is_recovered(delays, fractions, cause, saving, words):
    report = simulated(**delays)
    summary = json.loads(json.dumps(report.to_dict()))
    assert list(summary["fractions"].values()) == pytest.approx(fractions, abs=0.01)
    assert summary["savings"] == pytest.approx(
        dict.fromkeys(summary["savings"], 0) | {cause: saving}, abs=0.01
    )
    assert words in report.verdict and "straggler" in str(report)


@pytest.mark.parametrize(
    "work, wait", [("forward", "after"), ("forward", "between"), ("data", "before")]
)
def test_waiting_in_the_loops_own_collective(work, wait):
    rows = {rank: np.zeros(1, STEP) for rank in range(2)}
    for rank, row in rows.items():
        row[work], row[wait] = 1 + rank, 1 - rank
    assert StepReport(rows, warmup=1).to_dict()["fractions"]["straggler"] == 0.25


def test_our_collectives_are_timed_and_evaluation_does_not_shift_the_steps(process):
    model = torch.nn.Linear(1, 1)
    monitor = Monitor(model, warmup=0)
    for _ in range(2):
        for _ in monitor.watch(range(process.rank)):
            model(torch.ones(1))
        for _ in monitor.watch(range(3)):
            broadcast(None)
            assert monitor._step.phases[-3:] == [Phase.BEFORE, Phase.SYNC, Phase.BEFORE]
            model(torch.ones(1)).backward()
    assert [row[0] for row in monitor._rows] == list(range(6))


class Time:
    now = 0.0

    def advance(self, seconds):
        self.now += seconds


def test_phases_with_no_grad_cycles(monkeypatch):
    time = Time()
    monkeypatch.setattr(clocks.HostClock, "stamp", staticmethod(lambda: time.now))

    def batches():
        for count in (3, 0, 1, 2):
            time.advance(2)
            yield count

    model = torch.nn.Linear(1, 1)
    model.register_forward_hook(lambda *_: time.advance(1))
    model.weight.register_hook(lambda _: time.advance(3))
    monitor = Monitor(model)
    for count in monitor.watch(batches()):
        with torch.no_grad():
            for _ in range(count):
                model(torch.ones(1))
        model(torch.ones(1)).backward()
        time.advance(3)
    summary = monitor.report().to_dict()
    assert summary["fractions"] == pytest.approx(
        {"data": 0.2, "compute": 0.5, "straggler": 0, "other": 0.3}
    )
    assert summary["recycling"]["compute_seconds_by_count"] == {0: 4, 1: 5, 2: 6}
    assert summary["recycling"]["seconds_per_cycle"] == pytest.approx(1)


@pytest.mark.needs_cuda
def test_events_make_nobody_wait():
    model, inputs = torch.nn.Identity(), torch.ones(1, device="cuda")
    model.weight = torch.nn.Parameter(inputs)
    monitor, busy = Monitor(model), occupy_the_stream()
    for _ in monitor.watch(range(6)):
        model(inputs)
    assert not busy.query()
    assert monitor.report().to_dict()["step_seconds"] >= 0 and busy.query()


@pytest.mark.needs_cuda
def test_a_stamp_on_the_gpu_follows_the_queued_kernels():
    clock = clocks.GpuClock(torch.device("cuda", 0))
    first, _, second = clock.stamp(), occupy_the_stream(0.5), clock.stamp()
    assert not clock.is_ready(second)
    start, end = clock.read([first, second])
    assert clock.is_ready(second) and start == 0 < end


def test_under_ddp_it_communicates_only_in_the_report(process):
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(process.device))
    batches = [{COUNT: torch.full((1, 3), 2, device=process.device)}] * 6

    def train(loader):
        with counting_collectives() as collectives:
            for step, _ in enumerate(loader):
                with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
                    model(torch.ones(1, device=process.device)).backward()
            return collectives()

    train(batches)
    monitor = Monitor(model)
    assert train(monitor.watch(batches)) == train(batches)
    summary = monitor.report().to_dict()
    assert is_unanimous(summary) and sum(summary["fractions"].values()) == pytest.approx(1)
    assert summary["steps"] == 5 and list(summary["recycling"]["compute_seconds_by_count"]) == [2]


def test_ddps_wait_for_its_all_reduce_lies_in_the_sync_phase(process):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(process.device))
    monitor, gradients = Monitor(model), []
    for _ in monitor.watch([0]):
        loss = model(torch.full((1,), 2.0 * process.rank, device=process.device))
        monitor._mark = lambda phase: gradients.append(
            (phase, None if model.module.weight.grad is None else model.module.weight.grad.item())
        )
        loss.backward()
        del monitor._mark
    assert gradients == [(Phase.BACKWARD, None), (Phase.SYNC, process.rank * 2), (Phase.AFTER, 1)]


def test_memory_is_bounded_and_the_model_is_left_alone():
    model = torch.nn.Linear(1, 1)
    monitor = Monitor(model, history=10)
    for step in monitor.watch(range(1000)):
        if step == 500:
            twin = copy.deepcopy(pickle.loads(pickle.dumps(model)))
            twin(torch.ones(1))
            break
    report = monitor.report()
    assert report.to_dict()["steps"] == 10 and "never called" in report.verdict
    assert not model._forward_hooks and not model._forward_pre_hooks


def test_a_watched_loader_keeps_its_length_and_state():
    watched = Monitor(torch.nn.Identity()).watch(Loader(range(4)))
    watched.sampler.set_epoch(2)
    assert len(watched) == len(list(watched)) == 4 and watched.state_dict()["epoch"] == 2


def test_the_plot(tmp_path):
    from matplotlib.image import imread

    simulated(data=0.5, compute=1 + ROTATING, counts=ROTATING).plot(tmp_path / "steps.png")
    colours = {
        bytes(pixel)
        for pixel in (255 * imread(tmp_path / "steps.png")[::9, ::3, :3].reshape(-1, 3))
        .round()
        .astype("u1")
    }
    assert {bytes.fromhex(colour) for colour in ("E69F00", "0072B2", "D55E00")} <= colours


def test_a_report_without_steps():
    with refused("no step was recorded"):
        Monitor(torch.nn.Identity()).report()
