"""Judges what the ranks observed. Each check returns its evidence, or None if all is well."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ddpsync.data.batches import Array
from ddpsync.diagnosis.observe import Epoch, Observation

Ranked = dict[int, Observation]  # by global rank

# Shorter sequences may be equal by chance.
_LEAST_TELLING = 4


def _in_epoch(ranks: Ranked, number: int) -> dict[int, Epoch]:
    return {rank: observation.epochs[number] for rank, observation in ranks.items()}


def _any(ranks: Ranked) -> Observation:
    return next(iter(ranks.values()))


def sees_indices(ranks: Ranked) -> bool:
    return all(epoch.indices is not None for seen in ranks.values() for epoch in seen.epochs)


def _identities(epoch: Epoch, by_index: bool) -> Array:
    return (
        epoch.indices.index_array()
        if by_index and epoch.indices
        else np.array(epoch.contents, np.int64)
    )


def _repeats(identities: Array) -> int:
    return len(identities) - len(np.unique(identities))


def _first_equal_pair(sequences: dict[Any, Array], least: int) -> tuple[Any, Any] | None:
    owners: dict[bytes, Any] = {}
    for owner, sequence in sequences.items():
        if (
            len(sequence) >= least
            and (first := owners.setdefault(sequence.tobytes(), owner)) != owner
        ):
            return first, owner
    return None


def _repeats_on_purpose(epochs: dict[int, Epoch]) -> bool:
    """Whether indices come in runs, and the dataset makes something new of each repeat."""
    indices = _identities(next(iter(epochs.values())), by_index=True)
    sightings = [sighting for epoch in epochs.values() for sighting in epoch.sightings]
    is_noisy = len({each.content for each in sightings}) > len({each.key for each in sightings})
    return is_noisy and 3 * int((indices[1:] == indices[:-1]).sum()) >= len(indices)


def same_data(ranks: Ranked) -> str | None:
    if _any(ranks).shares_one_plan:
        return None
    by_index = sees_indices(ranks)
    overlaps = []
    for number in range(len(_any(ranks).epochs)):
        epochs = _in_epoch(ranks, number)
        identities = {rank: _identities(epoch, by_index) for rank, epoch in epochs.items()}
        if (pair := _first_equal_pair(identities, least=2)) and not (
            by_index and _repeats_on_purpose(epochs)
        ):
            what = (
                f"indices, starting {identities[pair[0]][:6].tolist()}" if by_index else "batches"
            )
            return f"ranks {pair[0]} and {pair[1]} get the same {len(identities[pair[0]])} {what}"
        if not by_index and (pair := _first_equal_pair(_telling_labels(epochs), _LEAST_TELLING)):
            return f"ranks {pair[0]} and {pair[1]} get batches that differ only in their noise"
        if workers := _same_data_in_workers(epochs):
            return workers
        overlaps.append(_overlap(epochs, by_index))
    # Sampling with replacement overlaps too, but then a rank also repeats its own samples.
    if all(overlaps) and not _any(ranks).has_replacement:
        return overlaps[0]
    return None


def _telling_labels(epochs: dict[int, Epoch]) -> dict[int, Array]:
    """The labels of the ranks on which none repeats."""
    labels = {rank: np.array(epoch.labels) for rank, epoch in epochs.items()}
    return {rank: each for rank, each in labels.items() if not _repeats(each)}


def _same_data_in_workers(epochs: dict[int, Epoch]) -> str | None:
    for rank, epoch in epochs.items():
        streams = collections.defaultdict(list)
        for sighting in epoch.sightings:
            if sighting.key is None:
                streams[sighting.worker].append(sighting.content)
        starts = {
            worker: np.array(seen[:_LEAST_TELLING])
            for worker, seen in streams.items()
            if len(set(seen)) > 1
        }
        if pair := _first_equal_pair(starts, least=2):
            return f"workers {pair[0]} and {pair[1]} of rank {rank} read the same samples"
    return None


def _overlap(epochs: dict[int, Epoch], by_index: bool) -> str | None:
    parts = []
    for epoch in epochs.values():
        # The last batch may be filler.
        if by_index and epoch.indices:
            parts.append(epoch.indices.index_array()[: -epoch.indices.sizes()[-1]])
        else:
            read = [sighting.content for sighting in epoch.sightings]
            parts.append(np.array(read or epoch.contents[:-1], np.int64))
    shared, total = _repeats(np.concatenate(parts)), sum(map(len, parts))
    # A few equal contents may be duplicates in the data itself.
    if any(map(_repeats, parts)) or shared <= (0 if by_index else max(total // 16, 2)):
        return None
    return f"{shared} of {total} samples also go to another rank"


def missed_data(ranks: Ranked) -> str | None:
    samples = _any(ranks).samples
    if not sees_indices(ranks) or samples is None or _any(ranks).has_replacement:
        return None
    if _any(ranks).shares_one_plan:  # it deals out all that its sampler chose
        return None
    shortfalls = []
    for number in range(len(_any(ranks).epochs)):
        listed = [epoch.indices for epoch in _in_epoch(ranks, number).values() if epoch.indices]
        if not listed:
            return f"no rank gets any of the {samples} samples"
        given = np.concatenate([batches.index_array() for batches in listed])
        # Drawing as many as there are, with repeats, leaves some out by design.
        if any(_repeats(batches.index_array()[: -batches.sizes()[-1]]) for batches in listed):
            return None
        one_step = len(ranks) * max(int(batches.sizes().max()) for batches in listed)  # drop_last
        missed = samples - len(np.unique(given))
        if missed < one_step:
            return None
        shortfalls.append(f"{missed} of {samples} samples ({missed / samples:.0%}) go to no rank")
    return shortfalls[0]


def unequal_steps(ranks: Ranked) -> str | None:
    for number in range(len(_any(ranks).epochs) if _any(ranks).is_training else 0):
        epochs = _in_epoch(ranks, number)
        counts = {
            rank: f"more than {len(epoch.contents) - 1}" if epoch.steps is None else epoch.steps
            for rank, epoch in epochs.items()
        }
        if pair := _first_difference(counts):
            return (
                f"in epoch {number}, rank {pair[0]} takes {counts[pair[0]]} steps and rank "
                f"{pair[1]} takes {counts[pair[1]]}"
            )
    return None


def _first_difference(values: dict[int, Any]) -> tuple[int, int] | None:
    first = next(iter(values))
    return next(((first, rank) for rank, value in values.items() if value != values[first]), None)


def same_order(ranks: Ranked) -> str | None:
    by_index = sees_indices(ranks)
    epochs = range(len(_any(ranks).epochs))
    orders = [
        np.concatenate(
            [_identities(epoch, by_index) for epoch in _in_epoch(ranks, number).values()]
        )
        for number in epochs
    ]
    if len(orders) < 2 or not _any(ranks).is_training or len(np.unique(orders[0])) < _LEAST_TELLING:
        return None
    if all(np.array_equal(order, orders[0]) for order in orders[1:]):
        start = f", starting {orders[0][:6].tolist()}" if by_index else ""
        return f"all {len(orders)} epochs have the same order{start}"
    return None


def same_randomness(ranks: Ranked) -> str | None:
    first_use: dict[tuple[str, int], str] = {}
    for rank, observation in ranks.items():
        for number, epoch in enumerate(observation.epochs):
            for sighting in epoch.sightings:
                worker = "" if sighting.worker is None else f", worker {sighting.worker}"
                place = f"rank {rank}{worker}, epoch {number}"
                for name, state in sighting.draws.items():
                    other = first_use.setdefault((name, state), place)
                    if other != place:
                        return (
                            f"the dataset draws the same numbers from {name} in ({other}) and "
                            f"({place})"
                        )
    return _same_noise_in_batches(ranks)


def _same_noise_in_batches(ranks: Ranked) -> str | None:
    """Finds, without seeing the generator, a leaf that is new each step yet equal in two runs."""
    runs = {
        f"rank {rank}, epoch {number}": epoch
        for rank, seen in ranks.items()
        for number, epoch in enumerate(seen.epochs)
    }
    owners: dict[tuple[str, tuple[int | None, ...]], str] = {}
    for place, epoch in runs.items():
        for path in epoch.noise[0] if len(epoch.noise) >= _LEAST_TELLING else ():
            series = tuple(noise.get(path) for noise in epoch.noise[:_LEAST_TELLING])
            other = owners.setdefault((path, series), place)
            if (
                len(set(series)) == len(series)
                and other != place
                and _differ_in_samples(runs[other], epoch)
            ):
                return (
                    f"leaf {path!r} holds the same values for different samples in ({other}) and "
                    f"({place})"
                )
    return None


def _differ_in_samples(one: Epoch, other: Epoch) -> bool:
    if one.indices and other.indices:
        return one.indices[0] != other.indices[0]
    # Without indices, equal samples with different noise in another leaf would look the same.
    return one.contents[0] != other.contents[0] and one.labels[0] != other.labels[0]


def properties_differ(ranks: Ranked) -> str | None:
    for number in range(len(_any(ranks).epochs)):
        epochs = _in_epoch(ranks, number)
        steps: Sequence[Any] = list(
            zip(*(epoch.properties for epoch in epochs.values()), strict=False)
        )
        for name in sorted({name for step in steps for held in step for name in held}):
            values = [
                dict(zip(epochs, (held.get(name) for held in step), strict=True)) for step in steps
            ]
            differing = [
                (step, pair)
                for step, each in enumerate(values)
                if (pair := _first_difference(each))
            ]
            if differing:
                step, (one, other) = differing[0]
                return (
                    f"{name!r} differs in {len(differing)} of {len(steps)} steps; in step {step} "
                    f"it is {values[step][one]} on rank {one} and {values[step][other]} on rank "
                    f"{other}"
                )
    return None


# Each kind of finding, with its check and its fix.
CHECKS: dict[str, tuple[Callable[[Ranked], str | None], str]] = {
    "same-data": (
        same_data,
        "Use ddpsync.Loader, which shards any sampler, or a DistributedSampler with one seed on "
        "all ranks. An IterableDataset must shard itself by rank and by worker.",
    ),
    "missed-data": (
        missed_data,
        "Shard once, from one shuffle that all ranks share: pass an unsharded sampler to "
        "ddpsync.Loader.",
    ),
    "unequal-steps": (
        unequal_steps,
        "DDP hangs when one rank stops early. ddpsync.Loader gives all ranks the same number of "
        "steps.",
    ),
    "same-order": (
        same_order,
        "Shuffle, and let set_epoch() reach the sampler that does it; ddpsync.Loader needs no "
        "such call.",
    ),
    "same-randomness": (
        same_randomness,
        "Draw from the global generators and seed them by rank, worker and epoch, as "
        "ddpsync.Loader does. A generator kept in the dataset is copied to every worker.",
    ),
    "properties-differ": (
        properties_differ,
        "Draw it once for all ranks: ddpsync.sync_and_trim(batch, spec), or Loader(spec=).",
    ),
}
