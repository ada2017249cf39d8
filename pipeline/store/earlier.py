"""All that is particular to stores of format 1, which gradsweep 0.1.0 wrote in two layouts.

The first has no versions in its records, no spare manifest and no pages. The second has them.
These functions take plain data as it was stored and give today's form, so no other module asks
how old a store is. A store becomes format 2 when a run writes its manifest, and no cell is
rewritten for that.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from ...tasks.spec.results import METHOD_VERSION, VARIABLES, Result
from ..workflow.axes import Axis, identity
from ..workflow.files import Folder
from ..workflow.grid import Workflow

# Those that were None, false or 0 are left out.
_FIRST_DEFAULTS = {
    **{"horizon": 32, "trajectories": 1024, "block": 256, "sigma": 0.3, "discount": 1},
    **{"reward_scale": 1, "baseline": "leave_one_out", "reward_to_go": True, "direction": "hybrid"},
    **{"check": True, "device": "auto", "compile": "auto", "train.iterations": 100},
    **{"train.curvature_every": 20, "train.optimizer": {"name": "curvature_sgd"}},
}


def upgraded_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("format_version", 1) != 1:
        return stored
    # Its finished batches did not record their limit, which was the store's.
    limit = stored.get("fixed", {}).get("max_trajectories") or 0
    swept = any(axis["key"] == "max_trajectories" for axis in stored.get("axes", ()))
    missing = {"method_version": 1, "defaults": _FIRST_DEFAULTS}
    return missing | stored | {"unrecorded_limit": None if swept else limit}


def first_workflow(
    attributes: Mapping[str, Any], names: set[str]
) -> tuple[Workflow, dict[str, Any]] | None:
    """The workflow and other fields of a lost manifest, from the root's attributes and `names`.

    Only until the first layout's root was first built do they list the values by position.
    """
    if "sweep_dimensions" not in attributes or "cells" not in names:
        return None
    if attributes.get("format_version") != 1:
        return None
    if names & {"status", "error", *VARIABLES, *attributes["sweep_dimensions"]}:
        return None
    base = json.loads(attributes["workflow"])
    name, axes = base.pop("name"), [Axis(*item) for item in base.pop("sweep").items()]
    fields = {key: json.loads(attributes[key]) for key in ("hashes", "versions")}
    workflow = Workflow(name, None, base, axes, Folder(Path()), defaults=_FIRST_DEFAULTS)
    return workflow, fields | {"defaults": _FIRST_DEFAULTS}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    values = record.get("values")
    if values and "method_version" not in values:
        values |= _first_versions(values.get("trajectory_count", 1))
        if np.ndim(values["code_version"]):  # A training, which held its iterations itself.
            record["iterations"] = len(values["code_version"])
    if values and record["status"] != "done":
        # A higher limit used to mark a finished result as unfinished.
        if "error" in record:
            record["draft"] = {"status": "failed", "error": record.pop("error"), "second": True}
        record |= {"status": "done", "limit": 0}
    return record


def rows_in_state(arrays: Mapping[str, Any]) -> list[Result]:
    """The first layout kept the result of each iteration beside a training's state."""
    if "_labels" not in arrays:
        return []
    values = {name: rows for name, rows in arrays.items() if name in VARIABLES}
    values |= _first_versions(values["trajectory_count"])
    labels, count = json.loads(arrays["_labels"].item()), len(values["trajectory_count"])
    return [Result({name: rows[k] for name, rows in values.items()}, labels) for k in range(count)]


def _first_versions(trajectory_count: Any) -> dict[str, Any]:
    ones = np.where(np.isnan(trajectory_count), np.nan, 1.0).tolist()
    return {"method_version": ones, "code_version": ones}


def with_method_version(root: xarray.Dataset, version: int) -> xarray.Dataset:
    """A root leaves the variable out if all cells have the `version` of the run that built it."""
    if version == METHOD_VERSION or "method_version" in root or "trajectory_count" not in root:
        return root
    count, attrs = root["trajectory_count"], {"long_name": VARIABLES["method_version"].long_name}
    versions = np.where(count.isnull(), np.nan, float(version))
    return root.assign(method_version=(count.dims, versions, attrs))


def unlisted_arrays(dataset: xarray.Dataset, built_the_root: bool) -> Collection[str]:
    """The first layout kept no list of its arrays in the root. `dataset` is from its records."""
    names = set(map(str, dataset.variables))
    dimensions = {dim for variable in VARIABLES.values() for dim in variable.dims}
    return names if built_the_root else {*names, *VARIABLES, *dimensions, "iteration"}


def lost_modules(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The Python files that a workflow no longer needs, given both manifests' fields.

    The first layout did not say which factory needs a file. So it can tell only if the workflow
    still lists every value that could name one.
    """

    def naming(axes: Any) -> set[str]:
        pairs = ([axis.key, value] for axis in axes for value in axis.values)
        return {identity(pair) for pair in pairs if not isinstance(pair[1], int | float)}

    if old["file_sets"] or naming(old["axes"]) - naming(new["axes"]):
        return []
    lost = [name for name, digest in old["hashes"].items() if digest and name not in new["hashes"]]
    return [name for name in lost if name.endswith(".py")]
