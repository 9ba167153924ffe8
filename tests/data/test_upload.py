"""Batches on their way from workers to a GPU. tests/core/test_gpu.py has the other uploads."""

import gc
import itertools
import types

import pytest
import torch
from torch.utils.data import default_collate

from ddpsync import Loader
from ddpsync.core.trimming import named_tensors
from ddpsync.data.transport import SharedBatch, Slabs
from ddpsync.data.upload import Uploader
from tests.gpus import held_bytes, occupy_the_stream
from tests.helpers import SPEC, Cycles, arena_files, assert_same, count_of

needs_cuda = pytest.mark.needs_cuda


@pytest.fixture
def pins(monkeypatch):
    """Watches the real calls. `sizes` has what is pinned now, and `count` the pinnings so far."""
    runtime, seen = torch.cuda.cudart(), types.SimpleNamespace(sizes={}, count=0, fails=False)

    def register(address, size, flags):
        status = runtime.cudaHostRegister(0 if seen.fails else address, size, flags)
        if int(status) == 0:
            seen.sizes[address] = size
            seen.count += 1
        return status

    def unregister(address):
        del seen.sizes[address]
        return runtime.cudaHostUnregister(address)

    gc.collect()
    watcher = types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: watcher)
    yield seen
    gc.collect()
    assert not seen.sizes and not arena_files()


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_consumer_stream_sees_every_batch_whole(workers):
    dataset, copies = Cycles(20, rows=100_000), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(dataset, num_workers=workers, device="cuda"):
            occupy_the_stream(0.025)
            copies.append(batch["x"].clone())
        torch.cuda.current_stream().synchronize()
    assert_same(copies, [dataset[index]["x"][None] for index in range(20)])


@needs_cuda
def test_the_host_does_not_wait_for_the_step():
    batches = iter(Loader(Cycles(20), num_workers=1, device="cuda"))
    for _ in range(10):
        next(batches)
    busy = occupy_the_stream(2)
    next(batches), next(batches)
    assert not busy.query()
    busy.synchronize()


@needs_cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_a_host_that_runs_ahead_holds_few_batches_on_the_gpu(workers):
    dataset = [torch.full((1 << 18,), float(index)) for index in range(20)]
    before, held, firsts = held_bytes(), [], torch.empty(20, device="cuda")
    for index, batch in enumerate(Loader(dataset, num_workers=workers, device="cuda")):
        occupy_the_stream(0.05)
        firsts[index] = batch[0, 0]
        held.append(held_bytes() - before)
    assert firsts.tolist() == list(range(20)) and max(held) < 6 * dataset[0].nbytes


@needs_cuda
@pytest.mark.parametrize("persistent", [False, True])
def test_slabs_are_pinned_once_at_the_first_batch(pins, persistent):
    dataset, counts = Cycles(40), set()
    loader = Loader(
        dataset,
        num_workers=4,
        prefetch_factor=2,
        spec=SPEC,
        device="cuda",
        persistent_workers=persistent,
    )
    for length in (40, 3, 40):
        for index, batch in enumerate(itertools.islice(loader, length)):
            assert_same(batch["x"][0], dataset[index]["x"][:, : count_of(batch) + 1])
            counts.add(pins.count)
    assert counts == {4 * 2 + 2}


@needs_cuda
def test_two_passes_at_once_leave_one_set_of_pins(pins):
    dataset = Cycles(9)
    loader = Loader(dataset, num_workers=1, prefetch_factor=2, training=False, device="cuda")
    for index, pair in enumerate(zip(loader, loader, strict=True)):
        assert_same(pair, (default_collate([dataset[index]]),) * 2)
    assert (pins.count, len(pins.sizes)) == (8, 4)


@needs_cuda
def test_slabs_that_grow_or_are_given_up_are_unpinned(pins):
    sizes = [1 << 15, 1 << 21] + [1 << 15] * 80
    loader = Loader([torch.ones(size) for size in sizes], num_workers=1, device="cuda")
    assert [batch.sum().item() for batch in loader] == sizes
    assert max(pins.sizes.values()) < 1 << 18


@needs_cuda
def test_uploads_go_on_where_pinning_fails(pins):
    pins.fails = True
    with pytest.warns(UserWarning, match="cannot pin") as warned:
        batches = list(Loader(range(9), num_workers=1, device="cuda"))
    assert (torch.cat(batches) + 1).tolist() == list(range(1, 10))
    assert sum("cannot pin" in str(each.message) for each in warned) == 1


