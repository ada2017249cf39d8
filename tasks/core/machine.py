"""What gradsweep shares with other programs on a machine: its cache folder and a GPU's memory."""

import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

CACHE_VARIABLE = "GRADSWEEP_CACHE"


def share_gpu_with_jax() -> None:
    """Else JAX takes three quarters of a GPU's memory. It reads this before its first array."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def cache_folder() -> Path:
    """Code from it is run, so one that is not the user's own gives way to a temporary folder."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get(CACHE_VARIABLE) or Path(caches, "gradsweep")).absolute()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if (
            status.st_uid == os.getuid()
            and not status.st_mode & 0o002
            and os.access(folder, os.W_OK)
        ):
            return folder
    return Path(_temporary().name)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gradsweep-")
