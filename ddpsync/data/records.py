"""The cache's keys and values as bytes. Array data is stored raw, so a hit copies it only once."""

import dataclasses
import enum
import hashlib
import io
import os
import pickle
import struct
from typing import Any

import numpy as np
import torch

from ddpsync.errors import DdpsyncError


def encode_key(key: Any) -> bytes:
    if type(key) not in (str, int):
        key = _canonical(key)
    return hashlib.blake2b(ascii(key).encode(), digest_size=20).digest()


def _canonical(key: Any) -> Any:
    """A value whose repr is the same for equal keys, in every process."""
    if isinstance(key, np.generic | torch.Tensor) and key.ndim == 0:
        key = key.item()
    if isinstance(key, enum.Enum):
        return type(key).__qualname__, key.name
    if isinstance(key, os.PathLike):
        return os.fspath(key)
    if key is None or type(key) in (bool, int, float, str, bytes):
        return key
    if isinstance(key, tuple | list):
        return tuple(map(_canonical, key))
    if isinstance(key, frozenset):
        return sorted(map(_canonical, key), key=repr)
    if dataclasses.is_dataclass(key) and not isinstance(key, type):
        return type(key).__qualname__, _canonical(dataclasses.astuple(key))
    raise DdpsyncError(
        f"a {type(key).__name__} cannot be a cache key. Use strings, numbers, bytes, paths, or "
        "tuples of them."
    )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)  # or it would come back read-only
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if (
            not is_plain
            or value.requires_grad
            or value.is_quantized
            or value.is_nested
            or not value.numel()
        ):
            return NotImplemented
        dense = value.resolve_conj().resolve_neg().contiguous()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(data), value.dtype, tuple(value.shape))


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


def encode_value(value: Any) -> list[Any]:
    """Returns the parts of a record: the number and sizes of the buffers, they, and the pickle."""
    buffers: list[pickle.PickleBuffer] = []
    skeleton = io.BytesIO()
    try:
        _Pickler(skeleton, protocol=5, buffer_callback=buffers.append).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise DdpsyncError(
            f"the value cannot be cached ({error}). Return one that can be pickled."
        ) from error
    parts = [*(buffer.raw() for buffer in buffers), skeleton.getbuffer()]
    return [
        struct.pack(f"{len(parts)}q", len(buffers), *(part.nbytes for part in parts[:-1])),
        *parts,
    ]


def decode_value(record: memoryview) -> Any:
    (count,) = struct.unpack_from("q", record)
    offset = 8 + 8 * count
    buffers = []
    for size in struct.unpack_from(f"{count}q", record, 8):
        buffers.append(bytearray(record[offset : offset + size]))
        offset += size
    return pickle.loads(record[offset:], buffers=buffers)
