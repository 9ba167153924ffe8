"""Every `group=` takes a one-dimensional `DeviceMesh`."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import ddpsync
from tests.helpers import Noisy, count_of, everyone, indices_of, openfold_batch, refused


def calls(rank):
    """Each returns what depends on its group."""
    return [
        lambda group: ddpsync.broadcast(rank, group=group),
        lambda group: ddpsync.all_reduce(rank, "sum", group),
        lambda group: count_of(ddpsync.sync_and_trim(openfold_batch(), step=3, group=group)),
        lambda group: indices_of(ddpsync.Loader(range(8), shuffle=True, group=group)),
        lambda group: ddpsync.audit(ddpsync.Loader(Noisy(8), group=group), group=group).findings,
        lambda group: monitored_ranks(group),
    ]


def monitored_ranks(group):
    model = torch.nn.Linear(1, 1)
    monitor = ddpsync.Monitor(model, group=group)
    for batch in monitor.watch([torch.ones(1)] * 12):
        model(batch).backward()
    return monitor.report().ranks


@pytest.mark.ranks(4, backends=["gloo"])
def test_a_dimension_of_a_mesh_is_its_group(process):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for call in calls(process.rank):
        assert call(mesh["dp"]) == call(mesh.get_group("dp"))
        with refused(r"2 dimensions, \('dp', 'tp'\).*mesh\['dp'\]"):
            call(mesh)
    assert everyone(ddpsync.all_reduce(process.rank, "sum", mesh["dp"])) == [2, 4, 2, 4]
    assert everyone(ddpsync.broadcast(process.rank, group=mesh["tp"])) == [0, 0, 2, 2]


@pytest.mark.ranks(3)
def test_a_mesh_of_some_ranks(process):
    mesh = DeviceMesh(process.device.type, [1, 2])
    if process.rank == 0:
        with refused("a mesh without this rank"):
            ddpsync.all_reduce(1, "sum", mesh)
    else:
        assert ddpsync.all_reduce(process.rank, "sum", mesh) == 3
