import json
import shutil

import pytest
import xarray
from sweeps import SIM, gains, line_study, run, simulated, snapshot

import gradsweep
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.store import growth
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.manifest import read_manifest
from gradsweep.pipeline.workflow import size


def test_only_new_cells_are_computed(tmp_path, one_worker):
    log, store = tmp_path / "log.txt", tmp_path / "store"

    def sweep(axes, **keys):
        return run(line_study(tmp_path, {"log": str(log)}, sweep=axes, **keys), store, one_worker)

    first = sweep({"env.gain": [1, 4], "seed": [0]})
    assert simulated(log) == {1, 4}
    # An explicit default, another title and another order of the axes change no number.
    grown = sweep({"seed": [0], "env.gain": [0.5, 1.0, 2, 4]}, sigma=0.3, name="new title")
    assert simulated(log) == {0.5, 2}
    assert grown.env_gain.values.tolist() == [0.5, 1, 2, 4]
    assert gains(grown) == gains(xarray.open_zarr(store)) == [[0.5], [1], [2], [4]]
    assert grown.attrs["name"] == "new title"
    assert gains(first) == [[1], [4]], "a lazy array from before must not be misread"

    part = sweep({"env.gain": [2], "seed": [0, 1]})
    assert simulated(log) == {2}
    assert part.env_gain.values.tolist() == [2, 0.5, 1, 4]
    assert part.status.values.tolist() == [["done", "done"]] + [["done", "pending"]] * 3
    assert json.loads(part.attrs["workflow"])["sweep"]["env.gain"] == [2, 0.5, 1, 4]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, one_worker):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "table.txt").write_text("1")
    run(
        line_study(folder, {"gate": "table.txt"}, sweep={"seed": [0]}), folder / "store", one_worker
    )
    return folder


@pytest.mark.parametrize(
    ("keys", "files", "message"),
    [
        ({"horizon": 2}, {}, "horizon: was 1, is now 2"),
        ({"env": {"gate": "table.txt", "gain": 2}}, {}, "env.gain: was not set, is now 2"),
        ({"sweep": {}}, {}, "seed: was an axis, is now 0"),
        ({"train": {}}, {}, "train.iterations: was not set"),
        ({}, {"sim.py": SIM + "EDITED = 1"}, "sim.py: its contents changed"),
        ({}, {"table.txt": "2"}, "table.txt: its contents changed"),
    ],
)
def test_other_changes_are_refused(finished, tmp_path, one_worker, keys, files, message):
    folder = shutil.copytree(finished, tmp_path / "moved")
    for name, text in files.items():
        (folder / name).write_text(text)
    before = snapshot(folder / "store")
    study = line_study(folder, **{"env": {"gate": "table.txt"}, "sweep": {"seed": [0]}} | keys)
    with pytest.raises(InputError, match=message):
        run(study, folder / "store", one_worker)
    assert snapshot(folder / "store") == before


def test_another_torch_is_refused(finished, one_worker, monkeypatch):
    other = growth.versions() | {"torch": "9.0.0"}
    monkeypatch.setattr(growth, "versions", lambda: other)
    with pytest.raises(InputError, match=r"torch version: was .*, is now 9\.0\.0"):
        run(finished / "study.yaml", finished / "store", one_worker)


def test_a_moved_store_resumes_and_keeps_its_choice_to_compile(
    finished, tmp_path, one_worker, monkeypatch
):
    folder = shutil.copytree(finished, tmp_path / "moved")
    monkeypatch.setattr(size, "STEPS_THAT_REPAY_COMPILING", 1)
    result = run(
        folder / "study.yaml", folder / "store", one_worker, overrides=["sweep.seed=[0,1]"]
    )
    assert gains(result) == [1, 1]
    assert read_manifest(Store(folder / "store")).compile is False


def test_mended_code_may_take_over_a_store_of_failures(tmp_path, one_worker):
    study = line_study(tmp_path, {"fault": "raise"}, sweep={"seed": [0, 1]})
    with pytest.warns(UserWarning, match="2 of 2 cells failed"):
        run(study, tmp_path / "store", one_worker)
    assert gains(run(line_study(tmp_path, {"gain": 3}), tmp_path / "store", one_worker)) == 3


@pytest.mark.parametrize("kind", ["folder", "file", "zarr", "newer"])
def test_what_is_not_our_store_is_left_alone(finished, tmp_path, one_worker, kind):
    path, message = tmp_path / "place" / "store", "is not a gradsweep store"
    path.parent.mkdir()
    if kind == "folder":
        path.mkdir()
        (path / "thesis.tex").write_text("precious")
    elif kind == "file":
        path.write_text("precious")
        message = "is a file"
    elif kind == "zarr":
        xarray.Dataset({"loss": 1.0}).to_zarr(path, consolidated=False)
    else:
        shutil.copytree(finished / "store", path)
        (path / "cells/zarr.json").write_text('{"attributes": {"format_version": 3}}')
        message = "has format 3, and this version reads 2"
    before = snapshot(path.parent)
    with pytest.raises(InputError, match=message):
        run(line_study(tmp_path), path, one_worker)
    with pytest.raises(InputError, match=message):
        gradsweep.open_results(path)
    assert snapshot(path.parent) == before
