"""Changes of code and of `drop` on a store that has results."""

import json

import numpy as np
import pytest
import xarray
from sweeps import QUICK, SIM, gains, line_study, run, simulated

import gradsweep
from gradsweep.pipeline.cli.status import status
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.store.aggregate import aggregate
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.growth import planned_manifest
from gradsweep.pipeline.store.keeper import Draft
from gradsweep.pipeline.store.layout import initialize_store
from gradsweep.pipeline.store.lock import exclusive
from gradsweep.pipeline.store.records import WriteOptions
from gradsweep.pipeline.workflow.load import load_workflow
from gradsweep.tasks.spec.results import VARIABLES, Result, Variable

DOUBLED = SIM.replace("-self.gain", "-2 * self.gain")


@pytest.fixture
def sweep(tmp_path, one_worker):
    def sweep(values, code=SIM, store="store", on_change="refuse", **keys):
        (tmp_path / "sim.py").write_bytes(code.encode())
        env = {"log": str(tmp_path / "log.txt")}
        study = line_study(tmp_path, env, sweep={"env.gain": values}, **keys)
        return run(study, tmp_path / store, one_worker, on_change=on_change)

    return sweep


def test_comments_blank_lines_and_line_ends_change_nothing(sweep, tmp_path):
    sweep([1], "# The first comment.\n" + SIM)
    simulated(tmp_path / "log.txt")
    edited = SIM.replace("\n\n", "\n\n\n    # Another.\n").replace("\n", "\r\n")
    grown = sweep([1, 2], edited)
    assert simulated(tmp_path / "log.txt") == {2}
    stores = grown, sweep([1, 2], edited, "whole")
    # The note names a line of the code, which has moved.
    xarray.testing.assert_identical(*(x.drop_vars("backend_note") for x in stores))


def test_a_change_of_code_is_accepted_or_recomputed(sweep, tmp_path, capsys):
    first = json.loads(sweep([1]).attrs["hashes"])["sim.py"]
    with pytest.raises(InputError, match=r"its contents changed\n.*--recompute.*--accept-changes"):
        sweep([1, 3], DOUBLED)
    for on_change in ("accept", "refuse"):
        with pytest.warns(UserWarning, match="earlier version of your code or data computed 1 "):
            mixed = sweep([1, 3], DOUBLED, on_change=on_change)
        assert (gains(mixed), mixed.code_version.values.tolist()) == ([1, 6], [1, 2])
    assert json.loads(mixed.code_version.attrs["earlier"])["1"]["hashes"]["sim.py"] == first
    xarray.testing.assert_identical(gradsweep.open_results(tmp_path / "store"), mixed)
    status(str(tmp_path / "store"))
    assert "`code_version` shows which cells" in capsys.readouterr().out
    simulated(tmp_path / "log.txt")
    renewed = sweep([1, 3], DOUBLED, on_change="recompute")
    assert simulated(tmp_path / "log.txt") == {1}
    xarray.testing.assert_identical(renewed, sweep([1, 3], DOUBLED, "whole"))
    assert gains(sweep([1], on_change="recompute"))[0] == 1


@pytest.mark.parametrize("on_change", ["accept", "recompute"])
def test_neither_flag_lets_a_setting_change(sweep, on_change):
    sweep([1])
    with pytest.raises(InputError, match="seed: was 0, is now 1"):
        sweep([1], DOUBLED, on_change=on_change, seed=1)


@pytest.mark.parametrize("keys", [{}, {"train": {"iterations": 2, "optimizer": "adam"}}], ids=str)
def test_dropped_variables_are_not_stored(sweep, tmp_path, keys):
    drop = ["gradient", "direction", "variance"]
    whole, small = sweep([1], store="whole", **keys), sweep([1], drop=drop, **keys)
    for found in (small, xarray.open_zarr(tmp_path / "store")):
        xarray.testing.assert_equal(found, whole.drop_vars(drop, errors="ignore"))
    assert not list(tmp_path.glob("store/cells/**/gradient/c.*"))
    with pytest.raises(InputError, match="drop: no longer lists gradient, which stored cells lack"):
        sweep([1], drop=drop[1:], **keys)
    xarray.testing.assert_equal(sweep([1], on_change="recompute", **keys), whole)


def test_dropping_a_stored_variable_can_be_undone(sweep):
    sweep([1])
    assert "gradient" not in sweep([1], drop="gradient")
    assert gains(sweep([1])) == [1]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gradiant", "did you mean 'gradient'"), ("loss", "is needed"), ("stop_reason", "is needed")],
)
def test_wrong_names_in_drop(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        gradsweep.run(line_study(tmp_path, drop=[name]), tmp_path / "store")


def test_mixed_backends_are_reported(tmp_path, one_worker, capsys):
    """A training counts once, however many iterations it has."""
    keys = QUICK | {"horizon": 4, "train": {"iterations": 2, "optimizer": "adam"}}
    study = keys | {"sweep": {"backend": ["eager"], "seed": [0, 1]}}
    gradsweep.run(study, tmp_path / "store", one_worker)
    assert "different backends" not in capsys.readouterr().err
    study = keys | {"sweep": {"backend": ["recorded"], "seed": [0]}}
    with pytest.warns(UserWarning, match=r"backends: eager \(2 cells\), recorded \(1 cell\)"):
        run(study, tmp_path / "store", one_worker)


def test_variables_with_new_dimensions_text_and_any_labels(tmp_path, monkeypatch):
    monkeypatch.setitem(VARIABLES, "remark", Variable("text", ("item",), str))
    monkeypatch.setitem(VARIABLES, "grid", Variable("numbers", ("item", "estimator")))
    names = ["decay(0.8)", "my/own é, 1"]
    results = [
        Result({"remark": [], "grid": np.zeros((0, 1))}, {"estimator": names[:1], "unused": []}),
        Result({"remark": ["a", "b"], "grid": [[1, 2], [3, 4]]}, {"estimator": names[::-1]}),
    ]
    store = Store(tmp_path / "store")
    with exclusive(store, "run"):
        workflow = load_workflow(line_study(tmp_path, sweep={"seed": [0, 1]}))
        initialize_store(store, manifest := planned_manifest(store, workflow))
        for number, result in enumerate(results):
            Draft(store, (number,)).finish(result, WriteOptions())
        aggregate(store, manifest)
    for found in (gradsweep.open_results(store.url), xarray.open_zarr(store.url)):
        assert found.estimator.values.tolist() == names
        assert found.remark.values.tolist() == [["", ""], ["a", "b"]]
        np.testing.assert_array_equal(found.grid, [np.full((2, 2), np.nan), [[2, 1], [4, 3]]])
