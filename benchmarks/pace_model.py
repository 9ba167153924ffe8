"""A model of the pace benchmark for large jobs. The loader's own `Depth` decides how far to look.

Time is simulated, ranks move in lockstep, and memory never runs out.
"""

import collections

from benchmarks.load_times import STEP, WORKERS, load_times, lognormal
from benchmarks.tools import table
from ddpsync.data.depth import Depth

TICK = 0.1


class Rank:
    def __init__(self, loads, prefetch_factor):
        self.loads, self.depth = loads, Depth(WORKERS, prefetch_factor)
        self.jobs = collections.deque()  # when each was issued and will be ready
        self.free_at, self.past_idle = [0.0] * WORKERS, 0.0
        self.issued = self.end = self.handed_over = 0
        self.returned_at = 0.0

    def start(self, now, end):
        self.end, self.handed_over = end, 0
        self.issue(now)

    def issue(self, now):
        while len(self.jobs) < self.depth.batches and self.issued < self.end:
            worker, load = self.issued % WORKERS, self.loads[self.issued]
            self.past_idle += max(now - self.free_at[worker], 0)
            self.free_at[worker] = max(now, self.free_at[worker]) + load
            self.jobs.append((now, self.free_at[worker], load))
            self.issued += 1

    def idle(self, now):
        free_at = self.free_at if self.issued < self.end else []
        return self.past_idle + sum(max(now - at, 0) for at in free_at)

    def next(self, called):
        depth, now, (issued, ready, load) = self.depth, called, self.jobs[0]
        depth.steps.append(called - self.returned_at)
        is_warm = self.handed_over >= WORKERS
        while (now := now + TICK) < ready:
            if is_warm:
                depth.waiting(now, self.idle(now), called, issued)
            self.issue(now)
        now = self.returned_at = max(called, ready)
        depth.loads.append(load)
        self.jobs.popleft()
        if is_warm:
            depth.received(now, self.idle(now), called, issued, ready, load)
        else:
            depth.watch_from(now, self.idle(now))
        self.handed_over += 1
        self.issue(now)
        return now


def simulate(size, steps, epochs, across=False, factor=None, kind=lognormal, busy=0.6, seed=0):
    """The share of the pace with no loading after two epochs, and the largest depth."""
    total = steps * epochs + 1024
    loads = load_times(kind, size * total, seed, busy).reshape(total, size).T.tolist()
    ranks, now = [Rank(each, factor) for each in loads], 0.0
    for epoch in range(epochs):
        deepest = max(rank.depth.batches for rank in ranks)
        for rank in ranks:
            rank.depth.raise_to(deepest)
            if epoch == 0 or not across:
                rank.start(now, total if across else (epoch + 1) * steps)
        if epoch == 2:
            began = now
        for _ in range(steps):
            now = max(rank.next(now) for rank in ranks) + STEP
    return STEP * steps * (epochs - 2) / (now - began), deepest


def row(size, steps, epochs, across):
    pace, depth = simulate(size, steps, epochs, across)
    return {
        "ranks": size,
        "epochs": f"{steps:,} steps" + (", `prefetch_next_epoch`" if across else ""),
        "ddpsync": f"{pace:.2f}",
        "its depth": depth,
        "2 a worker": f"{simulate(size, steps, epochs, factor=2)[0]:.2f}",
        "16 a worker": f"{simulate(size, steps, epochs, factor=16)[0]:.2f}",
    }


def main():
    settings = [(80, 12, True), (2000, 3, False)]
    rows = (row(size, *each) for each in settings for size in (8, 128, 1024))
    table("A model of the pace under slow samples", rows)
