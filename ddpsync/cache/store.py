"""What `SharedCache` asks of the place where its values lie."""

from typing import Any, Protocol

from ddpsync import _C
from ddpsync.cache.folders import Folder

MISSING: Any = object()


class Store(Protocol):
    """Keys are the text that `encode_key` gives."""

    folder: Folder  # shared by the processes on this machine that use the store

    def get(self, key: bytes) -> Any:
        """Returns a copy of the value, or `MISSING`."""

    def put(self, key: bytes, payload: _C.Payload, skeleton: bytes, max_bytes: int) -> None:
        """Stores a value if it fits. An `OSError` says what the user should know if it did not."""

    def usage(self) -> tuple[int, int]:
        """Returns the entries and their bytes."""

    def clear(self) -> None: ...
