"""Runs a few batches of any loader on this rank and notes what came out, leaving no trace."""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpsync import _torch_private
from ddpsync.core.trimming import named_tensors
from ddpsync.data.batches import Batches
from ddpsync.data.fingerprint import fingerprint
from ddpsync.data.loader import Loader
from ddpsync.data.sampling import known_length, nested_samplers
from ddpsync.data.seeding import globals_restored
from ddpsync.diagnosis import spy

MOST_INDICES = 10_000_000  # over all ranks, since each of them receives all


@dataclasses.dataclass
class Epoch:
    """What one rank saw in one epoch."""

    contents: list[int]  # a fingerprint of each batch that was run
    noise: list[dict[str, int]]  # and of each of its varied floating-point leaves
    labels: list[int]  # and of its other tensors together
    properties: list[dict[str, str]]
    sightings: list[spy.Sighting]
    indices: Batches | None = None  # the whole epoch's, if they can be seen
    steps: int | None = None


@dataclasses.dataclass
class Observation:
    epochs: list[Epoch]
    samples: int | None  # how many an epoch is meant to cover, if all
    is_spied_on: bool
    is_training: bool
    has_replacement: bool
    shares_one_plan: bool  # whatever it repeats, its sampler meant to


def observe(
    loader: Any, epochs: int, batches: int, names: Sequence[str], world_size: int
) -> Observation:
    with contextlib.ExitStack() as stack:
        stack.enter_context(globals_restored())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ddpsync-audit-")))
        dataset = getattr(loader, "dataset", None)
        ours = loader.inspect(spy.spy_on(dataset, folder)) if isinstance(loader, Loader) else None
        samplers = ours.samplers if ours else _samplers(loader)
        _restore_at_exit(
            stack, [loader, getattr(loader, "base_dataloader", None), dataset, *samplers]
        )
        stand_in = ours.copy if ours else _stand_in(loader, folder)
        if ours and loader.spec:
            names = [*names, *loader.spec.names]
        seen = []
        for number in range(epochs):
            stand_in.set_epoch(number) if ours else _set_epoch(stand_in, number)
            epoch = _run(stand_in, batches, names)
            epoch.sightings = spy.collect_sightings(folder)
            listed = ours.latest_indices() if ours else _index_batches(stand_in)
            epoch.indices = _list_indices(listed, MOST_INDICES // world_size)
            if epoch.steps is None:
                epoch.steps = len(epoch.indices) if epoch.indices else known_length(stand_in)
            seen.append(epoch)
    return Observation(
        seen,
        samples=_sample_count(dataset, samplers) if not ours or ours.covers_dataset else None,
        is_spied_on=stand_in is not loader,
        is_training=not ours or loader.training,
        has_replacement=any(getattr(sampler, "replacement", False) for sampler in samplers),
        shares_one_plan=bool(ours and ours.shares_one_plan),
    )


def _samplers(loader: Any) -> list[Any]:
    outer = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    return list(nested_samplers(*outer))


def _sample_count(dataset: Any, samplers: list[Any]) -> int | None:
    for sampler in samplers:
        if isinstance(sampler, torch.utils.data.SubsetRandomSampler):
            return len(set(map(int, sampler.indices)))
        if isinstance(
            sampler, torch.utils.data.RandomSampler | torch.utils.data.WeightedRandomSampler
        ):
            return len(sampler) if isinstance(sampler, torch.utils.data.RandomSampler) else None
    return len(dataset) if isinstance(dataset, Sized) else None


def _restore_at_exit(stack: contextlib.ExitStack, owners: list[Any]) -> None:
    for owner in owners:
        for generator in spy.find_generators(owner, "").values():
            stack.callback(spy.set_state, generator, spy.get_state(generator))
        for name, value in getattr(owner, "__dict__", {}).items():
            if "epoch" in name:  # whatever set_epoch() sets
                stack.callback(vars(owner).__setitem__, name, value)


def _stand_in(loader: Any, folder: Path) -> Any:
    """A copy of the loader that reads its dataset through a spy, or else the loader itself."""
    base = getattr(loader, "__dict__", {}).get("base_dataloader")
    if base is not None:  # Accelerate's wrapper
        wrapper = object.__new__(type(loader))
        vars(wrapper).update(vars(loader), base_dataloader=_stand_in(base, folder))
        # Accelerate tracks the loader that is running, and an unfinished pass would stay on record.
        wrapper.begin = wrapper.end = lambda: None
        return wrapper
    if isinstance(loader, DataLoader):
        return _torch_private.with_dataset(loader, spy.spy_on(loader.dataset, folder))
    return loader


def _set_epoch(loader: Any, epoch: int) -> None:
    """Makes the calls that training loops and frameworks make."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = [
        loader,
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    ]
    for owner in [*owners, getattr(loader, "dataset", None)]:
        if set_epoch := getattr(owner, "set_epoch", None):
            set_epoch(epoch)


def _run(loader: Iterable[Any], batches: int, names: Sequence[str]) -> Epoch:
    epoch = Epoch([], [], [], [], [])
    for batch in itertools.islice(loader, batches):
        epoch.contents.append(fingerprint(batch))
        tensors = [
            (path, leaf) for path, leaf in named_tensors(batch) if leaf.layout is torch.strided
        ]
        epoch.noise.append({path: fingerprint(leaf) for path, leaf in tensors if _is_varied(leaf)})
        epoch.labels.append(
            fingerprint([leaf for path, leaf in tensors if path not in (*epoch.noise[-1], *names)])
        )
        held = batch if isinstance(batch, Mapping) else {}
        epoch.properties.append({name: _describe(held[name]) for name in names if name in held})
    if len(epoch.contents) < batches:
        epoch.steps = len(epoch.contents)
    return epoch


def _is_varied(leaf: torch.Tensor) -> bool:
    return (
        leaf.is_floating_point()
        and leaf.numel() > 1
        and bool((leaf != leaf.round()).any() and leaf.min() < leaf.max())
    )


def _describe(value: Any) -> str:
    """Leaves out the shape, which differs when one rank's batch is smaller."""
    if not isinstance(value, torch.Tensor | np.ndarray):
        return repr(value)
    distinct = sorted(set(value.flatten().tolist()))
    return repr(distinct[0] if len(distinct) == 1 else distinct[:8])


def _list_indices(batches: Iterator[Any] | None, most: int) -> Batches | None:
    if batches is None:
        return None
    keys: list[int] = []
    ends = []
    for batch in batches:
        keys.extend(map(spy.index_key, batch))
        ends.append(len(keys))
        if len(keys) > most:
            return None
    return Batches(np.array(keys, np.int64), np.array(ends, np.int64))


def _index_batches(loader: Any) -> Iterator[Any] | None:
    # Accelerate's dispatcher reads everything on one rank, so its sampler says nothing of the
    # others.
    is_dispatched = type(loader).__name__ == "DataLoaderDispatcher"
    if (
        not isinstance(loader, DataLoader)
        or isinstance(loader.dataset, IterableDataset)
        or is_dispatched
    ):
        return None
    if loader.batch_sampler is None:
        return ([index] for index in loader.sampler)
    return iter(loader.batch_sampler)
