"""One value as a file. This is a stored format, which docs/formats.md defines."""

import os
import pickle
import struct
from typing import Any

from ddpsync import _C
from ddpsync.data.serialization import deserialize

VERSION = 1

_MAGIC = b"ddpsync" + bytes([VERSION])
_HEADER = struct.Struct("<8sQQQ")  # the magic, the file's bytes, the index's bytes and its checksum


def encode(key_digest: bytes, payload: _C.Payload, skeleton: bytes) -> tuple[bytes, ...]:
    """Returns the parts of the file."""
    table, pieces = _C.write_pieces(payload)
    index = pickle.dumps((key_digest, table, skeleton), 4)
    size = _HEADER.size + len(index) + sum(map(len, pieces))
    return _HEADER.pack(_MAGIC, size, len(index), _C.checksum(index)), index, *pieces


def read(file: int, key_digest: bytes) -> Any:
    """Returns the value, or raises. Nothing is unpickled before its checksum has matched."""
    magic, size, index_bytes, checksum = _HEADER.unpack(os.pread(file, _HEADER.size, 0))
    if magic != _MAGIC or size != os.fstat(file).st_size or index_bytes > size:
        raise ValueError("its header is damaged, or it has been cut short")
    index = os.pread(file, index_bytes, _HEADER.size)
    if _C.checksum(index) != checksum:
        raise ValueError("its index is damaged")
    stored_digest, table, skeleton = pickle.loads(index)
    if stored_digest != key_digest:
        raise ValueError("it belongs to another key")
    if (pieces := _C.read_pieces(file, _HEADER.size + index_bytes, table)) is None:
        raise ValueError("its data is damaged")
    return deserialize(skeleton, pieces)
