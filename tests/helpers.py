"""References in plain torch, small datasets, and ways to start jobs."""

import contextlib
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ddpsync
from tests.world import TIMEOUT, free_port

ROOT = Path(__file__).parent.parent
COUNT = "no_recycling_iters"
SPEC = ddpsync.Spec({COUNT: ddpsync.Uniform(0, 3)})
STEP_SPEC = ddpsync.Spec({"step": lambda rng, step: step})


def refused(pattern):
    return pytest.raises(ddpsync.DdpsyncError, match=pattern)


def everyone(value):
    """Each rank's value."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def is_unanimous(value):
    return all(other == value for other in everyone(value))


def joined(lists):
    return [item for items in lists for item in items]


@contextlib.contextmanager
def counting_collectives():
    """Yields a function that gives the number of collectives since entering."""
    group = dist.group.WORLD
    first = group._get_sequence_number_for_group()
    yield lambda: group._get_sequence_number_for_group() - first


def generator_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def as_bytes(tensor):
    return (
        tensor.detach()
        .cpu()
        .resolve_conj()
        .flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
    )


def assert_same(actual, expected):
    """Types, order, shapes, dtypes and bits."""
    assert type(actual) is type(expected), (type(actual), type(expected))
    if isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert expected.numel() == 0 or torch.equal(as_bytes(actual), as_bytes(expected))
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == expected, (actual, expected)


def openfold_batch(cycles=4, size=2, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)

    def leaf(*shape):
        return torch.rand(size, *shape, generator=generator).to(device)

    return {
        "aatype": (20 * leaf(7, cycles)).long(),
        "msa_feat": leaf(3, 7, 5, cycles),
        "use_clamped_fape": leaf(cycles),
        "gt_features": {"frames": leaf(7, 4, 4), "positions": leaf(7, 3)},
    }


def sliced(batch, cycles):
    return {
        key: leaf if key == "gt_features" else leaf[..., :cycles] for key, leaf in batch.items()
    }


def count_of(batch):
    return int(batch[COUNT].flatten()[0])


def indices_of(batches):
    return joined(batch.tolist() for batch in batches)


class Noisy(torch.utils.data.Dataset):
    """Each sample is its index and a draw from each global generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = [random.random(), np.random.random(), torch.rand((), dtype=torch.double).item()]
        return {"index": index, "noise": torch.tensor(noise, dtype=torch.double)}


class Cycles(torch.utils.data.Dataset):
    """Samples that are large enough to stay in their slab, and whose values give their index."""

    def __init__(self, length, rows=8192, cycles=4):
        self.length, self.rows, self.cycles = length, rows, cycles

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        values = (
            torch.arange(self.rows * self.cycles, dtype=torch.float).view(-1, self.cycles) + index
        )
        return {"x": values, "y": values.long() * 2, "index": torch.full((self.cycles,), index)}


class InPlaceBuckets:
    """A length-bucketing batch sampler that shuffles its own list with the global `random`."""

    batch_size = 32  # an upper limit only, as in real ones

    def __init__(self, length):
        self.buckets, start = [], 0
        while start < length:
            size = 1 + len(self.buckets) % 4
            self.buckets.append(list(range(start, min(start + size, length))))
            start += size

    def __iter__(self):
        random.shuffle(self.buckets)
        return iter(self.buckets)

    def __len__(self):
        return len(self.buckets)


def child_environment(**extra):
    """For a script that imports ddpsync from where the tests do."""
    paths = [str(Path(ddpsync.__file__).parent.parent), str(ROOT), os.environ.get("PYTHONPATH")]
    return (
        os.environ
        | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        | extra
    )


def python(*arguments, check=True, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=child_environment(**environment),
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
        cwd=cwd,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun_arguments(ranks, port=None):
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port or free_port()}",
    ]


def torchrun(*arguments, ranks=2, **options):
    """On CPUs, since there may be fewer GPUs than ranks."""
    return python(*torchrun_arguments(ranks), *arguments, CUDA_VISIBLE_DEVICES="", **options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def arena_files():
    """The descriptors of this process's slab arenas."""
    return [
        path
        for path in Path("/proc/self/fd").iterdir()
        if "memfd:ddpsync" in os.path.realpath(path)
    ]


def slab_bytes():
    return sum(path.stat().st_blocks * 512 for path in arena_files())
