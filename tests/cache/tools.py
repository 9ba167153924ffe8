import multiprocessing
import shutil
import subprocess
import sys

import pytest

from tests.helpers import child_environment
from tests.world import TIMEOUT

FORK = multiprocessing.get_context("fork")


def never():
    raise AssertionError("this should have been a hit")


def forked(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(TIMEOUT)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def with_small_mount(folder, size, script, temporary):
    """Returns what the script prints when it alone sees a file system of `size` at `folder`."""
    mount = f'mount -t tmpfs -o size={size} small "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("cannot mount a file system here")
    done = subprocess.run(
        [*command, sys.executable, "-c", script, str(folder)],
        env=child_environment(TMPDIR=str(temporary)),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
