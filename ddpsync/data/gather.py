"""Puts the ranks' per-sample results back in the sampler's order."""

import array
import functools
from typing import Any

import numpy as np
import torch

from ddpsync import _C
from ddpsync.core.containers import is_tensordict
from ddpsync.core.ranks import Ranks
from ddpsync.core.trimming import named_tensors, rebuild
from ddpsync.data.batches import Array
from ddpsync.data.serialization import UNPICKLABLE, deserialize, serialize
from ddpsync.errors import DdpsyncError


class SampleOrder:
    """Where each sample that this rank has received stands in the sampler's order."""

    def __init__(self) -> None:
        self._places = array.array("q")  # of its batch; negative for filler
        self._positions = array.array("q")  # within that batch
        self._batches = 0

    def add(self, place: int, size: int, real: int, rows: list[int] | None) -> None:
        positions = rows or range(size)
        if real == size:
            self._places.extend(array.array("q", [place]) * len(positions))
        else:
            self._places.extend(place if position < real else -1 for position in positions)
        self._positions.extend(rows or _counting(size))
        self._batches += 1

    def gather(self, values: Any, ranks: Ranks) -> Any:
        def record() -> bytes:
            offer = np.array(self._places), np.array(self._positions), self._checked(values, ranks)
            try:
                return _C.write_record(*serialize(offer))
            except UNPICKLABLE as error:
                raise DdpsyncError(
                    f"gather() needs values that can be pickled: {error}."
                ) from error

        offers = [deserialize(*_C.read_record(each, False)) for each in ranks.exchange(record)]
        places, positions = (np.concatenate([offer[field] for offer in offers]) for field in (0, 1))
        rows = np.lexsort((positions, places))[(places < 0).sum() :]
        parts = {
            rank: offer[2]
            for rank, offer in zip(ranks.members, offers, strict=True)
            if len(offer[2])
        }
        if not parts:
            return values
        if len({_kind(part) for part in parts.values()}) > 1:
            found = "; ".join(f"rank {rank} has {_kind(part)}" for rank, part in parts.items())
            raise DdpsyncError(
                f"gather() needs one kind of values on all ranks: {found}. A list takes any shapes."
            )
        if is_tensordict(next(iter(parts.values()))):
            return _take_from_tensordicts(list(parts.values()), rows, values)
        return _take(list(parts.values()), rows, getattr(values, "device", None))

    def _checked(self, values: Any, ranks: Ranks) -> Any:
        has_dims = isinstance(values, torch.Tensor | np.ndarray) or is_tensordict(values)
        if not (values.ndim > 0 if has_dims else isinstance(values, list | tuple)):
            raise DdpsyncError(
                f"gather() takes a tensor, an array, a TensorDict or a list with one entry for "
                f"each sample, not {values!r}."
            )
        if len(values) != len(self._places):
            raise DdpsyncError(
                f"gather() got {len(values)} values on rank {ranks.global_rank}, which has "
                f"received {len(self._places)} samples in {self._batches} batches. Pass one for "
                "each sample."
            )
        if isinstance(values, torch.Tensor):
            return values.detach().to_dense().cpu()
        if is_tensordict(values):
            return rebuild(values.detach(), torch.device("cpu"))
        return values if has_dims else rebuild(list(values), torch.device("cpu"))


@functools.lru_cache(maxsize=4)
def _counting(size: int) -> "array.array[int]":
    return array.array("q", range(size))


def _kind(part: Any) -> str:
    if isinstance(part, list):
        return "a list"
    if is_tensordict(part):
        return f"TensorDict rows of batch_size {list(part.shape[1:])}"
    is_text = isinstance(part, np.ndarray) and part.dtype.kind in "SU"  # of any width
    return (
        f"{part.dtype.type.__name__ if is_text else part.dtype} rows of shape "
        f"{list(part.shape[1:])}"
    )


def _take_from_tensordicts(parts: list[Any], rows: Array, own: Any) -> Any:
    try:
        result: Any = torch.cat(parts)[torch.from_numpy(rows)]
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise DdpsyncError(
            f"gather() cannot join the ranks' TensorDicts ({error}). A list takes any entries."
        ) from error
    device = getattr(own, "device", None)
    result = rebuild(result, next((leaf.device for _, leaf in named_tensors(own)), device))
    return result if device else result.clear_device_()


def _take(parts: list[Any], rows: Array, device: torch.device | None) -> Any:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)[torch.from_numpy(rows)].to(device)
    if isinstance(parts[0], np.ndarray):
        return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).concatenate(parts)[rows]
    joined = [value for part in parts for value in part]
    return [joined[row] for row in rows.tolist()]
