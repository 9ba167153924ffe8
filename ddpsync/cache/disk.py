"""The store of a cache with `path`: one file for each value, in a folder that needs no locks."""

import contextlib
import logging
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpsync import _C
from ddpsync.cache import entry
from ddpsync.cache.claims import claim
from ddpsync.cache.counters import Count
from ddpsync.cache.folders import machine_folder
from ddpsync.cache.keys import digest
from ddpsync.cache.store import MISSING
from ddpsync.errors import ArgumentError, DdpsyncError

_SUBFOLDERS = [f"{byte:02x}" for byte in range(256)]
_UNFINISHED = "unfinished"
_ABANDONED_SECONDS = 3600
_BLOCK_BYTES = 4096
_SAMPLE_ENTRIES = 10_000  # a larger cache's size is estimated from about this many


def folder_of(path: str | os.PathLike[str], name: str) -> Path:
    """Returns `path/name`, with the name escaped so that it is one folder inside `path`."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise ArgumentError(f"path must be the path of a folder, not {path!r}.")
    if not isinstance(name, str):
        raise ArgumentError(f"name must be a string, not {name!r}.")
    escaped = re.sub(r"[%/\0]|^\.(?=\.?\Z)", lambda match: f"%{ord(match[0]):02X}", name)
    if not 0 < len(os.fsencode(escaped)) <= 255:
        raise ArgumentError(f"the name {name!r} names a folder, so it must have 1 to 255 bytes.")
    return Path(os.path.realpath(Path(os.fsdecode(path)).expanduser()), escaped)


class DiskStore:
    """A file is written under a name of its own and then renamed, so readers see all or nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = str(path / f"v{entry.VERSION}")
        self.folder = machine_folder(path)

    def get(self, key: bytes) -> Any:
        key_digest = digest(key)
        try:
            file = os.open(self._file_of(key_digest), os.O_RDONLY)
        except OSError:
            return MISSING
        try:
            return entry.read(file, key_digest)
        except Exception as error:  # a whole entry fails too, if its class has since been renamed
            logging.getLogger("ddpsync").info(
                "passing over %s: %s", self._file_of(key_digest), error
            )
            return MISSING
        finally:
            os.close(file)

    def put(self, key: bytes, payload: _C.Payload, skeleton: bytes, max_bytes: int) -> None:
        key_digest, counters = digest(key), self.folder.counters
        target = Path(self._file_of(key_digest))
        full = f"{self._path} has no room within max_bytes={max_bytes}"
        self._measure_if_due(max_bytes)
        parts = entry.encode(key_digest, payload, skeleton)
        growth = _in_blocks(sum(map(len, parts))) - _room_of(target)
        if counters[Count.BYTES] + growth > max_bytes:
            raise OSError(full)
        unfinished = Path(self._entries, _UNFINISHED, uuid.uuid4().hex)
        mode = self._make_folders(unfinished.parent, target.parent)
        try:
            descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o666)
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(parts)
            if counters.add(Count.BYTES, growth) > max_bytes:
                counters.add(Count.BYTES, -growth)
                raise OSError(full)
            unfinished.replace(target)
        except BaseException:
            unfinished.unlink(missing_ok=True)
            raise

    def usage(self) -> tuple[int, int]:
        sizes = [_room_of(file) for name in _SUBFOLDERS for file in self._files_in(name)]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        try:
            for name in (*_SUBFOLDERS, _UNFINISHED):
                for file in self._files_in(name):
                    Path(file).unlink(missing_ok=True)
        except OSError as error:
            raise DdpsyncError(
                f"cannot clear {self._path} ({error}). Get the right to write there, or give the "
                "cache another name."
            ) from error
        finally:
            self.folder.counters[Count.MEASURE_AT] = 0

    def _file_of(self, key_digest: bytes) -> str:
        name = key_digest.hex()
        return f"{self._entries}/{name[:2]}/{name}"

    def _files_in(self, subfolder: str) -> Iterator[os.DirEntry[str]]:
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(f"{self._entries}/{subfolder}") as files,
        ):
            # NFS renames a removed file to .nfs* while it is open.
            yield from (file for file in files if not file.name.startswith("."))

    def _make_folders(self, *subfolders: Path) -> int:
        """Returns the permissions of the cache's folder, which all that it holds will follow."""
        if not self._path.is_dir():
            for folder in (self._path.parent, self._path):
                folder.mkdir(0o700, parents=True, exist_ok=True)
        mode = self._path.stat().st_mode & 0o777
        for folder in (Path(self._entries), *subfolders):
            if not folder.is_dir():
                folder.mkdir(mode, exist_ok=True)
        return mode

    def _measure_if_due(self, max_bytes: int) -> None:
        """This machine counts what it stores, but others change the folder too."""
        counters = self.folder.counters

        def is_due() -> bool:
            growth = counters[Count.BYTES] - counters[Count.MEASURED_BYTES]
            return growth > max_bytes // 16 or time.monotonic_ns() >= counters[Count.MEASURE_AT]

        if not is_due():
            return
        with claim(self.folder.path / "measuring"):
            if is_due():
                began, counted = time.monotonic_ns(), counters[Count.BYTES]
                self._remove_abandoned_files()
                measured = counters.add(Count.BYTES, self._estimate_bytes() - counted)
                counters[Count.MEASURED_BYTES] = measured
                # Measuring then takes a fiftieth of one process's time.
                counters[Count.MEASURE_AT] = began + 50 * (time.monotonic_ns() - began)

    def _estimate_bytes(self) -> int:
        """Digests spread evenly over the subfolders, so a few of those stand for all."""
        sizes: list[int] = []
        for done, name in enumerate(_SUBFOLDERS, 1):
            sizes += map(_room_of, self._files_in(name))
            if len(sizes) > _SAMPLE_ENTRIES:
                return sum(sizes) * len(_SUBFOLDERS) // done
        return sum(sizes)

    def _remove_abandoned_files(self) -> None:
        for file in self._files_in(_UNFINISHED):
            with contextlib.suppress(OSError):
                if file.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    Path(file).unlink()


def _room_of(file: Path | os.DirEntry[str]) -> int:
    try:
        return _in_blocks(file.stat().st_size)
    except OSError:
        return 0


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
