"""Makes sure that ranks hold the same data before it is sharded, and that streams do not.

A leaf that differs between two loads of an index is noise, and one that is the same for two indices
says nothing. The others identify a sample, and at least one of them must agree between ranks.
"""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ddpsync.core.ranks import Ranks
from ddpsync.data.batches import Array
from ddpsync.data.fingerprint import digest, readable_arrays
from ddpsync.errors import DdpsyncError

FIRST_SAMPLES = 4  # of a stream's worker, that are compared
_ENTRIES = 32  # of a floating-point leaf, that are compared within rounding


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


Summaries = dict[str, Summary]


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


def require_same_samples(ranks: Ranks, indices: Sequence[Any], loads: Sequence[Summaries]) -> None:
    """`loads` has this rank's samples for the two indices, and then for both again."""
    repeating = {
        path: (loads[0][path], loads[1][path])
        for path in set.intersection(*map(set, loads))
        if all(loads[which][path].digest == loads[which + 2][path].digest for which in (0, 1))
    }
    offers = [
        each
        for each in zip(ranks.members, ranks.exchange(lambda: repeating), strict=True)
        if each[1]
    ]
    for (first_rank, ours), (rank, theirs) in itertools.pairwise(offers):
        telling = sorted(
            path
            for path in ours.keys() & theirs.keys()
            if any(one.digest != two.digest for one, two in (ours[path], theirs[path]))
        )
        agreeing = [p for p in telling if all(map(Summary.agrees_with, ours[p], theirs[p]))]
        if telling and not agreeing:
            raise DdpsyncError(
                f"indices {indices[0]!r} and {indices[1]!r} give other samples on rank {rank} "
                f"than on rank {first_rank} (leaf {telling[0]!r} differs), so sharding would lose "
                "data. If each rank holds its own part, pass shard=False. If the dataset shuffles "
                "or splits itself, give it one seed on all ranks. For random toy data, pass "
                "check_data=False."
            )
        # No error, because a leaf such as a rank's own path may differ in healthy data.
        if agreeing != telling and all(_is_index(ours[p][0], indices[0]) for p in agreeing):
            logging.getLogger("ddpsync").warning(
                "ddpsync: the samples of ranks %d and %d agree only in their index, and differ in "
                "%s. If each rank holds its own part, sharding loses data: pass shard=False.",
                first_rank,
                rank,
                [path for path in telling if path not in agreeing],
            )
            return


def _is_index(leaf: Summary, index: Any) -> bool:
    forms = [index, np.array(index), np.array([index])] if isinstance(index, int) else [index]
    return any(leaf.digest == each.digest for form in forms for each in summarize(form).values())


def require_distinct_streams(ranks: Ranks, starts: Sequence[dict[int, list[int]]]) -> None:
    """`starts` has, for each rank and worker, the fingerprints of its first samples."""
    readers: dict[tuple[int, ...], str] = {}
    for rank, by_worker in zip(ranks.members, starts, strict=True):
        for worker, samples in by_worker.items():
            name = f"rank {rank}" + (f", worker {worker}" if len(by_worker) > 1 else "")
            if (
                len(set(samples)) > 1
                and (other := readers.setdefault(tuple(samples), name)) != name
            ):
                raise DdpsyncError(
                    f"the IterableDataset gives the same first {len(samples)} samples to ({other}) "
                    f"and ({name}), so each sample would be trained on several times. Have it "
                    "take its share by torch.distributed.get_rank() and get_worker_info(). If it "
                    "draws at random, seed the ranks differently. If the repeats are meant, pass "
                    "shard=False."
                )
