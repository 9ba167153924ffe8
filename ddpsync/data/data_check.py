"""Makes sure that ranks hold the same data before it is sharded, and that streams do not.

A leaf that differs between two loads of an index is noise, and one that is the same for two indices
says nothing. The others identify a sample, and at least one of them must agree between ranks.
"""

import itertools
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ddpsync.core.ranks import Ranks
from ddpsync.data.batches import Array
from ddpsync.data.fingerprint import digest, readable_arrays
from ddpsync.errors import DdpsyncError

FIRST_SAMPLES = 4  # of a stream's worker, that are compared
_ENTRIES = 32  # of a floating-point leaf, that are compared within rounding

Reader = TypeVar("Reader", bound=Hashable)


class Summary(NamedTuple):
    """Enough of a leaf to tell whether another is equal to it, or equal but for rounding."""

    digest: int
    entries: Array | None = None  # some entries and a weighted sum, over their natural scale
    scale: float = 0.0
    tolerance: float = 0.0

    def agrees_with(self, other: "Summary") -> bool:
        if self.digest == other.digest or self.entries is None or other.entries is None:
            return self.digest == other.digest
        return self.entries.shape == other.entries.shape and bool(
            np.allclose(self.entries, other.entries, rtol=0, atol=self.tolerance * self.scale)
        )


Summaries = dict[str, Summary]  # of one sample, by the path of the leaf
Columns = dict[str, tuple[Summary, ...]]  # the same, of several samples


class Comparison(NamedTuple):
    """The paths of the leaves that identify a sample, by whether two ranks agree on them."""

    agreeing: list[str]
    differing: list[str]
    agrees_only_in_index: bool  # which ranks with other data would, too


def summarize(sample: Any) -> Summaries:
    return {path: _summary(array) for path, array in readable_arrays(sample).items()}


def _summary(array: Array) -> Summary:
    if array.dtype.kind != "f" or array.size == 0:
        return Summary(digest(array))
    flat = np.nan_to_num(array.ravel().astype(np.float64), posinf=0, neginf=0)
    # Sparse leaves differ where no entry is picked, so the places of their values count too.
    weights = np.linspace(0, 1, len(flat))
    scale = float(np.abs(flat).max())
    weighted = flat @ weights / max(int((np.abs(flat) > 1e-3 * scale).sum()), 1)
    entries = np.append(flat[:: max(len(flat) // _ENTRIES, 1)], weighted)
    tolerance = 1e-2 if array.dtype.itemsize < 4 else 1e-5
    return Summary(digest(array), entries, scale, tolerance)


def repeating_leaves(first: Sequence[Summaries], second: Sequence[Summaries]) -> Columns:
    """The leaves that are the same in two loads of some samples."""
    return {
        path: tuple(sample[path] for sample in first)
        for path in (first[0] if first else ())
        if all(
            path in one and path in two and one[path].digest == two[path].digest
            for one, two in zip(first, second, strict=False)
        )
    }


def varies(column: Sequence[Summary]) -> bool:
    return len({leaf.digest for leaf in column}) > 1


def compare(ours: Columns, theirs: Columns, first_index: Any) -> Comparison:
    varying = sorted(
        path for path in ours.keys() & theirs.keys() if varies(ours[path]) or varies(theirs[path])
    )
    agreeing = [path for path in varying if all(map(Summary.agrees_with, ours[path], theirs[path]))]
    return Comparison(
        agreeing,
        [path for path in varying if path not in agreeing],
        all(_is_index(ours[path][0], first_index) for path in agreeing),
    )


def _is_index(leaf: Summary, index: Any) -> bool:
    forms = [index, np.array(index), np.array([index])] if isinstance(index, int) else [index]
    return any(leaf.digest == each.digest for form in forms for each in summarize(form).values())


def require_same_samples(ranks: Ranks, indices: Sequence[Any], loads: Sequence[Summaries]) -> None:
    """`loads` has this rank's samples for the two indices, and then for both again."""
    columns = ranks.exchange(lambda: repeating_leaves(loads[:2], loads[2:]))
    offers = [each for each in zip(ranks.members, columns, strict=True) if each[1]]
    for (first_rank, ours), (rank, theirs) in itertools.pairwise(offers):
        agreeing, differing, agrees_only_in_index = compare(ours, theirs, indices[0])
        if differing and not agreeing:
            raise DdpsyncError(
                f"indices {indices[0]!r} and {indices[1]!r} give other samples on rank {rank} "
                f"than on rank {first_rank} (leaf {differing[0]!r} differs), so sharding would "
                "lose data. If each rank holds its own part, pass shard=False. If the dataset "
                "shuffles or splits itself, give it one seed on all ranks. For random toy data, "
                "pass check_data=False."
            )
        # No error, because a leaf such as a rank's own path may differ in healthy data.
        if differing and agrees_only_in_index:
            logging.getLogger("ddpsync").warning(
                "ddpsync: the samples of ranks %d and %d agree only in their index, and differ in "
                "%s. If each rank holds its own part, sharding loses data: pass shard=False.",
                first_rank,
                rank,
                differing,
            )
            return


def find_same_samples(
    readers: Mapping[Reader, Sequence[int] | Array],
) -> tuple[Reader, Reader] | None:
    """Two readers with one sequence of fingerprints. If those are all alike, it says nothing."""
    first_with: dict[bytes, Reader] = {}
    for reader, samples in readers.items():
        array = np.asarray(samples)
        is_varied = (array != array[:1]).any()
        if is_varied and (other := first_with.setdefault(array.tobytes(), reader)) != reader:
            return other, reader
    return None


def require_distinct_streams(ranks: Ranks, starts: Sequence[dict[int, list[int]]]) -> None:
    """`starts` has, for each rank and worker, the fingerprints of its first samples."""
    readers = {
        f"rank {rank}" + (f", worker {worker}" if len(by_worker) > 1 else ""): samples
        for rank, by_worker in zip(ranks.members, starts, strict=True)
        for worker, samples in by_worker.items()
    }
    if pair := find_same_samples(readers):
        raise DdpsyncError(
            f"the IterableDataset gives the same first {len(readers[pair[0]])} samples to "
            f"({pair[0]}) and ({pair[1]}), so each sample would be trained on several times. Have "
            "it take its share by torch.distributed.get_rank() and get_worker_info(). If it draws "
            "at random, seed the ranks differently. If the repeats are meant, pass shard=False."
        )
