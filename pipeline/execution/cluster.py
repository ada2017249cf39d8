"""Starts a cluster on this machine, or checks that someone else's is fit for the run."""

import faulthandler
import logging
import multiprocessing
import os
import socket
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, SpecCluster
from distributed.core import Status
from distributed.utils import silence_logging_cmgr

from ..errors import InputError, RunError
from ..store.lock import is_current
from ..store.manifest import shared_versions, versions
from . import signals
from .worker.job import RunContext
from .worker.reaper import start_reaper

LOOPBACK = "127.0.0.1"

_NO_GPU = (
    "no GPU that torch can use. If it has one, update its driver or install a build of torch for "
    "that driver's CUDA version; otherwise use `device: cpu`"
)

_CONFIG = {
    # Simulators and torch.compile may start processes of their own.
    "distributed.worker.daemon": False,
    # Dask blames every task queued on a dead worker, so `TaskGuard` counts deaths instead.
    "distributed.scheduler.allowed-failures": 1000,
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.worker.profile.enabled": False,
    # Rollouts free and allocate the same large arrays again and again. Giving them back to the
    # system each time, as Dask's default does, nearly doubles the time.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**32,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_MAX_": 0,
}


@dataclass(frozen=True)
class LocalOptions:
    workers: int | None = None
    workers_per_gpu: int = 1
    dashboard: str = f"{LOOPBACK}:8787"


@dataclass(frozen=True)
class _WorkerInfo:
    """What a worker of someone else's cluster says about itself."""

    versions: dict[str, str]
    gpus: list[str]
    host: str
    pid: int
    daemonic: bool


def visible_gpus() -> list[str]:
    """The entries that `CUDA_VISIBLE_DEVICES` needs to pick each usable GPU of this process."""
    import torch

    # `device_count` also counts GPUs whose driver is too old for torch.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else map(str, range(count))
    return [name.strip() for name in names][:count]


def describe_devices(gpus: list[str | None]) -> str:
    """`gpus` has one entry per worker: its GPU, or None."""
    places = Counter(f"GPU {gpu}" if gpu else "the CPU" for gpu in gpus)
    return "Workers: " + ", ".join(f"{count} on {place}" for place, count in places.items())


def worker_gpus(devices: set[str], options: LocalOptions, tasks: int) -> list[str | None]:
    """One entry per worker to start: its GPU, or None. More workers than `tasks` would idle."""
    gpus = visible_gpus() if devices != {"cpu"} else []
    if "cuda" in devices and not gpus:
        raise InputError(f"device: is cuda, but this machine has {_NO_GPU}")
    count = options.workers or min(len(gpus) * options.workers_per_gpu or CPU_COUNT, tasks)
    return [gpus[index % len(gpus)] if gpus else None for index in range(count)]


@contextmanager
def local_cluster(gpus: list[str | None], dashboard: str) -> Iterator[Client]:
    """Single-threaded workers that keep their GPU when they restart. All listen on loopback."""
    worker = {
        "nthreads": 1,
        "host": LOOPBACK,
        "dashboard_address": f"{LOOPBACK}:0",
        # A worker over Dask's limit pauses for good, because it holds nothing that it can spill.
        "memory_limit": 0,
        "preload": [__name__],
        "silence_logs": logging.CRITICAL,
    }

    def on(gpu: str | None) -> dict[str, Any]:
        env = {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        return {"cls": Nanny, "options": worker | {"env": env}}

    workers = dict(enumerate(map(on, gpus)))
    options = {"host": LOOPBACK, "port": 0, "dashboard": True, "dashboard_address": dashboard}
    scheduler = {"cls": Scheduler, "options": options}
    with dask.config.set(_CONFIG), _environment_restored(), _main_hidden():
        with warnings.catch_warnings(), signals.blocked_while_spawning():
            warnings.filterwarnings("ignore", "Port .* is already in use")
            try:
                cluster = SpecCluster(workers, scheduler, on(None), silence_logs=logging.CRITICAL)
            except RuntimeError as error:
                raise RunError(f"the local cluster did not start: {error}") from error
        with cluster, Client(cluster, set_as_default=False) as client:
            yield client


def dask_setup(worker: Any) -> None:
    """Dask calls this in each new local worker."""
    start_reaper()
    signals.unblock_in_worker()
    faulthandler.enable(file=2, all_threads=False)  # A segfault then prints where it happened.


def replace_lost_workers(client: Client) -> None:
    """A nanny restarts a worker that dies, unless it dies while starting, or is slow to start."""
    cluster: Any = client.cluster
    for name, nanny in list(cluster.workers.items()):
        if nanny.status in (Status.closed, Status.failed):
            del cluster.workers[name]
    if len(cluster.workers) < len(cluster.worker_spec):
        cluster.scale(len(cluster.worker_spec))


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Nannies set their workers' variables, such as OMP_NUM_THREADS, in this process too."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _main_hidden() -> Iterator[None]:
    """A spawned process runs the caller's script again, and workers need nothing from it."""
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if name in main}
    main.pop("__file__", None)  # As in an interactive session. None would break `inspect`.
    main["__spec__"] = None
    try:
        yield
    finally:
        main.update(hidden)


