import contextlib
import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ddpsync import Bernoulli, Broadcast, Choice, Computed, Loader, Spec, Uniform, sync_and_trim
from tests.helpers import (
    COUNT,
    SPEC,
    Cycles,
    assert_same,
    count_of,
    counting_collectives,
    everyone,
    generator_states,
    is_unanimous,
    openfold_batch,
    refused,
    seed_everything,
    sliced,
)


def check_trimmed(result, batch):
    count = count_of(result)
    expected = sliced(batch, count + 1) | {COUNT: torch.full((2, count + 1), count)}
    assert_same(result, expected)
    assert result[COUNT].device == result["aatype"].device
    return count


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("spec", [None, SPEC])
@pytest.mark.parametrize("with_step", [False, True])
def test_ranks_agree_however_they_are_seeded(process, spec, with_step):
    seed_everything(process.rank)
    batch = openfold_batch(device=process.device, seed=process.rank)
    before = generator_states()
    counts = [
        check_trimmed(
            sync_and_trim(batch, spec, step=step if with_step else None, pack=step % 2 == 0), batch
        )
        for step in range(40)
    ]
    assert is_unanimous(counts) and set(counts) == {0, 1, 2, 3}
    assert not with_step or counts == [SPEC.draw(step)[COUNT] for step in range(40)]
    assert generator_states() == before and COUNT not in batch


def test_the_number_of_collectives(process):
    batch = openfold_batch() | {"scale": 1.0}
    spec = Spec({COUNT: Uniform(0, 3), "coin": Bernoulli(0.5)})
    held = Spec({COUNT: Uniform(0, 3), "scale": Broadcast()})
    for each in (spec, held):
        sync_and_trim(batch, each, step=0)
    for call, expected in [
        (functools.partial(sync_and_trim, batch, spec, step=1), 0),
        (functools.partial(sync_and_trim, batch, held, training=False), 0),
        (functools.partial(sync_and_trim, batch, spec), 1),
        (functools.partial(sync_and_trim, batch, held, step=1), 1),
    ]:
        with counting_collectives() as collectives:
            call()
            assert collectives() == expected


def test_a_spec_built_anew_each_step_still_varies(process):
    assert len({sync_and_trim({}, Spec({"x": Uniform(0, 999)}))["x"] for _ in range(5)}) > 1


@pytest.mark.parametrize("step", [None, 3])
def test_a_count_in_the_batch_is_the_sources_and_a_second_call_changes_nothing(process, step):
    batch = openfold_batch(device=process.device)
    once = sync_and_trim(batch | {COUNT: torch.full((2, 4), process.rank + 1)}, step=step, src=1)
    assert check_trimmed(once, batch) == 2
    assert_same(sync_and_trim(once, step=step), once)


@pytest.mark.parametrize("step", [None, 3])
def test_a_second_call_with_a_spec_changes_nothing(process, step):
    for _ in range(8):
        once = sync_and_trim(openfold_batch(), SPEC, step=step)
        assert_same(sync_and_trim(once, SPEC, step=step), once)


def test_values_that_only_the_source_knows(process):
    spec = Spec(
        {
            COUNT: Choice([1]),
            "late": lambda rng, step: (time.time(),),
            "scale": Broadcast(),
            "weights": Broadcast(),
            "by_cycle": Broadcast(),
        },
        cycles=4,
    )
    own = {
        "scale": process.rank + 0.5,
        "weights": torch.full((2,), process.rank),
        "by_cycle": torch.full((2, 4), process.rank),
    }
    result = sync_and_trim(openfold_batch() | own, spec)
    assert is_unanimous(result["late"]) and result["scale"] == 0.5
    assert result["weights"].tolist() == [0, 0] and result["by_cycle"].tolist() == [[0, 0]] * 2


def test_a_random_number_of_collectives_does_not_hang(process):
    seed_everything(process.rank)
    layer_drop = Spec({f"layer{number}": Bernoulli(0.5) for number in range(24)})
    for step in range(4):
        for name, is_kept in sync_and_trim({}, layer_drop, step=step).items():
            assert not is_kept or is_unanimous(name)


@pytest.mark.ranks(3)
def test_subgroups_agree_among_themselves(process):
    groups = dist.new_group([0]), dist.new_group([1, 2])
    group = groups[process.rank > 0]
    result = sync_and_trim(openfold_batch() | {COUNT: process.rank}, group=group)
    assert everyone(count_of(result)) == [0, 1, 1]


def test_specs_that_differ(process):
    spec = Spec({COUNT: Uniform(0, 3)}, seed=100 + process.rank)
    with refused("specs differ.*rank 0 has .*seed=100.*rank 1 has .*seed=101"):
        sync_and_trim(openfold_batch(), spec, step=0)
    with refused("specs differ") if process.rank else contextlib.nullcontext():
        sync_and_trim(openfold_batch(), spec)
    assert is_unanimous(count_of(sync_and_trim(openfold_batch())))


