import collections
import copy
import functools
import pickle

import numpy as np
import pytest
from scipy import stats

from ddpsync import Bernoulli, Broadcast, Choice, Computed, Shuffled, Spec, Uniform
from ddpsync.core.seeds import derive_seed, permutation
from tests.helpers import COUNT, generator_states, refused

STEPS = 20_000


def draws(distribution, steps=STEPS, seed=0, name="x"):
    spec = Spec({name: distribution}, seed=seed)
    return [spec.draw(step)[name] for step in range(steps)]


@pytest.mark.parametrize(
    "distribution, shares",
    [
        (Uniform(-1, 2), {-1: 0.25, 0: 0.25, 1: 0.25, 2: 0.25}),
        (Bernoulli(0.1), {True: 0.1, False: 0.9}),
        (Choice(["a", "b", "c"], weights=np.array([3, 0, 1])), {"a": 0.75, "c": 0.25}),
    ],
)
def test_frequencies(distribution, shares):
    counts = collections.Counter(draws(distribution))
    assert counts.keys() == shares.keys()
    assert (
        stats.chisquare(
            [counts[value] for value in shares], [STEPS * share for share in shares.values()]
        ).pvalue
        > 1e-3
    )


def test_properties_seeds_and_steps_are_independent():
    one = draws(Uniform(0, 3))
    for other in (draws(Uniform(0, 3), name="y"), draws(Uniform(0, 3), seed=1), [*one[1:], 0]):
        assert stats.chi2_contingency(stats.contingency.crosstab(one, other).count).pvalue > 1e-3


def test_certain_coins():
    assert not any(draws(Bernoulli(0), 500)) and all(draws(Bernoulli(1), 500))


def test_shuffled_deals_each_value_once_a_block_in_every_order_alike():
    blocks = np.array(draws(Shuffled(range(4)))).reshape(-1, 4)
    assert (np.sort(blocks) == [0, 1, 2, 3]).all()
    orders = collections.Counter(map(bytes, blocks))
    assert len(orders) == 24 and stats.chisquare(list(orders.values())).pvalue > 1e-3


def test_the_stream_of_a_seed_is_a_stored_format():
    assert draws(Uniform(0, 3), 12, name=COUNT) == [1, 1, 3, 0, 2, 2, 1, 0, 0, 1, 0, 3]
    assert draws(Bernoulli(0.5), 6, seed=7) == [True, False, True, False, True, False]
    assert draws(Choice([256, 384], weights=[3, 1]), 6) == [384, 256, 256, 256, 256, 384]
    assert draws(Shuffled([0, 1, 2, 3]), 8) == [3, 2, 1, 0, 3, 1, 2, 0]
    assert draws(lambda rng, step: rng.random(), 1) == [0.5844342690162887]
    assert permutation(8, derive_seed(0, "order", 0, 0)).tolist() == [4, 0, 3, 1, 6, 2, 7, 5]


def test_drawing_is_pure():
    spec = Spec({"a": Uniform(0, 99), "b": lambda rng, step: step + rng.random(), "c": Broadcast()})
    before = generator_states()
    assert spec.draw(5) == spec.draw(np.int64(5)) != spec.draw(6)
    assert list(spec.draw(5)) == ["a", "b"] and int(spec.draw(5)["b"]) == 5
    assert generator_states() == before


def test_editing_a_drawn_value_changes_no_later_draw():
    spec = Spec({"x": Choice([[1, 2]])})
    spec.draw(0)["x"].clear()
    assert spec.draw(0) == {"x": [1, 2]}


def test_other_properties_do_not_change_a_stream():
    spec = pickle.loads(pickle.dumps(Spec({"before": Bernoulli(0.5), "x": Uniform(0, 9)})))
    assert [spec.draw(step)["x"] for step in range(50)] == draws(Uniform(0, 9), 50)


def test_evaluation_takes_the_largest_or_the_given_value():
    spec = Spec(
        {
            "a": Uniform(0, 3),
            "b": Bernoulli(0.5, evaluate=False),
            "c": Choice([384, 512, 256], weights=[1, 0, 1]),
            "d": Shuffled([2, 1], evaluate=None),
            "e": Computed(lambda rng, step: step, evaluate=9),
        }
    )
    assert copy.deepcopy(spec).draw(0, training=False) == {
        "a": 3,
        "b": False,
        "c": 384,
        "d": None,
        "e": 9,
    }


def test_equal_specs_have_one_description():
    def build(names):
        return Spec(
            {
                name: functools.partial(lambda rng, step: 0) if name == "f" else Choice([object()])
                for name in names
            }
        )

    assert repr(build("fg")) == repr(build("gf"))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: Uniform(3, 0), "at least 3"),
        (lambda: Uniform(0, 2.5), "integer"),
        (lambda: Bernoulli(float("nan")), "probability"),
        (lambda: Choice({"a": 0.9, "b": 0.1}), "takes a list"),
        (lambda: Spec({"x": lambda step: 0}), "must take"),
        (lambda: Choice([]), "at least one value"),
        (lambda: Shuffled({"a", "b"}), "takes a list"),
        *(
            (functools.partial(Choice, [1, 2], weights), "weight")
            for weights in ([1], [0, 0], [-1, 2], [1, np.nan], [1, np.inf], ["a", 1])
        ),
        (lambda: Spec({COUNT: Uniform(-1, 3)}), f"{COUNT}.*at least 0"),
        (lambda: Spec({COUNT: Choice([0.5])}), f"{COUNT}.*integer"),
        (lambda: Spec({COUNT: 3}), "a constant is Choice"),
        (lambda: Spec({"x": Uniform(0, 1)}).draw(-1), "step"),
        (lambda: Spec({"x": lambda rng, step: 1}).draw(0, training=False), "evaluate="),
    ],
)
def test_bad_input(build, message):
    with refused(message):
        build()
