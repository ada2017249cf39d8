"""What gradsweep shares with other programs on a machine: its cache folder and a GPU's memory."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

CACHE_VARIABLE = "GRADSWEEP_CACHE"


def share_gpu_with_jax() -> None:
    """Else JAX takes three quarters of a GPU's memory. It reads this before its first array."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def cache_folder() -> Path:
    """Code from it is run, so one that is not the user's own gives way to a temporary folder."""
    folder = Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("gradsweep", False)).absolute()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # A new file shows who the user is, and what a private file's mode is on this system.
        with tempfile.TemporaryFile(dir=folder) as file:
            own, status = os.fstat(file.fileno()), folder.stat()
        if status.st_uid == own.st_uid and not status.st_mode & ~own.st_mode & stat.S_IWOTH:
            return folder
    return Path(_temporary().name)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gradsweep-")
