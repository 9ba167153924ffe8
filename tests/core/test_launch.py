import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import ddpsync
from ddpsync.core.launch import launched_world_size
from tests.gpus import require_gpus
from tests.helpers import (
    child_environment,
    count_of,
    everyone,
    openfold_batch,
    python,
    refused,
    torchrun,
)
from tests.jobs import run_scripts, two_ranks
from tests.world import TIMEOUT, free_port

needs_cuda = pytest.mark.needs_cuda
REPORT = """
import ddpsync
p = ddpsync.init("cpu")
numbers = p.rank, p.world_size, p.local_rank, p.node_rank, ddpsync.broadcast(p.rank)
print("%d %d %d %d %d\\n" % numbers, end="")  # in one write, as ranks may share the output
"""


def test_one_process_and_an_sbatch_script_without_srun():
    assert (
        python("-c", REPORT, ENVIRONMENT="BATCH", SLURM_PROCID="0", SLURM_NTASKS="8").stdout
        == "0 1 0 0 0\n"
    )


@pytest.mark.parametrize("session, group, size", [(70, 71, 1), (70, 70, 4), (69, 71, 4)])
def test_a_command_typed_into_sruns_terminal_runs_alone(monkeypatch, session, group, size):
    for name, value in {"PTY_PORT": 1, "STEP_NUM_TASKS": 4, "PROCID": 0, "TASK_PID": 70}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(os, "getsid", lambda _: session)
    monkeypatch.setattr(os, "getpgrp", lambda: group)
    assert launched_world_size() == size


@pytest.mark.parametrize("exported", [{}, {"WORLD_SIZE": "2"}])
def test_slurm(exported):
    job = exported | {
        "SLURM_NTASKS": "2",
        "SLURM_LOCALID": "0",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": str(free_port()),
    }
    tasks = [job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank} for rank in "01"]
    assert run_scripts(REPORT, tasks) == ["0 2 0 0 0\n", "1 2 0 1 0\n"]


@pytest.mark.skipif(
    not shutil.which("orterun") and not shutil.which("prterun"), reason="no Open MPI"
)
def test_a_real_mpirun_on_one_machine():
    command = ["mpirun", "--oversubscribe", "-H", "127.0.0.1:2", "-n", "2", sys.executable]
    allow_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    done = subprocess.run(
        [*command, "-c", REPORT],
        env=child_environment(**allow_root),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert sorted(done.stdout.splitlines()) == ["0 2 0 0 0", "1 2 1 0 0"], done.stderr


# mpirun starts its daemons by srun, so its ranks inherit the variables of one.
DAEMON = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    "names",
    [
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ],
)
def test_mpirun_inside_a_slurm_job(monkeypatch, names):
    tasks = [DAEMON | dict(zip(names, ("2", rank, rank), strict=True)) for rank in "01"]
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert run_scripts(REPORT, [task | address for task in tasks]) == ["0 2 0 0 0\n", "1 2 1 0 0\n"]
    for name, value in tasks[1].items():
        monkeypatch.setenv(name, value)
    with refused("2 ranks but lacks MASTER_ADDR and MASTER_PORT.*mpirun -(x|genv) MASTER_ADDR="):
        ddpsync.init("cpu")


@pytest.mark.parametrize(
    "interface, expected",
    [("", "rank 0 resolves to a loopback.*GLOO_SOCKET_IFNAME"), ("lo", "node {}")],
)
def test_nodes_whose_names_resolve_to_loopback(interface, expected):
    script = """
import os, socket, time, ddpsync
from ddpsync.core import launch
socket.gethostname, own_place = lambda: "localhost", launch._own_place
launch._own_place = lambda device: own_place(device)._replace(network=os.environ["RANK"])
try:
    print("node", ddpsync.init("cpu").node_rank)
except ddpsync.DdpsyncError as error:
    print(error)
"""
    for rank, output in enumerate(run_scripts(script, two_ranks(GLOO_SOCKET_IFNAME=interface))):
        assert re.search(expected.format(rank), output)


def test_a_failure_of_gloo_names_the_interface():
    done = python("-c", REPORT, check=False, GLOO_SOCKET_IFNAME="absent0")
    assert re.search("CommunicationError: rank 0.*GLOO_SOCKET_IFNAME.*absent0", done.stderr)


