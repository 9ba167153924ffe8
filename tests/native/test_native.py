"""The C++ that needs no torch, the kernel's indexing too, under AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    "program, source", [("copies", "copy/cpu.cpp"), ("messages", "core/message.cpp")]
)
def test_under_sanitizers(tmp_path, program, source):
    flags = [
        "-std=c++17",
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        f"-I{ROOT / 'csrc'}",
    ]
    sources = [Path(__file__).with_name(f"{program}.cpp"), ROOT / "csrc" / source]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, *sources, "-o", tmp_path / program], check=True
    )
    done = subprocess.run([tmp_path / program], capture_output=True, text=True)
    assert done.returncode == 0 and "are right" in done.stdout, done.stdout + done.stderr
