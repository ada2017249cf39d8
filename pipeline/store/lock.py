"""One run at a time on a store. A killed run's lock is free again without anyone's help."""

import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ..errors import InputError, RunError
from .chunks import RUN_FOLDER, TOKEN, Store

LEASE_SECONDS = 60.0

_LOCK = f"{RUN_FOLDER}/lock"


@contextmanager
def exclusive(store: Store, run: str) -> Iterator[None]:
    """Hold the store for the run with this id. Once another run has it, `store` refuses writes."""
    with _file_lock(store) if store.local else _lease(store, run):
        store.writer = None
        earlier = store.read(TOKEN)
        store.write(TOKEN, run.encode())
        store.writer = run
        try:
            _clear(store, (earlier or run.encode()).decode(errors="replace").partition(" ")[0])
            yield
        finally:
            with suppress(OSError, RunError):
                _clear(store, run)
                store.delete(TOKEN)
                store.writer = None


def shut_out_workers(store: Store) -> None:
    """Tasks that outlive a stopped run must not change a cell while the root is built from it."""
    token = f"{store.writer} stopping"
    store.write(TOKEN, token.encode())
    store.writer = token


def is_current(store: Store, run: str) -> bool:
    """False for the tasks of an earlier run, and for a worker that sees another store."""
    return store.read(TOKEN) == run.encode()


def _clear(store: Store, run: str) -> None:
    """Delete a run's scratch files."""
    for name in store.names(RUN_FOLDER):
        if name.startswith(f"{run}.") or re.fullmatch(r"[0-9a-f]{32}\.partial", name):
            store.delete(f"{RUN_FOLDER}/{name}")


def _busy(store: Store, detail: str = "") -> InputError:
    return InputError(f"another run is writing to {store.url}{detail}; wait, or name another store")


@contextmanager
def _file_lock(store: Store) -> Iterator[None]:
    lock = FileLock(Path(store.root, _LOCK), blocking=False)
    try:
        Path(store.root, RUN_FOLDER).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise _busy(store) from None
    except OSError as error:
        raise InputError(f"cannot write to {store.url}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _lease(store: Store, run: str) -> Iterator[None]:
    """Object stores have no locks, so the holder renews an object that says who it is."""
    host = socket.gethostname()

    def claim() -> bytes:
        return json.dumps({"host": host, "pid": os.getpid(), "time": time.time()}).encode()

    if held := store.read(_LOCK):
        holder = json.loads(held)
        gone = holder["host"] == host and not psutil.pid_exists(holder["pid"])
        if not gone and time.time() - holder["time"] < LEASE_SECONDS:
            raise _busy(store, f" from {holder['host']}, or did so in the last minute")
        Store(store.url).delete(_LOCK)
    try:
        store.fs.pipe_file(f"{store.root}/{_LOCK}", claim(), mode="create")
    except FileExistsError:
        raise _busy(store) from None
    except OSError as error:
        raise InputError(f"cannot write to {store.url}: {error}") from None
    stop = threading.Event()

    def renew() -> None:
        while not stop.wait(LEASE_SECONDS / 6):
            with suppress(RunError):
                if store.writer is not None:  # The write checks that it still holds the store.
                    store.write(_LOCK, claim())

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        stop.set()
        renewing.join()
        if store.writer is None:  # Otherwise the run has lost the store, and the lock with it.
            with suppress(RunError):
                store.delete(_LOCK)
