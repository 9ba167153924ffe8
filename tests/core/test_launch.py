import subprocess
import sys

import pytest
import torch

import ddpsync
from ddpsync.core.launch import _choose_device
from tests.helpers import (
    child_environment,
    count_of,
    everyone,
    openfold_batch,
    python,
    refused,
    torchrun,
)
from tests.world import free_port

REPORT = """
import ddpsync
p = ddpsync.init("cpu")
print(p.rank, p.world_size, p.local_rank, p.node_rank, ddpsync.broadcast(p.rank))
"""


def test_one_process_and_an_sbatch_script_without_srun():
    assert (
        python("-c", REPORT, ENVIRONMENT="BATCH", SLURM_PROCID="0", SLURM_NTASKS="8").stdout
        == "0 1 0 0 0\n"
    )


@pytest.mark.parametrize("exported", [{}, {"WORLD_SIZE": "2"}])
def test_slurm(exported):
    job = exported | {
        "SLURM_NTASKS": "2",
        "SLURM_LOCALID": "0",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": str(free_port()),
    }
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", REPORT],
            env=child_environment(**job, SLURM_PROCID=rank, SLURM_NODEID=rank),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert [task.communicate(timeout=120)[0] for task in tasks] == ["0 2 0 0 0\n", "1 2 0 1 0\n"]


@pytest.mark.ranks(2, backends=["gloo", "both"])
def test_init_can_be_called_again(process):
    assert ddpsync.init(process.device.type) == process
    assert everyone(process.rank) == [0, 1]


@pytest.mark.parametrize(
    "environment", [{"WORLD_SIZE": "2"}, {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}]
)
def test_a_missing_group_is_an_error_only_where_others_are_needed(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    loader = ddpsync.Loader(range(8))
    for call in (
        lambda: ddpsync.broadcast(1),
        lambda: ddpsync.sync_and_trim(openfold_batch()),
        lambda: next(iter(loader)),
    ):
        with refused("one of 2 ranks.*ddpsync.init"):
            call()
    assert len(loader) == 4
    assert count_of(ddpsync.sync_and_trim(openfold_batch(), training=False)) == 3
    with refused("lacks MASTER_ADDR"):
        ddpsync.init("cpu")


def test_a_group_of_the_users_own_keeps_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for name, result in [
        ("is_available", True),
        ("device_count", 4),
        ("current_device", 3),
        ("set_device", None),
    ]:
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    assert [str(_choose_device(None, local)) for local in (None, 1)] == ["cuda:3", "cuda:1"]


def test_importing_starts_neither_cuda_nor_a_framework():
    script = """
import sys, torch, ddpsync
print(torch.cuda.is_initialized(), {"lightning", "accelerate", "matplotlib"} & set(sys.modules))
"""
    assert python("-c", script).stdout == "False set()\n"


def test_check_under_torchrun():
    output = torchrun("-m", "ddpsync", "check").stdout
    assert torch.__version__ in output and "2 rank(s)" in output and output.count(": ok") == 4
