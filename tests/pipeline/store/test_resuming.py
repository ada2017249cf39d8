"""Stores from another version of gradsweep, and stores whose manifest is damaged."""

import json
import shutil

import numpy as np
import pytest
import xarray
from rich.console import Console
from sweeps import SIM, gains, line_study, run, snapshot

import gradsweep
from gradsweep.pipeline.analysis.summary import print_summary
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.growth import planned_manifest, with_stored_defaults
from gradsweep.pipeline.workflow.load import load_workflow
from gradsweep.tasks.spec.results import METHOD_VERSION
from gradsweep.tasks.spec.train_settings import TrainSettings

TRAIN = {"iterations": 3, "optimizer": {"name": "sgd", "lr": 0.5}}
HARMS = {
    "none": lambda path: None,
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "deleted": lambda path: path.unlink(),
}


def grow(folder, client, values, **keys):
    study = line_study(folder, sweep={"env.gain": values, "env.fault": [None]}, **keys)
    return run(study, folder / "grown.zarr", client).isel(env_fault=0)


def edit_manifest(store, change):
    node = json.loads((store / "cells/zarr.json").read_text())
    manifest = json.loads(node["attributes"]["manifest"])
    change(manifest)
    node["attributes"]["manifest"] = json.dumps(manifest)
    (store / "cells/zarr.json").write_text(json.dumps(node))


@pytest.mark.parametrize("harm", HARMS)
def test_a_released_store_opens_resumes_and_grows(released, one_worker, harm):
    store = released / "grown.zarr"
    expected, records = gradsweep.open_results(store).load(), snapshot(store / "cells/gradient")
    HARMS[harm](store / "cells/zarr.json")
    xarray.testing.assert_identical(gradsweep.open_results(store), expected)
    assert gains(grow(released, one_worker, [7, 4])) == [7, 4, 2, 0]
    del records[store / "cells/gradient/zarr.json"]
    assert records.items() <= snapshot(store).items()
    HARMS[harm](store / "cells/zarr.json")
    assert gains(gradsweep.open_results(store).isel(env_fault=0)) == [7, 4, 2, 0]


def test_cells_that_the_copy_does_not_know_are_not_misread(released, one_worker):
    """The release was killed after it had added a value, so the root's copy lacks that value."""
    cells = released / "grown.zarr/cells"
    for array in ("record", "gradient"):
        shutil.copy(cells / array / "c.0.0", cells / array / "c.3.0")
    (cells / "zarr.json").write_bytes(b"")
    assert gains(grow(released, one_worker, [7])) == [7, 2, 4, 0]


def test_a_released_store_that_was_killed_in_its_first_run(released, one_worker):
    store = released / "trained.zarr"
    for path in store.iterdir():
        if path.is_dir() and path.name != "cells":
            shutil.rmtree(path)
    root = json.loads((store / "zarr.json").read_text())
    root["consolidated_metadata"]["metadata"] = {}
    (store / "zarr.json").write_text(json.dumps(root))
    (store / "cells/zarr.json").write_bytes(b"")
    result = run(line_study(released, sigma=1e-4, train=TRAIN), store, one_worker)
    np.testing.assert_allclose(result.loss, [0, -0.5, -1], atol=1e-3)
    for name in ("zarr.json", "cells/zarr.json"):
        (store / name).write_bytes(b"")
    with pytest.raises(InputError, match="has lost its manifest"):
        gradsweep.open_results(store)


def test_settings_that_an_earlier_version_lacked_had_their_defaults(released, one_worker):
    def earlier(manifest):
        manifest["versions"]["gradsweep"] = "0.0.1"
        for key in ("warmup", "device", "train.curvature_every", "train.transform"):
            del manifest["fixed"][key]

    store = released / "trained.zarr"
    edit_manifest(store, earlier)
    changed = line_study(released, sigma=1e-4, warmup=1, train=TRAIN | {"curvature_every": 2})
    with pytest.raises(InputError, match=r"warmup: was 0, is now 1\n.*every: was 20, is now 2"):
        run(changed, store, one_worker)
    (store / "cells/record/c").unlink()
    result = run(line_study(released, sigma=1e-4, train=TRAIN), store, one_worker)
    assert result.status == "done"
    assert json.loads(result.attrs["versions"])["gradsweep_first"] == "0.0.1"


