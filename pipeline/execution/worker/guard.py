"""Tells a cell that kills its worker from one that was only queued on that worker.

Dask blames every task that was queued on a dead worker. So each task leaves a note in the store
while it runs. A task that finds its own note knows that its last attempt died, and after
`MAX_DEATHS` it fails its cell instead of running again. A task that never started has no note.

Earlier tasks may have leaked a worker's memory, so a lack of memory counts as a death, and the
last death must be that of a fresh worker, one that has run no other task. A busy cluster may
never offer one, so `MAX_ATTEMPTS` deaths of any workers are enough too.

A worker that closes in good order, as at the end of its `--lifetime`, has not died. It leaves an
excuse for the attempt that it was running. That attempt may go on for a while beside the next one,
and the note says which of them is the latest.
"""

import faulthandler
import json
import os
import re
import sys
import threading
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from typing import Any, NoReturn

from distributed import Reschedule, Status, Worker, WorkerPlugin, get_worker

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
        self._attempt, self._last = uuid.uuid4().hex, False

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
        note = self._note()
        if "cause" in note:
            raise CellError(note["cause"])
        earlier = note.get("attempts", [])
        deaths = [name for name in earlier if not self.run.store.exists(f"{self._key}.{name}")]
        if note.get("last") in deaths:
            timeout = self.run.timeout
            hang = f", or a hang past the timeout of {timeout:g} s" if timeout else ""
            raise CellError(
                f"WorkerDied: {MAX_DEATHS} workers died in {self.task}, or more. Suspect a "
                f"segmentation fault or other crash, a lack of memory{hang}; see the workers' logs"
            )
        if len(earlier) - len(deaths) >= MAX_ATTEMPTS:
            raise RunError(
                f"{MAX_ATTEMPTS} workers expired or were retired in one task, {self.task}, before "
                "it could finish. Give the workers a longer --lifetime, and run the workflow again"
            )
        fresh = next(_tasks_started) == 0
        self._last = len(deaths) + 1 >= (MAX_DEATHS if fresh else MAX_ATTEMPTS)
        self._write({"attempts": [*earlier, self._attempt], "last": self._last and self._attempt})

    def __exit__(self, *_: object) -> None:
        if self.is_latest():
            self.run.store.delete(self._key)

    def is_latest(self) -> bool:
        """False once another worker has begun this task, and from then on."""
        return bool(self._note().get("attempts", [])[-1:] == [self._attempt])

    def excuse(self) -> None:
        """This attempt will not count as a death."""
        with suppress(RunError):  # Its run may be over.
            self.run.store.write(f"{self._key}.{self._attempt}", b"")

    def _note(self) -> Any:
        return json.loads(self.run.store.read(self._key) or "{}")

    def _write(self, note: dict[str, Any]) -> None:
        self.run.store.write(self._key, json.dumps(note).encode())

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
            self._write({"cause": cause})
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


class _Farewell(WorkerPlugin):
    guard: TaskGuard | None = None

    def teardown(self, worker: Worker) -> None:
        if self.guard:
            self.guard.excuse()


@cache
def _farewell(worker: Worker) -> _Farewell:
    worker.loop.add_callback(worker.plugin_add, plugin := _Farewell())
    return plugin


def guard_on_worker(job: Job, task: str) -> TaskGuard:
    """A guard whose attempt is excused if this worker closes."""
    worker = get_worker()
    guard = _farewell(worker).guard = TaskGuard(job, task)
    if worker.status not in (Status.running, Status.paused):  # It expired while importing torch.
        raise Reschedule
    return guard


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
