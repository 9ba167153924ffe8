"""Each fault ends in a clear error or an exact resume, and leaves nothing behind."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import (
    child_environment,
    joined,
    python,
    torchrun,
    torchrun_arguments,
    wait_until,
)
from tests.world import TIMEOUT, free_port, rank_environment

JOB = Path(__file__).with_name("faulty_job.py")


def start(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command,
        env=child_environment(**environment),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_nothing_is_left(folder):
    wait_until(
        lambda: all(has_ended(int(pid)) for pid in (folder / "processes").read_text().split())
    )
    assert not Path((folder / "cache").read_text()).exists()


def assert_each_sample_was_seen_once(folder):
    seen = joined(path.read_text().split() for path in folder.glob("seen*"))
    assert sorted(map(int, seen)) == list(range(24))


@pytest.mark.parametrize(
    "fault, own_error",
    [
        ("kill", ""),
        ("stall", ""),
        ("kill-worker", "max_failures= replaces"),
        ("interrupt", "KeyboardInterrupt"),
    ],
)
def test_a_fault_on_one_rank(tmp_path, fault, own_error):
    port = free_port()
    ranks = [start(JOB, tmp_path, fault, **rank_environment(rank, 2, port)) for rank in range(2)]
    survivor = ranks[0].communicate(timeout=TIMEOUT)[1]
    (tmp_path / "release").touch()
    assert own_error in ranks[1].communicate(timeout=TIMEOUT)[1]
    assert "CommunicationError: rank 0 lost contact" in survivor
    assert all(rank.returncode != 0 for rank in ranks)
    assert_nothing_is_left(tmp_path)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Python itself resets the lock in time")
def test_a_worker_starts_though_the_list_of_threads_was_locked():
    """See Note [Forking beside gloo]."""
    script = f"""
import ctypes, os, ddpsync
api = ctypes.pythonapi
runtime = ctypes.addressof(ctypes.c_char.in_dll(api, "_PyRuntime"))
lock = ctypes.c_void_p.from_address(runtime + {24 if sys.version_info < (3, 11) else 32})
os.register_at_fork(
    before=lambda: api.PyThread_acquire_lock(lock, 1),
    after_in_parent=lambda: api.PyThread_release_lock(lock),
)
print([int(batch) for batch in ddpsync.Loader(range(3), num_workers=1, timeout=20)])
"""
    assert python("-c", script).stdout == "[0, 1, 2]\n"


def test_a_restart_by_torchrun_resumes_exactly(tmp_path):
    torchrun("--max-restarts=1", JOB, tmp_path, "kill")
    seen = (tmp_path / "seen0").read_text().split()
    # Rank 0 may have begun the step that rank 1 died in. It was not saved, so it runs again.
    if seen[3] == seen[4]:
        (tmp_path / "seen0").write_text(" ".join(seen[:3] + seen[4:]))
    assert_each_sample_was_seen_once(tmp_path)
    assert_nothing_is_left(tmp_path)


def test_two_launchers_as_two_nodes(tmp_path):
    launcher = torchrun_arguments(1, free_port())
    nodes = [
        start(*launcher, "--nnodes=2", f"--node-rank={node}", JOB, tmp_path, "none")
        for node in range(2)
    ]
    errors = [node.communicate(timeout=TIMEOUT)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], errors
    assert_each_sample_was_seen_once(tmp_path)
    assert_nothing_is_left(tmp_path)
