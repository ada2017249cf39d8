import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path):
    """The stores of `test_format.py`, as if they had been made with the torch that is installed."""
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(tmp_path)
    for path in [*tmp_path.glob("*.zarr/zarr.json"), *tmp_path.glob("*.zarr/cells/zarr.json")]:
        path.write_text(path.read_text().replace("2.13.0+cpu", version("torch")))
    return tmp_path
