"""A fixed setting becomes an axis, and the cells that are done stay."""

import shutil
from itertools import count

import numpy as np
import pytest
import torch
import xarray
from sweeps import SIM, gains, line_study, run, simulated, snapshot

import gradsweep
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.growth import planned_manifest
from gradsweep.pipeline.store.layout import initialize_store
from gradsweep.pipeline.store.lock import exclusive
from gradsweep.pipeline.workflow.load import load_workflow


@pytest.mark.parametrize(
    ("fixed", "axis", "new_cells"),
    [
        ({"horizon": 2}, {"horizon": [1, 2, 3]}, 2),
        ({}, {"env.gain": [3, 1]}, 1),  # 1 is the factory's default.
        ({}, {"policy": ["linear", "sim.py:Constant"]}, 1),
        ({}, {"estimators": [["score", "pathwise"], ["pathwise"]]}, 1),
        ({}, {"checkpoint": ["a.pt", None]}, 1),
        ({"checkpoint": "b.pt"}, {"checkpoint": ["a.pt", "b.pt"]}, 1),
    ],
    ids=str,
)
def test_a_grown_store_equals_a_whole_run(tmp_path, one_worker, fixed, axis, new_cells):
    store = tmp_path / "store"
    for weight, name in enumerate(["a.pt", "b.pt"]):
        torch.save({"w": torch.tensor([weight + 1.0])}, tmp_path / name)
    run(line_study(tmp_path, **fixed, sweep={"seed": [5]}), store, one_worker)
    (done,) = [path.stat().st_ino for path in store.glob("cells/record/c.*")]
    study = line_study(tmp_path, **fixed, sweep=axis | {"seed": [5]})
    grown = run(study, store, one_worker)
    files = [path.stat().st_ino for path in store.glob("cells/record/c.*")]
    assert (files.count(done), len(files)) == (1, 1 + new_cells)
    assert (grown.status == "done").all()
    whole = run(study, tmp_path / "whole", one_worker)
    xarray.testing.assert_identical(grown, whole)
    xarray.testing.assert_identical(xarray.open_zarr(store), whole)


def test_the_old_value_stays_though_the_axis_does_not_list_it(tmp_path, one_worker):
    log, store = tmp_path / "log.txt", tmp_path / "store"
    run(line_study(tmp_path, {"log": str(log), "gain": 2}), store, one_worker)
    assert simulated(log) == {2}
    study = line_study(tmp_path, {"log": str(log)}, sweep={"env.gain": [5], "seed": [0]})
    result = run(study, store, one_worker)
    assert (gains(result), simulated(log)) == ([[5], [2]], {5})


def test_an_unknown_old_value_is_not_guessed(tmp_path, one_worker):
    (tmp_path / "sim.py").write_text(SIM + "def make(**keys):\n    return Line(**keys)")
    env, store = {"name": "sim.py:make"}, tmp_path / "store"
    run(line_study(tmp_path, env), store, one_worker)
    before = snapshot(store)
    with pytest.raises(InputError, match=r"env\.gain: .* its value in the stored cells is not"):
        run(line_study(tmp_path, env, sweep={"env.gain": [1, 2]}), store, one_worker)
    assert snapshot(store) == before


@pytest.mark.filterwarnings("ignore:An earlier version of your code")
def test_a_factorys_default_is_not_given_to_cells_of_earlier_code(tmp_path, one_worker):
    store, axis = tmp_path / "store", {"env.gain": [2, 3]}
    run(line_study(tmp_path), store, one_worker)
    (tmp_path / "sim.py").write_text(SIM.replace("gain=1.0", "gain=2.0"))
    run(line_study(tmp_path), store, one_worker, on_change="accept")
    with pytest.raises(InputError, match="its value in the stored cells is not known"):
        run(line_study(tmp_path, sweep=axis), store, one_worker)
    run(line_study(tmp_path), store, one_worker, on_change="recompute")
    assert gains(run(line_study(tmp_path, sweep=axis), store, one_worker)) == [2, 3]


def test_a_kill_at_any_write_while_a_released_store_gains_an_axis(released, monkeypatch):
    sweep = {"env.gain": [2, 4, 0], "sigma": [0.1, 0.3], "env.fault": [None, "raise"]}
    workflow = load_workflow(line_study(released, sweep=sweep))
    expected = gradsweep.open_results(released / "grown.zarr")[["loss", "gradient"]].load()

    def grow(path, writes=np.inf):
        store, made = Store(path), count()

        def killed_in_time():
            if next(made) >= writes:
                raise KeyboardInterrupt

        with exclusive(store, "run"), monkeypatch.context() as patch:
            patch.setattr(store, "_require_lease", killed_in_time)
            initialize_store(store, planned_manifest(store, workflow))
        return next(made)

    def check(path):
        found = gradsweep.open_results(path)[["loss", "gradient"]]
        found = found.sel(sigma=0.3, drop=True) if "sigma" in found.dims else found
        xarray.testing.assert_equal(found, expected)

    total = grow(shutil.copytree(released / "grown.zarr", released / "calm"))
    declarations = len(list(released.glob("calm/cells/*/zarr.json")))
    for writes in range(0, total - declarations + 1, 3):
        path = shutil.copytree(released / "grown.zarr", released / str(writes))
        with pytest.raises(KeyboardInterrupt):
            grow(path, writes)
        check(path)
        grow(path)
        check(path)
        assert Store(path).positions("record") == Store(released / "calm").positions("record")
