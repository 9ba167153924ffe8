"""Guesses the tasks of the epochs after this one. See Note [Guessing epochs] in forecast.py."""

import ctypes
import dataclasses
import pickle
import random
from collections.abc import Callable, Iterator
from multiprocessing.managers import BaseProxy
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ddpsync.core.ranks import Ranks
from ddpsync.data import planner
from ddpsync.data.agreement import draws_each_pass, with_seeds
from ddpsync.data.context import Context, History
from ddpsync.data.map_tasks import MapTasks
from ddpsync.data.position import Progress, Seeds
from ddpsync.errors import DdpsyncError

T = TypeVar("T")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class _AlikeRanks(Ranks):
    """Takes all ranks to answer as this one does, so that a guess needs no collective."""

    def __init__(self, real: Ranks) -> None:
        vars(self).update(vars(real))

    def exchange(self, compute: Callable[[], T]) -> list[T]:
        return [compute()] * self.size


def obstacle_to_guessing(context: Context) -> str | None:
    sampling = context.sampling
    if not sampling.dataset_receivers and _wraps_receiver(sampling.dataset):
        raise DdpsyncError(
            f"the {type(sampling.dataset).__name__} holds a dataset that has set_epoch, which "
            "could not reach the workers that prefetch_next_epoch=True keeps. Give the outer "
            "dataset a set_epoch that passes it on, or leave the option out."
        )
    if draws_each_pass(context):
        return "an evaluation loader without seed= draws a new seed for each pass"
    if sampling.dataset_receivers and _holds_shared_value(sampling.dataset):
        return "the dataset holds a value in shared memory, which an early set_epoch may change"
    return None if sampling.copy_for_guesses() else "the sampler cannot be copied"


def guess_epochs(
    context: Context, progress: Progress, seeds: Seeds, ranks: Ranks
) -> Iterator[MapTasks]:
    """The tasks of each later epoch in turn."""
    sampling = context.sampling.copy_for_guesses()
    assert sampling is not None
    settings = dataclasses.replace(context.settings, from_rank_zero=False)
    own = dataclasses.replace(context, sampling=sampling, settings=settings, history=History())
    return _guesses(own, progress, seeds, _AlikeRanks(ranks), context.sampling.dataset_epoch)


def _guesses(
    context: Context, progress: Progress, seeds: Seeds, ranks: Ranks, epoch: tuple[int, int] | None
) -> Iterator[MapTasks]:
    dataset = context.sampling.dataset
    while True:
        progress = with_seeds(context, context.position.following(progress), seeds.shared)
        before = _attributes(dataset)
        try:
            progress, _ = planner.plan_epoch(context, progress, seeds, ranks, is_nested=False)
        except Exception:  # the real epoch will raise it, if it ever comes
            return
        if _attributes(dataset) != before:
            raise DdpsyncError(
                "the sampler changes the dataset, but prefetch_next_epoch=True declares that only "
                "the dataset's own set_epoch does. Move the change there, or leave the option out."
            )
        if epoch:
            epoch = epoch[0] + 1, planner.request_for(context, progress, ranks.size).dataset_seed
        yield dataclasses.replace(
            planner.tasks_of(context, progress, ranks.rank), dataset_epoch=epoch
        )


def _attributes(dataset: Any) -> dict[str, Any]:
    """Which object each is, or for a generator its state."""
    return {
        name: pickle.dumps(value) if isinstance(value, _GENERATORS) else id(value)
        for name, value in getattr(dataset, "__dict__", {}).items()
    }


def _wraps_receiver(dataset: Any) -> bool:
    inner = [dataset.dataset] if isinstance(dataset, Subset) else []
    inner = dataset.datasets if isinstance(dataset, ConcatDataset) else inner
    return any(hasattr(each, "set_epoch") or _wraps_receiver(each) for each in inner)


def _holds_shared_value(value: Any, depth: int = 4) -> bool:
    """Programs keep their epoch there so that persistent workers see it."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and value.is_shared()
    if isinstance(value, SynchronizedBase | BaseProxy | ctypes._SimpleCData):
        return True
    parts = value[:16] if isinstance(value, list | tuple) else ()
    if hasattr(value, "set_epoch"):
        parts = list(getattr(value, "__dict__", {}).values())
    return depth > 0 and any(_holds_shared_value(part, depth - 1) for part in parts)
