"""What only a GPU can show: launches, waits and streams."""

import pytest
import torch

import ddpsync
from ddpsync import _C
from tests.helpers import SPEC, assert_same, openfold_batch, sliced

pytestmark = pytest.mark.needs_cuda


def occupy_the_stream():
    """Returns an event that stays pending for about a second."""
    torch.cuda._sleep(2_000_000_000)
    return torch.cuda.current_stream().record_event()


def test_the_kernel_was_built():
    assert _C.HAS_CUDA_KERNEL


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("count", [3, 1000])
def test_one_launch_packs_the_tree(count):
    batch = [torch.rand(100, 4, device="cuda") for _ in range(count)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ddpsync.trim(batch, 3, pack=True)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    (kernel,) = [name for name in names if "Memcpy" not in name]
    assert "ddpsync_pack" in kernel


@pytest.mark.parametrize("source", ["cuda", "pageable", "pinned"])
def test_no_wait_for_queued_kernels(source):
    batch = openfold_batch(device="cuda" if source == "cuda" else "cpu")
    if source == "pinned":
        batch["msa_feat"] = batch["msa_feat"].pin_memory()
    ddpsync.sync_and_trim(batch, SPEC, step=0, pack=True, device="cuda")  # loads the kernels
    busy = occupy_the_stream()
    ddpsync.sync_and_trim(batch, SPEC, step=0, pack=True, device="cuda")
    assert not busy.query()
    busy.synchronize()


def test_a_pinned_source_may_be_overwritten_at_once():
    leaf = torch.ones(4_000_000, 4).pin_memory()
    occupy_the_stream()
    uploaded = ddpsync.trim(leaf, 3, device="cuda")
    leaf.zero_()
    assert uploaded.min() == 1


def test_a_pack_is_ordered_on_the_current_stream():
    batch = openfold_batch(device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy_the_stream()
        batch["msa_feat"].fill_(7)
        packed = ddpsync.trim(batch, 2, pack=True)
        packed["msa_feat"].record_stream(torch.cuda.default_stream())
        assert_same(packed, sliced(batch, 2))


def test_views_allocate_nothing_and_a_pack_only_its_output():
    leaf = torch.rand(1 << 16, 4, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = [ddpsync.trim(leaf, 2), ddpsync.trim(leaf, 2, pack=True)]
    assert torch.cuda.max_memory_allocated() - before == results[1].nbytes
