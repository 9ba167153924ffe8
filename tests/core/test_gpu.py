"""What only a GPU can show: launches, waits and streams."""

import pytest
import torch

import ddpsync
from ddpsync import _C
from tests.gpus import held_bytes, needs_hardware, occupy_the_stream, require_gpus
from tests.helpers import SPEC, assert_same, openfold_batch, python, sliced

pytestmark = pytest.mark.needs_cuda


def test_the_kernel_was_built():
    assert _C.HAS_CUDA_KERNEL


@needs_hardware
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("count, launches", [(3, 1), (63, 1), (1000, 16)])
def test_one_launch_packs_63_leaves(count, launches):
    batch = [torch.rand(100, 4, device="cuda") for _ in range(count)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ddpsync.trim(batch, 3, pack=True)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(names) == launches and all("ddpsync_pack" in name for name in names)


@needs_hardware
def test_a_graph_replays_the_pack_of_a_large_tree():
    batch = [torch.rand(100, 4, device="cuda") for _ in range(200)]
    ddpsync.trim(batch, 3, pack=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        packed = ddpsync.trim(batch, 3, pack=True)
    ddpsync.trim([leaf.cpu() for leaf in batch], 2, device="cuda")  # reuses any pinned memory
    for leaf in batch:
        leaf.add_(1)
    graph.replay()
    assert_same(packed, [leaf[:, :3] for leaf in batch])


def placed(leaf, source):
    return leaf.pin_memory() if source == "pinned" else leaf.cuda() if source == "cuda" else leaf


sources = pytest.mark.parametrize("source", ["cuda", "pageable", "pinned"])
host_sources = pytest.mark.parametrize("source", ["pageable", "pinned"])


@sources
@pytest.mark.parametrize("count", [63, 64, 200])
def test_large_trees(source, count):
    batch = [torch.rand(5000 if index % 9 == 0 else index, 4) for index in range(count)]
    packed = ddpsync.trim([placed(leaf, source) for leaf in batch], 3, pack=True, device="cuda")
    assert_same(packed, [leaf[:, :3] for leaf in batch])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1:, 3:],
        lambda x: x[::2, ::3],
        lambda x: x.transpose(0, 1),
        lambda x: x[:1].expand(5, -1, -1),
        lambda x: x[:, :1],
        lambda x: x.view(torch.uint8)[..., 1:],
        lambda x: x.permute(2, 0, 1).contiguous().pin_memory().permute(1, 2, 0),
    ],
)
def test_large_pinned_leaves_of_any_strides(view):
    leaf = view(torch.rand(30, 1001, 4).pin_memory())
    uploaded = ddpsync.trim({"x": leaf, "gt_features": leaf}, 3, device="cuda")
    assert_same(uploaded, {"x": leaf[..., :3], "gt_features": leaf})
    assert uploaded["x"].movedim(-1, 0).is_contiguous()


@sources
def test_no_wait_for_queued_kernels(source):
    batch = {"x": placed(torch.rand(2, 50_000, 4), source), "y": torch.rand(2, 4)}
    for is_warm in (False, False, True):  # loading kernels and allocating may wait
        busy = occupy_the_stream(1 if is_warm else 0.2)
        for _ in range(6):
            ddpsync.sync_and_trim(batch, SPEC, step=0, pack=True, device="cuda")
        assert not (is_warm and busy.query())
        busy.synchronize()


@host_sources
def test_a_source_may_be_overwritten_at_once_and_few_wait_on_the_gpu(source):
    leaf, before = placed(torch.empty(1 << 16, 4), source), held_bytes()
    least = torch.empty(12, device="cuda")
    least[0] = 0
    occupy_the_stream()
    for value in range(12):
        leaf.fill_(value)
        least[value] = ddpsync.trim(leaf, 4, device="cuda")[-1, -1]
    leaf.fill_(-1)
    assert held_bytes() - before < 4 * leaf.nbytes
    assert least.tolist() == list(range(12))


@host_sources
def test_an_upload_is_ready_on_the_current_stream(source):
    leaves = [placed(torch.full((1 << 16, 4), value), source) for value in range(3)]
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy_the_stream(0.3)
        uploaded = [ddpsync.trim(leaf, 3, device="cuda") for leaf in leaves]
        assert_same(uploaded, [leaf[:, :3] for leaf in leaves])


@sources
def test_a_gpu_that_is_not_current(source):
    require_gpus(2)
    leaf = torch.rand(50_000, 4)
    given = leaf.to("cuda:1") if source == "cuda" else placed(leaf, source)
    packed = ddpsync.trim(given, 3, pack=True, device="cuda:1")
    assert packed.device.index == 1 and torch.cuda.current_device() == 0
    assert_same(packed, leaf[:, :3])


def test_using_one_gpu_makes_no_context_on_another():
    require_gpus(2)
    script = """
import threading, torch, ddpsync
dataset = [torch.ones(50_000, 4)] * 6
for workers in (1, 0):
    loader = ddpsync.Loader(dataset, num_workers=workers, device="cuda:1")
    assert [batch.sum().item() for batch in loader] == [200_000] * 6
    next(iter(loader))
    last_reference = [loader]
    del loader
    thread = threading.Thread(target=last_reference.clear)  # a new thread starts on GPU 0
    thread.start(), thread.join()
print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
"""
    assert python("-c", script).stdout == "[False, True]\n"


def test_a_forked_child_may_drop_a_loader_in_the_middle_of_an_upload():
    script = """
import os, torch
from ddpsync.data.transport import SharedBatch, Slabs
from ddpsync.data.upload import Uploader
slabs, gpu = Slabs(1, is_pinned=True), torch.device("cuda", 0)
uploader = Uploader(slabs, gpu, 1)
finish = uploader.start(SharedBatch(slabs.arena, slabs.prepare(torch.ones(9))(True)), gpu)
if os.fork() == 0:
    del finish, uploader, slabs
    os._exit(0)
print(os.wait()[1], finish().sum().item())
"""
    done = python("-W", "ignore::DeprecationWarning", "-c", script)
    assert (done.stdout, done.stderr) == ("0 9.0\n", "")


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
