import contextlib
import gc
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

from ddpsync import Loader
from ddpsync.core.trimming import named_tensors
from ddpsync.data import upload, workers
from ddpsync.data.transport import Slabs
from tests.helpers import (
    SPEC,
    Cycles,
    assert_same,
)


@pytest.mark.needs_cuda
def test_a_slow_consumer_stream_sees_every_batch_whole():
    dataset, copies = Cycles(40, rows=100_000), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(dataset, num_workers=2, device="cuda"):
            torch.cuda._sleep(50_000_000)
            copies.append(batch["x"].clone())
        busy = torch.cuda.current_stream().record_event()
    busy.synchronize()
    assert_same(copies, [dataset[index]["x"][None] for index in range(40)])


@pytest.mark.needs_cuda
def test_the_host_does_not_wait_for_the_step():
    batches = iter(Loader(Cycles(60), num_workers=1, device="cuda"))
    for _ in range(40):
        next(batches)
    torch.cuda._sleep(4_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    next(batches)
    assert not busy.query()
    busy.synchronize()


class PretendCuda:
    """Stands in for streams, events and the runtime. A copy ends only when it is waited for."""

    def __init__(self):
        self.registered, self.registrations = {}, 0

    def cudaHostRegister(self, address, size, flags):
        assert address not in self.registered
        self.registered[address] = size
        self.registrations += 1
        return 0

    def cudaHostUnregister(self, address):
        del self.registered[address]

    def record_event(self):
        return self

    def wait_event(self, event):
        pass

    def query(self):
        return False

    def synchronize(self):
        pass


@pytest.fixture
def pretend(monkeypatch):
    """Runs the uploader's bookkeeping with the CPU as its device."""
    cuda, start = PretendCuda(), workers._Pool.__init__

    def start_with_uploader(self, fetcher, options, device):
        start(self, fetcher, options, device)
        self.uploader = upload.Uploader(device)

    monkeypatch.setattr(workers._Pool, "__init__", start_with_uploader)
    monkeypatch.setattr(upload, "side_stream", lambda device: cuda)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: cuda)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    yield cuda
    gc.collect()


def test_slabs_are_pinned_once_and_users_get_nothing_inside_them(pretend):
    dataset = Cycles(100)
    batches = list(Loader(dataset, num_workers=2, device="cpu"))
    assert_same(batches, [default_collate([dataset[index]]) for index in range(100)])
    assert pretend.registrations <= 7 and not pretend.registered
    assert "memfd:ddpsync" not in Path("/proc/self/maps").read_text()


def test_a_slab_that_is_given_up_is_unpinned(pretend):
    dataset = [torch.ones(1 << 23)] + [torch.ones(1 << 15)] * 200
    loader = Loader(dataset, num_workers=1, persistent_workers=True, device="cpu")
    assert sum(1 for _ in loader) == 201 and max(pretend.registered.values()) == 1 << 17


def test_uploads_go_on_where_pinning_fails(pretend):
    pretend.cudaHostRegister = lambda address, size, flags: 2
    with pytest.warns(UserWarning, match="cannot pin") as warned:
        batches = list(Loader(range(9), num_workers=1, device="cpu"))
    assert (
        torch.cat(batches).tolist() == list(range(9))
        and sum("cannot pin" in str(each.message) for each in warned) == 1
    )


def fail_at_two(samples):
    return torch.tensor(1 / (2 - samples[0]))


def test_looking_ahead_neither_advances_the_state_nor_raises_early(pretend):
    loader = Loader(range(4), num_workers=1, device="cpu", collate_fn=fail_at_two)
    batches = iter(loader)
    assert [next(batches).item(), next(batches).item(), loader.state_dict()["done"]] == [0.5, 1, 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_a_slab_is_not_reused_while_its_copy_is_pending(pretend):
    slabs, uploader = Slabs(in_flight=1), upload.Uploader(torch.device("cpu"))
    slabs_used = []
    for _ in range(2):
        shared = pickle.loads(pickle.dumps(slabs.send(torch.ones(4))))
        slabs_used.append(shared.lease.slab.address)
        uploader.start(shared)()
        del shared
    assert slabs_used[0] != slabs_used[1]


def pack_sequences(samples):
    return torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])


@pytest.mark.parametrize("count", [0, 1])
def test_a_packed_sequence_keeps_its_sizes_on_the_host(count):
    (batch,) = Loader(range(1), num_workers=count, collate_fn=pack_sequences, device="meta")
    assert batch.data.is_meta and batch.batch_sizes.tolist() == [2, 2, 1]


def test_devices_without_the_kernel():
    for count in (0, 1):
        (batch,) = Loader(Cycles(1), num_workers=count, spec=SPEC, device="meta")
        assert all(leaf.is_meta for _, leaf in named_tensors(batch))
