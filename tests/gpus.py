"""What the tests need to watch a GPU, real or emulated."""

import os

import pytest
import torch

IS_EMULATED = "EMULATE_FAULTS" in os.environ
needs_hardware = pytest.mark.skipif(IS_EMULATED, reason="the emulator lacks this part of CUDA")


def require_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def occupy_the_stream(seconds=1.0):
    """Queues a kernel that runs about that long. Returns an event that follows it."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


def held_bytes():
    """The GPU memory in tensors, and in freed blocks that wait for a stream."""
    torch.empty(1, device="cuda")  # the allocator looks at its events when it is asked for memory
    return torch.cuda.memory_stats()["active_bytes.all.current"]
