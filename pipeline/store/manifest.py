"""What a store was made from. Only a run's coordinator writes it, in one atomic step."""

import json
import os
from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import product
from typing import Any

import numpy as np
from pydantic import BaseModel

from ...tasks.spec.results import METHOD_VERSION
from ..errors import InputError, RunError
from ..workflow.grid import Workflow
from ..workflow.schema import present_defaults
from ..workflow.size import repays_compiling
from ..workflow.sources import syntax_digest
from . import earlier
from .chunks import RUN_FOLDER, Position, Store
from .nodes import Metadata, group, members_of, read_node, write_node

FORMAT_VERSION = 2
CHECKPOINT_OPTIONS = "checkpoint options"

# What a log has in place of a workflow's settings.
LOOP = {"env": "your own loop"}


class _Names(list[str]):
    """A list of names that netCDF 3, which has no lists of text, saves as one text."""

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any
    ) -> Any:
        if function is np.atleast_1d:  # How xarray prepares an attribute for netCDF 3.
            return np.frombuffer(" ".join(self).encode(), "c")
        return function(*(list(self) if item is self else item for item in arguments), **keywords)


class StoredAxis(BaseModel):
    """A value keeps its place in `values` for ever. `order` lists those places for display."""

    key: str
    dimension: str
    values: list[Any]
    order: list[int]


class CodeVersion(BaseModel):
    """The user's files and the packages, as they were at one time."""

    hashes: dict[str, str | None]
    versions: dict[str, str]
    # Of the Python files in `hashes`, without their comments and layout.
    syntax_hashes: dict[str, str] = {}
    # The names in `hashes` that belong to each factory's module and to each entry of `files`.
    file_sets: dict[str, list[str]] = {}
    # The absolute paths that were still empty when the last run ended.
    unwritten: list[str] = []


class Manifest(CodeVersion):
    format_version: int = FORMAT_VERSION
    name: str
    workflow: dict[str, Any]
    fixed: dict[str, Any]
    axes: list[StoredAxis]
    # Of the checkpoints that record theirs, by path.
    epochs: dict[str, int] = {}
    trains: bool
    compile: bool
    # Of the last run. Cells keep their own.
    method_version: int
    earlier_code: list[CodeVersion] = []
    # Each setting's default when the store began.
    defaults: dict[str, Any]
    drop: list[str] = []
    # The names in `hashes` that each value of a `checkpoint` axis brings with it.
    checkpoint_files: dict[str, list[str]] = {}
    # The `max_trajectories` of the finished cells that do not record theirs, if it was fixed.
    unrecorded_limit: int | None = None
    # Whether a run has ever ended with a finished cell.
    held_results: bool = False
    # The arrays that gradsweep wrote in the root, or None if they are not known.
    arrays: list[str] | None = None
    # Of the root variables, or None while they may lag behind `cells/`.
    root_checksum: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.values) for axis in self.axes)

    @property
    def code_version(self) -> int:
        return len(self.earlier_code) + 1

    def outdated_defaults(self) -> dict[str, Any]:
        present = present_defaults()
        return {key: old for key, old in self.defaults.items() if present.get(key, old) != old}

    def setting(self, key: str, position: Position) -> Any:
        """A cell's value of a fixed or swept setting, or None."""
        swept = {a.key: a.values[index] for a, index in zip(self.axes, position, strict=True)}
        # In this order `train.iterations` comes after `train`, and overrides it.
        return dict(flattened(dict(sorted(swept.items())))).get(key, self.fixed.get(key))

    def limit(self, position: Position) -> int:
        """A cell's `train.iterations`, or else its `max_trajectories`. 0 if it has neither."""
        trains = self.trains and self.fixed != LOOP
        given = self.setting("train.iterations" if trains else "max_trajectories", position)
        return int(float(given or (self.defaults["train.iterations"] if trains else 0)))

    def positions(self) -> Iterator[Position]:
        """Every cell, in the order of the root variables."""
        return product(*(axis.order for axis in self.axes))

    def contains(self, position: Position) -> bool:
        return len(position) == len(self.axes) and all(map(int.__lt__, position, self.shape))

    def attrs(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            "name": self.name,
            "sweep_dimensions": _Names(axis.dimension for axis in self.axes),
            "workflow": json.dumps(self.workflow),
            "versions": json.dumps(self.versions),
            "hashes": json.dumps({name: digest for name, digest in self.hashes.items() if digest}),
        }


def versions() -> dict[str, str]:
    packages = ("gradsweep", "torch", "numpy", "distributed", "zarr", "xarray")
    return {package: version(package) for package in packages}


