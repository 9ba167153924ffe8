"""Judges what the ranks observed. Each check returns a finding, or None if it sees no fault."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ddpsync.core.spec import COUNT
from ddpsync.data.batches import Array
from ddpsync.data.data_check import FIRST_SAMPLES, compare, find_same_samples
from ddpsync.diagnosis.observation import MOST_INDICES, Cycles, Epoch, Observation
from ddpsync.diagnosis.recording import GLOBAL_GENERATORS, Probe

_CHANCE = 1e-3  # an overlap that healthy data gives less often than this is a finding

Readers = dict[str, Array]  # the samples or indices of each rank or worker, by its name

_USE_LOADER = (
    "Use ddpsync.Loader with shuffle=True or a sampler of the whole dataset, and remove any "
    "DistributedSampler or shard=False."
)
_ONE_DATASET = (
    "If the dataset shuffles or splits itself, give it one seed on all ranks, and let "
    "ddpsync.Loader shard it."
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault that `audit` has found.

    Attributes:
        kind: Its name, such as `same-data`.
        evidence: What the ranks saw.
        fix: What to change.
    """

    kind: str
    evidence: str
    fix: str


class Observations:
    """Those of all ranks, and what follows from them for every check."""

    def __init__(self, by_rank: dict[int, Observation]) -> None:
        self.by_rank, self.first = by_rank, next(iter(by_rank.values()))
        self.epochs: list[dict[int, Epoch]] = [
            {rank: each.epochs[number] for rank, each in by_rank.items()}
            for number in range(len(self.first.epochs))
        ]
        self.has_indices = all(epoch.indices is not None for _, _, epoch in self.runs())
        # The ranks on which an index means the same sample, or None if that is not known.
        self.groups = self._group_by_dataset() if self.has_indices else None
        self.has_one_dataset = self.groups is not None and len(self.groups) == 1
        # Per-rank files may number their samples alike. Then only the noisy leaves tell them apart.
        probes = [probe for each in by_rank.values() for probe in each.stream_probes.values()]
        self.can_ignore_noise = all(
            _are_same_samples(*pair) is not None for pair in itertools.pairwise(probes)
        )

    def runs(self) -> Iterator[tuple[int, int, Epoch]]:
        for number, epochs in enumerate(self.epochs):
            yield from ((rank, number, epoch) for rank, epoch in epochs.items())

    def _group_by_dataset(self) -> list[list[int]] | None:
        """A rank joins those with exactly its samples, or else its neighbour within rounding."""
        first_rank, *others = self.by_rank
        probes = {rank: epoch.probe for rank, epoch in self.epochs[0].items()}
        groups = [[first_rank]]
        known: dict[Any, list[int]] = {}
        for previous, rank in zip(self.by_rank, others, strict=False):
            lengths = [self.by_rank[each].dataset_length for each in (previous, rank)]
            is_same = lengths[0] == lengths[1] and _are_same_samples(probes[previous], probes[rank])
            if is_same is None:
                return None
            last = next(group for group in reversed(groups) if group[-1] == previous)
            known[lengths[0], _digests(probes[previous])] = last
            group = last if is_same else known.get((lengths[1], _digests(probes[rank])), [])
            if not group:
                groups.append(group)
            group.append(rank)
        return groups


def _digests(probe: Probe | None) -> tuple[int, ...]:
    return tuple(leaf.digest for each in (probe.columns if probe else {}).values() for leaf in each)


def _are_same_samples(ours: Probe | None, theirs: Probe | None) -> bool | None:
    """None if it cannot tell, as when a label agrees and the rest differs."""
    if ours is None or theirs is None:
        return None
    agreeing, differing, agrees_only_in_index = compare(ours.columns, theirs.columns, 0)
    if differing:
        return None if agreeing else False
    if agrees_only_in_index:  # or in nothing that varies, so all else has to be equal
        return (ours.is_complete and (bool(agreeing) or _digests(ours) == _digests(theirs))) or None
    return True


def _indices(epoch: Epoch) -> Array:
    assert epoch.indices is not None
    return epoch.indices.index_array()


