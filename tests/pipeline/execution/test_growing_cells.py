"""Cells with `max_trajectories` on real workers."""

import numpy as np
import pytest
import torch
import xarray
from sweeps import SIM, line_study, run

import gradsweep

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

# With a gain of 0 both estimators are exactly 0, so that cell can never be settled.
STUDY = {"estimators": ["score", "pathwise"], "trajectories": 48, "block": 32}


def test_a_higher_limit_continues_undecided_cells_and_simulates_nothing_twice(
    tmp_path, two_workers
):
    log = tmp_path / "log"
    ripples = "-self.gain * (action[:, 0] > 0) + 0 * action[:, 0]"
    (tmp_path / "sim.py").write_text(SIM.replace("-self.gain * action[:, 0]", ripples))

    def run_to(limit, store):
        log.write_text("")
        keys = STUDY | {"max_trajectories": limit, "sweep": {"env.gain": [0.0, 1.0]}}
        results = run(
            line_study(tmp_path, {"log": str(log)}, backend="eager", **keys),
            tmp_path / store,
            two_workers,
        )
        return results.load(), [log.read_text().split().count(gain) for gain in ("0.0", "1.0")]

    whole, calls = run_to(1000, "whole")
    assert whole.stop_reason.values.tolist() == ["limit", "certain"]
    assert whole.trajectory_count[0] == 960 > whole.trajectory_count[1]
    assert calls[0] == 2 * 960 // 48
    first, first_calls = run_to(150, "grown")
    assert first.trajectory_count[0] == 144
    grown, later_calls = run_to(1000, "grown")
    assert np.add(first_calls, later_calls).tolist() == calls
    xarray.testing.assert_equal(grown, whole)
    with pytest.warns(UserWarning, match="1 cell had finished with a higher max_trajectories"):
        lowered, no_calls = run_to(500, "grown")
    xarray.testing.assert_equal(lowered, whole)
    assert no_calls == [0, 0]


def test_a_growing_cell_runs_its_checks_once(tmp_path, one_worker):
    """A new run builds the cell again, as another worker would."""
    log, found, calls = tmp_path / "log", {}, {}
    for store, limits in (("whole", [16]), ("grown", [8, 16])):
        log.write_text("")
        for limit in limits:
            keys = {"estimators": STUDY["estimators"], "max_trajectories": limit, "check": True}
            study = line_study(tmp_path, {"log": str(log), "gain": 0}, backend="eager", **keys)
            found[store] = run(study, tmp_path / store, one_worker)
        calls[store] = len(log.read_text().split())
    assert found["grown"].trajectory_count == 16
    xarray.testing.assert_equal(found["grown"], found["whole"])
    assert calls["grown"] == calls["whole"]


@pytest.mark.parametrize("limit", [None, 8])
def test_a_store_of_fixed_batches_can_be_given_a_limit(limit, tmp_path, two_workers):
    def run_to(limit, store):
        keys = {"estimators": STUDY["estimators"], "max_trajectories": limit}
        return run(line_study(tmp_path, **keys), tmp_path / store, two_workers).load()

    assert run_to(limit, "grown").trajectory_count == 8
    grown = run_to(64, "grown")
    assert grown.trajectory_count > 8
    xarray.testing.assert_identical(grown, run_to(64, "whole"))
    xarray.testing.assert_equal(run_to(None, "grown"), grown)


def test_a_growing_cell_equals_analyze(tmp_path, two_workers):
    settings = {"horizon": 4, "trajectories": 12, "block": 8, "max_trajectories": 192}
    stored = run({"env": "pushing", "policy": "mlp"} | settings, tmp_path / "store", two_workers)
    env = gradsweep.envs.Pushing()
    torch.manual_seed(0)
    policy = gradsweep.policies.MLP(4, env.action_size)
    direct = gradsweep.analyze(env, policy, **settings)
    assert stored.trajectory_count == direct.trajectory_count > 12
    for name in ("gradient", "mse", "curvature_by_method", "verdict", "stop_reason"):
        np.testing.assert_array_equal(stored[name], direct[name])
