"""Compiles the extension. setup.py runs this file too, so it imports neither torch nor ddpsync."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SOURCES = PACKAGE / "_sources" if (PACKAGE / "_sources").is_dir() else PACKAGE.parent


def library_name(torch_version: str) -> str:
    """A build for another torch may import and fail later, so the name holds all that matters."""
    digest = hashlib.sha256()
    for path in [SOURCES / "CMakeLists.txt", *sorted((SOURCES / "csrc").rglob("*"))]:
        if path.suffix in (".txt", ".h", ".cpp", ".cu", ".py"):
            digest.update(path.read_bytes())
    python = sysconfig.get_config_var("SOABI")
    return f"_C-torch{torch_version}-{python}-{digest.hexdigest()[:12]}.so"


def find_or_compile(torch_version: str) -> Path:
    """Returns the library built at installation, or else the cached one, compiled on first use."""
    name = library_name(torch_version)
    if (PACKAGE / name).exists():
        return PACKAGE / name
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    library = Path(os.environ.get("DDPSYNC_BUILD_DIR") or caches / "ddpsync").absolute() / name
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not library.exists():
            print(
                f"ddpsync: compiling for torch {torch_version}, once (about a minute)",
                file=sys.stderr,
                flush=True,
            )
            # Where locks do not reach across nodes, several builds run. The first to end removes
            # the others along with any that were killed, and its library serves them all.
            try:
                compile_to(library, os.environ)
            except (RuntimeError, OSError):
                if not library.exists():
                    raise
            for other in library.parent.glob(f"{library.stem}.build-*"):
                shutil.rmtree(other, ignore_errors=True)
    return library


def compile_to(library: Path, environment: Mapping[str, str]) -> None:
    """Builds in a fresh folder and publishes by rename: `library` is whole or absent."""
    environment = dict(environment)
    if "CXX" not in environment and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        raise RuntimeError(
            "ddpsync needs a C++ compiler and found none. Install one (`apt install g++`, "
            "`dnf install gcc-c++` or `conda install cxx-compiler`), or set CXX to its path."
        )
    if "CUDA_HOME" in environment:
        environment.setdefault("CUDA_PATH", environment["CUDA_HOME"])
    # The environment that holds cmake and ninja need not be activated.
    search = os.pathsep.join([sysconfig.get_path("scripts"), environment.get("PATH", os.defpath)])
    cmake, ninja = (_real_program(name, search) for name in ("cmake", "ninja"))

    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=library.parent) as build:
        configure = [cmake, "-S", str(SOURCES), "-B", build, "-G", "Ninja"]
        configure += [f"-DCMAKE_MAKE_PROGRAM={ninja}", f"-DDDPSYNC_PYTHON={sys.executable}"]
        for command in (configure, [ninja, "-C", build]):
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode != 0:
                raise RuntimeError(
                    f"{done.stdout[-6000:]}{done.stderr[-3000:]}\nddpsync did not compile. Likely "
                    "causes: a compiler too old for this torch (install g++ 11 or newer and set "
                    "CXX), or missing Python headers (`apt install python3-dev`)."
                )
        if not library.exists():  # another node may have it loaded by now
            Path(build, "_C.so").replace(library)


def _real_program(name: str, search: str) -> str:
    # pip's launcher scripts stop working once a build's isolation is lifted; the binaries do not.
    bundled = (str(Path(entry, name, "data", "bin")) for entry in sys.path)
    program = shutil.which(name, path=os.pathsep.join([*bundled, search]))
    if program is None:
        raise RuntimeError(f"ddpsync needs {name} to compile. Run `pip install {name}`.")
    return program
