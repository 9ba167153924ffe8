"""An epoch's batches of indices, in little memory."""

import array
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CHUNK = 8192


def read_indices(keys: Iterable[Any]) -> Array:
    """A compact array of integers if the keys are integers, and an array of objects if not."""
    remaining, integers = iter(keys), array.array("i")
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        if not _extend(integers, chunk):
            if not _extend(array.array("q"), chunk):
                return np.fromiter(itertools.chain(integers, chunk, remaining), object)
            integers = array.array("q", itertools.chain(integers, chunk))
    return np.asarray(integers)


def _extend(integers: "array.array[int]", keys: list[Any]) -> bool:
    if getattr(keys[0], "ndim", 0):  # a tensor of one entry would pass for an integer
        return False
    try:
        integers.fromlist(keys)
    except (TypeError, OverflowError):
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Batches:
    """`indices`, cut first into `regular` batches of `size` and after those at `ends`."""

    indices: Array | range
    ends: Array
    size: int = 1
    regular: int = 0

    @staticmethod
    def cut(indices: Array | range, size: int) -> "Batches":
        regular, left = divmod(len(indices), size)
        return Batches(indices, np.array([len(indices)] if left else [], np.int64), size, regular)

    @staticmethod
    def read(batches: Iterable[Iterable[Any]], most_indices: int | None = None) -> "Batches":
        """Leaves out empty batches."""
        ends = array.array("I")

        def counted() -> Iterator[list[Any]]:
            for keys in filter(None, map(list, batches)):
                ends.append(len(keys) + (ends[-1] if ends else 0))
                yield keys

        keys = itertools.islice(itertools.chain.from_iterable(counted()), most_indices)
        return Batches(read_indices(keys), np.asarray(ends))

    @staticmethod
    def joined(parts: Sequence["Batches"]) -> "Batches":
        indices = np.concatenate([part.index_array() for part in parts])
        return Batches(indices, np.cumsum(np.concatenate([part.sizes() for part in parts])))

    def __len__(self) -> int:
        return self.regular + len(self.ends)

    def __getitem__(self, number: int) -> list[Any]:
        return self.keys(self.begin(number), self.begin(number + 1))

    def keys(self, begin: int, end: int) -> list[Any]:
        part = self.indices[begin:end]
        return list(part if isinstance(part, range) else part.tolist())

    def begin(self, number: int) -> int:
        """Where batch `number` begins in `indices`."""
        beyond = number - self.regular
        return int(self.ends[beyond - 1]) if beyond > 0 else number * self.size

    def index_array(self) -> Array:
        indices = self.indices
        return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices

    def sizes(self) -> Array:
        others = np.diff(self.ends.astype(np.int64), prepend=self.regular * self.size)
        return np.concatenate([np.full(self.regular, self.size), others])

    def select(self, numbers: Array) -> "Batches":
        sizes = self.sizes()
        begins, chosen = (np.cumsum(sizes) - sizes)[numbers], sizes[numbers]
        ends = np.cumsum(chosen)
        positions = np.repeat(begins - (ends - chosen), chosen) + np.arange(chosen.sum())
        return Batches(self.index_array()[positions], ends)
