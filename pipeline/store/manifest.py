"""What a store was made from. Only a run's coordinator writes it, in one atomic step."""

import json
import os
from collections.abc import Iterator
from importlib.metadata import version
from itertools import product
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import InputError, RunError
from .chunks import RUN_FOLDER, Position, Store

FORMAT_VERSION = 1

_KEY = "cells/zarr.json"


class StoredAxis(BaseModel):
    """A value keeps its place in `values` for ever. `order` lists those places for display."""

    key: str
    dimension: str
    values: list[Any]
    order: list[int]


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    workflow: dict[str, Any]
    fixed: dict[str, Any]
    axes: list[StoredAxis]
    trains: bool
    compile: bool
    versions: dict[str, str]
    hashes: dict[str, str | None]
    # Of the root variables, or None while they may lag behind `cells/`.
    root_checksum: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.values) for axis in self.axes)

    def positions(self) -> Iterator[Position]:
        """Every cell, in the order of the root variables."""
        return product(*(axis.order for axis in self.axes))

    def attrs(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            "name": self.name,
            "sweep_dimensions": [axis.dimension for axis in self.axes],
            "workflow": json.dumps(self.workflow),
            "versions": json.dumps(self.versions),
            "hashes": json.dumps({name: digest for name, digest in self.hashes.items() if digest}),
        }


def versions() -> dict[str, str]:
    packages = ("gradsweep", "torch", "numpy", "distributed", "zarr", "xarray")
    return {package: version(package) for package in packages}


def deciding(found: dict[str, str]) -> dict[str, str]:
    """The versions that decide the numbers. A CPU and a CUDA build of one torch count as equal."""
    return {package: found[package].partition("+")[0] for package in ("gradsweep", "torch")}


def find_manifest(store: Store) -> Manifest | None:
    """None where a store may be made: nothing is there but what a killed first run left."""
    if store.local and os.path.isfile(store.root):
        raise InputError(f"{store.url} is a file; a store is a folder")
    try:
        with store.access("read"):
            content = store.read(_KEY)
            foreign = content is None and not _is_unused(store)
    except RunError as error:
        raise InputError(str(error)) from None
    if foreign:
        raise InputError(f"{store.url} exists and is not a gradsweep store; name another path")
    return None if content is None else _parsed(store, content)


def read_manifest(store: Store) -> Manifest:
    if manifest := find_manifest(store):
        return manifest
    raise InputError(f"there is no store at {store.url}")


def write_manifest(store: Store, manifest: Manifest) -> None:
    # As text, because a workflow may hold infinities, which Zarr's JSON may not.
    attributes = {"format_version": FORMAT_VERSION, "manifest": json.dumps(manifest.model_dump())}
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    store.write(_KEY, json.dumps(group, indent=2).encode())


def _is_unused(store: Store) -> bool:
    top, run = RUN_FOLDER.split("/")
    visible = set(store.names()) - {".DS_Store"}
    return not visible or (visible == {top} and set(store.names(top)) <= {run})


def _parsed(store: Store, content: bytes) -> Manifest:
    try:
        attributes = json.loads(content)["attributes"]
        found = attributes["format_version"]
        if found == FORMAT_VERSION:
            return Manifest.model_validate(json.loads(attributes["manifest"]))
    except (ValueError, KeyError, TypeError, ValidationError):
        raise InputError(
            f"{store.url} is not a gradsweep store, or its {_KEY} is damaged"
        ) from None
    raise InputError(
        f"{store.url} has format {found}, and this version reads {FORMAT_VERSION}; upgrade"
    )
