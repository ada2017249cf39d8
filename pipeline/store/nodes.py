"""The `zarr.json` files of a store's groups and arrays, to which a user may have added."""

import json
from typing import Any

from .chunks import Store

Metadata = dict[str, Any]


def read_node(store: Store, path: str = "") -> Metadata:
    """Empty if there is no group or array at this path, or if its file is damaged."""
    try:
        found = json.loads(store.read(f"{path}/zarr.json".lstrip("/")) or "{}")
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def write_node(store: Store, path: str, metadata: Metadata, durable: bool = False) -> Metadata:
    """Attributes that are already there stay, unless `metadata` sets them. Returns the result."""
    attributes = read_node(store, path).get("attributes", {}) | metadata.get("attributes", {})
    metadata = metadata | {"attributes": attributes}
    store.write(f"{path}/zarr.json".lstrip("/"), json.dumps(metadata).encode(), durable)
    return metadata


def group(attributes: Metadata, members: dict[str, Metadata] | None = None) -> Metadata:
    """`members` is the consolidated metadata: all that xarray sees of the group, by path."""
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    listing = {"kind": "inline", "must_understand": False, "metadata": members}
    return metadata if members is None else metadata | {"consolidated_metadata": listing}


def members_of(metadata: Metadata) -> dict[str, Metadata]:
    return dict((metadata.get("consolidated_metadata") or {}).get("metadata", {}))
