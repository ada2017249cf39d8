"""Tells a cell that kills its worker from one that was merely there.

Dask blames every task that was queued on a dead worker. So each task leaves a note in the store
while it runs. A task that finds its own note knows that its last attempt died, and after
`MAX_DEATHS` it fails its cell instead of running again. A task that never started has no note.
"""

import faulthandler
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NoReturn

from ..errors import CellError, RunError
from ..store.chunks import RUN_FOLDER
from ..store.lock import is_current
from ..store.manifest import deciding, versions
from .job import Job, Run

MAX_DEATHS = 3
# How long the timer's thread may wait for the GIL before the process is ended from C.
GRACE_SECONDS = 5.0

installed_versions = cache(versions)


class Attempt:
    def __init__(self, job: Job, task: str) -> None:
        self.run, self.task = job.run, task
        name = ".".join([job.run.id, task.replace(" ", "-"), *map(str, job.position)])
        self._key = f"{RUN_FOLDER}/{name}"

    def __enter__(self) -> "Attempt":
        require_current(self.run)
        if deciding(installed_versions()) != self.run.versions:
            raise RunError(
                f"a worker has {deciding(installed_versions())}, not {self.run.versions}"
            )
        note = json.loads(self.run.store.read(self._key) or "{}")
        deaths = note.get("deaths", 0)
        if "cause" in note:
            raise CellError(note["cause"])
        if deaths >= MAX_DEATHS:
            hang = (
                f", or a hang past the timeout of {self.run.timeout:g} s"
                if self.run.timeout
                else ""
            )
            raise CellError(
                f"WorkerDied: {deaths} workers died in {self.task}, from a crash such as a "
                f"segmentation fault, a lack of memory{hang}; see the workers' logs"
            )
        self.run.store.write(self._key, json.dumps({"deaths": deaths + 1}).encode())
        return self

    def __exit__(self, *_: object) -> None:
        self.run.store.delete(self._key)

    def die(self, cause: str) -> NoReturn:
        """End this worker. Its nanny starts another, and the next attempt reports the cause."""
        try:
            self.run.store.write(self._key, json.dumps({"cause": cause}).encode())
        finally:
            os._exit(1)

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """Nothing short of ending the process stops a hung thread."""
        seconds, thread = self.run.timeout, threading.get_ident()
        if seconds is None:
            yield
            return

        def expire() -> None:
            stack = "".join(traceback.format_stack(sys._current_frames()[thread], limit=8))
            self.die(f"Timeout: {self.task} passed the timeout of {seconds:g} s\n{stack}")

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            timer.cancel()


def require_current(run: Run) -> None:
    if not is_current(run.store, run.id):
        raise RunError(
            f"a worker does not see this run in {run.store.url}. Every worker needs the store at "
            "the same path or URL, and the store must stay in place during the run"
        )


def describe(error: BaseException) -> str:
    """The cause on the first line, then the traceback."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
    text = f"{cause}\n{''.join(traceback.format_exception(error))[-8000:]}"
    return text.encode(errors="backslashreplace").decode()  # Zarr takes only valid Unicode.
