"""A loop's log, as the readers of stores see it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from shac import Actor, Swings, fill, make_critic
from sweeps import gains, snapshot, stopped

import gradsweep
from gradsweep.pipeline.errors import InputError


@pytest.fixture(scope="module")
def results():
    torch.manual_seed(0)
    window, env, critic = gradsweep.Window(Actor(), every=2), Swings(40, np.inf), make_critic()
    return [fill(window, env, critic, 3).backward() for _ in range(4)]


def test_a_log_is_read_while_it_grows_and_is_continued(results, tmp_path):
    path = tmp_path / "loop.zarr"
    with gradsweep.Log(path) as log:
        for result in results[:3]:
            log.append(result)
        assert gradsweep.open_results(path).sizes["iteration"] == 3
        with pytest.raises(InputError, match="another run is writing"):
            gradsweep.Log(path)
    with gradsweep.Log(path) as log:
        log.append(results[3])
        with pytest.raises(ValueError, match="one whole result"):
            log.append(results[0].sel(estimator="score"))
    with pytest.raises(ValueError, match="closed"):
        log.append(results[0])

    for stored in gradsweep.open_results(path), xarray.open_zarr(path):
        np.testing.assert_array_equal(stored.loss, [result.loss for result in results])
        np.testing.assert_array_equal(stored.variance[2], results[2].variance)
        assert stored.variance[1].isnull().all()
        assert "gradient" not in stored


def test_a_log_and_a_sweep_never_share_a_store(results, tmp_path):
    with gradsweep.Log(tmp_path / "loop.zarr") as log:
        log.append(results[0])
    with pytest.raises(InputError, match="your own loop"):
        gradsweep.run({"env": "lqr", "policy": "linear", "train": {}}, tmp_path / "loop.zarr")
    assert gradsweep.open_results(tmp_path / "loop.zarr").loss.item() == results[0].loss


def test_scalars_are_flat_and_finite(results):
    scalars = results[0].gradsweep.scalars("actor/")
    assert scalars["actor/variance/score"] == results[0].variance.sel(estimator="score")
    assert scalars["actor/recommended/score"] == (results[0].recommended == "score")
    assert all(type(x) is float and np.isfinite(x) for x in scalars.values())
    assert results[1].gradsweep.scalars()["loss"] == results[1].loss


def write(path, numbers, **options):
    with gradsweep.Log(path, **options) as log:
        for number in numbers:
            values = {"loss": number, "gradient": (("estimator", "parameter"), [[number]])}
            log.append(xarray.Dataset(values, {"estimator": ["pathwise"]}))


@pytest.fixture(scope="module")
def seventy(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("seventy") / "log", range(70), drop=[])
    return path


@pytest.fixture
def path(seventy, tmp_path):
    return shutil.copytree(seventy, tmp_path / "log")


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize("name", ["record/c", "zarr.json"])
def test_a_log_recovers_its_record_and_its_manifest(path, name, harm):
    harm(path / "cells" / name)
    write(path, [70], drop=[])
    for found in gradsweep.open_results(path), xarray.open_zarr(path):
        assert found.loss.values.tolist() == gains(found) == list(range(71))


@pytest.mark.parametrize("name", ["c.0", "c.1", "gradient/c.0", "gradient/c.1"])
def test_a_log_with_a_damaged_page_is_left_as_it_is(path, name):
    (path / "cells/history" / name).write_bytes(b"")
    before = snapshot(path)
    with pytest.raises(InputError, match=f"history/{name} is damaged.*go on in a new log"):
        gradsweep.Log(path)
    assert snapshot(path) == before
    assert gradsweep.open_results(path).loss.values.tolist() == list(range(70))


@pytest.mark.parametrize("more", [[], [70]])
def test_a_log_keeps_the_gradients_that_it_later_drops(path, more):
    write(path, more)
    assert "gradient" not in gradsweep.open_results(path)
    write(path, [], drop=[])
    found = gains(gradsweep.open_results(path))
    np.testing.assert_array_equal(found, [*range(70), *[np.nan] * len(more)])


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_while_an_update_adds_an_estimator(path, writes):
    values = {"loss": 70, "gradient": (("estimator", "parameter"), [[-1, -1], [70, -1]])}
    with stopped("kill", writes + 1) as killed, gradsweep.Log(path, drop=[]) as log:
        log.append(xarray.Dataset(values, {"estimator": ["score", "pathwise"]}))
    assert killed
    write(path, [70], drop=[])
    assert gains(gradsweep.open_results(path)) == list(range(71))
