"""The last stage: build the root variables, which plain xarray reads, from `cells/`."""

import json
import math
import warnings
from typing import Any

import dask
import xarray
import zarr
from zarr.codecs import ZstdCodec

from ...tasks.results import VARIABLES
from .chunks import LEVEL, Store
from .dataset import cell_chunks, checksum, from_records
from .manifest import Manifest, write_manifest


def aggregate(store: Store, manifest: Manifest) -> xarray.Dataset:
    """Safe to kill: `status` goes first and comes back last, and the manifest commits the rest."""
    dataset = from_records(store, manifest)
    encoding = {name: _encoding(v, manifest) for name, v in dataset.variables.items()}

    def write(part: xarray.Dataset) -> None:
        part.to_zarr(
            **store.for_zarr,
            mode="a",
            zarr_format=3,
            consolidated=False,
            encoding={name: encoding[name] for name in part.variables},
        )

    # Zarr warns that bytes and consolidated metadata are extensions of its format.
    quiet = warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning)
    with store.access(), quiet, dask.config.set(scheduler="synchronous"):
        warnings.simplefilter("ignore", zarr.errors.UnstableSpecificationWarning)
        clear_root(store, manifest)
        write(dataset.drop_vars("status"))
        write(dataset[["status"]].drop_vars(dataset["status"].coords))
        zarr.consolidate_metadata(
            zarr.open_group(**store.for_zarr, use_consolidated=False).store_path
        )
    write_manifest(store, manifest.model_copy(update={"root_checksum": checksum(dataset)}))
    return dataset


def clear_root(store: Store, manifest: Manifest) -> None:
    """Remove the root's arrays. Anything else that a user keeps in the folder stays."""
    empty = {"kind": "inline", "must_understand": False, "metadata": {}}
    group = {"zarr_format": 3, "node_type": "group", "attributes": manifest.attrs()}
    store.write("zarr.json", json.dumps(group | {"consolidated_metadata": empty}).encode())
    for name in sorted(set(store.names()) - {"cells"}, key=lambda name: name != "status"):
        if name in VARIABLES or store.read(f"{name}/zarr.json") is not None:
            store.delete_folder(name)


def _encoding(variable: xarray.Variable, manifest: Manifest) -> dict[str, Any]:
    encoding: dict[str, Any] = {"compressors": ZstdCodec(level=LEVEL, checksum=True)}
    if isinstance(variable, xarray.IndexVariable):
        return encoding | {"chunks": variable.shape}
    if variable.chunks is None:
        own = variable.shape[len(manifest.axes) :]
        cell_bytes = math.prod(own) * variable.dtype.itemsize
        encoding["chunks"] = (*cell_chunks(manifest.shape, cell_bytes, variable.size), *own)
    return encoding