@contextmanager
def connected(address: str) -> Iterator[Client]:
    try:
        client = Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    with silence_logging_cmgr(logging.CRITICAL), client:
        yield client


def check_workers(client: Client, run: RunContext, devices: set[str]) -> list[str | None]:
    """Each worker's GPU, or None. Those that join later check their versions in each task."""
    reports: dict[str, _WorkerInfo] = _ask(client, _report, devices != {"cpu"})
    for address, report in reports.items():
        if report.versions != run.versions:
            raise InputError(f"worker {address} has {report.versions}; it needs {run.versions}")
        if "cuda" in devices and not report.gpus:
            raise InputError(f"device: is cuda, but worker {address} has {_NO_GPU}")
        if run.timeout and (report.host, report.pid) == (socket.gethostname(), os.getpid()):
            raise InputError("timeout: ends a worker's process, and these workers share yours")
    for advice in _advice(client, list(reports.values())):
        warnings.warn(advice, stacklevel=2)
    return [f"{r.gpus[0]} of {r.host}" if r.gpus else None for r in reports.values()]


def _advice(client: Client, reports: list[_WorkerInfo]) -> Iterator[str]:
    if any(threads > 1 for threads in client.nthreads().values()):
        yield "torch is not thread-safe, so each worker runs one task at a time; use --nthreads 1"
    if any(report.daemonic for report in reports):
        yield (
            "the workers are daemonic processes, in which a simulator cannot use multiprocessing; "
            "if yours does, start them with DASK_DISTRIBUTED__WORKER__DAEMON=False"
        )
    for host in sorted({report.host for report in reports}):
        seen = [report.gpus for report in reports if report.host == host and report.gpus]
        used = {gpus[0] for gpus in seen}  # A worker computes on the first GPU that it sees.
        if len(used) < len(seen) and (idle := set().union(*seen) - used):
            yield (
                f"workers on {host} share a GPU and leave GPU {', '.join(sorted(idle))} idle; "
                "start each worker with its own CUDA_VISIBLE_DEVICES"
            )


def check_shared_store(client: Client, run: RunContext) -> None:
    for address, sees in _ask(client, is_current, run.store, run.id).items():
        if not sees:
            raise InputError(
                f"worker {address} does not see the store {run.store.url}; use a shared file "
                "system or an s3:// URL"
            )


def release_simulators(client: Client, run: RunContext) -> None:
    """Someone else's cluster lives on, and a simulator may hold much of a GPU."""
    with suppress(OSError, RuntimeError):  # The results are stored, even if the cluster is gone.
        client.run(_release, run.id, on_error="ignore")


def _release(run: str) -> None:
    if loaded := sys.modules.get(f"{__package__}.worker.cache"):
        loaded.worker_cache.release(run)


def _ask(client: Client, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Each worker's answer. One that is just leaving has none."""
    answers = client.run(function, *arguments, on_error="return")
    for address, answer in answers.items():
        if isinstance(answer, ImportError):
            raise InputError(f"worker {address} needs this version of gradsweep: {answer}")
        if isinstance(answer, Exception) and not isinstance(answer, OSError):
            raise InputError(f"worker {address}: {answer}")
    return {
        address: answer for address, answer in answers.items() if not isinstance(answer, OSError)
    }


def _report(wants_gpu: bool) -> _WorkerInfo:
    gpus, daemonic = visible_gpus() if wants_gpu else [], multiprocessing.current_process().daemon
    return _WorkerInfo(
        shared_versions(versions()), gpus, socket.gethostname(), os.getpid(), daemonic
    )
