import collections

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ddpsync import _C, Bernoulli, Broadcast, Loader, Spec, Uniform, current_properties
from ddpsync.data.collate import collate_lazily
from ddpsync.data.fingerprint import fingerprint
from tests.containers import (
    BATCHES,
    EdgeIndex,
    Moving,
    Protein,
    Registered,
    TensorDict,
    assert_cut,
    every_batch,
    every_target,
    graph,
    graphs,
    sample,
)
from tests.helpers import COUNT, SPEC, assert_same, is_unanimous, refused

any_workers = pytest.mark.parametrize("workers", [0, 1])


def keeps(spec, steps):
    return [spec.draw(step)[COUNT] + 1 for step in range(steps)]


@any_workers
@every_target
@pytest.mark.parametrize("spec", [None, SPEC], ids=["whole", "cut"])
def test_every_tensordict_is_cut_and_moved(workers, target, spec):
    kinds = list(BATCHES) * 2
    loader = Loader(
        kinds,
        None,
        num_workers=workers,
        collate_fn=lambda kind: BATCHES[kind](range(4)),
        spec=spec,
        device=target,
    )
    for kind, batch, keep in zip(kinds, loader, keeps(SPEC, len(kinds)), strict=True):
        assert_cut(batch, BATCHES[kind](range(4)), keep if spec else 4, target)
        if spec and kind == "dense":
            assert batch[COUNT].shape == (4, keep) and batch["x"][..., 0].is_contiguous()


@pytest.mark.parametrize("spec", [None, SPEC], ids=["whole", "cut"])
def test_tensordicts_that_are_pickled_as_a_storage_or_a_file(spec, device, tmp_path):
    whole = TensorDict(x=torch.rand(2, 5000, 4), batch_size=[2])
    dataset = [whole.consolidate(), whole.memmap(tmp_path), whole.clone().share_memory_()]
    batches = Loader(dataset, None, num_workers=1, collate_fn=lambda x: x, spec=spec, device=device)
    for batch, keep in zip(batches, keeps(SPEC, 3) if spec else [4] * 3, strict=True):
        assert batch.device == batch["x"].device == device
        assert torch.equal(batch["x"].cpu(), whole["x"][..., :keep])


@every_batch
@any_workers
def test_a_tensordict_is_a_dataset(kind, workers):
    dataset = BATCHES[kind](range(5))  # it has __getitems__
    batches = Loader(dataset, 2, num_workers=workers, spec=SPEC)
    for batch, expected, keep in zip(batches, DataLoader(dataset, 2), keeps(SPEC, 3), strict=True):
        assert_cut(batch, expected, keep)


SAMPLES = {
    "plain": sample,
    "large": lambda index: sample(index, rows=100_000),
    "ragged": lambda index: sample(index, rows=2 + index),
    "on a device and locked": lambda index: sample(index).to("cpu").lock_(),
    "tensorclass": lambda index: Protein(**sample(index)),
}


@any_workers
@pytest.mark.parametrize("kind", SAMPLES)
def test_samples_collate_as_under_torch(kind, workers):
    dataset = [{"in": SAMPLES[kind](index), "z": torch.rand(4)} for index in range(6)]
    spec = Spec({COUNT: Uniform(0, 3)}, skip=["in/gt_features"])
    batches = Loader(dataset, 2, num_workers=workers, spec=spec)
    for batch, expected, keep in zip(batches, DataLoader(dataset, 2), keeps(spec, 3), strict=True):
        assert_cut(batch["in"], expected["in"], keep)
        assert_same(batch["z"], expected["z"][:, :keep])


def test_importing_tensordict_leaves_plain_tensors_on_the_fast_path():
    assert isinstance(collate_lazily([{"x": torch.ones(1)}], [])["x"], _C.Deferred)


class Stream(IterableDataset):
    def __iter__(self):
        return map(sample, range(6))


