import collections
import gc
import io
import itertools
import multiprocessing
import os
import resource
import signal
import types
import warnings

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from ddpsync import Choice, Loader, Spec
from tests.helpers import (
    COUNT,
    SPEC,
    Cycles,
    arena_files,
    assert_same,
    python,
    refused,
    slab_bytes,
)

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def no_arena_is_left():
    yield
    gc.collect()
    assert not arena_files()


def assorted(index):
    values = torch.arange(30_000.0).view(100, 300) + index
    return {
        "tensors": [
            values,
            values.T,
            values[::2, :3].half(),
            values > 9,
            torch.empty(0, 3),
            torch.tensor(index),
        ],
        "numpy": (values.numpy().copy(), np.float32(index), np.arange(3)),
        "python": Pair(index, {"float": index / 2, "text": str(index), "flag": index > 1}),
        "promoted": torch.ones(2, dtype=[torch.int, torch.float][index % 2]),
        "promoted array": np.ones(2, [np.int64, np.float32][index % 2]),
        "outside the tree": collections.deque([values[0]]),
    }


@pytest.mark.parametrize("workers, method", [(0, None), (2, "fork"), (1, "spawn")])
def test_the_results_are_default_collates(workers, method):
    dataset = [assorted(index) for index in range(5)]
    batches = list(Loader(dataset, 2, num_workers=workers, multiprocessing_context=method))
    for batch, expected in zip(batches, DataLoader(dataset, 2), strict=True):
        assert_same(batch.pop("outside the tree")[0], expected.pop("outside the tree")[0])
        assert_same(batch, expected)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([1, 3, 70, 300]), min_size=2, max_size=2),
    st.integers(1, 3),
    st.sampled_from([2, 4, 21]),
    st.booleans(),
    st.data(),
)
def test_stack_trim_and_pack_in_one_pass(device, shape, size, cycles, is_transposed, data):
    axis, count = data.draw(st.integers(0, 2)), data.draw(st.integers(0, cycles - 1))
    shape.insert(axis, cycles)
    samples = [
        torch.rand(shape[::-1]).permute(2, 1, 0) if is_transposed else torch.rand(shape)
        for _ in range(size)
    ]
    spec = Spec({COUNT: Choice([count])}, dim=axis + 1, cycles=cycles)
    for workers in (0, 1):
        (batch,) = Loader(samples, size, num_workers=workers, spec=spec, device=device)
        assert_same(batch, torch.stack(samples).narrow(axis + 1, 0, count + 1))
        assert batch.movedim(axis + 1, 0).is_contiguous() and batch.device == device


def test_of_21_cycles_one_is_moved_and_kept():
    dataset = Cycles(8, rows=100_000, cycles=21)
    loader = Loader(
        dataset, num_workers=1, prefetch_factor=2, spec=Spec({COUNT: Choice([0])}, cycles=21)
    )
    batches = iter(loader)
    batch = next(batches)
    assert batch["x"].untyped_storage().nbytes() == 400_000 and slab_bytes() < 4 * 1_300_000


def odd_collate(samples):
    image = torch.rand(2, 3, 80, 80).to(memory_format=torch.channels_last)
    return types.SimpleNamespace(
        image=image,
        same=image,
        sparse=torch.eye(2).to_sparse(),
        weight=torch.ones(2, requires_grad=True),
    )


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_users_collate_fn_may_return_anything():
    (batch,) = Loader(range(1), num_workers=1, collate_fn=odd_collate)
    assert batch.image is batch.same and batch.image.is_contiguous(
        memory_format=torch.channels_last
    )
    assert batch.sparse.is_sparse and batch.weight.requires_grad
    with refused("cannot leave its worker"):
        list(Loader(range(1), num_workers=1, collate_fn=lambda samples: lambda: 0))


def awkward_arrays():
    grid = np.arange(40_000.0).reshape(200, 200)
    return [
        grid,
        grid.T,
        grid[::-1, ::3],
        np.broadcast_to(np.half(2), (3, 4)),
        grid.astype(">f4"),
        grid.astype(np.clongdouble)[:2],
        np.array(True),
        np.empty((0, 3), np.uint16),
        np.array(["text"] * 999),
        np.array([None, {}]),
        np.zeros(3, [("a", "i4"), ("b", "f8")]),
        np.ma.masked_less(grid, 5),
    ]


