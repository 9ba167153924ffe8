"""The first collective of a pass: the ranks check that they are at one point, and pick seeds."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ddpsync.core.ranks import Ranks
from ddpsync.core.seeds import derive_seed
from ddpsync.data.context import Context
from ddpsync.data.position import Progress, Seeds
from ddpsync.data.seeding import state_digests

_SECONDS_UNTIL_HINT = 10.0
_FIX = "Give every rank's Loader the same arguments, state and number of passes."


def draws_seed(context: Context) -> bool:
    """Model-parallel peers are in different groups, and only a fixed seed gives them one order."""
    group = context.group
    is_subgroup = group is not None and Ranks.of(group).size < dist.get_world_size()
    return context.settings.seed is None and not is_subgroup


def draws_each_pass(context: Context) -> bool:
    return not context.settings.training and draws_seed(context)


def variation_of(context: Context, progress: Progress) -> int:
    """What sets this epoch's draws apart under one seed. A new seed for each pass needs nothing."""
    return 0 if draws_each_pass(context) else progress.epoch


def with_seeds(context: Context, progress: Progress, seed: int) -> Progress:
    noise_seed = derive_seed(seed, "noise", variation_of(context, progress))
    return progress._replace(order_seed=seed, noise_seed=noise_seed)


def agree(context: Context, progress: Progress, ranks: Ranks) -> tuple[Seeds, int | None]:
    """Returns the seeds, and that of the order if `len` has already made one on some rank."""
    settings, known = context.settings, context.position.seeds
    if draws_each_pass(context) and progress.noise_seed is None:
        known = None
    terms = {
        "the positions": f"epoch {progress.epoch}, batch {progress.done}",
        "the seeds": known.shared if known else settings.seed,
        "the specs": repr(settings.spec),
        "the settings": repr(settings),
    }
    is_stream = context.sampling.is_stream
    own = None
    if (is_stream or not settings.shard) and not (known and len(known.by_rank) == ranks.size):
        # Without workers, DataLoader leaves a stream to the global generators.
        own = state_digests(None if is_stream and not context.worker_count else context.generator)
    shared = known.shared if known else _new_seed(context)

    depth = context.workers.depth
    grown = depth.batches if depth.batches > depth.least else 0
    with _hint_while_waiting(ranks):
        offers = ranks.exchange(
            lambda: (terms, shared, own, context.sampling.kept_seed(progress.epoch), grown)
        )
    all_terms, proposals, by_rank, kept, depths = zip(*offers, strict=True)
    depth.raise_to(max(depths))  # one rank's slow sample has made the step of all ranks wait
    for name in terms:
        ranks.require_equal(name, [each[name] for each in all_terms], _FIX)
    seeds = Seeds(proposals[0], by_rank if own else known.by_rank if known else ())
    return seeds, next((seed for seed in kept if seed is not None), None)


def _new_seed(context: Context) -> int:
    if not draws_seed(context):
        return context.settings.seed or 0
    generator = context.generator or torch.default_generator
    return int(
        torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    )


@contextlib.contextmanager
def _hint_while_waiting(ranks: Ranks) -> Iterator[None]:
    if ranks.size == 1:
        yield
        return
    timer = threading.Timer(_SECONDS_UNTIL_HINT, _log_hint, [ranks.global_rank])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()  # workers are about to be forked


@functools.cache  # once is enough: another rank may just be saving a checkpoint
def _log_hint(rank: int) -> None:
    logging.getLogger("ddpsync").warning(
        "ddpsync: rank %d is still waiting for the other ranks to start this pass over a Loader. "
        "If only some ranks read it, as for a look at one batch or for validation on rank 0, they "
        "will hang: read it on all ranks, or build it with training=False and shard=False.",
        rank,
    )
