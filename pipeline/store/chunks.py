"""The arrays under `cells/`: Zarr arrays of bytes with one element, and one chunk, per cell.

Chunks are read and written one by one with Zarr's codecs rather than through an array. That costs
a tenth of the time, holds no metadata that could go stale, and keeps a damaged chunk's harm to its
own cell.
"""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import fsspec
import numpy as np
from numcodecs import VLenBytes, Zstd

from ..errors import InputError, RunError

Position = tuple[int, ...]
Location = str | os.PathLike[str]

RUN_FOLDER = "cells/run"
TOKEN = f"{RUN_FOLDER}/token"
LEVEL = 1


class DamagedChunk(RunError):
    """Its argument is the file's path."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is damaged or missing. Restore it from a backup or, if the store "
            "holds a sweep, run the workflow again"
        )


class Store:
    """While `writer` is a run's id, each write and deletion checks that the run holds the store."""

    def __init__(self, location: Location, writer: str | None = None) -> None:
        self.writer = writer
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

    def __reduce__(self) -> tuple[type, tuple[str, str | None]]:
        return Store, (self.url, self.writer)

    def read(self, key: str) -> bytes | None:
        with self.access("read"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self.fs.cat_file(f"{self.root}/{key}"))
        return None

    def exists(self, key: str) -> bool:
        with self.access("read"):
            return bool(self.fs.exists(f"{self.root}/{key}"))

    def write(
        self, key: str, content: bytes, durable: bool = False, twins: Iterable[str] = ()
    ) -> None:
        """All of the content or none of it. If `durable`, that also holds after a power cut.

        If a key in `twins` has the same content, the two share a file where hard links exist.
        """
        self._require_lease()
        path = f"{self.root}/{key}"
        with self.access():
            if not self.local:
                self.fs.pipe_file(path, content)
                return
            partial = Path(self.root, RUN_FOLDER, f"{uuid.uuid4().hex}.partial")
            try:
                if twin := next((other for other in twins if self.read(other) == content), ""):
                    with contextlib.suppress(OSError):
                        partial.hardlink_to(Path(self.root, twin))
                if not (twin and partial.exists()):
                    partial.write_bytes(content)
                if durable:
                    with partial.open("r+b") as file:
                        os.fsync(file)
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _require_lease(self) -> None:
        if self.writer is not None and self.read(TOKEN) != self.writer.encode():
            raise RunError(
                f"this process does not see this run in {self.url} any more, so it has stopped "
                "writing. Another run has taken the store over, or the store was moved"
            )

    @contextlib.contextmanager
    def access(self, verb: str = "write to") -> Iterator[None]:
        """An error of the file system stops the run, and is never recorded as a cell's failure."""
        try:
            yield
        except RunError:
            raise
        # Each remote file system has errors of its own.
        except OSError if self.local else Exception as error:  # noqa: B030
            cause = getattr(error, "strerror", None) or error
            raise RunError(f"cannot {verb} {self.url}: {cause}") from error

    def delete(self, key: str) -> None:
        self._require_lease()
        with self.access(), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(f"{self.root}/{key}")

    def prune(self, array: str) -> None:
        """Remove an array's folders of chunks, and then its own, where they are empty."""
        if self.local:
            chunks = [found[0] for found in os.walk(f"{self.root}/{array}/c", topdown=False)]
            for folder in [*chunks, f"{self.root}/{array}"]:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def keys(self, folder: str) -> list[str]:
        """Every file under a folder, by its path from there."""
        path = f"{self.root}/{folder}"
        return [found[len(path) + 1 :] for found in self.fs.find(path)]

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

    def get(self, array: str, position: Position, raw: bool = False) -> bytes | None:
        """A `raw` chunk holds only the compressed bytes, as a chunk of numbers does."""
        if (chunk := self.read(chunk_key(array, position))) is None:
            return None
        try:
            content = Zstd().decode(chunk)
            return bytes(content if raw else VLenBytes().decode(content)[0])
        except (RuntimeError, ValueError, MemoryError):
            raise self.damaged(array, position) from None

    def damaged(self, array: str, position: Position) -> DamagedChunk:
        return DamagedChunk(f"{self.url}/{chunk_key(array, position)}")

    # These three are for `keeper.py` alone, which knows what may be replaced.

    def put(
        self, array: str, position: Position, content: bytes, raw: bool = False, *, durable: bool
    ) -> None:
        element = content if raw else VLenBytes().encode(np.array([content], dtype=object))
        self.write(chunk_key(array, position), Zstd(LEVEL, checksum=True).encode(element), durable)

    def copy(self, key: str, target: str) -> None:
        """A key that does not exist is skipped."""
        if (content := self.read(key)) is not None:
            self.write(target, content, twins=[key])

    def remove(self, array: str, position: Position) -> None:
        self.delete(chunk_key(array, position))


def chunk_key(array: str, position: Position) -> str:
    return f"cells/{array}/" + ".".join(["c", *map(str, position)])
