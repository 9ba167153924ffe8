"""Derived seeds and the shuffle. Both are stored formats: see docs/formats.md."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddpsync import _C


def derive_seed(*parts: int | str) -> int:
    """Returns 64 bits that are unrelated for any two different sequences of parts."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def permutation(count: int, seed: int) -> NDArray[Any]:
    values = np.empty(count, np.int32 if count < 2**31 else np.int64)
    _C.fill_permutation(values, seed)
    return values
