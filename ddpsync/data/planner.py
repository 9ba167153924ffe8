"""Makes an epoch's plans. It takes a `Progress` and returns another, and moves no position."""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np

from ddpsync.core.ranks import Ranks
from ddpsync.core.seeds import derive_seed
from ddpsync.data.agreement import draws_seed, variation_of
from ddpsync.data.batches import Batches
from ddpsync.data.context import Context
from ddpsync.data.costs import costs_of
from ddpsync.data.map_tasks import MapTasks
from ddpsync.data.plan import Plan
from ddpsync.data.position import Progress, Seeds
from ddpsync.data.sampling import Order, Request
from ddpsync.errors import DdpsyncError

_LENGTHS_DIFFER = "If each rank holds its own part of the data, pass shard=False."
_PLANS_DIFFER = (
    "Either the sampler shards itself (pass shard=False), or it has randomness of its own that "
    "differs between ranks (pass from_rank_zero=True), or batch_size differs."
)


def share_of(plans: tuple[Plan, ...], rank: int) -> tuple[Plan, int]:
    """This rank's plan, and its rank there."""
    return (plans[0], rank % plans[0].world_size) if len(plans) == 1 else (plans[rank], 0)


def tasks_of(context: Context, progress: Progress, rank: int) -> MapTasks:
    plan, rank = share_of(progress.plans, rank)
    return MapTasks(
        plan,
        rank,
        progress.planned_at,
        range(progress.done, progress.planned_at + plan.steps_of(rank)),
        progress.noise_seed or 0,
        not progress.is_format_1,
        context.sampling.dataset_epoch,
        progress.first_step or 0,
        context.settings.accumulate,
        context.replaces_failures,
        context.sampling.yields_batches,
    )


def request_for(context: Context, progress: Progress, world_size: int) -> Request:
    settings, layout = context.settings, context.layout(world_size)
    request = Request(progress.epoch, progress.order_seed, variation_of(context, progress))
    if settings.steps_per_epoch is None:
        return request
    count = settings.steps_per_epoch * layout.world_size * (layout.batch_size or 1)
    offset = progress.epoch * count if progress.offset is None else progress.offset
    return request._replace(limit=count, offset=offset if settings.carries_on else None)


def length(context: Context, progress: Progress, world_size: int, rank: int) -> int:
    """This rank's number of batches in the epoch of `progress`, found without communicating."""
    if progress.is_finished:
        return progress.done
    if progress.plans:
        plan, rank = share_of(_resized(context, progress, world_size), rank)
        return progress.done + plan.steps_of(rank)
    sampling, seeds = context.sampling, context.position.seeds
    seed = seeds.shared if seeds else context.settings.seed or 0
    request = request_for(context, progress._replace(order_seed=seed), world_size)
    count = sampling.declared_items() if request.offset is None else request.limit
    if count is None:
        items = sampling.order(request, keep=True).items
    else:
        items = range(min(count, request.limit or 2**62))
        items = Batches.cut(items, 1) if sampling.yields_batches else items
    plan, rank = share_of((context.layout(world_size).plan(items),), rank)
    return plan.steps_of(rank)


def plan_epoch(
    context: Context, progress: Progress, seeds: Seeds, ranks: Ranks, is_nested: bool
) -> tuple[Progress, bool]:
    """Plans what is left of the epoch. It also tells whether the seed decided the order."""
    request = request_for(context, progress, ranks.size)
    if is_nested:  # the pass around it still needs the dataset and the sampler in their epoch
        request = request._replace(epoch=None)
    if progress.plans:
        planned, is_seeded = _resumed(context, progress, request, ranks), context.sampling.shuffle
    else:
        if request.offset is not None and request.limit:
            end = request.offset + request.limit
            progress = progress._replace(offset=request.offset, end_offset=end)
        if context.settings.shard:
            planned, is_seeded = _one_plan(context, progress, request, ranks)
        else:
            planned, is_seeded = _plan_for_each(context, progress, request, seeds, ranks)
    total = progress.done + max(plan.steps for plan in planned.plans)
    if total == 0 and context.settings.training:
        raise DdpsyncError(
            f"epoch {progress.epoch} is empty: drop_last=True leaves none of its "
            f"{len(planned.plans[0].batches)} batches for {ranks.size} ranks. Pass drop_last=False."
        )
    planned = planned.with_first_step(context.settings.draws_in(total))
    return planned._replace(total=total, planned_at=progress.done), is_seeded


def _one_plan(
    context: Context, progress: Progress, request: Request, ranks: Ranks
) -> tuple[Progress, bool]:
    sampling, takes_first = context.sampling, context.settings.from_rank_zero
    made: list[Any] = []

    def propose() -> tuple[int | None, str | None]:
        if ranks.size > 1 and (sharded := sampling.sharded_sampler()):
            raise DdpsyncError(
                f"{type(sharded[0]).__name__} shards itself over {sharded[1]} ranks, and sharding "
                "it again would drop data. Remove it, or pass shard=False."
            )
        if takes_first and ranks.rank > 0:
            sampling.start_epoch(request)
        else:
            order = sampling.order(request)
            plan = _arranged(context, _plan_of(context, order, progress, ranks.size), progress)
            made.extend([plan, order.states_before, bool(order.generators)])
        is_compared = ranks.size > 1 and not takes_first
        return context.shared_length(), made[0].digest() if is_compared else None

    lengths, digests = zip(*ranks.exchange(propose), strict=True)
    ranks.require_equal("the dataset lengths", lengths, _LENGTHS_DIFFER)
    ranks.require_equal(f"the plans for epoch {progress.epoch}", digests, _PLANS_DIFFER)
    if takes_first:
        made, states = ranks.share((made, sampling.sampler_states()) if made else ([], {}))
        if ranks.rank > 0:  # so that every rank's state can resume the first rank's sampler
            sampling.load_own_states(states)
    plan, states_before, is_seeded = made
    return progress._replace(plans=(plan,), states_before=(states_before,)), is_seeded


