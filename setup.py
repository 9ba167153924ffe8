"""Ships the C++ sources in the wheel, and compiles them if the user's torch can be found."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
build = runpy.run_path(str(ROOT / "ddpsync" / "_build.py"))


def find_torch() -> tuple[str, dict[str, str]] | None:
    """Returns the version of the user's torch and an environment in which it imports."""
    # pip isolates a build by these two variables alone.
    unisolated = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")
    }
    for environment in (dict(os.environ), unisolated):
        command = [sys.executable, "-c", "import torch; print(torch.__version__)"]
        probe = subprocess.run(command, env=environment, capture_output=True, text=True)
        if probe.returncode == 0:
            return probe.stdout.split()[-1], environment
    return None


class BuildWithCMake(build_ext):
    def run(self) -> None:
        package = (ROOT if self.editable_mode else Path(self.build_lib)) / "ddpsync"
        for stale in package.glob("_C-*.so"):
            stale.unlink()
        if not self.editable_mode:
            shutil.rmtree(package / "_sources", ignore_errors=True)
            shutil.copytree(ROOT / "csrc", package / "_sources" / "csrc")
            shutil.copy(ROOT / "CMakeLists.txt", package / "_sources")
        if found := find_torch():
            version, environment = found
            build["compile_to"](package / build["library_name"](version), environment)
        else:
            print("ddpsync: torch is not visible to this build; the first import will compile")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(ext_modules=[Extension("ddpsync._C", sources=[])], cmdclass={"build_ext": BuildWithCMake})
