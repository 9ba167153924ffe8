"""Plain DDP, FSDP and Accelerate, each on two ranks."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ddpsync import Loader, audit
from examples.toy import Proteins, Recycler
from tests.helpers import (
    SPEC,
    InPlaceBuckets,
    count_of,
    everyone,
    indices_of,
    is_unanimous,
    joined,
    seed_everything,
)


def train(model, batches):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in batches:
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
        seen.append(batch)
    return seen


def assert_covers_and_agrees(batches, length):
    assert is_unanimous([count_of(batch) for batch in batches])
    assert sorted(
        joined(everyone(indices_of(batch["batch_idx"][:, 0] for batch in batches)))
    ) == list(range(length))


def test_ddp_learns_what_one_process_does_from_the_same_batches(process):
    torch.manual_seed(0)
    model = Recycler().to(process.device)
    alone = copy.deepcopy(model)
    loader = Loader(
        Proteins(12), shuffle=True, seed=0, spec=SPEC, num_workers=1, device=process.device
    )
    assert_covers_and_agrees(train(DistributedDataParallel(model), loader), 12)

    in_pairs = Loader(Proteins(12), shuffle=True, seed=0, spec=SPEC, device=process.device)
    hands = everyone([torch.utils._pytree.tree_map(torch.Tensor.cpu, batch) for batch in in_pairs])
    train(
        alone,
        (
            torch.utils._pytree.tree_map(lambda *parts: torch.cat(parts).to(process.device), *step)
            for step in zip(*hands, strict=True)
        ),
    )
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


def test_fsdp_whose_every_cycle_is_a_collective(process):
    if process.device.type == "cpu" and torch.__version__ < "2.6":
        pytest.skip("this FSDP needs a GPU")
    from torch.distributed._composable.fsdp import fully_shard

    seed_everything(process.rank)
    mesh, model = init_device_mesh(process.device.type, (2,)), Recycler().to(process.device)
    for part in (model.trunk, model):
        fully_shard(part, mesh=mesh)
    loader = Loader(Proteins(16), shuffle=True, spec=SPEC, device=process.device)
    assert_covers_and_agrees(train(model, loader), 16)


def accelerator_for(process):
    return pytest.importorskip("accelerate").Accelerator(cpu=process.device.type == "cpu")


def test_accelerate_leaves_the_loader_alone(process):
    original = Loader(Proteins(12), shuffle=True, spec=SPEC, device=process.device)
    model, loader = accelerator_for(process).prepare(Recycler(), original)
    assert loader is original and isinstance(model, DistributedDataParallel)
    assert_covers_and_agrees(train(model, loader), 12)


def test_auditing_accelerate(process):
    accelerator = accelerator_for(process)
    seed_everything(process.rank)

    def kinds(**options):
        return {
            finding.kind
            for finding in audit(accelerator.prepare(DataLoader(range(201), **options))).findings
        }

    assert kinds(batch_size=2, shuffle=True) == set()
    assert "missed-data" in kinds(sampler=DistributedSampler(range(201)))
    buckets = InPlaceBuckets(201)
    buckets.batch_size = 1
    buckets.buckets = [[index] for index in range(201)]
    assert kinds(batch_sampler=buckets) == {"same-data", "missed-data"}
    assert not accelerator.gradient_state.in_dataloader