@pytest.mark.ranks(2, backends=["gloo", "both"])
def test_init_can_be_called_again(process):
    assert ddpsync.init(process.device.type) == process
    assert everyone(process.rank) == [0, 1]


@pytest.mark.parametrize(
    "environment",
    [
        {"WORLD_SIZE": "2"},
        {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"},
        {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"},
        {"PMI_SIZE": "2", "PMI_RANK": "1"},
    ],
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


@needs_cuda
@pytest.mark.parametrize("shown, backend", [("01", "cpu:gloo,cuda:nccl"), ("00", "gloo")])
def test_ranks_that_each_see_one_gpu(shown, backend):
    """`torchrun --virtual-local-rank` makes the first case."""
    require_gpus(len(set(shown)))
    script = """
import warnings, torch, ddpsync
with warnings.catch_warnings(record=True) as warned:
    total = torch.ones(1, device=ddpsync.init().device)
torch.distributed.all_reduce(total)
print(torch.distributed.get_backend(), total.item(), "2 ranks share 1" in str([*map(str, warned)]))
"""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    tasks = [
        task | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": gpus[int(gpu)]}
        for task, gpu in zip(two_ranks(), shown, strict=True)
    ]
    assert run_scripts(script, tasks) == [f"{backend} 2.0 {backend == 'gloo'}\n"] * 2


@needs_cuda
def test_a_group_of_the_users_own_keeps_its_gpu():
    require_gpus(2)
    script = """
import os, torch, ddpsync
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for current, variables in [
    (1, dict(SLURM_PROCID="0", SLURM_NTASKS="1", SLURM_LOCALID="0")),
    (0, dict(SLURM_PROCID="1", SLURM_NTASKS="2", SLURM_LOCALID="1")),  # of the spawning task
    (0, dict(LOCAL_RANK="1")),
]:
    torch.cuda.set_device(current)
    os.environ.update(variables)
    print(ddpsync.init().device)
"""
    assert python("-c", script).stdout.split() == ["cuda:1", "cuda:0", "cuda:1"]


@needs_cuda
def test_collectives_find_a_gpu_that_was_not_made_current():
    require_gpus(2)
    script = """
import os, torch, ddpsync
import torch.distributed as dist
dist.init_process_group("nccl")
gpu = f"cuda:{dist.get_rank()}"
print(torch.cat(list(ddpsync.Loader(range(4), device=gpu))).tolist())
print(ddpsync.broadcast(gpu, group=dist.new_group()))  # by the memory that is in use
stray = torch.ones(1, device="cuda:0")
try:
    ddpsync.broadcast(0, group=dist.new_group())
except ddpsync.CommunicationError as error:
    print("on cuda:0" in str(error) and "set_device" in str(error), flush=True)
os._exit(0)
"""
    assert run_scripts(script, two_ranks()) == ["[0, 2]\ncuda:0\nTrue\n", "[1, 3]\ncuda:0\nTrue\n"]


@needs_cuda
@pytest.mark.parametrize("ending, is_left", [("pass", False), ("1 / 0", True)])
def test_a_dying_rank_does_not_wait_to_close_a_gpu_group(ending, is_left):
    script = f"""
import atexit, torch, ddpsync
atexit.register(lambda: print(torch.distributed.is_initialized()))
ddpsync.init()
{ending}
"""
    assert python("-c", script, check=False).stdout == f"{is_left}\n"


def test_importing_starts_neither_cuda_nor_a_framework():
    script = """
import sys, torch, ddpsync
print(torch.cuda.is_initialized(), {"lightning", "accelerate", "matplotlib"} & set(sys.modules))
"""
    assert python("-c", script).stdout == "False set()\n"


def test_check_under_torchrun():
    output = torchrun("-m", "ddpsync", "check").stdout
    assert torch.__version__ in output and "2 rank(s)" in output and output.count(": ok") == 6


@needs_cuda
def test_check_on_gpus():
    script = (
        "import runpy, sys; sys.argv[1:] = ['check']; runpy.run_module('ddpsync', None, '__main__')"
    )
    output, _ = run_scripts(script, two_ranks(may_share_a_gpu=True))
    assert "NCCL: ok" in output and output.count(": ok") == 9, output
