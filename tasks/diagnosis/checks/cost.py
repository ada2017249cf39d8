"""Project an analysis's time and memory from ever larger real ones, stopping well before harm."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ...core.problem import Problem
from ...spec.findings import Finding
from ...spec.settings import Settings

GROWTH = 4
ENOUGH_SECONDS = 2.0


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


class _Timing(NamedTuple):
    rows: int
    horizon: int
    seconds: float
    memory: float


def project(problem: Problem, analyse: Callable[[Settings], object]) -> Cost:
    """Grow one block's rows at one step, then its horizon, and extend the last trials in a line."""
    settings, device = problem.settings, problem.actor.device
    rows = problem.adapter.fixed_size or problem.counted(0)
    available = _available(device)

    def trial(rows: int, horizon: int) -> _Timing:
        sizes = {"trajectories": max(rows, 2), "horizon": horizon, "compile": False, "check": False}
        smaller = settings.model_copy(update=sizes)
        return _Timing(rows, horizon, *_measure(lambda: analyse(smaller), device))

    # The first trial pays for imports and the simulator's own compiling, so it is not timed.
    first = last = trial(problem.adapter.fixed_size or min(rows, 16), 1)

    def large(trial: _Timing) -> bool:
        return trial.memory - first.memory > (available - first.memory) / (4 * GROWTH)

    while last.rows < rows and not large(last):
        before, last = last, trial(min(GROWTH * last.rows, rows), 1)
        # While a step's overhead dominates, the time says nothing about more rows.
        if last.seconds > max(ENOUGH_SECONDS, 2 * before.seconds):
            break

    if last is first:
        last = trial(last.rows, 1)
    while True:
        growth = 2 if large(last) else GROWTH
        before, last = last, trial(last.rows, min(growth * last.horizon, settings.horizon))
        added = max(last.horizon - before.horizon, 1)
        per_step = max(last.memory - before.memory, 0) / added * rows / last.rows
        reached = first.memory + max(last.memory - first.memory, 0) * rows / last.rows
        peak = reached + per_step * (settings.horizon - last.horizon)
        # Small trials measure memory roughly, so a failure waits for a large one.
        enough = last.seconds - before.seconds > ENOUGH_SECONDS and peak < available
        if enough or large(last) or last.horizon == settings.horizon:
            break

    fitting = last.horizon + max(available - reached, 0) / 2 / max(per_step, 1)
    if settings.keep_gradients and device.type == "cpu":
        # Two arrays, and a copy of each while blocks are joined.
        entries = (settings.trajectories - rows) * sum(problem.actor.sizes)
        peak += 4 * max(entries, 0) * problem.actor.dtype.itemsize
    rest = max(last.seconds - before.seconds, 0) / added * (settings.horizon - last.horizon)
    seconds = (last.seconds + rest) * rows / last.rows * problem.blocks
    return Cost(seconds, peak, available, problem.blocks, min(settings.horizon, int(fitting)))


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
