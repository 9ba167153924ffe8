"""Replaces itself with the extension that matches the running torch. _C.pyi has its interface."""

import importlib.machinery
import importlib.util
import sys

import torch

from ddpsync._build import find_or_compile
from ddpsync.errors import BuildError

try:
    _library = find_or_compile(torch.__version__)
except RuntimeError as error:
    raise BuildError(str(error)) from None
except OSError as error:
    raise BuildError(
        f"ddpsync cannot store its compiled extension ({error}). "
        "Set DDPSYNC_BUILD_DIR to a writable folder that supports file locks."
    ) from None

_loader = importlib.machinery.ExtensionFileLoader(__name__, str(_library))
try:
    _module = importlib.util.module_from_spec(importlib.util.spec_from_loader(__name__, _loader))
    _loader.exec_module(_module)
except ImportError as error:
    raise BuildError(
        f"{error}\nLikely causes: the file is damaged, or was built with a newer C++ runtime or "
        f"another build of torch {torch.__version__}. Delete {_library} to have it compiled again."
    ) from None
sys.modules[__name__] = _module
