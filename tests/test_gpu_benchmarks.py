"""The code of the run on hardware, on tiny batches. Its figures here mean nothing."""

import sys
import time

import pytest

from benchmarks import gpu, workloads
from benchmarks.gpu_report import Stage, report
from tests.helpers import ROOT, python


@pytest.mark.needs_cuda
def test_each_table_can_make_a_row():
    sample, batch = workloads.flat(2, 5000, 4), workloads.flat(2, 1, 5000, 4)
    assert gpu.pack_row("tiny", batch, compiles=False)["gain"].endswith("x")
    assert gpu.upload_row("tiny", batch, is_pinned=True, rounds=1)["gain"].endswith("x")
    assert gpu.loader_row("tiny", sample, count=2)["gain"].endswith("x")
    assert "%" in gpu.busy_row("tiny", sample, width=8, products=1, steps=1)["`trim(device=)`"]


def test_no_figure_comes_without_a_real_gpu():
    if gpu.IS_EMULATED or not gpu.torch.cuda.is_available():
        assert "need a real GPU" in python("-m", "benchmarks", "gpu.pack", cwd=ROOT).stdout
    done = python("-m", "benchmarks.gpu_report", cwd=ROOT, check=False, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "needs a real GPU" in done.stderr


def test_the_report_goes_on_past_stages_that_fail_hang_or_are_missing(tmp_path):
    def script(text):
        return [sys.executable, "-c", text]

    stages = [
        Stage("absent", ["no-such-program"], 100),
        Stage("hangs", script("import time; time.sleep(1000)"), 1),
        Stage("table", script("print('### Title\\nnoise\\n| row |'); 1 / 0"), 100, is_table=True),
        Stage("last", script("print('3 passed')"), 100),
    ]
    assert not report("a card", stages, tmp_path, time.monotonic())
    text = (tmp_path / "gpu-report.md").read_text()
    for expected in ["absent | skipped", "hangs | out of time", "table | failed", "3 passed"]:
        assert expected in text
    assert text.endswith("### Title\n\n| row |\n")
    assert "ZeroDivisionError" in (tmp_path / "gpu-report.log").read_text()
    assert report("a card", stages[::3], tmp_path, time.monotonic())
