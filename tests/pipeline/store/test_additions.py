"""What a user adds to a store outlives every later run."""

import shutil

import numpy as np
import pytest
import xarray
import zarr
from sweeps import gains, line_study, run, snapshot

import gradsweep

pytestmark = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.UnstableSpecificationWarning"
)

FILES = ["notes.txt", "loss/notes.txt", "cells/record/notes.txt", "cells/run/20260131.txt"]


def add_to(store):
    """Returns the contents of the added files."""
    before = snapshot(store)
    results = xarray.open_zarr(store)
    mine = {"mine": results.loss.load(), "clipped_gradient": ("x", [7.0]), "seed": 5}
    xarray.Dataset(mine).drop_vars(results.loss.coords).to_zarr(store, mode="a")
    xarray.Dataset({"a": ("b", [1, 2])}).to_zarr(store, group="analysis/first", mode="a")
    zarr.create_array(store / "bare", data=np.arange(3))
    zarr.create_array(store / "cells/mine", data=np.arange(3))
    shutil.copytree(store.with_name("trained.zarr"), store / "inner.zarr")
    for name in FILES:
        (store / name).write_text("precious")
    for path in ("", "loss", "cells", "cells/record"):
        zarr.open(store / path, mode="r+").attrs["author"] = "me"
    return {path: content for path, content in snapshot(store).items() if path not in before}


@pytest.mark.parametrize("origin", ["released", "current"])
def test_additions_survive_growth(released, one_worker, origin):
    store = released / "grown.zarr"

    def sweep(values):
        study = line_study(released, sweep={"env.gain": values, "env.fault": [None]})
        return run(study, store, one_worker)

    if origin == "current":
        sweep([2])
    added = add_to(store)
    result = sweep([9, 0])
    assert added.items() <= snapshot(store).items()
    for path in ("", "loss", "cells", "cells/record"):
        assert zarr.open(store / path, mode="r").attrs["author"] == "me"
    plain, ours = xarray.open_zarr(store), gradsweep.open_results(store)
    assert set(ours.variables) == set(result.variables)
    for found in (result, plain, ours):
        assert gains(found.isel(env_fault=0)) == [2, 4, 0, 9]
    assert plain.mine.dims == ("mine_env_gain", "env_fault")
    np.testing.assert_array_equal(plain.mine, plain.loss[:3])
    assert (plain.seed, plain.bare.values.tolist()) == (5, [0, 1, 2])
    assert xarray.open_zarr(store, group="analysis/first").a.values.tolist() == [1, 2]
    assert zarr.open_group(store)["analysis/first/a"][:].tolist() == [1, 2]
    assert gradsweep.open_results(store / "inner.zarr").status == "done"


def test_a_users_variable_keeps_a_results_name(tmp_path, one_worker):
    store = tmp_path / "store"
    run(line_study(tmp_path, sweep={"clip": [None]}), store, one_worker)
    shutil.rmtree(store / "loss")
    for name in ("loss", "clipped_gradient"):
        zarr.create_array(store / name, data=np.array([7.0]), dimension_names=["x"])
    with pytest.warns(
        UserWarning, match="your own (loss, clipped_gradient|clipped_gradient, loss)"
    ):
        result = run(line_study(tmp_path, sweep={"clip": [None, 0.5]}), store, one_worker)
    plain = xarray.open_zarr(store)
    assert (plain.loss.values.tolist(), plain.clipped_gradient.values.tolist()) == ([7], [7])
    xarray.testing.assert_identical(gradsweep.open_results(store), result)
    assert result.clipped_gradient[1].values == 0.5


def test_additions_survive_when_a_store_of_failures_starts_again(tmp_path, one_worker):
    store = tmp_path / "store"
    with pytest.warns(UserWarning, match="1 of 1 cells failed"):
        run(line_study(tmp_path, {"fault": "raise"}, sweep={"seed": [0]}), store, one_worker)
    (store / "cells/record/notes.txt").write_text("precious")
    zarr.create_array(store / "horizon", data=np.array([7]), dimension_names=["horizon"])
    assert gains(run(line_study(tmp_path), store, one_worker)) == 1
    plain = xarray.open_zarr(store, consolidated=False)
    assert (plain.horizon.values.tolist(), "seed" in plain) == ([7], False)
    assert (store / "cells/record/notes.txt").read_text() == "precious"
