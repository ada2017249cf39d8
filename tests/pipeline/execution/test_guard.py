"""Simulators that leak, and exceptions that are no `Exception`."""

import errno
import itertools
import types

import numpy as np
import pytest
import torch
from sweeps import SIM, gains, line_study, run

from gradsweep.pipeline.errors import CellError, RunError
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


def test_workers_that_expire_are_not_blamed_on_their_task(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "_tasks_started", itertools.repeat(0))
    store = Store(tmp_path / "store")
    job = types.SimpleNamespace(
        run=RunContext("id", store, 1, None, shared_versions(versions())), position=()
    )
    with exclusive(store, "id"):
        for expires in [False, False] + [True] * guard.MAX_ATTEMPTS:
            attempt = guard.TaskGuard(job, "rollout 0").__enter__()
            if expires:
                attempt.excuse()
        with pytest.raises(RunError, match=r"8 workers expired.*longer --lifetime"):
            guard.TaskGuard(job, "rollout 0").__enter__()


def test_a_training_writes_nothing_once_another_worker_has_begun_it(tmp_path, one_worker):
    """The other worker then dies, so all the iterations run a second time."""
    overtaken = f"""
import pathlib
class Overtaken(Line):
    def transition(self, state, action):
        if not os.path.exists(self.log):
            (note,) = pathlib.Path({str(tmp_path)!r}).glob("store/cells/run/*.training")
            note.write_text('{{"attempts": ["another"]}}')
        return super().transition(state, action)
"""
    (tmp_path / "sim.py").write_text(SIM + overtaken)
    train = {"iterations": 3, "estimator": "pathwise", "optimizer": "sgd"}
    env = {"name": "sim.py:Overtaken", "log": str(log := tmp_path / "log.txt")}
    study, steps = line_study(tmp_path, env, train=train, backend="eager"), []
    for store in ("store", "undisturbed"):
        assert run(study, tmp_path / store, one_worker).status == "done"
        steps.append(len(log.read_text().split()))
        log.write_text("")
    assert steps[0] == 2 * steps[1]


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
