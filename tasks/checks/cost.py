"""Project an analysis's time and memory from ever larger real ones, stopping well before harm."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..rollouts.simulation import Simulation
from ..settings import Settings
from .findings import Finding

GROWTH = 4
ENOUGH_SECONDS = 1.0
ENOUGH_BYTES = 2**27


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: float
    available: float
    blocks: int
    safe_horizon: int
    """The longest horizon at which a block fits with room to spare."""

    def findings(self) -> list[Finding]:
        blocks = f"{self.blocks} block{'s' * (self.blocks > 1)}"
        time = Finding("time", "passed", f"about {duration(self.seconds)} for {blocks}, uncompiled")
        detail = f"about {_size(self.memory)} at its peak, of {_size(self.available)} available"
        if self.memory <= self.available:
            return [time, Finding("memory", "passed", detail)]
        remedy = (
            "Lower `block` (`num_envs` for a stateful simulator) or `horizon`, "
            "or leave `keep_gradients` off"
        )
        return [time, Finding("memory", "failed", detail, remedy)]


def project(simulation: Simulation, analyse: Callable[[Settings], object]) -> Cost:
    settings, device = simulation.settings, simulation.actor.device
    rows = simulation.world.fixed_size or simulation.kept(0)
    first_rows = simulation.world.fixed_size or min(rows, 16)

    def measure(rows: int, horizon: int) -> tuple[float, float]:
        sizes = {"trajectories": max(rows, 2), "horizon": horizon, "compile": False, "check": False}
        return _measure(lambda: analyse(settings.model_copy(update=sizes)), device)

    _, memory = measure(first_rows, 1)  # This pays for imports and the simulator's own compiling.
    floor, work, full = memory, first_rows, rows * settings.horizon
    for size in _ladder(first_rows, rows, settings.horizon):
        last_memory, last_work, work = memory, work, size[0] * size[1]
        seconds, memory = measure(*size)
        if seconds > ENOUGH_SECONDS or memory - floor > ENOUGH_BYTES:
            break

    growth = max(memory - last_memory, 0) / max(work - last_work, 1)
    peak = memory + growth * (full - work)
    available = _available(device)
    fitting = (work + (available / 2 - memory) / growth) / rows if growth else settings.horizon
    if settings.keep_gradients:  # Two arrays, and a copy of each while blocks are joined.
        entries = settings.trajectories * sum(simulation.actor.sizes)
        peak += 4 * entries * simulation.actor.dtype.itemsize * (device.type == "cpu")
    safe_horizon = max(1, min(settings.horizon, int(fitting)))
    return Cost(
        seconds * full / work * simulation.blocks, peak, available, simulation.blocks, safe_horizon
    )


def _ladder(rows: int, full_rows: int, full_horizon: int) -> Iterator[tuple[int, int]]:
    """Trajectories grow first, because only the horizon scales time in proportion."""
    horizon = min(2, full_horizon)
    yield rows, horizon
    while (rows, horizon) != (full_rows, full_horizon):
        if rows < full_rows:
            rows = min(GROWTH * rows, full_rows)
        else:
            horizon = min(GROWTH * horizon, full_horizon)
        yield rows, horizon


def _measure(job: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Seconds and peak bytes. On a CPU that is the whole process, whoever allocated it."""
    process, finished = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.005):
            resident.append(process.memory_info().rss)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    try:
        job()
    finally:
        seconds = time.perf_counter() - start
        finished.set()
        watcher.join()
    if device.type == "cuda":
        return seconds, torch.cuda.max_memory_allocated(device)
    return seconds, max(*resident, process.memory_info().rss)


def _available(device: torch.device) -> float:
    """What this process has and could still get."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    available: float = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    with suppress(OSError, ValueError):  # A container's limit, if there is one.
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
