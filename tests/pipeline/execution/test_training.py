from functools import partial

import numpy as np
import pytest
import xarray
from sweeps import SIM, TINY, line_study, run

import gradsweep
from gradsweep.pipeline.analysis.axes import at_end, in_memory
from gradsweep.pipeline.cli.status import status
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.execution import progress, runner
from gradsweep.pipeline.execution.worker import training
from gradsweep.pipeline.execution.worker.job import RunContext
from gradsweep.pipeline.store import history
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.keeper import Draft
from gradsweep.pipeline.store.lock import exclusive
from gradsweep.pipeline.store.records import WriteOptions, read_record
from gradsweep.tasks.spec.results import Result

PLUG_INS = """
def descent(parameters, table):
    return torch.optim.SGD(parameters, lr=float(open(table).read()))

def doubled():
    return lambda gradient: 2 * gradient

class Tired(Line):
    def transition(self, state, action):
        if action.mean() < -2.5 and not os.path.exists(self.gate):
            raise ValueError("too far")
        return super().transition(state, action)
"""

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


def save_after_each_iteration(monkeypatch):
    monkeypatch.setattr(runner, "RunContext", partial(RunContext, save_seconds=0))


def test_cells_train_along_an_iteration_dimension(tmp_path, two_workers):
    (tmp_path / "sim.py").write_text(SIM + PLUG_INS)
    (tmp_path / "rate.txt").write_text("0.25")
    optimizer = {"name": "sim.py:descent", "table": "rate.txt"}
    train = {"estimator": "pathwise", "optimizer": optimizer, "transform": "sim.py:doubled"}
    study = line_study(tmp_path, sigma=1e-4, train=train, sweep={"train.iterations": [2, 4]})
    result = run(study, tmp_path / "store", two_workers)
    assert result.gradient.dims == ("train_iterations", "iteration", "estimator", "parameter")
    assert (result.status.dims, result.iteration.values.tolist()) == (
        ("train_iterations",),
        [0, 1, 2, 3],
    )
    np.testing.assert_allclose(
        result.loss, [[0, -0.5, np.nan, np.nan], [0, -0.5, -1, -1.5]], atol=1e-3
    )
    xarray.testing.assert_identical(xarray.open_zarr(tmp_path / "store"), result)
    assert gradsweep.trained_policy(tmp_path / "store", train_iterations=4)["w"].item() == -2
    with pytest.raises(InputError, match=r"must be one of \[2, 4\], found 3"):
        gradsweep.trained_policy(tmp_path / "store", train_iterations=3)
    with pytest.raises(InputError, match=r"no dimension 'sed'; use one of: train_iterations"):
        gradsweep.trained_policy(tmp_path / "store", train_iterations=4, sed=0)


def test_saving_and_restoring_change_no_bit(tmp_path, one_worker, two_workers, monkeypatch):
    study = TINY | {
        "train": {"iterations": 4},
        "sweep": {"train.optimizer": ["adam", "curvature_sgd"]},
    }
    whole = run(study, tmp_path / "whole", one_worker)
    assert (whole.status == "done").all()
    save_after_each_iteration(monkeypatch)
    xarray.testing.assert_identical(run(study, tmp_path / "segments", two_workers), whole)


def test_training_resumes_from_its_last_save(tmp_path, one_worker, monkeypatch):
    save_after_each_iteration(monkeypatch)
    (tmp_path / "sim.py").write_text(SIM + PLUG_INS)
    log, gate = tmp_path / "log.txt", tmp_path / "gate.txt"
    env = {"name": "sim.py:Tired", "log": str(log), "gate": str(gate)}
    train = {"iterations": 4, "estimator": "pathwise", "optimizer": {"name": "sgd", "lr": 1}}
    study = line_study(tmp_path, env, sigma=1e-4, train=train)
    assert run(study, tmp_path / "store", one_worker).status == "failed"
    with pytest.warns(gradsweep.GradsweepWarning, match="not finished.* after 3 iterations"):
        assert gradsweep.trained_policy(tmp_path / "store")["w"].item() == -3
    steps_of_three = len(log.read_text().split())
    gate.touch()
    result = run(study, tmp_path / "store", one_worker)
    np.testing.assert_allclose(result.loss, [0, -1, -2, -3], atol=1e-3)
    assert 3 * len(log.read_text().split()) == 4 * steps_of_three


DIVERGING = """
class Cliff(Line):
    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward * (1 if action.mean() > -1.5 else torch.nan), done
"""


@pytest.mark.parametrize(
    ("name", "rows", "reason"), [("Cliff", 2, "at iteration 2"), ("Tired", 3, "too far")]
)
def test_a_failed_training_keeps_its_rows(tmp_path, one_worker, name, rows, reason):
    (tmp_path / "sim.py").write_text(SIM + PLUG_INS + DIVERGING)
    train = {"iterations": 4, "estimator": "pathwise", "optimizer": "sgd"}
    env, sweep = {"name": f"sim.py:{name}", "gate": "shut"}, {"train.optimizer.lr": [0.1, 1]}
    study = line_study(tmp_path, env, sigma=1e-4, train=train, sweep=sweep)
    result = run(study, tmp_path / "store", one_worker)
    assert result.status.values.tolist() == ["done", "failed"]
    assert reason in result.error.values[1].splitlines()[0]
    padding = [np.nan] * (4 - rows)
    np.testing.assert_allclose(result.loss[1], [0, -1, -2][:rows] + padding, atol=1e-3)
    np.testing.assert_array_equal(result.gradient[1].squeeze(), [1] * rows + padding)
    xarray.testing.assert_identical(xarray.open_zarr(tmp_path / "store"), result)
    np.testing.assert_allclose(at_end(in_memory(result)).loss, [[-0.3, np.nan]], atol=1e-3)


