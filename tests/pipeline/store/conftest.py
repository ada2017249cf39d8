import shutil
from importlib.metadata import version
from pathlib import Path

import pytest


def unpacked(archive, folder, **options):
    """As if its stores had been made with the torch that is installed."""
    shutil.unpack_archive(Path(__file__).with_name(archive), folder, **options)
    for path in [*folder.glob("*.zarr/zarr.json"), *folder.glob("*.zarr/cells/zarr.json")]:
        path.write_text(path.read_text().replace("2.13.0+cpu", version("torch")))
    return folder


@pytest.fixture
def released(tmp_path):
    """The stores of `test_format.py`."""
    return unpacked("format_1.zip", tmp_path)


@pytest.fixture
def paged(tmp_path):
    """The stores of `test_paged_format.py`."""
    return unpacked("format_1_paged.tar.xz", tmp_path, filter="data")
