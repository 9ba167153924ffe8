"""The cache's keys as bytes."""

import dataclasses
import enum
import hashlib
import os
from typing import Any

import numpy as np
import torch

from ddpsync.errors import DdpsyncError

_DIGEST_BYTES = 24


def encode_key(key: Any) -> bytes:
    text = ascii(key if type(key) in (str, int) else _canonical(key)).encode()
    if len(text) < _DIGEST_BYTES:
        return text
    return hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()


def _canonical(key: Any) -> Any:
    """A value whose repr is the same for equal keys, in every process. Lists start with a type."""
    if isinstance(key, np.datetime64 | np.timedelta64):  # item() may make integers of them
        return [str(key.dtype), str(key)]
    if isinstance(key, np.generic | torch.Tensor) and key.ndim == 0:
        key = key.item()
    if isinstance(key, enum.Enum):
        return [type(key).__qualname__, key.name or key.value]
    if isinstance(key, os.PathLike):
        return os.fspath(key)
    if key is None or type(key) in (bool, int, float, str, bytes):
        return key
    if isinstance(key, tuple | list):
        return tuple(map(_canonical, key))
    if isinstance(key, frozenset):
        return ["", *sorted(map(_canonical, key), key=repr)]
    if dataclasses.is_dataclass(key) and not isinstance(key, type):
        fields = [getattr(key, field.name) for field in dataclasses.fields(key)]
        return [type(key).__qualname__, _canonical(fields)]
    raise DdpsyncError(
        f"a {type(key).__name__} cannot be a cache key. Use strings, numbers, bytes, paths, or "
        "tuples of them."
    )
