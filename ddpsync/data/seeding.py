"""Running user code under chosen seeds for the global CPU generators."""

import contextlib
import ctypes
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
_MT19937_STATE = ctypes.c_char * (4 * 625)  # 624 words and a position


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
        self._python, self._torch = random.getstate(), torch.default_generator.get_state()
        self._original = mtrand.get_bit_generator()
        self._spare_normal = _take_spare_normal(self._original)
        mtrand.set_bit_generator(self._stand_in)

    def __exit__(self, *_: object) -> None:
        random.setstate(self._python)
        mtrand.set_bit_generator(self._original)
        if self._spare_normal is not None:
            state: Any = np.random.get_state(legacy=False)
            np.random.set_state(state | {"has_gauss": 1, "gauss": self._spare_normal})
        torch.default_generator.set_state(self._torch)


def _take_spare_normal(generator: Any) -> float | None:
    """numpy draws normals in pairs and keeps the second, which a swap of its generator drops."""
    if type(generator) is not np.random.MT19937:
        state: Any = np.random.get_state(legacy=False)
        return state["gauss"] if state["has_gauss"] else None
    # Reading that state would take 30 µs. A spare shows as a draw that leaves the generator alone.
    memory = _MT19937_STATE.from_address(generator.ctypes.state_address)
    before, normal = memory.raw, np.random.standard_normal()
    if memory.raw == before:
        return normal
    memory.raw = before
    return None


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
