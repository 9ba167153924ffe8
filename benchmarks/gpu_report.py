"""Builds, tests and times the GPU paths within 8 minutes, with no network, and writes a report.

Each stage is a process of its own, so one that fails or hangs costs only its own results.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
SECONDS = 465  # which leaves time to stop the last stage
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "needs_cuda", "--tb=short", "-rfE"]
DESCRIBE = """
import os, sys, torch
if "EMULATE_FAULTS" in os.environ or not torch.cuda.is_available():
    sys.exit("gpu-report needs a real GPU. `./run gpu-test` also works without one.")
nccl = ".".join(map(str, torch.cuda.nccl.version()))
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}, "
      f"NCCL {nccl}, Python {sys.version.split()[0]}, {len(os.sched_getaffinity(0))} CPU cores")
"""


class Stage(NamedTuple):
    name: str
    command: list[str]
    deadline: float  # in seconds from the start, so a stage inherits the time that others leave
    is_table: bool = False
    variables: tuple[tuple[str, str], ...] = ()


def benchmark(table, deadline):
    command = [sys.executable, "-m", "benchmarks", f"gpu.{table}"]
    return Stage(f"gpu.{table}", command, deadline, is_table=True)


# The tests that depend most on CUDA and NCCL run first.
FIRST_TESTS = [
    "tests/core/test_gpu.py",
    "tests/data/test_upload.py",
    "tests/core/test_trimming.py",
    "tests/core/test_broadcast.py",
]
STAGES = [
    Stage("build and self-test", [sys.executable, "-m", "ddpsync", "check"], 150),
    Stage("kernel, upload and broadcast tests", [*PYTEST, *FIRST_TESTS], 205),
    benchmark("upload", 230),
    benchmark("busy", 250),
    benchmark("loader", 300),
    benchmark("pack", 355),
    Stage(
        "compute-sanitizer",
        [
            *["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=ddpsync_pack"],
            *[*PYTEST, "tests/core/test_trimming.py", "-k", "not 32_bits"],
        ],
        390,
        # Without torch's caching, each tensor is an allocation of its own, so overruns show.
        variables=(("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"), ("DDPSYNC_EXAMPLES", "10")),
    ),
    Stage(
        "other tests",  # but the cache's, which use no GPU and need lmdb
        [*PYTEST, "tests", *(f"--ignore={path}" for path in [*FIRST_TESTS, "tests/cache"])],
        SECONDS,
    ),
]


def run(stage, seconds):
    """Returns the stage's outcome and all that it has printed."""
    if not shutil.which(stage.command[0]):
        return "skipped: not installed", ""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=os.environ | dict(stage.variables) | {"PYTHONUNBUFFERED": "1"},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            process.send_signal(signal.SIGINT)  # pytest then lists its failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if outcome == "failed" and "Device not supported" in output:
        outcome = "skipped: it does not support this device"
    return outcome, output


def report(machine, stages, folder, start):
    """Writes both files anew after each stage. Returns whether all passed or were skipped."""
    folder.mkdir(parents=True, exist_ok=True)
    rows, tables, logs, outcomes = [], [], [], []
    for stage in stages:
        began = time.monotonic()
        outcome, output = run(stage, max(start + stage.deadline - began, 0))
        lines = output.splitlines()
        print(f"{stage.name}: {outcome}", flush=True)
        outcomes.append(outcome)
        logs.append(f"==== {stage.name}: {outcome}\n{output}")
        last = "" if stage.is_table or not lines else lines[-1].replace("|", "/")
        rows.append(f"| {stage.name} | {outcome} | {time.monotonic() - began:.0f} | {last} |")
        if stage.is_table:  # one that was cut short keeps the rows that it has
            tables += [
                f"\n{line}\n" if line[0] == "#" else line
                for line in lines
                if line.startswith(("### ", "|"))
            ]
        head = [f"On {machine}\n", "| Stage | Outcome | Seconds | Last line |", "|---|---|---|---|"]
        (folder / "gpu-report.md").write_text("\n".join([*head, *rows, *tables, ""]))
        (folder / "gpu-report.log").write_text("\n".join(logs))
    return all(outcome.startswith(("passed", "skipped")) for outcome in outcomes)


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="./run gpu-report", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build")
    folder = parser.parse_args().folder
    described = subprocess.run([sys.executable, "-c", DESCRIBE], stdout=subprocess.PIPE, text=True)
    if described.returncode:
        return described.returncode
    os.environ.setdefault("CUDAARCHS", "native")  # a build for every architecture takes longer
    os.environ.setdefault("DDPSYNC_BUILD_DIR", str(ROOT / "build" / "native"))
    os.environ.setdefault("DDPSYNC_EXAMPLES", "30")
    os.environ["DDPSYNC_REQUIRE_CUDA"] = "1"
    has_passed = report(described.stdout.strip(), STAGES, folder, start)
    print(f"\n{(folder / 'gpu-report.md').read_text()}\nWritten to {folder}, with the full log.")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
