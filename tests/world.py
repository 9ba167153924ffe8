"""Real rank processes that live for the whole test run and take one test after another."""

import contextlib
import importlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import ddpsync

TIMEOUT = 120


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environment(rank, size, port):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        # NCCL takes ranks with different host ids for different machines, so they can share a GPU.
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "ACCELERATE_BYPASS_DEVICE_MAP": "true",  # or it gives DDP the GPU of the local rank
    }


def _serve(connection, backend, rank, size, port):
    os.environ.update(rank_environment(rank, size, port))
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if backend == "nccl":
        dist.init_process_group("nccl")
    process = ddpsync.init("cpu" if backend == "gloo" else "cuda", timeout=TIMEOUT)
    while test := connection.recv():
        module, name, arguments = test
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="ddpsync")
                warnings.filterwarnings("ignore", "This DataLoader will create")
                getattr(importlib.import_module(module), name)(process=process, **arguments)
            connection.send(None)
        except pytest.skip.Exception as skipped:
            connection.send((True, skipped.msg))
        except BaseException:
            connection.send((False, f"rank {rank}: {traceback.format_exc()}"))
    dist.destroy_process_group()


class World:
    def __init__(self, backend, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.world"])
        port = free_port()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, backend, rank, size, port))
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def run(self, function, arguments):
        for connection in self.connections:
            connection.send((function.__module__, function.__name__, arguments))
        waiting = list(self.connections)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            if not ready:
                pytest.fail(f"{len(waiting)} rank(s) hang", pytrace=False)
            for connection in ready:
                waiting.remove(connection)
                if outcome := connection.recv():
                    is_skipped, message = outcome
                    pytest.skip(message) if is_skipped else pytest.fail(message, pytrace=False)

    def close(self, patience):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.send(None)
        for process in self.processes:
            process.join(patience)
            process.kill()
