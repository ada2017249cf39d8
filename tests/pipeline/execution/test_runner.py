import json
import warnings

import numpy as np
import pytest
import torch
import xarray
from sweeps import QUICK, SIM, TINY, gains, line_study, run, simulated

import gradsweep
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.execution import graph
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.dataset import from_records
from gradsweep.pipeline.store.manifest import read_manifest
from gradsweep.tasks.environments.pushing import Pushing
from gradsweep.tasks.policies import MLP

# Eighteen blocks, the last one short, so that the graph needs its `merge` stage.
# Four steps are the fewest that are recorded.
SETTINGS = {"horizon": 4, "trajectories": 70, "block": 4, "keep_gradients": True, "profile": 3}
STUDY = SETTINGS | {
    "env": "pushing",
    "policy": {"name": "mlp", "hidden": [3]},
    "sweep": {"env.stiffness": [10, 1000], "seed": [5]},
}

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


@pytest.fixture(scope="module")
def store(tmp_path_factory, two_workers):
    path = tmp_path_factory.mktemp("runner") / "mon étude #1 [a].zarr"
    run(STUDY, path, two_workers)
    return path


def test_a_cell_equals_analyze(store):
    cell = gradsweep.open_results(store).sel(env_stiffness=1000, seed=5)
    env = Pushing(stiffness=1000)
    torch.manual_seed(5)
    policy = MLP(env.observe(env.init(2, torch.Generator())).shape[1], 1, hidden=[3])
    expected = gradsweep.analyze(env, policy, seed=5, **SETTINGS)
    assert set(cell.data_vars) == {*expected.data_vars, "status", "error"}
    for name, variable in expected.variables.items():
        assert (cell[name].dims, cell[name].attrs) == (variable.dims, variable.attrs)
        np.testing.assert_array_equal(cell[name].values, variable.values, err_msg=name)


def test_one_worker_gives_the_same_bits_as_two(store, tmp_path, one_worker):
    found = run(STUDY, tmp_path / "store", one_worker)
    xarray.testing.assert_identical(found, gradsweep.open_results(store))


def test_plain_xarray_reads_the_store_without_a_warning(store):
    with warnings.catch_warnings(action="error"):
        plain = xarray.open_zarr(store)
        assert len(plain.drop_dims(["trajectory", "parameter"]).to_dataframe())
        ours = gradsweep.open_results(store)
    xarray.testing.assert_identical(plain, ours)
    xarray.testing.assert_identical(ours, from_records(Store(store), read_manifest(Store(store))))
    assert all(variable.attrs["long_name"] for variable in plain.data_vars.values())
    assert ours.score_gradients.chunks is not None
    assert ours.attrs["sweep_dimensions"] == ["env_stiffness", "seed"]
    assert json.loads(ours.attrs["workflow"])["horizon"] == 4
    assert json.loads(ours.attrs["versions"])["torch"] == torch.__version__


def test_a_finished_store_opens_without_reading_its_cells(store, monkeypatch):
    monkeypatch.delattr(Store, "get")
    assert (gradsweep.open_results(store).loss > 0).all()


def test_cells_of_different_shapes_share_a_store(tmp_path, one_worker):
    sweep = {
        "env.name": ["lqr", "pendulum"],
        "policy": ["linear", {"name": "mlp", "hidden": [2]}],
        "estimators": [["pathwise"], ["score", "pathwise"]],
        "curvature": [[], ["score"]],
    }
    result = run(QUICK | {"sweep": sweep}, tmp_path / "store", one_worker).load()
    assert result.status.dims == ("env_name", "policy", "estimators", "curvature_setting")
    assert (result.status == "done").all()
    assert result.policy.values.tolist() == ["linear", "{name: mlp, hidden: [2]}"]
    assert result.estimator.values.tolist() == ["pathwise", "score"]
    pathwise = result.gradient.sel(estimator="pathwise", drop=True)
    assert (pathwise.count("parameter") == result.parameter_count).all()
    assert len(np.unique(result.parameter_count)) > 1
    alone, beside = (
        pathwise.sel(estimators="[pathwise]"),
        pathwise.sel(estimators="[score, pathwise]"),
    )
    np.testing.assert_allclose(alone, beside, rtol=1e-5)
    assert result.variance.sel(estimators="[pathwise]", estimator="score").isnull().all()
    assert result.curvature_by_method.sel(curvature_setting="[]").isnull().all()
    assert result.curvature_by_method.sel(curvature_setting="[score]").notnull().all()
    xarray.testing.assert_identical(xarray.open_zarr(tmp_path / "store"), result)


