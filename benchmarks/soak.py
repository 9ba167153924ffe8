"""Long runs, which must keep memory and descriptors flat."""

import logging
import os
import random
import signal
import time

import psutil
import torch
from torch.nn.parallel import DistributedDataParallel

import ddpsync
from benchmarks import workloads
from benchmarks.tools import on_ranks, table
from benchmarks.transport import Repeating, shared_bytes


def usage(step):
    own = psutil.Process()
    family = [own, *own.children()]
    private = sum(info.rss - info.shared for info in map(psutil.Process.memory_info, family))
    return {
        "step": f"{step:,}",
        "private memory": f"{private / 1e6:.0f} MB",
        "the machine's shared memory": f"{shared_bytes() / 1e6:.0f} MB",
        "descriptors": sum(map(psutil.Process.num_fds, family)),
    }


def train(process):
    dataset = Repeating([workloads.flat(3, rows, 4) for rows in (100, 9000, 30_000)], length=20_000)
    loader = ddpsync.Loader(dataset, shuffle=True, num_workers=1, spec=workloads.spec())
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    monitor, step, rows = ddpsync.Monitor(model), 0, []
    for _ in range(10):
        for batch in monitor.watch(loader):
            model(ddpsync.sync_and_trim(batch, pack=True)["aatype"][:, 0, :1]).sum().backward()
            step += 1
            if step in (5_000, 55_000, 99_990):
                rows.append(usage(step))
    return rows


class Troubled:
    """Some samples are slow, one raises and one kills its worker."""

    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 20:
            raise OSError("unreadable")
        time.sleep(0.15 if random.random() < 0.003 else 0)
        return {"kept": torch.ones(1 << 14), "dropped": torch.ones(1 << 18)}


def keep(process, across):
    logging.disable()
    options = {"prefetch_bytes": 10**8, "prefetch_next_epoch": across}
    loader = ddpsync.Loader(Troubled(), shuffle=True, num_workers=2, max_failures=2, **options)
    kept, rows = [], []
    for epoch in range(1, 301):
        for number, batch in enumerate(loader):
            if number == 39:
                kept.append(batch["kept"])
            if number == 20 and epoch in (30, 165, 300):
                rows.append({"`prefetch_next_epoch`": across} | usage(40 * epoch))
    assert all(tensor.min() == 1 for tensor in kept)
    return rows


def watch():
    model = torch.nn.Identity()
    for step in ddpsync.Monitor(model).watch(range(1, 1_000_001)):
        model(step)
        if step in (10_000, 1_000_000):
            yield usage(step)


def main():
    table(
        "100,000 DDP steps with `Loader`, `sync_and_trim` and `Monitor`: rank 0 and its worker",
        on_ranks(2, train)[0],
    )
    table(
        "300 epochs with failures, keeping 64 KiB of each: rank 0 and its two workers",
        (row for each in (False, True) for row in on_ranks(2, keep, each)[0]),
    )
    table("A million steps under `Monitor`", watch())