def _without_last_batch(epoch: Epoch) -> Array:
    """The last batch may be filler."""
    return _indices(epoch)[: epoch.indices.begin(len(epoch.indices) - 1) if epoch.indices else 0]


def _repeats(samples: Array) -> int:
    return len(samples) - len(np.unique(samples))


def _place(rank: int, worker: int | None) -> str:
    return f"rank {rank}" if worker is None else f"worker {worker} of rank {rank}"


def _first_difference(values: dict[int, Any]) -> tuple[int, int] | None:
    first = next(iter(values))
    return next(((first, rank) for rank, value in values.items() if value != values[first]), None)


def _same_sequence(epochs: list[Readers]) -> str | None:
    for readers in epochs:
        length = max(min(filter(None, map(len, readers.values())), default=0), FIRST_SAMPLES)
        starts = {name: samples[:length] for name, samples in readers.items()}
        # The same few samples in another order are no chance either, if none of them repeats.
        sets = {
            name: np.sort(samples)
            for name, samples in starts.items()
            if len(samples) >= FIRST_SAMPLES and not _repeats(samples)
        }
        if pair := find_same_samples(starts) or find_same_samples(sets):
            return f"{pair[0]} and {pair[1]} get the same {len(starts[pair[0]])} samples"
    return None


def _overlap(epochs: list[Readers]) -> str | None:
    """Finds more samples in common between readers than the repeats within them explain.

    Duplicates in the data, and draws with replacement, fall on one reader as readily as on two.
    """
    counted = {}
    for readers in epochs:
        if not (parts := [samples for samples in readers.values() if len(samples)]):
            continue
        distinct = np.concatenate([np.unique(part) for part in parts])
        values, holders = np.unique(distinct, return_counts=True)
        total = sum(map(len, parts))
        share = sum(len(part) ** 2 for part in parts) / total**2
        # The same duplicates in another epoch are no new evidence.
        shared, own = len(distinct) - len(values), total - len(distinct)
        counted[values[holders > 1].tobytes()] = shared, own, total, share
    if not counted:
        return None
    shared, own, total, shares = map(sum, zip(*counted.values(), strict=True))
    expected = shares / len(counted)  # of all repeats, those within one reader
    if not shared or (found := own / (own + shared)) >= expected:
        return None
    # The Chernoff bound on so few of the repeats falling within a reader.
    surprise = shared * math.log((1 - found) / (1 - expected))
    surprise += own * math.log(found / expected) if own else 0
    if math.exp(-surprise) > _CHANCE:
        return None
    return f"{shared} of the {total} samples compared also go to another rank or worker"


def same_data(seen: Observations) -> Finding | None:
    first = seen.first
    for group in [] if first.shares_one_plan else seen.groups or []:
        if evidence := _same_indices(seen, group):
            fix = (
                f"Ranks {group} hold the same part of the data. Give them a DistributedSampler "
                f"with num_replicas={len(group)}, their place in that list as rank, and one seed."
            )
            return Finding("same-data", evidence, _USE_LOADER if seen.has_one_dataset else fix)
    if seen.has_one_dataset or (first.shares_one_plan and seen.groups is None):
        return None
    if not (evidence := _same_contents(seen)):
        return None
    if first.is_stream or not first.is_recorded:
        fix = (
            "Split the data once by rank and, with workers, once by worker, and add only the split "
            "that is missing. A shuffle that comes before a split needs one seed on all ranks and "
            "workers, such as the epoch. If the samples are drawn at random, seed the ranks "
            "differently instead."
        )
    else:
        fix = _ONE_DATASET if seen.groups else _USE_LOADER
    return Finding("same-data", evidence, fix)


def _same_indices(seen: Observations, group: list[int]) -> str | None:
    # Indices may come in runs on purpose, for a dataset that makes something new of each repeat.
    epoch = seen.epochs[0][group[0]]
    indices = _indices(epoch)
    is_noisy = epoch.draws or not (epoch.probe and epoch.probe.is_complete)
    if len(group) == 1 or (is_noisy and 3 * (indices[1:] == indices[:-1]).sum() >= len(indices)):
        return None
    whole, unpadded = (
        [{f"rank {rank}": read(epochs[rank]) for rank in group} for epochs in seen.epochs]
        for read in (_indices, _without_last_batch)
    )
    return _same_sequence(whole) or (None if seen.first.has_replacement else _overlap(unpadded))


