"""`current_properties()` in the training loop."""

import concurrent.futures

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpsync import Bernoulli, Broadcast, Loader, Spec, current_properties
from tests.helpers import STEP_SPEC, is_unanimous, refused


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(5))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [range(5), Numbers()])
def test_they_belong_to_the_batch_of_the_step(workers, dataset):
    spec = Spec({"step": lambda rng, step: step, "coin": Bernoulli(0.5)})
    loader = Loader(dataset, num_workers=workers, spec=spec, accumulate=2)
    assert [current_properties() for _ in loader] == [spec.draw(step // 2) for step in range(5)]
    assert current_properties(None) is None and current_properties(default={}) == {}
    with refused("pass it a default"):
        current_properties()


def test_broadcast_values_are_the_source_ranks(process):
    samples = [{"scale": torch.tensor(float(index))} for index in range(6)]
    for batch in Loader(samples, None, spec=Spec({"scale": Broadcast()})):
        assert current_properties() == {"scale": batch["scale"].item()}
        assert is_unanimous(current_properties())


def test_two_live_passes_are_ambiguous():
    one, other = Loader(range(4), spec=STEP_SPEC), Loader(range(4), spec=STEP_SPEC, accumulate=4)
    pairs = zip(one, other, strict=True)
    next(pairs), next(pairs)
    with refused("2 Loaders"):
        current_properties(default=None)
    assert (one.current_properties(), other.current_properties()) == ({"step": 1}, {"step": 0})
    del pairs
    assert [current_properties()["step"] for _ in zip(other, Loader(range(4)), strict=True)] == [
        1
    ] * 4


def test_they_return_after_an_inner_pass_and_skip_finished_ones():
    finished = iter(Loader(range(1), spec=STEP_SPEC))
    next(finished)
    for step, _ in enumerate(Loader(range(3), spec=STEP_SPEC)):
        list(Loader(range(2), spec=Spec({"coin": Bernoulli(0.5)}), training=False))
        assert current_properties() == {"step": step}


def test_other_loaders_do_not_see_them_while_loading():
    def collate(samples):
        return current_properties("none")

    for _ in Loader(range(1), spec=STEP_SPEC):
        for inner in (
            DataLoader([0], num_workers=1, collate_fn=collate),
            Loader([0], collate_fn=collate),
        ):
            assert list(inner) == ["none"]


def test_an_inner_pass_of_one_batch_is_not_taken_for_the_outer():
    for _ in Loader(range(2), spec=STEP_SPEC):
        for _ in Loader(range(1), spec=Spec({"coin": Bernoulli(0.5)}), training=False):
            with refused("2 Loaders"):
                current_properties()
        break


def test_a_peek_inside_the_loop_changes_nothing():
    loader = Loader(range(4), spec=STEP_SPEC)
    for step, _ in enumerate(loader):
        if step == 2:
            next(iter(loader))
        assert current_properties() == {"step": step}


def test_a_thread_of_the_dataset_never_gets_the_last_steps():
    def collate(samples):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(current_properties, "none").result()

    assert list(Loader(range(3), spec=STEP_SPEC, collate_fn=collate)) == ["none"] * 3