def test_arrays_and_bytes_arrive_whole_and_editable(device):
    def collate(samples):
        return awkward_arrays(), bytes(samples) * 100_000, torch.tensor(samples)

    batches = list(Loader(range(30), num_workers=1, collate_fn=collate, device=device))
    for index, (arrays, text, label) in enumerate(batches):
        assert text == bytes([index]) * 100_000 and label.item() == index
        for array, expected in zip(arrays, awkward_arrays(), strict=True):
            assert (type(array), array.dtype) == (type(expected), expected.dtype)
            assert np.array_equal(array, expected) and array.flags.writeable
        arrays[0] += 1


def check(batch, dataset, index):
    assert_same(batch, default_collate([dataset[index]]))


@pytest.mark.parametrize("persistent", [False, True])
def test_kept_batches_are_never_overwritten(device, persistent):
    dataset = Cycles(60)
    loader = Loader(dataset, num_workers=2, persistent_workers=persistent, device=device)
    kept = list(loader)
    kept += itertools.islice(loader, 3, 4)
    kept += loader
    del loader
    for batch, index in zip(kept, [*range(60), 3, *range(60)], strict=True):
        check(batch, dataset, index)


@pytest.mark.parametrize(
    "keep", [lambda x: x[0, 5:], torch.Tensor.numpy, torch.Tensor.detach, torch.from_dlpack]
)
def test_kept_views_are_never_overwritten(keep):
    dataset = Cycles(30)
    kept = [keep(batch["x"]) for batch in Loader(dataset, num_workers=1)]
    for index, view in enumerate(kept):
        assert (view == keep(dataset[index]["x"][None])).all()


def test_two_loaders_at_once_with_shapes_that_change():
    dataset = [
        torch.full((int(size),), index)
        for index, size in enumerate(np.geomspace(10, 10**6, 30)[np.arange(30) * 7 % 30])
    ]
    for index, pair in enumerate(
        zip(Loader(dataset, num_workers=1), Loader(dataset, num_workers=2), strict=True)
    ):
        assert_same(pair, (dataset[index][None],) * 2)


def test_batches_are_ordinary_tensors():
    dataset = Cycles(1)
    (batch,) = Loader(dataset, num_workers=1)
    saved = io.BytesIO()
    torch.save(batch, saved)
    saved.seek(0)
    check(torch.load(saved, weights_only=True), dataset, 0)
    batch["x"].resize_(10**6).zero_()
    assert_same(batch["y"][0], dataset[0]["y"])


def test_a_forked_child_neither_frees_a_batch_nor_sees_it_change():
    dataset = Cycles(40)
    batches = iter(Loader(dataset, num_workers=1))
    held = [next(batches), next(batches)]
    proceed = multiprocessing.Event()

    def child():
        held.pop(0)
        proceed.wait()
        assert held[0]["x"].numpy()[0, 0, 0] == 1

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    held.pop()
    assert sum(1 for _ in batches) == 38
    proceed.set()
    process.join()
    assert process.exitcode == 0
    check(held[0], dataset, 0)


def test_slabs_and_descriptors_stay_flat():
    loader = Loader(
        Cycles(150), num_workers=2, prefetch_factor=2, persistent_workers=True, spec=SPEC
    )
    one_batch, labels, counts = 8192 * 4 * 12 + 8192, [], set()
    for _ in range(4):
        next(iter(loader))
        for batch in loader:
            labels.append(batch["index"])
            assert slab_bytes() <= 6 * one_batch
        counts.add(psutil.Process().num_fds())
    assert len(counts) == 1


def test_keeping_one_leaf_returns_the_rest_of_its_batch():
    dataset = [{"small": torch.ones(1 << 15), "large": torch.ones(1 << 20)}] * 60
    loader = Loader(dataset, num_workers=1, prefetch_factor=2, persistent_workers=True)
    kept = [batch["small"] for batch in loader]
    assert slab_bytes() < 60 * (1 << 17) + 9 * (1 << 22)
    assert all(leaf.min() == 1 for leaf in kept)


def shared_bytes_in_memory():
    """Also of arenas that are closed, and live on in the mappings of kept tensors."""
    maps = psutil.Process().memory_maps()
    return sum(each.rss for each in maps if "memfd:ddpsync" in each.path)