@any_workers
def test_a_stream_of_tensordicts(workers):
    batches = Loader(Stream(), 2, num_workers=workers, spec=SPEC)
    for batch, expected, keep in zip(batches, DataLoader(Stream(), 2), keeps(SPEC, 3), strict=True):
        assert_cut(batch, expected, keep)


@any_workers
@pytest.mark.parametrize("kind", ["named and locked", "lazy"])
def test_ranks_take_a_property_from_the_sources_tensordict(process, kind, workers):
    spec = Spec({COUNT: Uniform(0, 3), "label": Broadcast()})
    options = {"num_workers": workers, "spec": spec, "device": process.device}
    loader = Loader(range(8), 2, collate_fn=BATCHES[kind], **options)
    for batch, keep in zip(loader, keeps(spec, 2), strict=True):
        assert batch["x"].shape == (2, 5, keep) and batch["x"].device == process.device
        assert is_unanimous(batch["label"].tolist()) and not is_unanimous(list(batch["name"]))


def with_an_array(samples):
    x = default_collate(samples)
    return Registered({"x": x, "array": x.numpy() + 1, "gt_features": x.numpy()}, "kept")


@any_workers
def test_arrays_and_pytree_nodes_are_cut(workers, device):
    dataset = torch.rand(12, 5000, 4)
    options = {"num_workers": workers, "spec": SPEC, "device": device}
    batches = list(Loader(dataset, 2, collate_fn=with_an_array, **options))
    for batch, x, keep in zip(batches, dataset.split(2), keeps(SPEC, 6), strict=True):
        assert batch.note == "kept" and batch.parts["x"].device == device
        assert_same(batch.parts["x"], x[..., :keep])
        assert np.array_equal(batch.parts["array"], x[..., :keep] + 1)
        assert np.array_equal(batch.parts["gt_features"], x)


def as_tensorclass(samples):
    return BATCHES["tensorclass"](range(len(samples)))


@any_workers
@every_target
def test_a_graph_batch_is_moved_by_its_own_method(workers, target):
    dataset, collate = [graph(index, 5000) for index in range(8)], graphs.Batch.from_data_list
    options = {"num_workers": workers, "spec": Spec({"coin": Bernoulli(0.5)}), "device": target}
    batches = list(Loader(dataset, 2, collate_fn=collate, **options))
    for batch, expected in zip(batches, DataLoader(dataset, 2, collate_fn=collate), strict=True):
        assert type(batch) is type(expected) and batch.name == expected.name
        assert {batch[key].device for key in ("x", "edge_index", "batch", "ptr")} == {target}
        assert batch._slice_dict["x"].is_cpu and batch[1].x.shape == expected[1].x.shape
        if target.type != "meta":
            assert_same(batch.to_dict(), expected.to_dict())
    assert dataset[0].x.is_cpu


@any_workers
@pytest.mark.parametrize("collate", [graphs.Batch.from_data_list, tuple, as_tensorclass])
def test_the_loop_reads_the_properties_of_a_batch_that_is_no_mapping(workers, collate):
    spec = Spec({"coin": Bernoulli(0.5)})
    loader = Loader(
        list(map(graph, range(16))), 2, num_workers=workers, collate_fn=collate, spec=spec
    )
    assert [current_properties() for _ in loader] == [spec.draw(step) for step in range(8)]


def molecule(index):
    result = graphs.HeteroData()
    result["atom"].x = torch.full((3, 4), index)
    result["atom", "bond", "atom"].edge_index = EdgeIndex([[0, 1], [1, 2]], sparse_size=(3, 3))
    return result


@any_workers
def test_heterogeneous_graphs_with_tensor_subclasses(workers, device):
    dataset, collate = list(map(molecule, range(2))), graphs.Batch.from_data_list
    assert type(collate(dataset)["bond"].edge_index) is EdgeIndex
    (batch,) = Loader(dataset, 2, num_workers=workers, collate_fn=collate, device=device)
    edges = batch["bond"].edge_index
    assert type(edges) is EdgeIndex and edges.device == batch["atom"].x.device == device
    assert edges.as_tensor().tolist() == [[0, 1, 3, 4], [1, 2, 4, 5]]


