from functools import partial

import numpy as np
import pytest
import xarray
from sweeps import SIM, TINY, line_study, run

import gradsweep
from gradsweep.pipeline import runner
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.worker.job import Run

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

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.tasks.results.GradsweepWarning")


def save_after_each_iteration(monkeypatch):
    monkeypatch.setattr(runner, "Run", partial(Run, save_seconds=0))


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


def test_saving_and_restoring_change_no_bit(tmp_path, one_worker, two_workers, monkeypatch):
    study = TINY | {
        "train": {"iterations": 4},
        "sweep": {"train.optimizer": ["adam", "curvature_sgd"]},
    }
    whole = run(study, tmp_path / "whole", one_worker)
    assert (whole.status == "done").all()
    save_after_each_iteration(monkeypatch)
    xarray.testing.assert_identical(run(study, tmp_path / "spells", two_workers), whole)


def test_training_resumes_from_its_last_save(tmp_path, one_worker, monkeypatch):
    save_after_each_iteration(monkeypatch)
    (tmp_path / "sim.py").write_text(SIM + PLUG_INS)
    log, gate = tmp_path / "log.txt", tmp_path / "gate.txt"
    env = {"name": "sim.py:Tired", "log": str(log), "gate": str(gate)}
    train = {"iterations": 4, "estimator": "pathwise", "optimizer": {"name": "sgd", "lr": 1}}
    study = line_study(tmp_path, env, sigma=1e-4, train=train)
    assert run(study, tmp_path / "store", one_worker).status == "failed"
    steps_of_three = len(log.read_text().split())
    gate.touch()
    result = run(study, tmp_path / "store", one_worker)
    np.testing.assert_allclose(result.loss, [0, -1, -2, -3], atol=1e-3)
    assert 3 * len(log.read_text().split()) == 4 * steps_of_three
