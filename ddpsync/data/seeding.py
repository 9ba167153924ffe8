"""Running user code under chosen seeds for the global CPU generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand

from ddpsync import _C
from ddpsync.core.seeds import derive_seed

# One value each for the generators of `random`, numpy and torch.
Triple = tuple[int, int, int]
TORCH = 2
States = tuple[Any, Any, torch.Tensor]

INT64_END = 2**63  # samples may hold torch.initial_seed() in a tensor


def seed_each(seeds: Triple) -> None:
    random.seed(seeds[0])
    np.random.seed(divmod(seeds[1], 2**32))
    torch.default_generator.manual_seed(seeds[2] % INT64_END)  # torch.manual_seed seeds GPUs too


def seed_globals(seed: int) -> None:
    # All three are Mersenne Twisters, which would give the same numbers for one seed.
    seed_each((_C.random_bits(seed, 0), _C.random_bits(seed, 1), _C.random_bits(seed, 2)))


def get_states() -> States:
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":  # numpy reads a list back several times faster
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    return random.getstate(), numpy_state, torch.get_rng_state()


def set_states(states: States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def state_digests(generator: torch.Generator | None = None) -> Triple:
    """Equal in processes whose generators are in one state. `generator` stands in for torch's."""
    python, numpy, of_torch = get_states()
    of_torch = of_torch if generator is None else generator.get_state()
    return (
        derive_seed(str(python)),
        derive_seed(str(numpy)),
        derive_seed(of_torch.numpy().data.hex()),
    )


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    states = get_states()
    try:
        yield
    finally:
        set_states(states)


class GlobalsSetAside:
    """Does what `globals_restored` does, but faster, for code that seeds them all first."""

    def __init__(self) -> None:
        self._stand_in = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._states: States = (
            random.getstate(),
            np.random.get_state(legacy=False),
            torch.get_rng_state(),
        )
        self._original = mtrand.get_bit_generator()
        mtrand.set_bit_generator(self._stand_in)

    def __exit__(self, *_: object) -> None:
        python, numpy, of_torch = self._states
        random.setstate(python)
        mtrand.set_bit_generator(self._original)
        if numpy["has_gauss"]:  # a spare normal draw, which the swap has dropped
            np.random.set_state(numpy)
        torch.set_rng_state(of_torch)


class PrivateGlobals:
    """Gives code that runs now and then, such as an iterator, global generators of its own."""

    def __init__(self) -> None:
        self._states: States | None = None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with globals_restored():
            if self._states:
                set_states(self._states)
            try:
                yield
            finally:
                self._states = get_states()