def _same_contents(seen: Observations) -> str | None:
    def readers(epochs: dict[int, Epoch]) -> Readers:
        if not seen.first.is_recorded:
            return {
                f"rank {rank}": np.array([batch.content for batch in epoch.batches], np.int64)
                for rank, epoch in epochs.items()
            }
        return {
            _place(rank, worker): samples[:, int(seen.can_ignore_noise)]
            for rank, epoch in epochs.items()
            for worker, samples in epoch.samples.items()
        }

    whole, size = list(map(readers, seen.epochs)), seen.first.batch_size
    # Padding is one sample, or it fills the last batch.
    unpadded = [
        {name: each[: -1 if len(each) % size else -size] for name, each in epoch.items()}
        for epoch in whole
    ]
    return _same_sequence(whole) or _overlap(unpadded)


def missed_data(seen: Observations) -> Finding | None:
    has_parts = seen.groups is not None and not seen.has_one_dataset
    if seen.first.shares_one_plan:  # it deals out all that its sampler chose
        evidence = (
            "the Loader gives each rank only a share of its own dataset" if has_parts else None
        )
    else:
        groups = (seen.groups or [list(seen.by_rank)]) if seen.has_indices else []
        evidence = next(filter(None, (_shortfall(seen, group) for group in groups)), None)
    if evidence is None:
        return None
    if not has_parts:
        fix = f"Shard once, from one order that all ranks share. {_USE_LOADER}"
        if seen.groups is None:
            fix = f"If all ranks hold the same dataset: {fix}"
        return Finding("missed-data", evidence, fix)
    assert seen.groups is not None
    return Finding(
        "missed-data",
        f"an index gives other samples on rank {seen.groups[1][0]} than on rank "
        f"{seen.groups[0][0]}, and {evidence}",
        "If each rank holds its own part of the data, do not shard it again: remove the "
        f"DistributedSampler, or pass shard=False to ddpsync.Loader. {_ONE_DATASET}",
    )


def _shortfall(seen: Observations, group: list[int]) -> str | None:
    samples, shortfalls = seen.by_rank[group[0]].samples_to_cover, []
    if samples is None or seen.first.has_replacement:
        return None
    for epochs in seen.epochs:
        listed = [epochs[rank] for rank in group]
        # Drawing as many as there are, with repeats, leaves some out by design.
        if any(_repeats(_without_last_batch(epoch)) for epoch in listed):
            return None
        missed = samples - len(np.unique(np.concatenate(list(map(_indices, listed)))))
        largest = max((each.indices.sizes().max() for each in listed if each.indices), default=0)
        if missed < max(len(group) * largest, 1):  # drop_last leaves out up to one step
            return None
        shortfalls.append(f"{missed} of {samples} samples ({missed / samples:.0%}) go to no rank")
    return shortfalls[0]


def unequal_steps(seen: Observations) -> Finding | None:
    for number, epochs in enumerate(seen.epochs if seen.first.is_training else ()):
        counts = {
            rank: f"at least {epoch.batches_run}" if epoch.steps is None else epoch.steps
            for rank, epoch in epochs.items()
        }
        if not (pair := _first_difference(counts)):
            continue
        if seen.has_one_dataset:
            fix = _USE_LOADER
        elif seen.has_indices:
            fix = (
                "Use ddpsync.Loader with shard=False and steps_per_epoch="
                f"{max(epoch.steps or 0 for epoch in epochs.values())}, so that ranks with less "
                "data start it again."
            )
        else:
            fix = "Give ddpsync.Loader an IterableDataset. It starts the shorter shards again."
        return Finding(
            "unequal-steps",
            f"in epoch {number}, rank {pair[0]} takes {counts[pair[0]]} steps and rank {pair[1]} "
            f"takes {counts[pair[1]]}, and DDP hangs when one rank stops early",
            fix,
        )
    return None


