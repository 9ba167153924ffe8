"""What a sample holds, in a form that other processes can compare."""

import collections
import hashlib
from typing import Any

import numpy as np
import torch

from ddpsync import _C
from ddpsync.core.spec import comparable
from ddpsync.data.batches import Array

_OBJECT_DEPTH = 4


def arrays_of(value: Any, depth: int = _OBJECT_DEPTH) -> dict[str, Array]:
    """Each leaf as an array, by path. A list of numbers or strings is one leaf."""
    arrays: dict[str, Array] = {}
    lists = collections.defaultdict(list)
    for path, leaf in _C.named_leaves(value):
        parent, _, last = path.rpartition("/")
        if parent and last.isdecimal() and isinstance(leaf, int | float | str | np.generic):
            lists[parent].append(leaf)
        elif (array := _as_array(leaf)) is not None:
            arrays[path] = array
        elif depth:
            parts = leaf.tolist() if isinstance(leaf, np.ndarray) else vars(leaf)
            arrays |= {f"{path}.{name}": part for name, part in arrays_of(parts, depth - 1).items()}
    for path, leaves in lists.items():
        array = np.array(leaves)
        arrays[f"{path}/*"] = _text(leaves) if array.dtype == object else array
    return arrays


def _as_array(leaf: Any) -> Array | None:
    """None for an object whose parts have to be read."""
    if isinstance(leaf, torch.Tensor):
        dense = leaf.to_dense()
        is_narrow = dense.is_floating_point() and dense.element_size() < 4
        return (dense.half() if is_narrow else dense).numpy(force=True)
    if isinstance(leaf, np.ndarray | np.generic | float):
        return None if np.asarray(leaf).dtype == object else np.asarray(leaf)
    if isinstance(leaf, bytes) or hasattr(leaf, "tobytes"):  # an image, say
        return np.frombuffer(leaf if isinstance(leaf, bytes) else leaf.tobytes(), np.uint8)
    if isinstance(leaf, set | frozenset):  # their order differs between processes
        return _text(sorted(map(repr, leaf)))
    return None if getattr(leaf, "__dict__", None) and not callable(leaf) else _text(leaf)


def _text(value: Any) -> Array:
    return np.frombuffer(comparable(ascii(value)).encode(), np.uint8)


def digest(*arrays: Array) -> int:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(repr(array.shape).encode())
        hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return int.from_bytes(hashed.digest()[:8], "little") >> 1


def fingerprint(value: Any) -> int:
    """Equal for equal contents, in any process."""
    arrays = arrays_of(value)
    return digest(*(arrays[path] for path in sorted(arrays)))


def readable_arrays(sample: Any) -> dict[str, Array]:
    """None at all of a sample that cannot be read: a check must never be what fails a job."""
    try:
        return arrays_of(sample)
    except Exception:
        return {}
