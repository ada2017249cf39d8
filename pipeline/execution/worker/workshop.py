"""What a worker keeps between tasks, and the clean state in which each task starts."""

import gc
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from distributed import get_worker

from ....tasks.api.analysis import plan_analysis
from ....tasks.compiler.cuda_graphs import GRAPHS
from ....tasks.spec.stages import Analysis
from ...errors import CellError, RunError
from ...store.chunks import Position
from ...store.records import check_array_size
from ...workflow.files import File
from ...workflow.sources import Source
from .build import Builder, Built
from .generators import generator_states, keep_dask_off_the_generators, seed_generators
from .guard import Attempt, describe
from .job import Job
from .reaper import start_reaper

Output = TypeVar("Output")

# Neighbouring cells overlap on a worker, so with one simulator it would build each several times.
KEPT_SIMULATORS = 2
KEPT_CELLS = 4


@dataclass
class _Prepared:
    built: Built
    analysis: Analysis
    default_dtype: torch.dtype
    pieces: int


@dataclass
class _Simulator:
    """An environment never leaves the process that built it. `seed` is None if it suits any."""

    env: Any
    recipe: str
    seed: int | None
    default_dtype: torch.dtype
    cells: dict[Position, _Prepared] = field(default_factory=dict)


class Workshop:
    def __init__(self) -> None:
        # Two threads corrupt torch's functional transforms, so tasks in one process take turns.
        self._turn = threading.Lock()
        self._owner: tuple[str, dict[str, Source]] | None = None
        self._simulators: list[_Simulator] = []

    @contextmanager
    def task(self, job: Job, name: str) -> Iterator[Attempt]:
        """Any error that the user's code raises inside becomes a `CellError`."""
        with self._turn, Attempt(job, name) as attempt, _clean_torch_state():
            if get_worker().nanny:
                start_reaper()
            keep_dask_off_the_generators()
            if self._owner != (owner := (job.run.id, job.cell.needs.sources)):
                self.forget()
                self._owner = owner
            try:
                yield attempt
            except (RunError, CellError):
                raise
            except BaseException as error:  # Dask would end the worker on a KeyboardInterrupt.
                attempt.retry_if_exhausted(error)
                self.forget()  # A simulator that has raised may be in any state.
                if _gpu_is_lost():
                    attempt.die(describe(error))
                failure = CellError(describe(error))
                try:
                    raise failure from None
                finally:  # Dask would send it along, and only this worker may know its class.
                    failure.__context__ = None

    def release(self, run: str) -> None:
        """Free what a run has left, unless a task is at work."""
        if self._turn.acquire(blocking=False):
            if self._owner and self._owner[0] == run:
                self.forget()
            self._turn.release()

    def forget(self, keep: int = 0) -> None:
        while len(self._simulators) > keep:
            with suppress(BaseException):
                self._simulators.pop(0).env.close()

    def stage(
        self, job: Job, files: Mapping[str, bytes], work: Callable[[Analysis], Output]
    ) -> Output:
        """Do some work with the cell's analysis, in smaller pieces if memory runs out."""
        prepared = self._prepared(job, files)
        torch.set_default_dtype(prepared.default_dtype)

        def attempt(pieces: int) -> Output:
            if pieces != prepared.pieces:
                prepared.analysis, prepared.pieces = _prepare(prepared.built, pieces), pieces
            return work(prepared.analysis)

        return in_pieces(attempt, prepared.pieces, job.cell.settings.block)[0]

    def build(self, job: Job, files: Mapping[str, bytes]) -> tuple[Builder, Built]:
        builder = Builder(job.cell, lambda file: _local_path(file, files[file.digest]))
        built = builder.around(self._simulator(builder).env)
        try:
            _check_result_size(job, built)
        except MemoryError as error:  # A fresh worker would not help.
            raise CellError(describe(error)) from None
        return builder, built

    def _prepared(self, job: Job, files: Mapping[str, bytes]) -> _Prepared:
        for simulator in self._simulators:
            if job.position in simulator.cells:
                return simulator.cells[job.position]
        _, built = self.build(job, files)
        cells = self._simulators[-1].cells
        if len(cells) == KEPT_CELLS:
            del cells[next(iter(cells))]
        cells[job.position] = _Prepared(built, _prepare(built, 1), torch.get_default_dtype(), 1)
        return cells[job.position]

    def _simulator(self, builder: Builder) -> _Simulator:
        """The cell's simulator, moved to the end of the list as the most recently used."""
        seed = builder.cell.settings.seed
        target = builder.cell.factories["env"].target
        recipe = repr((target, builder.arguments("env"), builder.device, torch.get_default_dtype()))
        fits = (s for s in self._simulators if s.recipe == recipe and s.seed in (None, seed))
        if simulator := next(fits, None):
            self._simulators = [s for s in self._simulators if s is not simulator]
            torch.set_default_dtype(simulator.default_dtype)
        else:
            self.forget(keep=KEPT_SIMULATORS - 1)
            seed_generators(seed)
            before, env = generator_states(), builder.env()
            drew = generator_states() != before
            simulator = _Simulator(env, recipe, seed if drew else None, torch.get_default_dtype())
        self._simulators.append(simulator)
        return simulator


def in_pieces(work: Callable[[int], Output], pieces: int, most: int) -> tuple[Output, int]:
    """`work(pieces)`, with twice the pieces after each lack of memory, and the pieces it took."""
    while True:
        try:
            return work(pieces), pieces
        except torch.OutOfMemoryError:
            if pieces >= most:
                raise
        pieces = min(2 * pieces, most)
        GRAPHS.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _prepare(built: Built, pieces: int) -> Analysis:
    return plan_analysis(
        built.env, built.policy, built.settings, value=built.value, microbatches=pieces
    )


def _check_result_size(job: Job, built: Built) -> None:
    """Refuse now what could not be stored after the work is done."""
    trained = [p for p in built.policy.parameters() if p.requires_grad]
    size, train = sum(p.numel() * p.element_size() for p in trained), job.cell.train
    if train:  # Its history is float64.
        size = 8 * train.iterations * sum(p.numel() for p in trained)
        check_array_size("gradient", size * len(built.settings.estimators or range(10)))
    if built.settings.keep_gradients:
        check_array_size("score_gradients", size * built.settings.trajectories)


def _local_path(file: File, content: bytes) -> str:
    """The original if this machine has it unchanged, since it may refer to files beside it."""
    with suppress(OSError):
        if Path(file.path).read_bytes() == content:
            return file.path
    copy = Path(get_worker().local_directory, "gradsweep", file.digest, Path(file.path).name)
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=copy.parent, delete=False) as partial:
            partial.write(content)
        Path(partial.name).replace(copy)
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


workshop = Workshop()
