"""The states that the user's samplers keep themselves."""

import copy
from typing import Any

import torch

from ddpsync.data.position import OwnStates


def is_stateful(target: Any) -> bool:
    return all(hasattr(type(target), name) for name in ("state_dict", "load_state_dict"))


def states_of_samplers(samplers: list[Any]) -> OwnStates:
    states = {}
    for number, sampler in enumerate(samplers):
        if is_stateful(sampler):
            states[f"sampler {number}"] = copy.deepcopy(sampler.state_dict())
        elif generator := _generator_of(sampler):
            states[f"generator {number}"] = generator.get_state()
    return states


def load_sampler_states(samplers: list[Any], states: OwnStates) -> None:
    for number, sampler in enumerate(samplers):
        if f"sampler {number}" in states and is_stateful(sampler):
            sampler.load_state_dict(copy.deepcopy(states[f"sampler {number}"]))
        elif f"generator {number}" in states and (generator := _generator_of(sampler)):
            generator.set_state(states[f"generator {number}"].cpu())


def _generator_of(sampler: Any) -> torch.Generator | None:
    generator = getattr(sampler, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None