def test_a_failed_cell_is_recorded_and_tried_again(tmp_path, two_workers):
    log, gate, store = tmp_path / "log.txt", tmp_path / "gate.txt", tmp_path / "store"
    sweep = {"env.fault": [None, "raise", "exit"], "env.gain": [0]}
    study = line_study(tmp_path, {"log": str(log), "gate": str(gate)}, sweep=sweep)
    with pytest.warns(UserWarning, match="2 of 3 cells failed"):
        result = run(study, store, two_workers).squeeze("env_gain")
    assert result.status.values.tolist() == ["done", "failed", "failed"]
    causes = [error.partition("\n")[0] for error in result.error.values]
    assert causes == ["", "ValueError: the robot fell over", "SystemExit: 3"]
    assert f'File "{tmp_path / "sim.py"}"' in result.error.values[1]
    plain = xarray.open_zarr(store).squeeze()
    for name in ("variance", "gradient", "loss", "nonfinite"):
        np.testing.assert_array_equal(plain[name], [0, np.nan, np.nan], err_msg=name)
    event = {"action": "failed: env.fault=raise, env.gain=0", "error": causes[1]}
    assert event in [message for _, message in two_workers.get_events("gradsweep")]

    gate.touch()
    assert run(study, store, two_workers).status[:, 0].values.tolist() == ["done", "done", "failed"]


def test_running_again_computes_nothing(tmp_path, one_worker):
    study = line_study(tmp_path, {"gain": 3, "log": str(tmp_path / "log.txt")})
    first = run(study, tmp_path / "store", one_worker)
    assert (first.status.dims, gains(first), simulated(tmp_path / "log.txt")) == ((), 3, {3})
    xarray.testing.assert_identical(run(study, tmp_path / "store", None), first)
    xarray.testing.assert_identical(gradsweep.open_results(tmp_path / "store"), first)
    assert simulated(tmp_path / "log.txt") == set()


def test_small_cells_as_single_tasks_give_the_same_bits(tmp_path, one_worker, monkeypatch):
    study = TINY | {"sweep": {"seed": [0, 1]}}
    staged = run(study, tmp_path / "staged", one_worker)
    monkeypatch.setattr(graph, "MANY_CELLS", 2)
    xarray.testing.assert_identical(run(study, tmp_path / "whole", one_worker), staged)
    assert "all_stages" in one_worker.cluster.scheduler.task_prefixes


def test_a_sweep_over_checkpoints(tmp_path, two_workers):
    for step in (1, 2, 10):
        torch.save({"w": torch.tensor([100.0 * step])}, tmp_path / f"step_{step}.pt")
    study = line_study(tmp_path, sigma=1e-3, sweep={"checkpoint": "step_*.pt"})
    result = run(study, tmp_path / "store", two_workers)
    assert result.checkpoint.values.tolist() == ["step_1.pt", "step_2.pt", "step_10.pt"]
    np.testing.assert_allclose(result.loss, [100, 200, 1000], atol=0.01)

    torch.save({"w": torch.tensor([500.0])}, tmp_path / "step_5.pt")
    grown = run(study, tmp_path / "store", two_workers)
    np.testing.assert_allclose(grown.loss, [100, 200, 500, 1000], atol=0.01)
    torch.save({"w": torch.tensor([0.0])}, tmp_path / "step_2.pt")
    with pytest.raises(InputError, match=r"step_2\.pt: its contents changed"):
        run(study, tmp_path / "store", two_workers)


def test_a_users_own_analysis_passes_between_workers(tmp_path, two_workers):
    (tmp_path / "sim.py").write_text(SIM + OWN_ANALYSIS)
    study = line_study(tmp_path, {"name": "sim.py:Counting"}, trajectories=40, block=2)
    assert run(study, tmp_path / "store", two_workers).verdict == "0123456789" * 3


OWN_ANALYSIS = """
from gradsweep.tasks.spec.results import Result
from gradsweep.tasks.spec.stages import Analysis

class Digits(str):
    def merge(self, other):
        return Digits(self + other)

class Counting(Analysis):
    blocks = 30

    def analysis(self, policy, settings):
        return self

    def rollout(self, blocks, failures):
        time.sleep(0.01)
        return Digits(blocks.start % 10)

    def finish(self, estimate, curvatures):
        return Result({"verdict": str(estimate)})
"""
