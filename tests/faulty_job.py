"""A two-rank job for test_faults.py. It saves after every step, and meets one fault on the way."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch

import ddpsync
from tests.helpers import Cycles

folder, fault = Path(sys.argv[1]), sys.argv[2]
process = ddpsync.init("cpu", timeout=5 if fault == "stall" else 60)
cache = ddpsync.SharedCache("faults", max_bytes=1 << 20)
cache.get(0, int)
loader = ddpsync.Loader(Cycles(24), shuffle=True, num_workers=1)
checkpoint, is_first_try = (
    folder / "state.pt",
    os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0",
)
if checkpoint.exists():
    loader.load_state_dict(torch.load(checkpoint, weights_only=True))

for step, batch in enumerate(loader):
    if step == 0:
        family = [os.getpid(), *(child.pid for child in psutil.Process().children())]
        with (folder / "processes").open("a") as log:
            print(*family, file=log)
        (folder / "cache").write_text(str(cache._folder.path))
    if step == 3 and process.rank == 1 and is_first_try:
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "kill-worker":
            os.kill(family[-1], signal.SIGKILL)
        if fault == "interrupt":
            os.killpg(0, signal.SIGINT)  # as a terminal does; the test gave this rank its own group
        if fault == "stall":
            while not (folder / "release").exists():
                time.sleep(0.05)
            sys.exit(1)
    batch = ddpsync.sync_and_trim(batch)
    with (folder / f"seen{process.rank}").open("a") as log:
        print(int(batch["index"][0, 0]), file=log)
    ddpsync.broadcast(None, src=1)  # rank 1 has finished the step
    if process.rank == 0:
        torch.save(loader.state_dict(), checkpoint)
    ddpsync.broadcast(None, src=0)  # and rank 0 has saved it