@pytest.mark.parametrize("bad_rank", [0, 1])
@pytest.mark.parametrize("step", [None, 0])
def test_a_rank_with_a_bad_batch_takes_part_before_it_raises(process, bad_rank, step):
    group = dist.new_group()
    batch = openfold_batch() | ({"xyz": torch.rand(2, 3)} if process.rank == bad_rank else {})
    raises = process.rank == bad_rank or bad_rank == 0 or step is not None
    with refused("'xyz'.*skip=") if raises else contextlib.nullcontext():
        sync_and_trim(batch, step=step, group=group)
    assert is_unanimous(count_of(sync_and_trim(openfold_batch(), step=step, group=group)))


def test_a_bad_batch_after_good_ones_whose_count_is_broadcast(process):
    group, good = dist.new_group(), openfold_batch() | {COUNT: 1}
    for batch in (good, None if process.rank else good, good):
        with contextlib.nullcontext() if batch else refused("must be a mapping"):
            assert count_of(sync_and_trim(batch, step=0, group=group)) == 1


def test_functions_that_differ(process):
    with refused("draws differ.*rank 1"):
        sync_and_trim({}, Spec({"own": lambda rng, step: process.rank}), step=0)


def test_a_rank_that_was_already_cut_shorter(process):
    cycles = 1 if process.rank else 3
    batch = openfold_batch(cycles) | {COUNT: torch.full((2, cycles), cycles - 1)}
    with refused("OpenFoldDataLoader") if process.rank else contextlib.nullcontext():
        assert count_of(sync_and_trim(batch)) == 2


def test_evaluation_keeps_every_cycle():
    batch = openfold_batch(21)
    assert check_trimmed(sync_and_trim(batch, training=False), batch) == 20


def test_properties_take_the_batchs_layout(device):
    spec = Spec(
        {COUNT: Choice([1]), "coin": Bernoulli(1), "rate": Choice([0.5]), "mode": Choice(["a"])},
        cycles=4,
    )
    result = sync_and_trim(openfold_batch(device=device), spec, step=0)
    assert_same(
        [result[name] for name in ("coin", "rate", "mode")],
        [torch.full((2, 2), True), torch.full((2, 2), 0.5), "a"],
    )


@pytest.mark.parametrize(
    "shapes, dim, expected",
    [
        ([(3, 5, 4), (3, 4), (1, 1)], -1, (3, 2)),
        ([(3, 4), (5, 4)], -1, (2,)),
        ([(4, 4), (4,)], -1, (4, 2)),
        ([(5, 4), (4,)], -1, (2,)),
        ([(4, 3), (4, 3, 5)], 0, (2,)),
        ([(3, 4, 5)], 1, (3, 2)),
        ([(3, 4, 5)], -2, (3, 2, 1)),
    ],
)
def test_the_shape_of_a_property(shapes, dim, expected):
    result = sync_and_trim(
        {"leaves": [torch.rand(shape) for shape in shapes]},
        Spec({COUNT: Choice([1])}, dim=dim, cycles=4),
        step=0,
    )
    assert result[COUNT].shape == expected


def test_without_a_count_nothing_is_trimmed_and_values_stay_python():
    batch = {"x": torch.rand(3), "y": torch.rand(5)}
    assert_same(sync_and_trim(batch, Spec({COUNT: Choice([1])}, recycles=None)), batch | {COUNT: 1})


def test_leaves_already_at_the_count_may_stand_beside_full_ones():
    spec = Spec({COUNT: Choice([1, 3], weights=[1, 1e-30])})
    batch = {"built": torch.rand(2, 2), "full": torch.rand(2, 4)}
    assert_same(
        sync_and_trim(tuple(batch.values()), spec, step=0), (batch["built"], batch["full"][:, :2])
    )
    with refused("leaf 'xyz'"):
        sync_and_trim(batch | {"xyz": torch.rand(2, 3)}, spec, step=0)


@pytest.mark.parametrize(
    "batch, spec, message",
    [
        ([torch.rand(4)], None, "must be a mapping"),
        ({"name": "a"}, None, "no tensors"),
        (openfold_batch() | {COUNT: 4}, None, "5 are to be kept"),
        (openfold_batch() | {COUNT: -1}, None, "at least 0"),
        (openfold_batch() | {COUNT: torch.tensor(1.5)}, None, "integer"),
        (openfold_batch() | {COUNT: torch.tensor([1, 2])}, None, r"holds \[1, 2\]"),
        (openfold_batch(), Spec({COUNT: lambda rng, step: 0.5}), "integer"),
        (openfold_batch(), Spec({"scale": Broadcast()}), "'scale' is Broadcast"),
        (openfold_batch(), {COUNT: Uniform(0, 3)}, "must be a ddpsync.Spec"),
    ],
)
def test_bad_input(batch, spec, message):
    with refused(message):
        sync_and_trim(batch, spec)


def collate(samples, spec=None):
    return sync_and_trim(default_collate(samples), spec)


