"""Fresh processes, for the tests that start a group or break one."""

import subprocess
import sys

from tests.helpers import child_environment
from tests.world import TIMEOUT, free_port, rank_environment


def two_ranks(may_share_a_gpu=False, **extra):
    """The environment of each."""
    port = free_port()
    tasks = [rank_environment(rank, 2, port) | extra for rank in range(2)]
    for task in [] if may_share_a_gpu else tasks:
        del task["NCCL_HOSTID"]
    return tasks


def run_scripts(script, environments):
    """Runs `script` once in each environment, all at once, and returns what each has printed."""
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env={name: value for name, value in child_environment(**variables).items() if value},
            stdout=subprocess.PIPE,
            text=True,
        )
        for variables in environments
    ]
    try:
        return [task.communicate(timeout=TIMEOUT)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
            task.wait()
