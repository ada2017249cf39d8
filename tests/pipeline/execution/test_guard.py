"""Simulators that leak, and exceptions that are no `Exception`."""

import errno
import itertools
import types

import numpy as np
import pytest
import torch
from sweeps import SIM, gains, line_study, run

from gradsweep.pipeline.errors import CellError
from gradsweep.pipeline.execution.worker import guard
from gradsweep.pipeline.execution.worker.job import RunContext
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.lock import exclusive
from gradsweep.pipeline.store.manifest import shared_versions, versions

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

FAULTY = """
import asyncio, sys

def leaky(gain, end):
    '''A process has room for four simulators. It asks for more than exists, and so uses none.'''
    leaked = vars(sys).setdefault("leaked", [])
    leaked.append(gain)
    if len(leaked) > 4:
        if end == "gpu":
            raise torch.OutOfMemoryError("CUDA out of memory")
        bytearray(2**60)
    return Line(gain)

class Unprintable(BaseException):
    def __str__(self):
        return self.missing

def raising(error):
    if error:
        raise eval(error)()
    return Line()
"""


@pytest.mark.slow
def test_a_leaking_worker_is_replaced_and_no_cell_fails(tmp_path, two_workers):
    (tmp_path / "sim.py").write_text(SIM + FAULTY)
    sweep = {"env.gain": [1, 2, 3, 4, 5], "env.end": ["host", "gpu"]}
    study = line_study(tmp_path, {"name": "sim.py:leaky"}, sweep=sweep)
    before = set(two_workers.nthreads())
    result = run(study, tmp_path / "store", two_workers)
    two_workers.wait_for_workers(2)
    assert gains(result) == [[gain, gain] for gain in range(1, 6)]
    assert set(two_workers.nthreads()) != before


def test_any_base_exception_fails_its_cell_and_spares_the_worker(tmp_path, two_workers):
    (tmp_path / "sim.py").write_text(SIM + FAULTY)
    names = ["KeyboardInterrupt", "GeneratorExit", "asyncio.CancelledError", "Unprintable", ""]
    envs = [{"name": "sim.py:raising", "error": name} for name in names]
    before = set(two_workers.nthreads())
    result = run(line_study(tmp_path, sweep={"env": envs}), tmp_path / "store", two_workers)
    causes = [error.partition("\n")[0].rstrip(":") for error in result.error.values]
    assert causes == [name.removeprefix("asyncio.") for name in names]
    assert set(two_workers.nthreads()) == before


@pytest.mark.parametrize(
    ("workers", "attempts"),
    [("fff", 3), ("uuf", 3), ("ffuuf", 5), ("u" * 20, guard.MAX_ATTEMPTS)],
)
def test_a_kill_is_blamed_on_a_task_once_a_fresh_worker_died(
    tmp_path, monkeypatch, workers, attempts
):
    """Each letter is a worker, fresh or used, that is killed before it removes the note."""
    monkeypatch.setattr(guard, "_tasks_started", itertools.cycle(map("fu".index, workers)))
    store = Store(tmp_path / "store")
    job = types.SimpleNamespace(
        run=RunContext("id", store, 1, None, shared_versions(versions())), position=()
    )
    with exclusive(store, "id"):
        for _ in range(attempts):
            guard.TaskGuard(job, "rollout 0").__enter__()
        with pytest.raises(CellError, match="WorkerDied"):
            guard.TaskGuard(job, "rollout 0").__enter__()


def wrapped():
    try:
        np.empty(2**55)
    except MemoryError:
        raise ValueError("the scene did not load") from None


def too_many_files():
    raise OSError(errno.EMFILE, "Too many open files")


@pytest.mark.parametrize(
    ("fail", "exhausted"),
    [
        (lambda: torch.empty(2**55), True),
        (wrapped, True),
        (too_many_files, True),
        (lambda: torch.ones(2) + torch.ones(3), False),
    ],
)
def test_a_lack_of_memory_is_known_by_any_librarys_words(fail, exhausted):
    with pytest.raises((RuntimeError, ValueError, OSError)) as raised:
        fail()
    assert guard._is_exhaustion(raised.value) == exhausted