def test_keeping_one_leaf_of_each_epochs_last_batch_leaks_nothing():
    """That batch is alive when the next epoch forks its worker."""
    large = 1 << 22
    loader = Loader(
        [{"small": torch.ones(1 << 14), "large": torch.ones(large // 4)}] * 4, num_workers=1
    )
    kept = []
    for _ in range(12):
        for batch in loader:  # noqa: B007
            pass
        kept.append(batch["small"])
        assert shared_bytes_in_memory() < 8 * large
    bystander = iter(Loader(range(9), num_workers=1))
    next(bystander)
    del batch, loader
    assert shared_bytes_in_memory() < 1.5 * large  # the bystander's worker can still see one
    del bystander
    assert shared_bytes_in_memory() < 13 * (1 << 17) and all(leaf.min() == 1 for leaf in kept)


def test_slabs_outlast_their_workers_and_abandoned_passes():
    dataset = Cycles(12)
    loader = Loader(dataset, num_workers=2, prefetch_factor=2, training=False)
    check(next(iter(loader)), dataset, 0)
    (arena,) = [path.stat().st_ino for path in arena_files()]
    for _ in range(25):
        next(iter(loader))
    assert [path.stat().st_ino for path in arena_files()] == [arena]
    assert slab_bytes() <= 7 * (8192 * 4 * 12 + 8192)
    for index, pair in enumerate(zip(loader, loader, strict=True)):
        check(pair[0], dataset, index), check(pair[1], dataset, index)


def test_slabs_shrink_after_one_huge_batch():
    loader = Loader(
        [torch.ones(1 << 23)] + [torch.ones(1 << 15)] * 200,
        num_workers=1,
        prefetch_factor=2,
        persistent_workers=True,
    )
    for _ in loader:
        pass
    assert slab_bytes() < 1 << 22


def test_an_early_break_stops_the_workers():
    before = set(multiprocessing.active_children())
    for _ in Loader(Cycles(50), num_workers=2):
        break
    assert set(multiprocessing.active_children()) <= before and not arena_files()


def test_persistent_workers_serve_one_iterator():
    loader = Loader(range(9), num_workers=1, persistent_workers=True)
    old = iter(loader)
    next(old), next(old), loader.set_epoch(0), next(iter(loader))
    with refused("newer iterator"):
        next(old)


def test_a_worker_leaves_the_garbage_of_its_parent_alone():
    script = """
import gc, os, weakref, ddpsync
class Cyclic:
    pass
def litter():
    global garbage
    cyclic = Cyclic()
    cyclic.itself, garbage = cyclic, weakref.ref(cyclic)
gc.freeze()
os.register_at_fork(before=litter, after_in_child=gc.collect)
look = lambda samples: (garbage() is not None, gc.isenabled())
print(*ddpsync.Loader([0], num_workers=1, collate_fn=look), gc.isenabled())
print(gc.get_freeze_count() > 10_000)
"""
    assert python("-c", script).stdout == "(True, True) True\nTrue\n"


@pytest.mark.parametrize("persistent", [False, True])
def test_exit_with_a_live_iterator_is_quiet(device, persistent):
    script = f"""
import sys, ddpsync
sys.excepthook = lambda *_: None  # keeps this module until others have been cleared
options = dict(num_workers=1, persistent_workers={persistent}, device="{device}")
batches = iter(ddpsync.Loader(range(9), **options))
print(next(batches).item())
"""
    done = python("-W", "ignore", "-c", script)
    assert (done.stdout, done.stderr) == ("0\n", "")


def die_at_three(samples):
    if samples == [3]:
        os.kill(os.getpid(), signal.SIGKILL)
    return samples


def test_a_killed_worker_is_an_error():
    with pytest.raises(RuntimeError, match="worker"):
        list(Loader(range(8), num_workers=2, collate_fn=die_at_three))


def test_running_out_of_memory_is_an_error():
    def limit(worker):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    with refused("cannot get .* bytes of shared memory"):
        list(Loader([torch.ones(1 << 20)], num_workers=1, worker_init_fn=limit))


def test_running_out_of_descriptors_is_an_error():
    loader, limits = Loader(range(2), num_workers=1), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with refused("Too many open files.*ulimit"):
            list(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(list(loader)) == 2


def test_nothing_goes_through_dev_shm():
    for _ in Loader([assorted(0)["tensors"]] * 3, num_workers=1):
        assert not [
            each for each in psutil.Process().memory_maps() if "/dev/shm/torch" in each.path
        ]


def test_pin_memory_uses_torchs_allocator():
    dataset = Cycles(4)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no accelerator")
        for index, batch in enumerate(Loader(dataset, num_workers=1, pin_memory=True)):
            check(batch, dataset, index)
            assert batch["x"].is_pinned() == torch.cuda.is_available()
