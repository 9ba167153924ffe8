"""Seeded load times of slow samples, shared by the pace benchmark and its model."""

import numpy as np

WORKERS, STEP = 8, 0.05


def lognormal(random, count, sigma=1.2):
    return np.exp(sigma * np.minimum(random.standard_normal(count), 3.3))


def pareto(random, count):
    return np.minimum(1 + random.pareto(1.5, count), 60)


def two_kinds(random, count):
    """One sample in fifty takes thirty times as long."""
    return np.where(random.random(count) < 0.02, 30.0, 1.0)


def bursts(random, count):
    """Runs of 100 neighbouring samples take six times as long, as on a busy file server."""
    return np.repeat(np.where(random.random(count // 100 + 1) < 0.08, 6.0, 1.0), 100)[:count]


def load_times(kind, count, seed, busy=0.6, batch_size=1):
    """Seconds for each sample, which on average keep the workers this busy."""
    times = kind(np.random.default_rng(seed), count)
    return times * (busy * WORKERS * STEP / batch_size / times.mean())
