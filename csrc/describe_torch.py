"""Prints, as CMake variables, what it takes to compile against this interpreter's torch."""

import re
import sysconfig
from pathlib import Path

import torch

standard = re.search(r"C\+\+ Version: 20(\d\d)", torch.__config__.show())
definitions = [f"_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
# Older torch wheels fix pybind11's ABI tag; an extension with another tag sees none of their types.
for part in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
    if tag := getattr(torch._C, f"_PYBIND11_{part}", None):
        definitions.append(f'PYBIND11_{part}="{tag}"')

variables = {
    "TORCH_ROOT": Path(torch.__file__).parent,
    "TORCH_CXX_STANDARD": standard[1],
    "TORCH_DEFINITIONS": ";".join(definitions),
    "TORCH_CUDA_MAJOR": (torch.version.cuda or "").partition(".")[0],
    "PYTHON_INCLUDE": sysconfig.get_path("include"),
}
for name, value in variables.items():
    print(f"set({name} [==[{value}]==])")
