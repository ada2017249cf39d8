"""Stores that commit 3308755 wrote. Every later one must read them: never regenerate the file.

All use `sweeps.SIM`, whose loss is gain * (w + noise).

    paged.zarr    66 steps of SGD at the rate 0.5, with the gains [1, 2]
    growing.zarr  the gains [0, 1], both stopped by `max_trajectories: 16`
    stopped.zarr  the gains [1, 2] were done; then a run with a limit and one gain was interrupted
    log.zarr      70 updates, in which the loss and the gradient are the update's number
"""

import json
from importlib.metadata import version

import numpy as np
import pytest
import xarray
from sweeps import gains, line_study, run, snapshot

import gradsweep
from gradsweep.tasks.spec.results import METHOD_VERSION

pytestmark = pytest.mark.filterwarnings("ignore:An earlier gradsweep")


def study(folder, values, **keys):
    return line_study(folder, backend="eager", sweep={"env.gain": values}, **keys)


def training(folder, iterations):
    train = {"iterations": iterations, "optimizer": {"name": "sgd", "lr": 0.5}}
    return study(folder, [1, 2], sigma=1e-4, train=train)


def growing(folder, limit):
    return study(folder, [0, 1], estimators=["score", "pathwise"], max_trajectories=limit)


def assert_holds(found, before):
    xarray.testing.assert_equal(found[list(before)].reindex_like(before), before)


@pytest.mark.parametrize("name", ["paged", "growing", "log"])
def test_the_root_and_the_cells_open_whole(paged, name):
    store = paged / f"{name}.zarr"
    plain = xarray.open_zarr(store).load()
    assert (plain.status == "done").all()
    from_root = gradsweep.open_results(store).load()
    (store / "zarr.json").unlink()
    for found in (from_root, gradsweep.open_results(store)):
        assert_holds(found, plain)
        assert (found.get("method_version", np.array(METHOD_VERSION)) == 2).all()


@pytest.mark.parametrize(
    ("name", "make", "limit"), [("paged", training, 66), ("growing", growing, 16)]
)
def test_a_store_resumes_with_all_cells_done_and_records_the_upgrade(
    paged, one_worker, name, make, limit
):
    store = paged / f"{name}.zarr"
    before = xarray.open_zarr(store).load()
    chunks = {path: text for path, text in snapshot(store / "cells").items() if path.name[0] == "c"}
    found = run(make(paged, limit), store, one_worker)
    assert_holds(found, before)
    assert chunks.items() <= snapshot(store).items()
    versions = json.loads(found.attrs["versions"])
    assert (versions["gradsweep_first"], versions["gradsweep"]) == ("0.1.0", version("gradsweep"))
    assert found.attrs["format_version"] == 2


def test_a_training_goes_on(paged, one_worker):
    store = paged / "paged.zarr"
    before = xarray.open_zarr(store).load()
    found = run(training(paged, 68), store, one_worker)
    assert_holds(found, before)
    np.testing.assert_allclose(found.loss, np.outer([-0.5, -2], np.arange(68)), atol=1e-2)
    assert gradsweep.trained_policy(store, env_gain=2)["w"].item() == -68


def test_a_growing_batch_goes_on_without_its_pickled_stats(paged, one_worker):
    found = run(growing(paged, 32), paged / "growing.zarr", one_worker)
    assert found.trajectory_count[0] == 32
    xarray.testing.assert_equal(found, run(growing(paged, 32), paged / "whole", one_worker))


def test_results_that_a_higher_limit_had_marked_unfinished_stay(paged, one_worker):
    store = paged / "stopped.zarr"
    before = gradsweep.open_results(store).load()
    assert (before.status.values.tolist(), gains(before)) == (["pending"] * 2, [1, 2])
    found = run(study(paged, [1]), store, one_worker)
    assert found.status.values.tolist() == ["done"] * 2
    assert_holds(found, before[["loss", "gradient"]])


def test_a_log_goes_on(paged):
    store = paged / "log.zarr"
    update = {
        "loss": 70.0,
        "gradient": (("estimator", "parameter"), [[70.0]]),
        "device_name": "cpu",
    }
    with gradsweep.Log(store, drop=[]) as log:
        log.append(xarray.Dataset(update, {"estimator": ["pathwise"]}))
    for found in (gradsweep.open_results(store), xarray.open_zarr(store)):
        assert found.loss.values.tolist() == gains(found) == list(range(71))
        assert found.device_name.values.tolist() == [""] * 70 + ["cpu"]
        assert json.loads(found.attrs["versions"])["gradsweep_first"] == "0.1.0"
