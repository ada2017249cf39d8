"""A line for the user when work takes long enough to look like a hang.

The lines are logged as warnings, which Python shows unless it has been told otherwise.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

LOGGER = logging.getLogger("gradsweep")
SILENT_SECONDS = 3.0
PROGRESS_SECONDS = 30.0


@contextmanager
def announced(work: str) -> Iterator[Callable[[str], None]]:
    """Say "gradsweep is `work`" if it takes long.

    It gives a function that notes how far the work has come. The last note is added to the line,
    and the line is said again from time to time if that has changed.
    """
    line, ended = f"gradsweep is {work}", Event()

    def reached(progress: str) -> None:
        nonlocal line
        line = f"gradsweep is {work}: {progress}"

    def speak() -> None:
        said = ""
        while not ended.wait(PROGRESS_SECONDS if said else SILENT_SECONDS):
            if line != said:
                LOGGER.warning(said := line)

    Thread(target=speak, daemon=True).start()
    try:
        yield reached
    finally:
        ended.set()


@contextmanager
def notices_sent(send: Callable[[str], object]) -> Iterator[None]:
    """For a worker, whose own stderr nobody reads or is the place of a progress bar."""

    def divert(record: logging.LogRecord) -> bool:
        send(record.getMessage())
        return False

    LOGGER.addFilter(divert)
    try:
        yield
    finally:
        LOGGER.removeFilter(divert)