def _plan_for_each(
    context: Context, progress: Progress, request: Request, seeds: Seeds, ranks: Ranks
) -> tuple[Progress, bool]:
    """Each rank learns all plans, so that any rank's state can resume them all."""
    sampling = context.sampling

    def propose(request: Request) -> tuple[Plan, Any, tuple[int, ...], Any]:
        order = sampling.order(request)
        plan = _plan_of(context, order, progress, 1)
        return plan, order.states_before, order.generators, sampling.own_states()

    offers = ranks.exchange(lambda: propose(request))
    plans, before, used, after = zip(*offers, strict=True)
    own_seeds = [tuple(each[at] for at in used[0]) for each in seeds.by_rank]
    are_copies = len({plan.digest() for plan in plans}) == 1
    if are_copies and draws_seed(context) and len(set(own_seeds)) > 1:
        # Nothing shards here: the program relies on each rank's own generators to differ.
        own = derive_seed(request.seed, *own_seeds[ranks.rank])
        offers = ranks.exchange(lambda: propose(request._replace(epoch=None, seed=own)))
        plans, _, _, after = zip(*offers, strict=True)
    counts = [plan.steps for plan in plans]
    if min(counts) != max(counts):
        warnings.warn(
            f"with shard=False the ranks get from {min(counts)} to {max(counts)} batches, and DDP "
            "hangs when one stops early. Pass steps_per_epoch=, or let the Loader shard.",
            stacklevel=2,
        )
    plans = tuple(
        dataclasses.replace(plan, first_place=int(first))
        for plan, first in zip(plans, np.cumsum([0, *counts]), strict=False)
    )
    after = after if ranks.size > 1 else ()
    return progress._replace(plans=plans, states_before=before, states_after=after), any(used)


def _plan_of(context: Context, order: Order, progress: Progress, world_size: int) -> Plan:
    plan = context.layout(world_size).plan(order.items, order.recipe)
    if len(plan.batches) == 0 and context.settings.training:
        raise DdpsyncError(
            f"epoch {progress.epoch} is empty: the dataset has {context.sampling.dataset_length()} "
            "samples and they form no batch. Check the sampler (a generator runs only once) and "
            "drop_last=."
        )
    return plan


def _arranged(context: Context, plan: Plan, progress: Progress) -> Plan:
    if context.settings.is_contiguous:
        return plan.contiguous(context.sampling.yields_batches)
    if context.cost is None:
        return plan
    costs = functools.partial(costs_of, context.cost, context.sampling.dataset_length())
    return plan.balanced(costs, derive_seed(progress.order_seed, "balance", progress.epoch))


def _resumed(context: Context, progress: Progress, request: Request, ranks: Ranks) -> Progress:
    made: list[tuple[Plan, ...]] = []

    def propose() -> list[str]:
        before = progress.states_before
        context.sampling.replay(request, before[ranks.rank % len(before)] if before else None)
        require_same_dataset(progress, context.shared_length())
        made.append(_resized(context, progress, ranks.size))
        return [plan.digest() for plan in made[0]] if ranks.size > 1 else []

    ranks.require_equal(
        "the restored plans", ranks.exchange(propose), "Load one state on all ranks."
    )
    return progress._replace(plans=made[0])


def require_same_dataset(progress: Progress, length: int | None) -> None:
    if progress.dataset_length != length:
        raise DdpsyncError(
            f"the state is from another dataset: its length was {progress.dataset_length} and is "
            f"now {length}. To train on new data, call set_epoch() instead."
        )


def _resized(context: Context, progress: Progress, world_size: int) -> tuple[Plan, ...]:
    """Fits the rest of a restored epoch to today's batch size and number of ranks."""
    plans, layout = progress.plans_left(), context.layout(world_size)
    size = context.fetcher.batch_size
    keeps_size = not (size and progress.batch_size and size != progress.batch_size)
    if keeps_size and world_size == progress.world_size:
        return plans
    if keeps_size and progress.is_format_1:
        layout = dataclasses.replace(layout, batch_size=None)
    if context.settings.shard:
        plan = plans[0].in_order() if context.settings.is_contiguous else plans[0]
        return (_arranged(context, plan.resized(layout, keeps_size), progress),)
    if world_size == progress.world_size and len(plans) == world_size:
        last_place = sum(plan.first_place + len(plan.batches) for plan in plans)
        resized = [plan.resized(layout, keeps_places=False) for plan in plans]
        firsts = np.cumsum([last_place, *(len(plan.batches) for plan in resized)]).tolist()
        return tuple(
            dataclasses.replace(plan, first_place=first, places=None)
            for plan, first in zip(resized, firsts, strict=False)
        )
    if not context.sampling.sharded_sampler() and len(plans) > 1 and not progress.is_format_1:
        raise DdpsyncError(
            f"with shard=False, an index may mean another sample on each rank, so an epoch of "
            f"{progress.world_size} ranks cannot be finished on {world_size}. Use "
            f"{progress.world_size}, or start the next epoch with set_epoch({progress.epoch + 1})."
        )
    rests = [plan.rest().batches for plan in plans]
    joined = Plan(Batches.joined(rests), 1, layout.tail)
    return (joined.resized(dataclasses.replace(layout, world_size=world_size), False),)
