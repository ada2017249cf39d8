"""Gives simulators a `random` module that Dask's threads do not draw from."""

import sys
from functools import cache

from distributed import get_worker


@cache
def separate_random_from_dask() -> None:
    """Dask's threads sample messages with `random`, which would shift a running task's numbers.

    Dask keeps the module that it has imported. Whatever is imported from now on, gradsweep's tasks
    and the user's code among it, gets a new copy with a generator of its own. That is done only in
    a process that a nanny started for the worker, and only before the tasks' code is imported.
    """
    if get_worker().nanny and "gradsweep.tasks.core.randomness" not in sys.modules:
        del sys.modules["random"]
