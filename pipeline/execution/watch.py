"""Looks after the workers during a run, since they may join, leave, die or pause."""

import time
import warnings
from collections.abc import Callable

from distributed import Client

from ..errors import RunError
from .cluster import replace_lost_workers
from .progress import Display

# A worker pauses for a moment when it spills data. After this long it is reported.
PAUSED_SECONDS = 3.0
STALLED_SECONDS = 60.0
_REMEDY = (
    "Dask pauses a worker near its memory limit, and a simulator's memory cannot be spilled to "
    "disk. Restart the workers with a higher --memory-limit, or 0 for none, or lower `block`"
)


class Watcher:
    def __init__(
        self, client: Client, local: bool, display: Display, stop_if_asked: Callable[[], None]
    ) -> None:
        self.client, self.local, self.display = client, local, display
        self.stop_if_asked = stop_if_asked
        self._count, self._asked = -1, 0.0
        self._paused_since: dict[str, float] = {}
        self._reported: set[str] = set()

    def workers(self) -> int:
        """How many there are. The scheduler is asked at most once a second."""
        self.stop_if_asked()
        if time.monotonic() - self._asked > 1:
            if self.local:
                replace_lost_workers(self.client)
            try:
                before, self._count = self._count, len(self.client.nthreads())
                paused = [] if self.local else self._idle_and_paused()
            except Exception as error:
                raise RunError(f"the scheduler was lost: {error}") from None
            self._asked = time.monotonic()
            self._report(paused)
            if before and not self._count and not self.local:
                self.display.say("Waiting for workers")
        return self._count

    def _idle_and_paused(self) -> list[str]:
        """A paused worker finishes its task, which may free the memory."""
        return [
            address
            for address, info in self.client.scheduler_info(n_workers=-1)["workers"].items()
            if info["status"] == "paused" and not info["metrics"]["task_counts"].get("executing")
        ]

    def _report(self, paused: list[str]) -> None:
        now = self._asked
        self._paused_since = {address: self._paused_since.get(address, now) for address in paused}
        for address, since in self._paused_since.items():
            if now - since > PAUSED_SECONDS and address not in self._reported:
                self._reported.add(address)
                warnings.warn(f"worker {address} is paused. {_REMEDY}", stacklevel=1)
        stalled = sum(now - since > STALLED_SECONDS for since in self._paused_since.values())
        if stalled and stalled == self._count:
            raise RunError(f"every worker has been paused for {STALLED_SECONDS:g} s. {_REMEDY}")
