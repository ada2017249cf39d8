"""Tells a cell that kills its worker from one that was only queued on that worker.

Dask blames every task that was queued on a dead worker. So each task leaves a note in the store
while it runs. A task that finds its own note knows that its last attempt died, and after
`MAX_DEATHS` it fails its cell instead of running again. A task that never started has no note.

Earlier tasks may have leaked a worker's memory, so a lack of memory counts as a death, and the
last death must be that of a fresh worker, one that has run no other task. A busy cluster may
never offer one, so `MAX_ATTEMPTS` deaths of any workers are enough too.
"""

import faulthandler
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import NoReturn

from distributed import get_worker

from ...errors import CellError, RunError
from ...store.chunks import RUN_FOLDER
from ...store.lock import is_current
from ...store.manifest import shared_versions, versions
from .job import Job, RunContext

MAX_DEATHS = 3
MAX_ATTEMPTS = 8
# How long the timer's thread may wait for the GIL before the process is ended from C.
GRACE_SECONDS = 5.0

# Libraries share no exception for a lack of memory. These are the messages of Python, torch, C++,
# CUDA, Warp, XLA and the operating system. Open files and threads leak as memory does.
_EXHAUSTED = re.compile(
    r"MemoryError|out.?of.?memory|not enough memory|bad_alloc|alloc(ation)?.failed"
    r"|(can't|cannot|could not|failed to|unable to) allocate|resource.?exhausted"
    r"|too many open files|can't start new thread",
    re.IGNORECASE,
)

installed_versions = cache(versions)
_tasks_started = count()


class TaskGuard:
    """Surrounds one attempt at a task: counts its deaths and enforces the timeout."""

    def __init__(self, job: Job, task: str) -> None:
        self.run, self.task = job.run, task
        name = ".".join([job.run.id, task.replace(" ", "-"), *map(str, job.position)])
        self._key = f"{RUN_FOLDER}/{name}"
        self._last = False

    def __enter__(self) -> "TaskGuard":
        try:
            self._leave_note()
        except MemoryError as error:
            self.retry_if_exhausted(error)
            raise
        return self

    def _leave_note(self) -> None:
        require_current(self.run)
        if shared_versions(installed_versions()) != self.run.versions:
            raise RunError(
                f"a worker has {shared_versions(installed_versions())}, not {self.run.versions}"
            )
        note = json.loads(self.run.store.read(self._key) or "{}")
        deaths = note.get("deaths", 0)
        if "cause" in note:
            raise CellError(note["cause"])
        if note.get("last"):
            hang = (
                f", or a hang past the timeout of {self.run.timeout:g} s"
                if self.run.timeout
                else ""
            )
            raise CellError(
                f"WorkerDied: {MAX_DEATHS} workers died in {self.task}, or more. Suspect a "
                f"segmentation fault or other crash, a lack of memory{hang}; see the workers' logs"
            )
        fresh = next(_tasks_started) == 0
        self._last = deaths + 1 >= (MAX_DEATHS if fresh else MAX_ATTEMPTS)
        note = {"deaths": deaths + 1, "last": self._last}
        self.run.store.write(self._key, json.dumps(note).encode())

    def __exit__(self, *_: object) -> None:
        self.run.store.delete(self._key)

    def retry_if_exhausted(self, error: BaseException) -> None:
        """End this worker if a leak may have caused `error`. The task then runs again."""
        if self._last or not _is_exhaustion(error):
            return
        if get_worker().nanny:
            os._exit(1)
        error.add_note(
            "Earlier cells may have leaked this worker's memory. Start it with a nanny, which is "
            "Dask's default, so that it can be replaced."
        )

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


def require_current(run: RunContext) -> None:
    if not is_current(run.store, run.id):
        raise RunError(
            f"a worker does not see this run in {run.store.url}. Every worker needs the store at "
            "the same path or URL, and the store must stay in place during the run"
        )


def _is_exhaustion(error: BaseException | None, depth: int = 10) -> bool:
    """Also if a simulator has wrapped it in an error of its own."""
    if error is None or not depth:
        return False
    return (
        isinstance(error, MemoryError)
        or bool(_EXHAUSTED.search(_cause(error)))
        or _is_exhaustion(error.__cause__ or error.__context__, depth - 1)
    )


def _cause(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # A user's exception may have a broken `__str__`.
        return type(error).__name__


def describe(error: BaseException) -> str:
    """The cause on the first line, then the traceback."""
    cause = " ".join(_cause(error).split())[:500]
    text = f"{cause}\n{''.join(traceback.format_exception(error))[-8000:]}"
    return text.encode(errors="backslashreplace").decode()  # Zarr takes only valid Unicode.