def test_a_released_store_notices_a_module_that_is_gone(released, one_worker):
    edit_manifest(released / "grown.zarr", lambda found: found["hashes"].update({"aid.py": "0"}))
    study = line_study(released, sweep={"env.gain": [2], "env.fault": [None, "raise"]})
    with pytest.raises(InputError, match=r"aid\.py: was there in an earlier run"):
        run(study, released / "grown.zarr", one_worker)


def test_a_released_store_shows_which_cells_the_earlier_methods_computed(released, one_worker):
    store = released / "grown.zarr"
    np.testing.assert_array_equal(gradsweep.open_results(store).method_version, [[1, np.nan]] * 3)
    with pytest.warns(UserWarning, match="An earlier gradsweep computed 3 cells"):
        result = grow(released, one_worker, [7, 4])
    assert result.method_version.values.tolist() == [METHOD_VERSION, 1, 1, 1]
    for name in ("best_step", "best_gain", "secant_curvature", "true_cosine"):
        assert result[name][1:].isnull().all()
    assert [bool(name) for name in result.backend.values] == [True, False, False, False]
    print_summary(result, console := Console(record=True, width=200))
    assert "An earlier gradsweep computed 3 cells" in console.export_text()
    study = line_study(released, sweep={"env.gain": [7, 4, 2, 0], "env.fault": [None]})
    renewed = run(study, store, one_worker, on_change="recompute").isel(env_fault=[0])
    xarray.testing.assert_equal(renewed, run(study, released / "whole", one_worker))


def test_comments_count_only_until_a_first_layout_store_is_resumed(released, one_worker):
    study, store = line_study(released, sigma=1e-4, train=TRAIN), released / "trained.zarr"
    (released / "sim.py").write_text("# A line.\n" + SIM)
    with pytest.raises(InputError, match=r"its contents changed\n.*--accept-changes"):
        planned_manifest(Store(store), load_workflow(study))
    (released / "sim.py").write_text(SIM)
    with pytest.warns(UserWarning, match="An earlier gradsweep"):
        run(study, store, one_worker)
    (released / "sim.py").write_text("# A line.\n" + SIM)
    assert planned_manifest(Store(store), load_workflow(study)).code_version == 1


def test_a_released_training_goes_on(released, one_worker):
    store = released / "trained.zarr"
    before = gradsweep.open_results(store).load()
    study = line_study(released, sigma=1e-4, train=TRAIN | {"iterations": 5}, sweep={"seed": [0]})
    with pytest.warns(UserWarning, match="An earlier gradsweep computed 1 cell,"):
        result = run(study, store, one_worker).isel(seed=0, drop=True)
    np.testing.assert_allclose(result.loss, [0, -0.5, -1, -1.5, -2], atol=1e-3)
    assert result.method_version.values.tolist() == [1] * 3 + [METHOD_VERSION] * 2
    xarray.testing.assert_equal(result[list(before)].reindex_like(before), before)
    for given in {"seed": 0}, {}:  # An axis with one value need not be named.
        assert gradsweep.trained_policy(store, **given)["w"].item() == -2.5


def test_a_released_store_keeps_the_defaults_that_it_began_with(released, monkeypatch):
    def on_the_default_optimizer(manifest):
        del manifest["fixed"]["train.optimizer.lr"]
        manifest["fixed"]["train.optimizer.name"] = "curvature_sgd"

    store = Store(released / "trained.zarr")
    edit_manifest(released / "trained.zarr", on_the_default_optimizer)
    monkeypatch.setitem(TrainSettings.model_fields["optimizer"].default, "name", "adam")
    workflow = load_workflow(line_study(released, sigma=1e-4, train={"iterations": 3}))
    assert workflow.cell(0).train.optimizer == {"name": "adam"}
    resumed = with_stored_defaults(workflow, planned_manifest(store, workflow))
    assert resumed.cell(0).train.optimizer == {"name": "curvature_sgd"}


def test_results_can_be_saved_as_netcdf(released, one_worker):
    result = grow(released, one_worker, [2])
    for found in (result, gradsweep.open_results(released / "grown.zarr").isel(env_fault=0)):
        found.to_netcdf(released / "saved.nc", engine="scipy")
        saved = xarray.load_dataset(released / "saved.nc", engine="scipy")
        xarray.testing.assert_equal(saved, found)
        assert saved.attrs["sweep_dimensions"] == "env_gain env_fault"
        assert np.unique(found.attrs["sweep_dimensions"]).tolist() == ["env_fault", "env_gain"]
