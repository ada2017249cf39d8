"""The arrays under `cells/`: Zarr arrays of bytes with one element, and one chunk, per cell.

Chunks are read and written one by one with Zarr's codecs rather than through an array. That costs
a tenth of the time, holds no metadata that could go stale, and keeps a damaged chunk's harm to its
own cell.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from numcodecs import VLenBytes, Zstd

from ..errors import InputError, RunError

Position = tuple[int, ...]
Location = str | os.PathLike[str]

RUN_FOLDER = "cells/run"
LEVEL = 1


class DamagedChunk(RunError):
    pass


class Store:
    def __init__(self, location: Location) -> None:
        self.url = os.fspath(location).removeprefix("file://")
        self.local = "://" not in self.url
        if not self.url:
            raise InputError("the store's path is empty")
        if self.local:
            self.url = self.root = os.path.abspath(os.path.expanduser(self.url))
            self.fs = fsspec.filesystem("file")
            return
        try:
            self.fs, root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{self.url}: {error}") from None
        self.root = root.rstrip("/")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Store, (self.url,)

    @property
    def for_zarr(self) -> dict[str, Any]:
        """The keywords that make Zarr open this store."""
        if self.local:
            return {"store": Path(self.url)}
        return {"store": self.url, "storage_options": {"use_listings_cache": False}}

    def read(self, key: str) -> bytes | None:
        with self.access("read"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self.fs.cat_file(f"{self.root}/{key}"))
        return None

    def write(self, key: str, content: bytes) -> None:
        """All of the content or none of it."""
        path = f"{self.root}/{key}"
        with self.access():
            if not self.local:
                self.fs.pipe_file(path, content)
                return
            partial = Path(self.root, RUN_FOLDER, f"{uuid.uuid4().hex}.partial")
            try:
                partial.write_bytes(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def access(self, verb: str = "write to") -> Iterator[None]:
        """Trouble with the store stops the run, and is never a cell's fault."""
        try:
            yield
        except RunError:
            raise
        # Each remote file system has errors of its own.
        except OSError if self.local else Exception as error:  # noqa: B030
            cause = getattr(error, "strerror", None) or error
            raise RunError(f"cannot {verb} {self.url}: {cause}") from error

    def delete(self, key: str) -> None:
        with self.access(), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(f"{self.root}/{key}")

    def delete_folder(self, key: str) -> None:
        for path in self.fs.find(f"{self.root}/{key}"):
            self.fs.rm_file(path)
        if self.local:
            for folder, _, _ in os.walk(f"{self.root}/{key}", topdown=False):
                os.rmdir(folder)

    def names(self, folder: str = "") -> list[str]:
        path = f"{self.root}/{folder}".rstrip("/")
        try:
            found = os.listdir(path) if self.local else self.fs.ls(path, detail=False)
        except FileNotFoundError:
            return []
        return [name.rstrip("/").rpartition("/")[2] for name in found if name.rstrip("/") != path]

    def positions(self, array: str) -> set[Position]:
        """The cells that have a chunk in this array."""
        keys = (name.split(".") for name in self.names(f"cells/{array}"))
        return {
            tuple(map(int, k[1:])) for k in keys if k[0] == "c" and all(map(str.isdigit, k[1:]))
        }

    def get(self, array: str, position: Position) -> bytes | None:
        key = _key(array, position)
        chunk = self.read(key)
        try:
            return None if chunk is None else VLenBytes().decode(Zstd().decode(chunk))[0]
        except (RuntimeError, ValueError, MemoryError):
            raise DamagedChunk(f"{self.url}/{key} is damaged; run the workflow again") from None

    def put(self, array: str, position: Position, content: bytes) -> None:
        element = VLenBytes().encode(np.array([content], dtype=object))
        self.write(_key(array, position), Zstd(LEVEL, checksum=True).encode(element))


def _key(array: str, position: Position) -> str:
    return f"cells/{array}/" + ".".join(["c", *map(str, position)])