def upgraded_versions(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """The entries for gradsweep itself: the present version, and any other that began the store."""
    first, now = old.get("gradsweep_first", old["gradsweep"]), new["gradsweep"]
    return {"gradsweep": now} | ({} if first == now else {"gradsweep_first": first})


def shared_versions(found: dict[str, str]) -> dict[str, str]:
    """The versions that all workers must share. CPU and CUDA builds of one torch count as equal."""
    return {package: found[package].partition("+")[0] for package in ("gradsweep", "torch")}


def describe(workflow: Workflow, packages: dict[str, str]) -> Manifest:
    """The manifest of a new store."""
    spec = workflow.spec({})
    swept = [axis.key for axis in workflow.axes]
    settings = spec.model_dump()
    if "checkpoint" in swept:
        # Whatever the first checkpoint is, the axis leaves these options as the workflow has them.
        given = workflow.base.get("checkpoint")
        settings[CHECKPOINT_OPTIONS] = given | {"path": None} if isinstance(given, dict) else None
    sweep = {axis.key: axis.values for axis in workflow.axes}
    drop = {"drop": list(workflow.drop)} if workflow.drop else {}
    code = workflow.folder.code.items()
    return Manifest(
        name=workflow.name,
        workflow={"name": workflow.name, **workflow.base, **drop, "sweep": sweep},
        fixed={
            key: value
            for key, value in flattened(settings)
            if not any(f"{key}.".startswith(f"{axis}.") for axis in swept)
        },
        axes=[
            StoredAxis(
                key=axis.key,
                dimension=axis.dimension,
                values=axis.values,
                order=list(range(len(axis.values))),
            )
            for axis in workflow.axes
        ],
        epochs=dict(workflow.epochs),
        trains=spec.train is not None,
        compile=repays_compiling(workflow),
        versions=packages,
        hashes=workflow.folder.hashes,
        syntax_hashes={name: found for name, text in code if (found := syntax_digest(text))},
        method_version=METHOD_VERSION,
        defaults=present_defaults(),
        drop=list(workflow.drop),
        file_sets=workflow.folder.file_sets,
        arrays=[],
    )


def flattened(data: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def find_manifest(store: Store) -> Manifest | None:
    """None where a store may be made: nothing is there but what a killed first run left."""
    if store.local and os.path.isfile(store.root):
        raise InputError(f"{store.url} is a file; a store is a folder")
    try:
        with store.access("read"):
            manifest = _parsed(store, read_node(store, "cells")) or _recovered(store)
            if manifest or _is_unused(store):
                return manifest
            damaged = bool(store.names("cells/record"))
    except RunError as error:
        raise InputError(str(error)) from None
    if damaged:
        raise InputError(
            f"{store.url} has lost its manifest, cells/zarr.json, and the copy in zarr.json; "
            "restore either file, or name another store"
        )
    raise InputError(f"{store.url} exists and is not a gradsweep store; name another path")


def read_manifest(store: Store) -> Manifest:
    if manifest := find_manifest(store):
        return manifest
    raise InputError(f"there is no store at {store.url}")


def write_manifest(store: Store, manifest: Manifest) -> None:
    """To `cells/`, and before that as a spare copy into the root's consolidated metadata."""
    # As text, because a workflow may hold infinities, which Zarr's JSON may not.
    ours = {"format_version": FORMAT_VERSION, "manifest": json.dumps(manifest.model_dump())}
    attributes = read_node(store, "cells").get("attributes", {}) | ours
    members = members_of(read_node(store)) | {"cells": group(attributes, {})}
    write_node(store, "", group({}, members), durable=True)
    write_node(store, "cells", group(attributes), durable=True)


def _is_unused(store: Store) -> bool:
    top, run = RUN_FOLDER.split("/")
    visible = set(store.names()) - {".DS_Store"}
    return not visible or (visible == {top} and set(store.names(top)) <= {run})


def _parsed(store: Store, cells: Metadata) -> Manifest | None:
    attributes = cells.get("attributes", {})
    if (found := attributes.get("format_version", FORMAT_VERSION)) not in (1, FORMAT_VERSION):
        raise InputError(
            f"{store.url} has format {found}, and this version reads {FORMAT_VERSION}; upgrade"
        )
    try:
        stored = json.loads(attributes.get("manifest", ""))
        return Manifest.model_validate(earlier.upgraded_manifest(stored))
    except ValueError:
        return None


def _recovered(store: Store) -> Manifest | None:
    root = read_node(store)
    if copy := _parsed(store, members_of(root).get("cells", {})):
        return copy
    if found := earlier.first_workflow(root.get("attributes", {}), set(store.names())):
        return describe(found[0], {}).model_copy(update=found[1])
    return None
