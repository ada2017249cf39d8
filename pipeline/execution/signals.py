"""Ctrl-C and SIGTERM, which both stop a run."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing import resource_tracker

SIGNALS = (signal.SIGINT, signal.SIGTERM)
STOPPED = "Stopped. Finished cells are kept, and the same command resumes"
STOPPED_STATUS = 130


def exit_on_signal() -> AbstractContextManager[None]:
    """For a command that has written nothing yet. An exception inside `import torch` can abort."""
    return _handled_by(_exit)


@contextmanager
def deferred_stop() -> Iterator[Callable[[], None]]:
    """Gives a function to call wherever it is safe to stop.

    It raises KeyboardInterrupt once a signal has come. A second Ctrl-C raises at once.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT and len(received) > 1:
            raise KeyboardInterrupt

    def stop_if_asked() -> None:
        if received:
            raise KeyboardInterrupt from None

    with _handled_by(note):
        try:
            yield stop_if_asked
        finally:
            stop_if_asked()  # Also in place of an error, as from workers that got the signal too.


@contextmanager
def blocked_while_spawning() -> Iterator[None]:
    """Threads and processes started inside get no signal until they call `unblock_in_worker`."""
    with ExitStack() as undo:
        if sys.platform != "win32":
            resource_tracker.ensure_running()  # Starting it unblocks these signals.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def unblock_in_worker() -> None:
    """Ctrl-C is the coordinator's to handle, and so is any signal that came during start-up."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit(number: int, _: object) -> None:
    os.write(2, f"{STOPPED}\n".encode())
    os._exit(STOPPED_STATUS)


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that the caller handles or ignores is left to the caller."""
    with ExitStack() as undo:
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler, _exit):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield
