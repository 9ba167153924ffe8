"""A collective that failed or was aborted never yields a value. See Note [Messages]."""

import pytest
import torch
import torch.distributed as dist

import ddpsync
from ddpsync.core.ranks import Ranks
from tests.gpus import IS_EMULATED
from tests.jobs import run_scripts, two_ranks

# Rank 1 makes each call twice, and rank 0 only once. Each call has a group of its own.
SCRIPT = """
import datetime, os, threading, torch, ddpsync
import torch.distributed as dist
from ddpsync.core.ranks import Ranks
torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
dist.init_process_group("gloo")
on_gpu = torch.ones(3, device="cuda")
calls = dict(
    receive=lambda group: ddpsync.broadcast(7, group=group),
    tensor=lambda group: ddpsync.broadcast(on_gpu, group=group),
    exchange=lambda group: Ranks.of(group).exchange(int),
    count=lambda group: Ranks.of(group).count(True),
    send=lambda group: ddpsync.broadcast(torch.ones(int(os.environ["SENT"])), src=1, group=group),
)
abort = os.environ["ABORT"]
for name in os.environ["CALLS"].split():
    group = dist.new_group(backend="nccl")
    if name == "first":  # only the last group has sent a message, under the same number
        dist.all_reduce(on_gpu, group=group)
        calls["receive"](dist.new_group(backend="nccl"))
        calls["first"] = calls["receive"]
    else:
        calls[name](group)
    torch.cuda.synchronize()
    dist.barrier()
    backend = group._get_backend(on_gpu.device)
    if dist.get_rank() == 0 and abort == "peer":
        backend.abort()
    if dist.get_rank() == 1:
        if abort == "hand":
            threading.Timer(0.5, backend.abort).start()
        if abort == "timeout":
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5), group)
        try:
            print(name, "gave", calls[name](group), flush=True)
        except ddpsync.CommunicationError as error:
            has_cause = abort != "peer" or "NCCL" in str(error)
            print(name, "raised" if has_cause else error, flush=True)
    dist.barrier()
os._exit(0)
"""


@pytest.mark.needs_cuda
@pytest.mark.skipif(torch.__version__ < "2.6", reason="the test's ways to abort are newer")
@pytest.mark.parametrize(
    "abort, calls",
    [
        ("timeout", "receive tensor exchange count send"),
        ("hand", "first receive tensor exchange"),
        ("peer", "receive"),
    ],
)
def test_a_rank_misses_a_call(abort, calls):
    tasks = two_ranks(
        may_share_a_gpu=True,
        CALLS=calls,
        ABORT=abort,
        SENT=str(1 if IS_EMULATED else 4 << 20),  # real NCCL sends a little without any receiver
        # torch then leaves the process alive. With 2 it aborts the communicator, with 0 nothing.
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0" if abort == "peer" else "2",
        TORCH_NCCL_DUMP_ON_TIMEOUT="0",
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1",
    )
    assert run_scripts(SCRIPT, tasks)[1].splitlines() == [
        f"{name} raised" for name in calls.split()
    ]


CALLS = {
    "broadcast": lambda ranks: ranks.broadcast("values", root=0),
    "gather": lambda ranks: ranks.exchange(lambda: "values")[0],
}


def play_rank_zero(kind, head, group):
    """Takes part in a collective with any bytes. Returns rank 1's, if it sends any."""
    if kind == "broadcast":
        return dist.broadcast(head, 0, group)
    dist.all_gather([head.clone(), theirs := head.clone()], head, group)
    return theirs


def genuine_head(kind):
    """The first message of a group, on rank 0."""
    group, head = dist.new_group(), torch.zeros(4096 if kind == "broadcast" else 1024).byte()
    if dist.get_rank() == 0 and kind == "broadcast":
        dist.broadcast(head, 1, group)
    elif dist.get_rank() == 0:
        head = play_rank_zero(kind, head, group)
    elif kind == "broadcast":
        Ranks.of(group).broadcast("values", root=1)
    else:
        with pytest.raises(ddpsync.CommunicationError):
            CALLS[kind](Ranks.of(group))
    return head


@pytest.mark.ranks(2, backends=["gloo"])
@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("fault", ["stale", "torn", "blank"])
def test_a_message_has_to_prove_that_it_arrived(process, kind, fault):
    """Rank 0 plays a backend that reports success, whatever it has left in the buffer."""
    head, group = genuine_head(kind), dist.new_group()
    if process.rank == 0:
        if fault == "torn":
            head[head.nonzero()[-4]] += 1
        for each in [head, head] if fault == "stale" else [head * (fault != "blank")]:
            play_rank_zero(kind, each, group)
        return
    if fault == "stale":
        assert CALLS[kind](Ranks.of(group)) == "values"
    with pytest.raises(ddpsync.CommunicationError, match="ended without its message"):
        CALLS[kind](Ranks.of(group))
