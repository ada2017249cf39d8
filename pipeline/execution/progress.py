"""What a run shows on the terminal. It goes to stderr, which leaves stdout to the summary."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from ...tasks.core.notices import LOGGER
from ..errors import plain, plain_lines
from ..store.chunks import Position
from ..store.records import CellRecord, trajectories_used
from .worker.job import Job

SHOWN_FAILURES = 10
SHOWN_CELLS = 8
LOG_SECONDS = 30


class Display:
    """One bar for the sweep, and one for each of the first few cells that work in segments."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
        )
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            disable=quiet,
        )
        self.failures, self._logged = 0, time.monotonic()
        self._trajectories = 0
        self._unfinished: dict[Position, int] = {}
        self._cell_bars: dict[Position, TaskID] = {}
        self._noticed: set[str] = set()

    def say(self, text: str) -> None:
        self._console.print(plain_lines(text), soft_wrap=True)

    def notice(self, event: tuple[float, str]) -> None:
        """A worker's line about long work. Other cells and workers will send the same one."""
        _, line = event
        if line not in self._noticed and LOGGER.isEnabledFor(logging.WARNING):
            self._noticed.add(line)
            self.say(line)

    @contextmanager
    def counting(self, done: int, total: int, trajectories: int = 0) -> Iterator[None]:
        self._sweep = self._bars.add_task("Cells", completed=done, total=total, note="")
        self._trajectories = trajectories
        self._refresh()
        with self._bars:
            yield

    def cell_advanced(self, job: Job, record: CellRecord) -> None:
        used = self._unfinished[job.position] = trajectories_used(record)
        train, title = job.cell.train, plain(job.cell.label[:40]) or "the cell"
        done = record["iterations"] if train else used
        if job.position not in self._cell_bars and len(self._cell_bars) < SHOWN_CELLS:
            total, note = (train.iterations, "iterations") if train else (None, "trajectories")
            bar = self._bars.add_task(f"  {title}", completed=done, total=total, note=note)
            self._cell_bars[job.position] = bar
        if job.position in self._cell_bars:
            self._bars.update(self._cell_bars[job.position], completed=done)
        self._refresh()

    def cell_ended(self, job: Job, error: str | None, trajectories: int) -> None:
        self._bars.advance(self._sweep)
        self._trajectories += trajectories
        self._unfinished.pop(job.position, None)
        if job.position in self._cell_bars:
            self._bars.remove_task(self._cell_bars.pop(job.position))
        self.failures += error is not None
        if error and self.failures <= SHOWN_FAILURES:
            self.say(f"Failed {job.cell.label or 'the cell'}: {error.splitlines()[0]}")
        self._refresh()

    def _refresh(self) -> None:
        note = f"{self._trajectories + sum(self._unfinished.values()):,} trajectories"
        self._bars.update(self._sweep, note=note)
        # A log file cannot redraw a bar.
        if not self._console.is_terminal and time.monotonic() - self._logged > LOG_SECONDS:
            (sweep, *cells), self._logged = self._bars.tasks, time.monotonic()
            self.say(f"{sweep.completed:.0f} of {sweep.total} cells, {note}")
            for bar in cells:
                total = f" of {bar.total:,}" if bar.total else ""
                self.say(f"{bar.description}: {bar.completed:,.0f}{total} {bar.fields['note']}")
