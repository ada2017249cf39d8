"""What a worker keeps between tasks, and the clean state in which each task starts."""

import gc
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from distributed import get_worker

from ....tasks.adapters.jax_placement import jax_off_the_gpu
from ....tasks.api.analysis import plan_analysis
from ....tasks.backends.recording.recorder import RecordingCache
from ....tasks.compiler.cuda_graphs import GRAPHS
from ....tasks.core.notices import notices_sent
from ....tasks.core.randomness import global_state, gpu_state
from ....tasks.spec.stages import Analysis
from ...errors import CellError, RunError
from ...store.chunks import Position
from ...store.records import check_array_size
from ...workflow.files import File
from ...workflow.sources import SourceFile
from .build import Builder
from .device import Components, chosen_device
from .guard import TaskGuard, describe, guard_on_worker
from .job import Job, StageOutput
from .makeup import Makeup
from .reaper import start_reaper

Output = TypeVar("Output")

# Neighbouring cells overlap on a worker, so with one simulator it would build each several times.
KEPT_SIMULATORS = 2
KEPT_CELLS = 4


@dataclass
class _Prepared:
    built: Components
    recordings: RecordingCache
    analysis: Analysis
    default_dtype: torch.dtype
    makeup: Makeup
    microbatches: int = 1


@dataclass
class _KeptEnv:
    """An environment never leaves the process that built it."""

    env: Any
    default_dtype: torch.dtype
    drew_on_gpu: bool
    recordings: RecordingCache = field(default_factory=RecordingCache)
    cells: LRUCache[Position, _Prepared] = field(default_factory=lambda: LRUCache(KEPT_CELLS))


class WorkerCache:
    def __init__(self) -> None:
        # Two threads corrupt torch's functional transforms, so tasks in one process take turns.
        self._turn = threading.Lock()
        self._owner: tuple[str, dict[str, SourceFile]] | None = None
        # By the factory's call, and by the seed if that call drew random numbers.
        self._simulators: LRUCache[tuple[str, int | None], _KeptEnv] = LRUCache(KEPT_SIMULATORS)
        self._devices: dict[str, str] = {}

    @contextmanager
    def task(self, job: Job, name: str) -> Iterator[TaskGuard]:
        """Any error that the user's code raises inside becomes a `CellError`."""
        notices = notices_sent(partial(get_worker().log_event, job.run.notice_topic))
        with self._turn, guard_on_worker(job, name) as guard, _clean_torch_state(), notices:
            if get_worker().nanny:
                start_reaper()
            if self._owner != (owner := (job.run.id, job.cell.needs.sources)):
                self.forget()
                self._owner, self._devices = owner, {}
            try:
                yield guard
            except (RunError, CellError):
                raise
            except BaseException as error:  # Dask would end the worker on a KeyboardInterrupt.
                guard.retry_if_exhausted(error)
                self.forget()  # A simulator that has raised may be in any state.
                if _gpu_is_lost():
                    guard.die(describe(error))
                failure = CellError(describe(error))
                try:
                    raise failure from None
                finally:  # Dask would send it along, and only this worker may know its class.
                    failure.__context__ = None

    def release(self, run: str) -> None:
        """Free the simulators of a run that has ended, unless a task is running."""
        if self._turn.acquire(blocking=False):
            if self._owner and self._owner[0] == run:
                self.forget()
            self._turn.release()

    def forget(self, keep: int = 0) -> None:
        while len(self._simulators) > keep:
            with suppress(BaseException):
                self._simulators.popitem()[1].env.close()

    def stage(
        self,
        job: Job,
        files: Mapping[str, bytes],
        work: Callable[[Analysis], Output],
        inputs: Sequence[StageOutput] = (),
    ) -> Output:
        """Do some work with the cell's analysis, split into microbatches if memory runs out.

        The `inputs` that it reads must come from the same policy as this worker has built.
        """
        prepared = self._prepared(job, files)
        for given in inputs:
            prepared.makeup.require_same(given.makeup or prepared.makeup)
        torch.set_default_dtype(prepared.default_dtype)

        def attempt(microbatches: int) -> Output:
            if microbatches != prepared.microbatches:
                prepared.analysis = _planned(prepared.built, microbatches, prepared.recordings)
                prepared.microbatches = microbatches
            return work(prepared.analysis)

        output, _ = with_microbatches(attempt, prepared.microbatches, job.cell.settings.block)
        if isinstance(output, StageOutput):
            output.makeup = prepared.makeup
        return output

    def device(self, job: Job, files: Mapping[str, bytes]) -> str:
        """Cells that differ only in settings such as the seed share one choice."""
        cell = job.cell
        key = repr(
            (cell.device, cell.factories, cell.checkpoint, cell.dtype, cell.settings.backend)
        )
        if key not in self._devices:
            self._devices[key] = chosen_device(
                cell.device, lambda x: self._built_on(x, job, files)[2]
            )
        return self._devices[key]

    def build(self, job: Job, files: Mapping[str, bytes]) -> tuple[Builder, _KeptEnv, Components]:
        builder, simulator, built = self._built_on(self.device(job, files), job, files)
        try:
            _check_result_size(job, built)
        except MemoryError as error:  # A fresh worker would not help.
            raise CellError(describe(error)) from None
        for warning in jax_off_the_gpu(builder.torch_device, built.env, built.policy, built.value):
            get_worker().log_event("warn", warning)  # Dask repeats it in the client's process.
        return builder, simulator, built

    def _built_on(
        self, device: str, job: Job, files: Mapping[str, bytes]
    ) -> tuple[Builder, _KeptEnv, Components]:
        torch.set_default_dtype(torch.float32)  # A build for the other device may have changed it.
        builder = Builder(job.cell, lambda file: _local_path(file, files[file.digest]), device)
        simulator = self._simulator(builder)
        return builder, simulator, builder.components(simulator.env)

    def _prepared(self, job: Job, files: Mapping[str, bytes]) -> _Prepared:
        for simulator in list(self._simulators.values()):
            if job.position in simulator.cells:
                return simulator.cells[job.position]
        builder, simulator, built = self.build(job, files)
        makeup = Makeup.of(built.policy, built.value, simulator.drew_on_gpu)
        if job.grows:  # Its saved stats may come from a worker that is long gone.
            again = builder.components(simulator.env)
            makeup.require_same(Makeup.of(again.policy, again.value, simulator.drew_on_gpu))
        analysis = _planned(built, 1, simulator.recordings)
        prepared = _Prepared(
            built, simulator.recordings, analysis, torch.get_default_dtype(), makeup
        )
        simulator.cells[job.position] = prepared
        return prepared

    def _simulator(self, builder: Builder) -> _KeptEnv:
        seed, device = builder.cell.settings.seed, builder.torch_device
        target = builder.cell.factories["env"].target
        call = repr((target, builder.arguments("env"), device, torch.get_default_dtype()))
        if simulator := self._simulators.get((call, None)) or self._simulators.get((call, seed)):
            torch.set_default_dtype(simulator.default_dtype)
            return simulator
        self.forget(keep=KEPT_SIMULATORS - 1)  # First, since the new one may need the memory.
        builder.seed_generators(seed)
        before, gpu_before = global_state(device), gpu_state(device)
        env = builder.env()
        simulator = _KeptEnv(env, torch.get_default_dtype(), gpu_state(device) != gpu_before)
        self._simulators[call, seed if global_state(device) != before else None] = simulator
        return simulator


