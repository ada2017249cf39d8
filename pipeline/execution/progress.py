"""What a run shows on the terminal. It goes to stderr, which leaves stdout to the summary."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from .worker.job import Job

SHOWN_FAILURES = 10
LOG_SECONDS = 30


class Display:
    def __init__(self, quiet: bool) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
        )
        self._bar = Progress(
            "Cells",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            disable=quiet,
        )
        self.failures, self._logged = 0, time.monotonic()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def counting(self, done: int, total: int) -> Iterator[None]:
        self._task = self._bar.add_task("", completed=done, total=total)
        with self._bar:
            yield

    def cell_ended(self, job: Job, error: str | None) -> None:
        self._bar.advance(self._task)
        self.failures += error is not None
        if error and self.failures <= SHOWN_FAILURES:
            self.say(f"Failed {job.cell.label or 'the cell'}: {error.splitlines()[0]}")
        # A log file cannot redraw a bar.
        if not self._console.is_terminal and time.monotonic() - self._logged > LOG_SECONDS:
            task, self._logged = self._bar.tasks[0], time.monotonic()
            self.say(f"{task.completed:.0f} of {task.total} cells")
