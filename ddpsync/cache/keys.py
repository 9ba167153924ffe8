"""The cache's keys as bytes. This is a stored format, which docs/formats.md defines."""

import dataclasses
import enum
import hashlib
import os
from typing import Any

import numpy as np
import torch

from ddpsync.errors import DdpsyncError

DIGEST_BYTES = 24


def encode_key(key: Any) -> bytes:
    return ascii(key if type(key) in (str, int) else _canonical(key)).encode()


def digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=DIGEST_BYTES).digest()


def _canonical(key: Any) -> Any:
    """A value whose repr is the same for equal keys, in every process. Lists start with a type."""
    if isinstance(key, np.datetime64 | np.timedelta64):  # item() may make integers of them
        return [key.dtype.name, key.astype(np.int64).item()]
    if isinstance(key, np.generic | torch.Tensor) and key.ndim == 0:
        key = key.item()
    if isinstance(key, enum.Enum):
        # Python's versions differ in what they call a combination of flags.
        return [type(key).__qualname__, key.value if isinstance(key, enum.Flag) else key.name]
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
