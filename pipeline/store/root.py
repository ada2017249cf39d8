"""Tells gradsweep's arrays in the root from what a user has added, which is never changed."""

import re
from collections.abc import Collection, Mapping

from . import earlier
from .chunks import LEVEL, Store
from .dataset import checksum, from_records
from .manifest import Manifest
from .nodes import Metadata, group, read_node, write_node

_CODEC = {"name": "zstd", "configuration": {"level": LEVEL, "checksum": True}}


def written_arrays(store: Store, manifest: Manifest) -> list[str]:
    """The arrays in the root that gradsweep wrote, and that no user has replaced since."""
    listed = _likely_arrays(store, manifest) if manifest.arrays is None else manifest.arrays
    nodes = {name: read_node(store, name) for name in sorted(set(listed) & set(store.names()))}
    return [name for name, node in nodes.items() if not node or _CODEC in node.get("codecs", ())]


def _likely_arrays(store: Store, manifest: Manifest) -> Collection[str]:
    dataset = from_records(store, manifest).drop_vars("method_version", errors="ignore")
    return earlier.unlisted_arrays(dataset, checksum(dataset) == manifest.root_checksum)


def added_nodes(store: Store, ours: Collection[str]) -> dict[str, Metadata]:
    """The user's groups and arrays in the root. A plain file or folder has empty metadata."""
    return {name: read_node(store, name) for name in sorted({*store.names()} - {"cells", *ours})}


def clear_arrays(store: Store, names: Collection[str], rewritten: Collection[str] = ()) -> None:
    """Those that are to be `rewritten` keep their metadata, which may hold a user's attributes."""
    for name in sorted(names, key=lambda name: name != "status"):
        for key in store.keys(name):
            if re.fullmatch(r"c(/\d+)*", key) or (key == "zarr.json" and name not in rewritten):
                store.delete(f"{name}/{key}")
        store.prune(name)


def consolidate(
    store: Store, manifest: Manifest, arrays: Mapping[str, Metadata], ours: Collection[str]
) -> None:
    """Write the root's own metadata, which lists `arrays`, `cells/` and the user's nodes."""
    sizes = {
        dim: size
        for node in arrays.values()
        for dim, size in zip(node.get("dimension_names") or (), node["shape"], strict=True)
    }
    members = dict(arrays)
    for name, node in added_nodes(store, ours).items():
        if node.get("node_type") == "array":
            members[name] = node | {"dimension_names": _fitting_dimensions(name, node, sizes)}
        elif node.get("node_type") == "group":
            members |= _tree(store, name, node)
    members |= _tree(store, "cells", read_node(store, "cells"))
    write_node(store, "", group(manifest.attrs(), members), durable=True)


def _fitting_dimensions(name: str, node: Metadata, sizes: dict[str, int]) -> list[str]:
    """xarray cannot open a group in which a dimension has no name, or has two lengths."""
    dims = node.get("dimension_names") or [None] * len(node["shape"])
    return [
        dim if dim and sizes.setdefault(dim, size) == size else f"{name}_{dim or index}"
        for index, (dim, size) in enumerate(zip(dims, node["shape"], strict=True))
    ]


def _tree(store: Store, path: str, node: Metadata) -> dict[str, Metadata]:
    if node.get("node_type") != "group":
        return {path: node} if node.get("node_type") == "array" else {}
    found = {path: group(node.get("attributes", {}), {})}
    for name in store.names(path):
        found |= _tree(store, f"{path}/{name}", read_node(store, f"{path}/{name}"))
    return found
