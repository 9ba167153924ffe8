"""A loader's state as it is stored. docs/formats.md describes the formats."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ddpsync.core.seeds import derive_seed
from ddpsync.data.batches import Array, Batches
from ddpsync.data.plan import Layout, Plan, Recipe, Tail
from ddpsync.data.position import OwnStates, Progress, Round, Seeds
from ddpsync.errors import DdpsyncError

FORMAT = 2

_NUMBERS = Progress._fields[: Progress._fields.index("dataset_length") + 1]
_FURTHER = ("order_seed", "noise_seed", "states_before", "is_format_1")


class State(NamedTuple):
    progress: Progress
    seeds: Seeds | None
    own_states: tuple[OwnStates, ...]  # one for all ranks, or with shard=False one for each


def is_state(stored: Any) -> bool:
    return isinstance(stored, Mapping) and "first_step" in stored and "format" in stored


def encode(state: State, drop_last: bool, keeps_done: bool) -> dict[str, Any]:
    """`keeps_done` stores the batches that are done too, as failed samples are replaced by them."""
    progress, seeds = state.progress, state.seeds
    if progress.is_finished:
        progress = progress._replace(plans=(), states_before=())
    further = {name: getattr(progress, name) for name in _FURTHER} | {
        "rank_seeds": seeds.by_rank if seeds else (),
        "own_states": state.own_states,
        "rounds": tuple(map(tuple, progress.rounds)),
        "plans": tuple(_encode_plan(plan, drop_last, keeps_done) for plan in progress.plans_left()),
    }
    # torch.distributed.checkpoint needs the same keys in every state, and does not open tuples.
    numbers = {name: getattr(progress, name) for name in _NUMBERS}
    return {"format": FORMAT, "seed": seeds and seeds.shared, **numbers, "plan": (further,)}


def decode(stored: Any, layout: Layout, shard: bool) -> State:
    """`layout` and `shard` are the loader's, which format 1 did not store."""
    if not isinstance(stored, Mapping) or not isinstance(stored.get("format"), int):
        raise DdpsyncError(
            "this is not the state of a ddpsync.Loader. Pass what state_dict() gave."
        )
    if stored["format"] > FORMAT:
        raise DdpsyncError(
            f"the state has format {stored['format']}, and this ddpsync reads up to {FORMAT}. "
            "Upgrade ddpsync."
        )
    try:
        progress = Progress(**{name: stored[name] for name in _NUMBERS}, planned_at=stored["done"])
        if stored["format"] == 1:
            return _from_format_1(stored, progress, layout, shard)
        (further,) = stored["plan"]
        progress = progress._replace(
            **{name: further[name] for name in _FURTHER},
            rounds=tuple(Round(*each) for each in further["rounds"]),
            plans=tuple(map(_decode_plan, further["plans"])),
        )
        own_states, seed = tuple(further["own_states"]), stored["seed"]
        if len(own_states) > 1:
            progress = progress._replace(states_after=own_states)
        seeds = None if seed is None else Seeds(seed, tuple(further["rank_seeds"]))
        return State(progress, seeds, own_states)
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise DdpsyncError(
            f"the loader's state is damaged ({error!r}). Use another checkpoint."
        ) from None


def _encode_plan(plan: Plan, drop_last: bool, keeps_done: bool) -> dict[str, Any]:
    if plan.recipe:
        order = {
            "recipe": dataclasses.asdict(plan.recipe),
            "batch_size": plan.batches.size,
            "drop_last": drop_last,
        }
    else:
        plan = plan.rest(
            plan.start if keeps_done else plan.world_size - 1
        )  # filler comes from them
        arrays = plan.batches.indices, plan.batches.ends, plan.places
        order = dict(zip(("indices", "ends", "places"), map(_encode_array, arrays), strict=True))
    numbers = {name: getattr(plan, name) for name in ("world_size", "start", "first_place")}
    return order | numbers | {"tail": plan.tail.value}


def _decode_plan(stored: Mapping[str, Any]) -> Plan:
    world_size, tail = stored["world_size"], Tail(stored["tail"])
    if "recipe" in stored:
        recipe = Recipe(**stored["recipe"])
        layout = Layout(world_size, stored["batch_size"], stored["drop_last"], tail)
        plan = layout.plan(recipe.order(), recipe)
    else:
        batches = Batches(_decode_array(stored["indices"]), _decode_array(stored["ends"]))
        places = None if stored["places"] is None else _decode_array(stored["places"])
        plan = Plan(batches, world_size, tail, places=places)
    return dataclasses.replace(plan, start=stored["start"], first_place=stored["first_place"])


def _from_format_1(
    stored: Mapping[str, Any], progress: Progress, layout: Layout, shard: bool
) -> State:
    seed = stored["seed"]
    if not progress.is_finished and (progress.done or stored["plan"]):
        progress = progress._replace(
            order_seed=seed,
            noise_seed=derive_seed(torch.initial_seed(), seed, "loading", progress.epoch),
            is_format_1=True,
        )
    if stored["plan"]:
        layout = dataclasses.replace(layout, world_size=progress.world_size if shard else 1)
        plans = _plans_of_format_1(stored["plan"], layout, 1 if shard else progress.world_size)
        progress = progress._replace(plans=plans)
    return State(progress, Seeds(seed), ())


def _plans_of_format_1(stored: Mapping[str, Any], layout: Layout, count: int) -> tuple[Plan, ...]:
    """Format 1 kept all batches whole, and listed their turns. -1 was a turn without a batch."""
    if recipe := stored.get("recipe"):
        order, size = Recipe(recipe["samples"], recipe["shuffle_key"]).order(), recipe["batch_size"]
        batches = Batches.cut(
            order[: len(order) // size * size if recipe["drop_last"] else None], size
        )
        turns = places = np.arange(len(batches))
    else:
        indices, ends, turns, places = (
            _decode_array(stored[name]) for name in ("indices", "ends", "order", "places")
        )
        batches = Batches(indices, ends)
    start = stored["start"]
    shares = [turns] if count == 1 else [turns[start + rank :: count] for rank in range(count)]
    return tuple(
        dataclasses.replace(
            layout.plan(batches.select(share[share >= 0])),
            start=start if count == 1 else 0,
            places=places[share[share >= 0]],
        )
        for share in shares
    )


def _encode_array(values: Any) -> torch.Tensor | list[Any] | None:
    if values is None:
        return None
    if values.dtype == object:
        return [_storable(key) for key in values]
    is_small = np.abs(values).max(initial=0) < 2**31
    return torch.from_numpy(values.astype(np.int32 if is_small else np.int64))


def _storable(key: Any) -> Any:
    """`weights_only=True` refuses numpy's scalars, which samplers often yield."""
    if type(key) in (tuple, list):
        return type(key)(map(_storable, key))
    if type(key) is dict:
        return {name: _storable(part) for name, part in key.items()}
    return key.tolist() if isinstance(key, np.generic | np.ndarray) else key


def _decode_array(stored: torch.Tensor | list[Any]) -> Array:
    if isinstance(stored, torch.Tensor):
        return stored.cpu().numpy().copy()
    return np.fromiter(stored, object, len(stored))