def same_order(seen: Observations) -> Finding | None:
    def repeats(first: Epoch, later: Epoch) -> bool:
        if [each.content for each in first.batches] == [each.content for each in later.batches]:
            return not seen.has_indices or np.array_equal(_indices(first), _indices(later))
        # A dataset may choose new samples for the same indices in set_epoch.
        return bool(
            seen.has_indices
            and np.array_equal(_indices(first), _indices(later))
            and _are_same_samples(first.probe, later.probe)
        )

    distinct: set[int] = set()
    for epoch in seen.epochs[0].values():
        contents = [batch.content for batch in epoch.batches]
        distinct.update(_indices(epoch)[:64].tolist() if seen.has_indices else contents)
    if len(seen.epochs) < 2 or not seen.first.is_training or len(distinct) < FIRST_SAMPLES:
        return None
    if not all(repeats(seen.epochs[0][rank], epoch) for rank, _, epoch in seen.runs()):
        return None
    if seen.has_indices:
        fix = "Shuffle, and let set_epoch() reach the sampler that does it, through any wrapper."
    else:
        fix = (
            "Shuffle with a seed that set_epoch() changes, and that is the same on all ranks and "
            "workers."
        )
    return Finding("same-order", f"all {len(seen.epochs)} epochs have the same order", fix)


def same_randomness(seen: Observations) -> Finding | None:
    first = seen.first
    # A stream's draws may only order it, for which one seed on all ranks is right.
    repeated = None if first.is_stream and not first.noise else _repeated_draw(seen)
    if not (evidence := repeated[1] if repeated else _repeated_noise(seen)):
        return None
    if first.is_stream or not first.is_recorded:
        fix = (
            "Draw the noise from a generator that is made in __iter__ and seeded with the epoch, "
            "the rank and the worker. Leave the seed of any shuffle as it is."
        )
    else:
        fix = (
            "Draw from the global generators, or from one that __getitem__ makes and seeds from "
            "them. One that the dataset keeps is copied to every worker. "
        ) * (not repeated or repeated[0] not in GLOBAL_GENERATORS)
        if not first.is_ours:
            fix += (
                "ddpsync.Loader seeds the global generators for each batch. Use it with "
                "shard=False and the sampler that you have."
            )
    return Finding("same-randomness", evidence, fix.strip() or "Do not seed them in the dataset.")


def _repeated_draw(seen: Observations) -> tuple[str, str] | None:
    first_use: dict[tuple[str, int], str] = {}
    for rank, number, epoch in seen.runs():
        for worker, name, state in epoch.draws:
            place = f"{_place(rank, worker)} in epoch {number}"
            if (other := first_use.setdefault((name, state), place)) != place:
                return (
                    name,
                    f"the dataset draws the same numbers from {name} on {other} and {place}",
                )
    return None


def _repeated_noise(seen: Observations) -> str | None:
    """Finds, without seeing the generator, a leaf that is new each step yet equal in two runs."""
    first_use: dict[tuple[str, tuple[int | None, ...]], tuple[str, Epoch]] = {}
    for rank, number, epoch in seen.runs():
        start, place = epoch.batches[:FIRST_SAMPLES], f"rank {rank} in epoch {number}"
        for path in start[0].floats if len(start) == FIRST_SAMPLES else ():
            series = tuple(batch.floats.get(path) for batch in start)
            other_place, other = first_use.setdefault((path, series), (place, epoch))
            if epoch.indices and other.indices:
                differ = epoch.indices[0] != other.indices[0]
            else:  # equal samples with other noise in a second leaf must not count
                differ = start[0].labels != other.batches[0].labels
            if differ and len(set(series)) == len(series):
                return f"leaf {path!r} is the same for other samples on {other_place} and {place}"
    return None