def fail_at_two(samples):
    return torch.tensor(1 / (2 - samples[0]))


@needs_cuda
def test_looking_ahead_neither_advances_the_state_nor_raises_early():
    loader = Loader(range(4), num_workers=1, device="cuda", collate_fn=fail_at_two)
    batches = iter(loader)
    assert [next(batches).item(), next(batches).item(), loader.state_dict()["done"]] == [0.5, 1, 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def start_upload(slabs, uploader, value):
    shared = SharedBatch(slabs.arena, slabs.prepare(torch.full((1 << 16,), value))(True))
    return uploader.start(shared, torch.device("cuda", 0))


@needs_cuda
def test_a_slab_is_not_reused_while_its_copy_is_pending():
    slabs = Slabs(in_flight=1, is_pinned=True)
    uploader = Uploader(slabs, torch.device("cuda", 0), 1)
    pending = [start_upload(slabs, uploader, value) for value in range(3)]
    assert [finish().max().item() for finish in pending] == [0, 1, 2]


@needs_cuda
def test_an_upload_may_be_dropped_while_it_is_pending():
    slabs = Slabs(in_flight=1, is_pinned=True)
    uploader = Uploader(slabs, torch.device("cuda", 0), 1)
    start_upload(slabs, uploader, 1)
    (slab,) = slabs.arena.reserve(count=1, size=0)
    torch.cuda.cudart().cudaHostUnregister(slab.address)  # a pending copy would now fault
    torch.cuda.synchronize()
    assert int(torch.cuda.cudart().cudaHostRegister(slab.address, slab.size, 0)) == 0


@needs_cuda
def test_an_upload_may_be_collected_while_it_is_pending(pins):
    """The collector finalizes the uploader before it drops the upload."""
    gc.disable()
    try:
        slabs = Slabs(in_flight=1, is_pinned=True)
        garbage = [start_upload(slabs, Uploader(slabs, torch.device("cuda", 0), 1), 1)]
        garbage.append(garbage)
        del slabs, garbage
        gc.collect(0)
    finally:
        gc.enable()
    assert pins.count == 3 and not pins.sizes


class Doubled:
    """Computes a tensor as it is unpickled."""

    def __init__(self, values):
        self.values = values

    def __reduce__(self):
        return double, (self.values,)


def double(values):
    return 2 * values


@needs_cuda
def test_a_tensor_that_is_computed_on_arrival_is_not_overwritten():
    dataset, copies = [torch.full((1 << 16,), index) for index in range(12)], []
    for batch in Loader(dataset, None, num_workers=1, collate_fn=Doubled, device="cuda"):
        occupy_the_stream(0.05)
        copies.append(batch.clone())
    assert_same(copies, [2 * values for values in dataset])


def with_a_generator(samples):
    return {"x": torch.ones(1 << 16), "rng": torch.Generator().manual_seed(samples[0])}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_in_a_batch_keeps_its_state(device, workers):
    loader = Loader(range(3), num_workers=workers, collate_fn=with_a_generator, device=device)
    for index, batch in enumerate(loader):
        assert batch["x"].device == device and batch["x"].min() == 1
        assert_same(batch["rng"].get_state(), with_a_generator([index])["rng"].get_state())


@needs_cuda
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_default_device_may_be_a_gpu(workers, shuffle):
    def load():
        torch.manual_seed(0)
        return list(Loader(Cycles(6, 8), 2, shuffle, num_workers=workers, spec=SPEC, device="cuda"))

    expected = load()
    torch.set_default_device("cuda")
    try:
        batches = load()
    finally:
        torch.set_default_device(None)
    assert_same(batches, expected)


def pack_sequences(samples):
    return torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("target", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_packed_sequence_keeps_its_sizes_on_the_host(count, target):
    (batch,) = Loader(range(1), num_workers=count, collate_fn=pack_sequences, device=target)
    assert batch.data.device.type == target and batch.batch_sizes.tolist() == [2, 2, 1]


def test_devices_without_the_kernel():
    for count in (0, 1):
        (batch,) = Loader(Cycles(1), num_workers=count, spec=SPEC, device="meta")
        assert all(leaf.is_meta for _, leaf in named_tensors(batch))
