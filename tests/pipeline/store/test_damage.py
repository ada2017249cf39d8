"""A full disk, a damaged chunk and a killed aggregation."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
from sweeps import gains, line_study, run, simulated

import gradsweep
from gradsweep.pipeline.errors import RunError

HARMS = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": lambda path: path.write_bytes(flipped(path.read_bytes())),
    "deleted": Path.unlink,
}


def flipped(content):
    return content[:-12] + bytes([content[-12] ^ 1]) + content[-11:]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, one_worker):
    folder = tmp_path_factory.mktemp("finished")
    log = folder / "log.txt"
    study = line_study(folder, {"log": str(log)}, sweep={"env.gain": [*range(1, 10)]})
    expected = run(study, folder / "store", one_worker).load()
    simulated(log)
    return study, log, expected


@pytest.fixture
def store(finished, tmp_path):
    return shutil.copytree(finished[0].parent / "store", tmp_path / "store")


def test_damaged_cells_alone_are_computed_again(finished, store, one_worker):
    study, log, expected = finished
    for index, harm in enumerate(HARMS.values()):
        harm(store / f"cells/record/c.{index}")
        harm(store / f"cells/gradient/c.{index + 4}")
    for index in range(8):
        with pytest.raises(RunError, match="run the workflow again"):
            gradsweep.open_results(store).gradient[index].load()
    assert gains(gradsweep.open_results(store).isel(env_gain=8)) == 9
    xarray.testing.assert_identical(run(study, store, one_worker), expected)
    assert simulated(log) == set(range(1, 9))


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_root_is_not_believed(finished, store, harm):
    HARMS[harm](store / "loss/c/0")
    xarray.testing.assert_identical(gradsweep.open_results(store), finished[2])


def test_a_damaged_record_reads_as_pending(store):
    (store / "zarr.json").unlink()
    HARMS["flipped"](store / "cells/record/c.1")
    result = gradsweep.open_results(store)
    assert result.status.values.tolist() == ["done", "pending"] + ["done"] * 7
    assert np.isnan(result.loss[1])


def test_an_aggregation_that_stops_halfway(finished, store, one_worker, monkeypatch):
    study, log, expected = finished
    to_zarr = xarray.Dataset.to_zarr

    def stop_halfway(dataset, **options):
        to_zarr(dataset[["loss"]], **options | {"encoding": {}})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(xarray.Dataset, "to_zarr", stop_halfway)
        with pytest.raises(KeyboardInterrupt):
            run(study, store, one_worker)
    assert "status" not in xarray.open_zarr(store, consolidated=False)
    xarray.testing.assert_identical(gradsweep.open_results(store), expected)
    run(study, store, one_worker)
    xarray.testing.assert_identical(xarray.open_zarr(store).loss, expected.loss)
    assert simulated(log) == set()


def test_a_full_disk_stops_the_run_and_fails_no_cell(tmp_path, one_worker, monkeypatch):
    study, store = line_study(tmp_path, sweep={"env.gain": [1, 2, 3, 4]}), tmp_path / "store"
    write_bytes = Path.write_bytes

    def fills_up(path, content):
        if store in path.parents and len(list(store.glob("cells/record/c.*"))) == 2:
            write_bytes(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fills_up)
        with pytest.raises(RunError, match=r"cannot write to .*: No space left on device"):
            run(study, store, one_worker)
    assert sorted(gradsweep.open_results(store).status.values) == ["done"] * 2 + ["pending"] * 2
    assert gains(run(study, store, one_worker)) == [1, 2, 3, 4]
