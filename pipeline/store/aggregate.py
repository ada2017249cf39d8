"""The last stage: build the root variables, which plain xarray reads, from `cells/`."""

import json
import math
import os
import warnings
from typing import Any

import dask
import xarray
import zarr
from zarr.codecs import ZstdCodec

from ...tasks.spec.errors import GradsweepWarning
from ..workflow.files import is_filled
from .chunks import LEVEL, Store, chunk_key
from .dataset import cell_chunks, checksum, from_records, page_chunks
from .manifest import Manifest, write_manifest
from .nodes import Metadata, write_node
from .records import BULKY, SECOND, page_array
from .root import added_nodes, clear_arrays, consolidate, written_arrays


class _ZarrTarget(dict[str, Any]):
    """Passes Zarr's writes on to the `Store`, and hides the user's own arrays from Zarr."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self.arrays: dict[str, Metadata] = {}

    def __setitem__(self, key: str, buffer: Any) -> None:
        name, _, rest = key.partition("/")
        if rest == "zarr.json":
            self.arrays[name] = write_node(self.store, name, json.loads(buffer.to_bytes()))
        elif rest:
            self.store.write(key, buffer.to_bytes(), twins=self._pages(name, rest))
            return
        super().__setitem__(key, buffer)

    def _pages(self, name: str, chunk: str) -> list[str]:
        """The keys of a training's pages that may have the same values as a chunk of the root."""
        if not (self.manifest.trains and name in BULKY):
            return []
        axes, indices = self.manifest.axes, [int(index) for index in chunk.split("/")[1:]]
        position = [axis.order[index] for axis, index in zip(axes, indices, strict=False)]
        page = (*position, indices[len(axes)])
        return [chunk_key(side + page_array(name), page) for side in ("", SECOND)]


def aggregate(store: Store, manifest: Manifest) -> xarray.Dataset:
    """Safe to kill: `status` is deleted first and written last, and then the manifest is."""
    dataset = from_records(store, manifest)
    with store.access():
        old = written_arrays(store, manifest)
        taken = [name for name in added_nodes(store, old) if name in dataset.variables]
        root = dataset.drop_vars(taken)
        new = sorted(map(str, root.variables))
        ours = sorted({*old, *new})
        write_manifest(store, manifest.model_copy(update={"arrays": ours}))
        consolidate(store, manifest, {}, ours)
        clear_arrays(store, old, rewritten=set(new) - {"status"})
        consolidate(store, manifest, _write_arrays(store, manifest, root), new)
    empty = [name for name, digest in manifest.hashes.items() if not digest and os.path.isabs(name)]
    unwritten = [path for path in empty if not is_filled(path)]
    ending = {"arrays": new, "unwritten": unwritten, "root_checksum": checksum(dataset)}
    held = manifest.held_results or bool((dataset["status"] == "done").any())
    write_manifest(store, manifest.model_copy(update=ending | {"held_results": held}))
    if taken:
        message = (
            f"{store.url} holds your own {', '.join(taken)}, so only gradsweep.open_results shows "
            "the results of that name. Rename yours to let xarray.open_zarr show them too"
        )
        warnings.warn(message, GradsweepWarning, stacklevel=2)
    return dataset


def _write_arrays(store: Store, manifest: Manifest, root: xarray.Dataset) -> dict[str, Metadata]:
    written, root = _ZarrTarget(store, manifest), root.copy()
    for name, variable in root.variables.items():
        variable.encoding = _encoding(variable, manifest)
        if manifest.trains and name in BULKY:
            # Padded as a page is, a chunk has the same bytes and can share its file.
            variable.encoding |= {"chunks": page_chunks(root, str(name)), "fill_value": math.nan}
    last = xarray.Dataset({name: root.variables[name] for name in root if name == "status"})
    # Zarr warns that text arrays are an extension of its format.
    quiet = warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning)
    with quiet, dask.config.set(scheduler="synchronous"):
        warnings.simplefilter("ignore", zarr.errors.UnstableSpecificationWarning)
        for part in (root.drop_vars(last), last):
            target: Any = zarr.storage.MemoryStore(written)
            part.to_zarr(store=target, mode="a", zarr_format=3, consolidated=False)
    return written.arrays


def _encoding(variable: xarray.Variable, manifest: Manifest) -> dict[str, Any]:
    encoding: dict[str, Any] = {"compressors": ZstdCodec(level=LEVEL, checksum=True)}
    if isinstance(variable, xarray.IndexVariable):
        return encoding | {"chunks": variable.shape}
    if variable.chunks is None:
        own = variable.shape[len(manifest.axes) :]
        cell_bytes = math.prod(own) * variable.dtype.itemsize
        encoding["chunks"] = (*cell_chunks(manifest.shape, cell_bytes, variable.size), *own)
    return encoding