def with_microbatches(
    work: Callable[[int], Output], microbatches: int, most: int
) -> tuple[Output, int]:
    """`work(microbatches)` and that count, which doubles after each lack of memory."""
    while True:
        try:
            return work(microbatches), microbatches
        except torch.OutOfMemoryError:
            if microbatches >= most:
                raise
        microbatches = min(2 * microbatches, most)
        GRAPHS.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _planned(built: Components, microbatches: int, recordings: RecordingCache) -> Analysis:
    return plan_analysis(
        built.env,
        built.policy,
        built.settings,
        value=built.value,
        microbatches=microbatches,
        recordings=recordings,
    )


def _check_result_size(job: Job, built: Components) -> None:
    """Refuse now what could not be stored after the work is done."""
    trained = [p for p in built.policy.parameters() if p.requires_grad]
    size = sum(p.numel() * p.element_size() for p in trained)
    kept = {"score_gradients", "pathwise_gradients"} - set(job.run.options.drop)
    if built.settings.keep_gradients and kept:
        check_array_size(max(kept), size * built.settings.trajectories)


def _local_path(file: File, content: bytes) -> str:
    """The original if this machine has it unchanged, since it may refer to files beside it."""
    with suppress(OSError):
        if Path(file.path).read_bytes() == content:
            return file.path
    copy = Path(get_worker().local_directory, "gradsweep", file.digest, Path(file.path).name)
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=copy.parent, delete=False) as scratch:
            scratch.write(content)
        Path(scratch.name).replace(copy)
    return str(copy)


@contextmanager
def _clean_torch_state() -> Iterator[None]:
    """Grad mode and the default dtype would otherwise leak from one task into the next."""
    found = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(found)


def _gpu_is_lost() -> bool:
    """After a device-side fault, every later CUDA call in the process fails, whoever makes it."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


worker_cache = WorkerCache()
