"""Trains on two ranks, with independent and then with shared recycling counts."""

import argparse
import os
import socket
import subprocess
import sys

import torch
from torch.nn.parallel import DistributedDataParallel

import ddpsync
from examples.toy import Proteins, Recycler

RANKS = 2


def train(process, is_shared, options):
    torch.manual_seed(0)
    model = DistributedDataParallel(Recycler(options.width).to(process.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    dataset = Proteins(length=options.steps * RANKS, residues=options.width * 4)
    loader = ddpsync.Loader(dataset, shuffle=True, device=process.device)
    # Shuffled gives both runs the same counts in all, so only their pairing differs.
    counts = {"no_recycling_iters": ddpsync.Shuffled(range(4))}
    shared, own = ddpsync.Spec(counts), ddpsync.Spec(counts, seed=process.rank)
    monitor = ddpsync.Monitor(model)

    for step, batch in enumerate(monitor.watch(loader), start=1):
        if is_shared:
            batch = ddpsync.sync_and_trim(batch, shared, pack=True)
        else:
            drawn = own.draw(step)
            batch = ddpsync.trim(batch, drawn["no_recycling_iters"] + 1, pack=True) | drawn
        loss = model(batch).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if process.rank == 0 and (step == 1 or step % 20 == 0):
            print(f"  step {step:>3}/{options.steps}  loss {loss.item():.4f}", flush=True)
    return monitor.report(), loss.item()


def run_rank(options):
    device = options.device or ("cuda" if torch.cuda.device_count() >= RANKS else "cpu")
    if device == "cuda" and torch.cuda.device_count() < RANKS:
        # NCCL takes ranks with different host ids for different machines, so they can share a GPU.
        os.environ.update(
            NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
    process = ddpsync.init(device)
    say = print if process.rank == 0 else lambda *lines, **_: None
    say(f"Backend {torch.distributed.get_backend()}")
    results = {}
    for name in ("independent", "shared"):
        say(f"\nTraining on {RANKS} {process.device.type} ranks with {name} counts", flush=True)
        results[name] = train(process, name == "shared", options)
        say(f"\n{results[name][0]}")

    say(f"\n{'counts':<12}{'ms a step':>10}{'waiting':>9}{'final loss':>12}")
    for name, (report, loss) in results.items():
        summary = report.to_dict()
        milliseconds, waiting = 1000 * summary["step_seconds"], summary["fractions"]["straggler"]
        say(f"{name:<12}{milliseconds:>10.1f}{waiting:>9.0%}{loss:>12.4f}")
    if options.plot and process.rank == 0:
        results["independent"][0].plot(options.plot)


def launch_ranks():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ)
    return subprocess.call([*torchrun, "-m", "examples.demo", *sys.argv[1:]], env=environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--width", type=int, default=128, help="the size of the model")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="by default, cuda if each rank can have a GPU"
    )
    parser.add_argument("--plot", metavar="PATH", help="save the first run's timeline")
    arguments = parser.parse_args()
    sys.exit(run_rank(arguments) if "RANK" in os.environ else launch_ranks())
