"""Stores from another version of gradsweep, and stores whose manifest is damaged."""

import json
import shutil

import numpy as np
import pytest
import xarray
from sweeps import gains, line_study, run, snapshot

import gradsweep
from gradsweep.pipeline.errors import InputError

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


def test_results_can_be_saved_as_netcdf(released, one_worker):
    result = grow(released, one_worker, [2])
    for found in (result, gradsweep.open_results(released / "grown.zarr").isel(env_fault=0)):
        found.to_netcdf(released / "saved.nc", engine="scipy")
        saved = xarray.load_dataset(released / "saved.nc", engine="scipy")
        xarray.testing.assert_equal(saved, found)
        assert saved.attrs["sweep_dimensions"] == "env_gain env_fault"
        assert np.unique(found.attrs["sweep_dimensions"]).tolist() == ["env_fault", "env_gain"]
