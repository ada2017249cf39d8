"""Ends a worker when its nanny is gone, and a worker's subprocesses when the worker is gone.

It is a small process beside each worker, since a worker that is killed cannot clean up and one
that holds the GIL cannot notice anything. It runs this file as a script.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import cache

import psutil

POLL_SECONDS = 0.1


@cache
def start_reaper() -> subprocess.Popen[bytes]:
    """Call this in a worker that a nanny started, before the user's code runs.

    Its subprocesses then inherit a process group and an environment variable. Either one finds
    them, since some start a session of their own and others get an empty environment.
    """
    nanny, mark = multiprocessing.parent_process(), f"GRADSWEEP_WORKER_{uuid.uuid4().hex}".upper()
    assert nanny is not None
    if sys.platform != "win32" and os.getpgrp() != os.getpid():
        os.setsid()
    command = [sys.executable, "-P", __file__, mark, str(os.getpid()), str(nanny.pid)]
    reaper = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    os.environ[mark] = "1"
    return reaper


def _reap(mark: str, worker: int, nanny: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Slurm signals every process of a job.
        signal.signal(number, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        watched = [psutil.Process(worker), psutil.Process(nanny)]
        while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in watched):
            time.sleep(POLL_SECONDS)
        watched[0].kill()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if mark in process.environ():
                process.kill()
    if sys.platform != "win32":
        os.killpg(worker, signal.SIGKILL)  # This process is in the group too.


if __name__ == "__main__":
    _reap(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
