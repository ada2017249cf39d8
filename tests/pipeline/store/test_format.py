"""Stores that the first release wrote. Every later one must read them: never regenerate the file.

Both sweep `sweeps.SIM`, whose loss is gain * (w + noise). `grown.zarr` was run with the gains
[4, 0] and the faults [null, raise], and then with the gains [2, 4] and no fault. `trained.zarr`
took three steps of SGD at the rate 0.5.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from sweeps import gains

import gradsweep


@pytest.fixture
def stores(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def from_its_cells(store):
    (store / "zarr.json").unlink()
    return gradsweep.open_results(store)


readers = pytest.mark.parametrize(
    "read", [gradsweep.open_results, xarray.open_zarr, from_its_cells]
)


@readers
def test_a_grown_store(stores, read):
    result = read(stores / "grown.zarr")
    assert result.attrs["format_version"] == 1
    assert result.attrs["sweep_dimensions"] == ["env_gain", "env_fault"]
    assert result.env_gain.values.tolist() == [2, 4, 0]
    assert result.env_fault.values.tolist() == ["null", "raise"]
    assert result.status.values.tolist() == [["done", "pending"], *[["done", "failed"]] * 2]
    assert result.error.values[1, 1].startswith("ValueError: the robot fell over\n")
    np.testing.assert_array_equal(gains(result), [[2, np.nan], [4, np.nan], [0, np.nan]])
    np.testing.assert_array_equal(result.variance.sel(estimator="pathwise")[:, 0], 0)


@readers
def test_a_trained_store(stores, read):
    np.testing.assert_allclose(read(stores / "trained.zarr").loss, [0, -0.5, -1], atol=1e-3)
    assert gradsweep.trained_policy(stores / "trained.zarr")["w"].item() == -1.5


def test_the_cells_are_plain_zarr_arrays(stores):
    records = zarr.open_array(stores / "grown.zarr" / "cells" / "record", mode="r")[:]
    assert records[2, 1] == b""
    assert json.loads(records[2, 0])["values"]["gradient_norm"] == [2]
    assert json.loads(records[0, 1])["status"] == "failed"