def counted(log):
    """The simulator's steps since the last call."""
    steps = len(log.read_text().split())
    log.write_text("")
    return steps


@pytest.mark.parametrize("rows", [1, 2])
def test_raising_the_iterations_continues_each_run(tmp_path, one_worker, monkeypatch, rows):
    monkeypatch.setattr(history, "PAGE_ROWS", rows)
    log, store = tmp_path / "log.txt", tmp_path / "store"

    def train(store, iterations=1, **axes):
        train = {"iterations": iterations, "optimizer": "adam"}
        study = line_study(tmp_path, {"log": str(log)}, train=train, sweep={"seed": [0]} | axes)
        return run(study, store, one_worker).load()

    whole = train(tmp_path / "whole", 5)
    each = counted(log) / 5
    train(store, 3)
    assert counted(log) == 3 * each
    xarray.testing.assert_identical(train(store, 5), whole)
    assert counted(log) == 2 * each
    xarray.testing.assert_identical(xarray.open_zarr(store), whole)
    with pytest.warns(UserWarning, match=r"1 cell had finished with a higher train\.iterations"):
        xarray.testing.assert_equal(train(store, 4), whole)
    train(store, 5)
    longer = train(store, **{"train.iterations": [5, 6]})
    assert counted(log) == each
    xarray.testing.assert_identical(
        longer, train(tmp_path / "both", **{"train.iterations": [5, 6]})
    )
    for rows in (3, slice(1, 4), slice(None, None, -2), slice(2, 2), [4, 0, 1]):
        lazy = gradsweep.open_results(store).gradient.isel(iteration=rows)
        np.testing.assert_array_equal(lazy, longer.gradient.isel(iteration=rows))


def test_the_root_and_the_cells_share_one_copy_of_the_gradients(tmp_path, one_worker):
    run(TINY | {"train": {"iterations": 2}, "sweep": {"seed": [1, 0]}}, tmp_path, one_worker)
    for cell in (0, 1):
        page = tmp_path / f"cells/history/gradient/c.{cell}.0"
        assert page.samefile(tmp_path / f"gradient/c/{cell}/0/0/0")
    assert not list(tmp_path.glob("cells/gradient/c.*"))


@pytest.mark.parametrize("lost", ["history/c.0", "history/gradient/c.0"])
def test_a_training_with_a_damaged_page_starts_again(tmp_path, one_worker, lost):
    study = line_study(tmp_path, train={"iterations": 2, "optimizer": "adam"})
    expected = run(study, tmp_path / "store", one_worker).load()
    (tmp_path / "store/cells" / lost).write_bytes(b"")
    xarray.testing.assert_identical(run(study, tmp_path / "store", one_worker), expected)


SLOW = """
class Waiting(Line):
    def transition(self, state, action):
        while action.mean() < -1.5 and not os.path.exists(self.gate):
            time.sleep(0.02)
        return super().transition(state, action)
"""


def test_a_training_can_be_watched(tmp_path, one_worker, monkeypatch, capsys):
    monkeypatch.setattr(training, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    (tmp_path / "sim.py").write_text(SIM + SLOW)
    store, gate, seen = tmp_path / "store", tmp_path / "gate.txt", []
    train = {"iterations": 4, "estimator": "pathwise", "optimizer": {"name": "sgd", "lr": 1}}
    env = {"name": "sim.py:Waiting", "gate": str(gate)}
    advanced = progress.Display.cell_advanced

    def look(display, job, record):
        advanced(display, job, record)
        if record["iterations"] == 2 and not seen:
            seen.append(gradsweep.open_results(store).load())
            status(str(store))
            gate.touch()

    monkeypatch.setattr(progress.Display, "cell_advanced", look)
    study = line_study(tmp_path, env, sigma=1e-4, train=train, sweep={"seed": [0]})
    gradsweep.run(study, store, one_worker)
    assert seen[0].status == "pending"
    np.testing.assert_allclose(seen[0].loss, [[0, -1]], atol=1e-3)
    assert seen[0].gradient.values.ravel().tolist() == [1, 1]
    printed = capsys.readouterr()
    assert "  seed=0: 2 of 4 iterations, 16 trajectories\n" in printed.out
    assert "0 of 1 cells, 16 trajectories\n  seed=0: 2 of 4 iterations\n" in printed.err
    assert "1 of 1 cells, 32 trajectories" in printed.err


def test_a_training_whose_worker_died_keeps_its_rows(tmp_path):
    store = Store(tmp_path)
    with exclusive(store, "run"):
        rows = history.PageWriter(Draft(store, ()), WriteOptions())
        for loss in (3.0, 2.0):
            rows.append(Result({"loss": loss}))
        rows.commit()
        Draft(store, ()).fail("WorkerDied")
    record = history.Pages(store, (), read_record(store, ())).joined()
    assert (record["status"], record["error"]) == ("failed", "WorkerDied")
    assert record["values"]["loss"].tolist() == [3, 2]
