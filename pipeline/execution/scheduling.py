"""Submits cells to the cluster a few at a time, so that the client's memory stays flat."""

from __future__ import annotations  # Older releases of Dask cannot subscript `Future`.

import queue
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from distributed import Client, Future, KilledWorker

from ..errors import CellError, RunError
from ..store.records import CellRecord, kept_and_draft, read_record, trajectories_used
from ..store.state import saved_count
from .graph import cell_graph, choose_device
from .progress import SHOWN_CELLS, Display
from .worker.guard import describe
from .worker.job import Job

CELLS_PER_WORKER = 8
POLL_SECONDS = 1.0
# Per worker. After this many deaths with no task finished in between, the run gives up.
MAX_KILLS_IN_A_ROW = 100


@dataclass
class _Submitted:
    job: Job
    priority: int
    files: dict[str, Future[Any]]
    submissions: int = 0


class Submitter:
    """`watch` is called between events, and returns the number of workers."""

    def __init__(self, client: Client, display: Display, watch: Callable[[], int]) -> None:
        self.client, self.display, self.watch = client, display, watch
        self._polled = time.monotonic()
        self._running: dict[Future[Any], _Submitted] = {}
        self._ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._files: WeakValueDictionary[str, Future[Any]] = WeakValueDictionary()
        self._kills, self._workers = 0, 1

    def all_choose_the_cpu(self, jobs: Iterable[Job]) -> bool:
        """A cell that cannot be built has no say. It reports its error when it runs."""
        devices = set()
        for job in jobs:
            future = self.client.submit(choose_device, job, self._sent_files(job), pure=False)
            while not future.done():
                self.watch()
                time.sleep(0.02)
            if future.status == "finished":
                devices.add(future.result())
            if "cuda" in devices:
                break
        return devices == {"cpu"}

    def run(self, jobs: Iterator[Job]) -> None:
        priorities = count(0, -1)
        try:
            while True:
                self._workers = max(self.watch(), 1)
                room = CELLS_PER_WORKER * self._workers
                while len(self._running) < room and (job := next(jobs, None)):
                    self._submit(_Submitted(job, next(priorities), self._sent_files(job)))
                if not self._running:
                    return
                self._show_progress()
                try:
                    self._settle(self._ended.get(timeout=0.2))
                except queue.Empty:
                    continue
        finally:
            for future in self._running:
                future.release()

    def _submit(self, submitted: _Submitted) -> None:
        job = submitted.job
        if job.grows:
            saved = saved_count(job.run.store, job.position, job.draft().record, job.stamp)
            job = replace(job, saved=saved)
        graph, last = cell_graph(job, submitted.files, submitted.submissions)
        submitted.submissions += 1
        future = self.client.get(graph, last, sync=False, priority=submitted.priority)
        self._running[future] = submitted
        future.add_done_callback(self._ended.put)

    def _sent_files(self, job: Job) -> dict[str, Future[Any]]:
        """Tasks rather than scattered data, which would be lost with the worker that held it."""
        sent = {}
        for file in job.cell.needs.files:
            if (future := self._files.get(file.digest)) is None:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    future = self.client.submit(bytes, file.read(), key=("file", file.digest))
            sent[file.digest] = self._files[file.digest] = future
        return sent

    def _settle(self, future: Future[Any]) -> None:
        if future.status == "cancelled" or self.client.status != "running":
            raise RunError("the scheduler was lost, or the run was cancelled on it")
        error = future.exception() if future.status == "error" else None
        if isinstance(error, RunError):
            raise error
        submitted = self._running.pop(future)
        self._kills = self._kills + 1 if isinstance(error, KilledWorker) else 0
        if self._kills > MAX_KILLS_IN_A_ROW * self._workers:
            raise RunError(f"workers keep dying before they can run a cell: {error}")
        job = submitted.job
        if isinstance(error, KilledWorker):  # `TaskGuard` fails the cell if it caused the deaths.
            self._submit(submitted)
        elif error is not None:
            self._fail(job, str(error) if isinstance(error, CellError) else describe(error))
        elif not job.in_segments:
            self.display.cell_ended(job, None, job.cell.settings.trajectories)
        # The store is asked, since a task's return value can be lost with its worker.
        elif (record := _record(job))["status"] == "done":
            self.display.cell_ended(job, None, trajectories_used(record))
        else:
            self._submit(submitted)
        future.release()

    def _show_progress(self) -> None:
        """Reads the records of the cells that are likely to be running."""
        if self.display.quiet or time.monotonic() - self._polled < POLL_SECONDS:
            return
        first = sorted(self._running.values(), key=lambda submitted: -submitted.priority)
        for job in (submitted.job for submitted in first[: 2 * min(self._workers, SHOWN_CELLS)]):
            if job.in_segments and trajectories_used(record := _record(job)):
                self.display.cell_advanced(job, record)
        self._polled = time.monotonic()

    def _fail(self, job: Job, error: str) -> None:
        job.draft().fail(error)
        # The dashboard's events page plots the topic "all", labelled by each event's action.
        event = {"action": f"failed: {job.cell.label}", "error": error.partition("\n")[0]}
        self.client.log_event(["gradsweep", "all"], event)
        self.display.cell_ended(job, error, trajectories_used(_record(job)))


def _record(job: Job) -> CellRecord:
    """Of the work in progress, or of its result once it is finished."""
    kept, draft = kept_and_draft(read_record(job.run.store, job.position))
    return draft or kept or {"status": "pending"}
