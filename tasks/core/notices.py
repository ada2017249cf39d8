"""A line for the user when work takes long enough to look like a hang."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

LOGGER = logging.getLogger("gradsweep")
SILENT_SECONDS = 5.0


@contextmanager
def announced(work: str) -> Iterator[None]:
    """It is logged as a warning, which Python shows unless it has been told otherwise."""
    timer = Timer(SILENT_SECONDS, LOGGER.warning, [f"gradsweep is {work}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