@any_workers
@every_target
def test_an_object_decides_what_moves(workers, target):
    dataset = [Moving(torch.full((20_000,), index)) for index in range(6)]

    def collate(moving):
        return {"first": torch.ones(3), "object": moving, "shared": moving.lengths, "same": moving}

    batches = list(Loader(dataset, None, num_workers=workers, collate_fn=collate, device=target))
    for batch, original in zip(batches, dataset, strict=True):
        moved = batch["object"]
        assert {batch["first"].device, batch["shared"].device, moved.store["x"].device} == {target}
        assert moved.lengths.is_cpu and (moved.moves, original.moves) == (1, 0)
        assert_same(moved.lengths, original.lengths)
        assert original.store["x"].is_cpu
        if target.type != "meta":
            assert_same(moved.store, original.store)


class Views(collections.UserList):
    def to(self, device):
        return Views(view.to(device) for view in self)


@any_workers
def test_default_collation_gives_an_object_real_tensors_to_move(workers):
    (batch,) = Loader([Views([torch.ones(3)])] * 2, 2, num_workers=workers, device="meta")
    assert type(batch) is Views and batch[0].is_meta and batch[0].shape == (2, 3)


def test_a_worker_collates_into_private_memory():
    def collate(samples):
        stacked, graph_batch = default_collate(samples), graphs.Batch.from_data_list([graph(0)] * 2)
        return stacked, stacked.is_shared() or graph_batch.x.is_shared()

    dataset = torch.rand(12, 50_000)
    stacks, are_shared = zip(*Loader(dataset, 2, num_workers=1, collate_fn=collate), strict=True)
    assert_same(torch.cat(stacks), dataset)
    assert not any(are_shared)


@every_batch
def test_fingerprints_cover_tensors_and_non_tensor_data(kind):
    batch, other = BATCHES[kind]([0, 1]), BATCHES[kind]([0, 1]).clone().unlock_()
    assert fingerprint(batch) == fingerprint(other) != fingerprint(BATCHES[kind]([0, 2]))
    assert fingerprint(sample(0)) != fingerprint(sample(0).set_non_tensor("name", "other"))


@pytest.mark.parametrize("make", [sample, graph])
def test_ranks_with_different_samples_are_refused(process, make):
    dataset = [make(index + 10 * process.rank) for index in range(8)]
    with refused("check_data"):
        next(iter(Loader(dataset, 2, collate_fn=list)))


@pytest.mark.parametrize("kind", ["dense", "lazy", "tensorclass"])
def test_gather_takes_a_tensordict(process, kind):
    def reversing(indices):
        return BATCHES[kind]([int(each["label"]) for each in reversed(indices)])

    loader = Loader(list(map(sample, range(7))), 2, collate_fn=reversing, training=False)
    own = torch.cat(list(loader))
    assert_cut(loader.gather(own), BATCHES[kind](range(7)), 4)
    on_device = loader.gather(own.to(process.device))
    assert_cut(on_device, BATCHES[kind](range(7)), 4, process.device)
    with refused("cannot join"):
        loader.gather(TensorDict(x=torch.ones(len(own), 1 + process.rank), batch_size=len(own)))


def test_gather_takes_a_list_of_graphs(process):
    options = {"collate_fn": graphs.Batch.from_data_list, "device": process.device}
    loader = Loader(list(map(graph, range(5))), 2, training=False, **options)
    gathered = loader.gather([each for batch in loader for each in batch.to_data_list()])
    assert_same([each.to_dict() for each in gathered], [graph(i).to_dict() for i in range(5)])
    assert all(each.x.is_cpu for each in gathered)