def properties_differ(seen: Observations) -> Finding | None:
    steps = [
        dict(zip(epochs, step, strict=True))
        for epochs in seen.epochs
        for step in zip(*(epoch.batches for epoch in epochs.values()), strict=False)
    ]
    for name in sorted(
        {name for step in steps for each in step.values() for name in each.properties}
    ):
        values = [
            {rank: each.properties.get(name) for rank, each in step.items()} for step in steps
        ]
        if differing := [(each, pair) for each in values if (pair := _first_difference(each))]:
            each, (one, other) = differing[0]
            return Finding(
                "properties-differ",
                f"{name!r} differs in {len(differing)} of {len(steps)} steps; at first it is "
                f"{each[one]} on rank {one} and {each[other]} on rank {other}",
                "Remove the code that draws it, and have a ddpsync.Spec draw it once for all "
                "ranks: pass spec= to ddpsync.Loader, or call sync_and_trim in the training step.",
            )
    return None


def _all_cycles(seen: Observations) -> list[Cycles]:
    return [batch.cycles for _, _, epoch in seen.runs() for batch in epoch.batches if batch.cycles]


def count_mismatch(seen: Observations) -> Finding | None:
    if not (batches := _all_cycles(seen)):
        return None
    sizes = {each.held for each in batches}
    if len(sizes) == 1:  # cycles to spare may yet be trimmed in the training step
        wrong = [each for each in batches if each.is_certain and each.held <= each.stated]
    else:  # something has trimmed them, unless that dimension is a length
        are_cycles = max(sizes) <= max(each.stated for each in batches) + 1
        wrong = [each for each in batches if are_cycles and each.held != each.stated + 1]
    if not wrong:
        return None
    return Finding(
        "count-mismatch",
        f"in {len(wrong)} of {len(batches)} batches {COUNT!r} disagrees with the cycles; the first "
        f"says {wrong[0].stated}, which needs {wrong[0].stated + 1} cycles, and holds "
        f"{wrong[0].held}",
        "Build every cycle, and draw the count in one place only. If sync_and_trim runs in "
        "collate_fn beside a loader that also draws, such as OpenFoldDataLoader, remove that call "
        "and replace the loader with ddpsync.Loader(spec=), with training=False for validation.",
    )


CHECKS = (
    same_data,
    missed_data,
    unequal_steps,
    same_order,
    same_randomness,
    properties_differ,
    count_mismatch,
)


def gaps(seen: Observations, names: Sequence[str]) -> Iterator[str]:
    """What could not be checked, and why."""
    first, epochs = seen.first, [epoch for _, _, epoch in seen.runs()]
    if len(seen.by_rank) == 1:
        yield "differences between ranks: there is only one. Run the audit under your launcher."
    if len(seen.epochs) == 1:
        yield "same-order: it takes two epochs."
    if not seen.has_indices:
        yield f"missed-data: there are no indices to see, or more than {MOST_INDICES:,}."
    elif first.samples_to_cover is None or first.has_replacement:
        yield "missed-data: an epoch of this loader is not meant to cover the dataset."
    if seen.has_indices and seen.groups is None:
        yield (
            "whether an index gives the same sample on all ranks, as the samples that were tried "
            "failed, were picked at random or agree only in part. If it does, the loader has to "
            "shard. If each rank holds its own part, it must not."
        )
    if not seen.has_one_dataset:
        last = first.epochs[-1]
        read = sum(map(len, last.samples.values())) or len(last.batches)
        yield (
            f"same-data beyond the {read} {'samples' if last.samples else 'batches'} of a rank "
            "that were compared by content. Random noise in them can hide it."
        )
    if any(epoch.steps is None for epoch in epochs):
        yield "unequal-steps beyond the batches that were run: the loader has no length."
    if not first.is_recorded:
        yield "same-randomness, unless a leaf is pure noise: this loader's dataset is out of reach."
    elif first.is_stream and not first.noise and _repeated_draw(seen):
        yield "same-randomness: the stream repeats its draws, which is right for a shuffle."
    if any(each.is_certain and each.held > each.stated + 1 for each in _all_cycles(seen)):
        yield "count-mismatch for batches with cycles to spare: the training step has to trim them."
    found = {name for epoch in epochs for batch in epoch.batches for name in batch.properties}
    if missing := [name for name in names if name not in found]:
        yield f"properties-differ for {', '.join(map(repr, missing))}: not a key of the batches."
