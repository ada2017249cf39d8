"""Reading a store, also while a run is writing to it. `open_results` never imports torch."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import xarray

from ...tasks.spec.errors import GradsweepWarning
from ...tasks.spec.results import VARIABLES
from ..errors import InputError, suggestion
from ..workflow.axes import coordinate
from . import earlier
from .cells import StoredCells
from .chunks import Location, Store
from .dataset import checksum, from_records, with_bulky
from .manifest import Manifest, read_manifest
from .records import BULKY, kept_and_draft
from .state import read_training


def open_results(store: Location) -> xarray.Dataset:
    """A sweep's results, with the sweep's dimensions in front of those that `analyze` gives.

    A cell whose `status` is not "done" holds NaN and empty text, but for the iterations that a
    training has completed and for a result that is waiting for its successor. Variables along
    `parameter` or `trajectory` are read on demand; the others are in memory.
    """
    opened = Store(store)
    manifest = read_manifest(opened)
    dataset = _from_root(opened, manifest) if manifest.root_checksum is not None else None
    return from_records(opened, read_manifest(opened)) if dataset is None else dataset


def _from_root(store: Store, manifest: Manifest) -> xarray.Dataset | None:
    """The quick way. None if the root is damaged, or a run began to rebuild it meanwhile."""
    location: Any = Path(store.url) if store.local else store.url
    options = None if store.local else {"use_listings_cache": False}
    try:
        root = xarray.open_zarr(location, chunks=None, consolidated=True, storage_options=options)
        if manifest.arrays is not None:
            root = root.drop_vars(set(root.variables) - set(manifest.arrays))
        bulky = [name for name in BULKY if name in root]
        rank = {name: index for index, name in enumerate(["status", "error", *VARIABLES])}
        names = sorted(map(str, root.data_vars), key=lambda name: rank.get(name, len(rank)))
        dataset = xarray.Dataset(
            {
                name: root.variables[name] if name in bulky else _loaded(root, name)
                for name in names
            },
            {name: _loaded(root, str(name)) for name in root.coords},
            manifest.attrs(),
        )
        dataset = with_bulky(dataset, bulky, store, manifest)
    except (OSError, RuntimeError, ValueError, KeyError, TypeError):
        return None
    if checksum(dataset) != manifest.root_checksum:
        return None
    return earlier.with_method_version(dataset, manifest.method_version)


def _loaded(root: xarray.Dataset, name: str) -> xarray.Variable:
    """Text becomes Python strings, which more of xarray and pandas can handle than NumPy's."""
    variable = root.variables[name]
    values = variable.values
    values = values.astype(object) if values.dtype.kind == "T" else values
    return xarray.Variable(variable.dims, values, variable.attrs)


def trained_policy(store: Location, **coordinates: Any) -> dict[str, Any]:
    """The state dict of one cell's policy, given its value on each dimension that has several.

    It is that of the cell's finished training, also while a longer or newer one is in progress.
    If none has finished, it is the last one that was saved, with a warning.
    """
    import torch

    content = io.BytesIO(_training_state(store, coordinates))
    return dict(torch.load(content, map_location="cpu", weights_only=True)["policy"])


def save_checkpoint(store: Location, path: str | os.PathLike[str], /, **coordinates: Any) -> None:
    """Write that policy and its critic to a file, for `load_agent` or a workflow's `checkpoint`."""
    Path(path).write_bytes(_training_state(store, coordinates))


def _training_state(store: Location, coordinates: dict[str, Any]) -> bytes:
    opened = Store(store)
    cells = StoredCells(opened, read_manifest(opened))
    axes = cells.manifest.axes
    known = [axis.dimension for axis in axes]
    if unknown := next((name for name in coordinates if name not in known), ""):
        raise InputError(f"the store has no dimension {unknown!r}; {suggestion(unknown, known)}")
    needed = {axis.dimension for axis in axes if len(axis.values) > 1}
    if not needed <= coordinates.keys():
        raise InputError(f"needs a value for each of {sorted(needed)}, found {sorted(coordinates)}")
    position = []
    for axis in axes:
        values = coordinate(axis.values).tolist()
        if (value := coordinates.get(axis.dimension, values[0])) not in values:
            raise InputError(f"{axis.dimension} must be one of {values}, found {value!r}")
        position.append(values.index(value))
    record = next(filter(None, kept_and_draft(cells.record(tuple(position)))))
    saved = read_training(opened, tuple(position), record) if cells.manifest.trains else None
    if saved is None:
        raise InputError(f"{opened.url} holds no training state for this cell")
    if record["status"] != "done":
        message = (
            f"this cell's training is not finished, so this is its policy after {saved.iterations} "
            "iterations; run the workflow again to finish it"
        )
        warnings.warn(message, GradsweepWarning, stacklevel=3)
    return saved.content