@pytest.mark.parametrize("workers, method", [(0, None), (2, "fork"), (1, "spawn")])
def test_in_the_collate_fn_of_a_plain_data_loader(process, workers, method):
    dataset = Cycles(12, rows=5)
    batches = list(
        DataLoader(dataset, num_workers=workers, collate_fn=collate, multiprocessing_context=method)
    )
    counts = [count_of(batch) for batch in batches]
    assert is_unanimous(counts)
    for index, batch in enumerate(batches):
        assert_same(batch["x"], dataset[index]["x"][None, :, : counts[index] + 1])
        assert not workers or batch["x"].untyped_storage().nbytes() == batch["x"].nbytes
    assert not workers or counts == [SPEC.draw(step)[COUNT] for step in range(12)]


class Stream(IterableDataset):
    def __iter__(self):
        yield {"x": torch.rand(4)}


def test_a_worker_of_a_stream_has_no_step():
    with refused("IterableDataset.*spec="):
        list(DataLoader(Stream(), num_workers=1, collate_fn=collate))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("spec", [None, SPEC])
def test_a_count_in_the_batch_is_kept_with_and_without_workers(process, spec):
    dataset = [{"x": torch.rand(5, 4), COUNT: 3}] * 8

    def counts(workers):
        collate_fn = functools.partial(collate, spec=spec)
        return [
            count_of(b) for b in DataLoader(dataset, num_workers=workers, collate_fn=collate_fn)
        ]

    assert counts(0) == [3] * 8
    with (
        refused("source rank.*training step")
        if process.world_size > 1
        else contextlib.nullcontext()
    ):
        assert counts(1) == [3] * 8


@pytest.mark.parametrize(
    "shape, count, options, kept",
    [
        ((1, 256), Uniform(0, 3), {}, None),
        ((1, 7, 21), Uniform(0, 3), {}, None),
        ((1, 7, 21), Uniform(0, 3), {"cycles": 21}, 4),
        ((1, 7, 21), Uniform(0, 3, evaluate=20), {}, 21),
        ((1, 7, 4), Uniform(0, 3, evaluate=1), {}, 2),
        ((1, 7, 2), Uniform(0, 3, evaluate=1), {}, 2),
        ((1, 7, 3), Uniform(0, 3, evaluate=1), {}, None),
        ((1, 7, 9), Computed(lambda rng, step: 1, evaluate=1), {}, 2),
        ((1, 7, 9), Computed(lambda rng, step: 1, evaluate=1), {"cycles": 4}, None),
    ],
)
def test_only_expected_cycles_are_cut(shape, count, options, kept):
    spec = Spec({COUNT: count}, **options)
    with contextlib.nullcontext() if kept else refused("cycles=.*recycles=None"):
        assert sync_and_trim({"x": torch.ones(shape)}, spec, training=False)["x"].shape[-1] == kept


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("shape, dim", [((5, 4), -1), ((4, 5), 1)])
def test_a_leaf_with_only_the_batchs_dimension_is_never_cut(size, shape, dim):
    spec = Spec({COUNT: Choice([1])}, dim=dim, cycles=4)
    samples = [{"x": torch.rand(shape), "label": label} for label in range(size)]
    for batch in (
        sync_and_trim(default_collate(samples), spec, step=0),
        *Loader(samples, size, spec=spec),
        *Loader(samples, size, spec=spec, num_workers=1),
    ):
        assert batch["label"].tolist() == list(range(size)) and batch["x"].shape[dim] == 2
        assert batch[COUNT].shape == (size, 2)


def test_a_loader_of_numbers_has_no_cycles():
    with refused("recycles=None"):
        list(Loader(range(8), 4, spec=SPEC))


@pytest.mark.parametrize("name", ["typo", COUNT, 3])
def test_an_explicit_count_must_be_a_property(name):
    with refused("none of the properties"):
        Spec({"iterations": Uniform(0, 3)}, recycles=name)


class Repeated(IterableDataset):
    def __iter__(self):
        return iter([{"x": torch.rand(5, 4), COUNT: torch.tensor(1)}] * 6)


def collate_with_an_equal_spec(samples):
    return sync_and_trim(default_collate(samples), Spec({COUNT: Uniform(0, 3)}))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"spec": SPEC},
        {"spec": SPEC, "collate_fn": collate_with_an_equal_spec},
        {"spec": Spec({COUNT: Broadcast()})},
    ],
)
def test_a_loader_packs_wherever_it_trims(workers, options):
    batches = list(Loader(Repeated(), num_workers=workers, **options))
    drawn = [options["spec"].draw(step).get(COUNT, 1) for step in range(6)]
    assert [batch["x"].shape[-1] - 1 for batch in batches] == drawn
    assert all(batch["x"].movedim(-1, 0).is_contiguous() for batch in batches)


def test_specs_are_equal_if_they_draw_alike():
    def spec(offset):
        return Spec({"x": lambda rng, step: step + offset})

    assert spec(1) == spec(1) != spec(2) and len({spec(1), spec(1)}) == 1
