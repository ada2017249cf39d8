"""From a file, a shipped name or a dict to a checked `Workflow`, or an error that says why not."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from ..errors import InputError, located, suggestion
from . import imports
from .axes import Axis, expand, identity, label
from .files import Folder
from .grid import Cell, Point, Workflow, with_value
from .saved_agents import CHECKPOINT_AXES, with_checkpoints
from .schema import UNUSED_SIGMA, CellSpec, Header, validated
from .signatures import check_factories
from .size import check_cell_count, check_memory
from .text import parse_yaml, plain_data, read_yaml

WorkflowLike = str | os.PathLike[str] | Mapping[str, Any]

_WITH_NOISE = ("categorical", "mineral", "brax")
_SHIPPED = Path(__file__).parents[2] / "workflows"


def shipped() -> dict[str, Path]:
    """The workflows that come with gradsweep, by name."""
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def load_workflow(
    source: WorkflowLike, overrides: Sequence[str] = (), *, remote: bool = False
) -> Workflow:
    """`overrides` are "key=value" texts. `remote` says that the workers are other machines."""
    path = None if isinstance(source, Mapping) else _find(source)
    with located(str(source) if path else "workflow"):
        data = read_yaml(path) if path else plain_data(source)
        if not isinstance(data, dict):
            found = "is empty" if data is None else f"holds {label(data)[:60]!r}"
            raise InputError(f"{found}; a workflow is lines of `key: value`, with env and policy")
        _check_replaced(data)
        for override in overrides:
            with located(f"--set {override}"):
                data = _overridden(data, override)
        workflow = _workflow(data, path)
        check_memory(workflow)
        _check_cells(workflow, remote)
    return workflow


def _find(source: str | os.PathLike[str]) -> Path:
    path, names = Path(source).expanduser(), shipped()
    if not os.path.isfile(path) and str(source) in names:
        return names[str(source)]
    if not os.path.exists(path):
        nearby = [str(file) for file in path.parent.glob("*.y*ml")]
        hint = suggestion(str(source), [*names, *nearby])
        raise InputError(f"{source} is neither a file nor a shipped workflow; {hint}")
    return path.absolute()


def _overridden(data: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError("needs the form key=value")
    value, sweep = parse_yaml(text), data.get("sweep") or {}
    if not isinstance(sweep, dict) or key == "sweep":
        return with_value(data, key, value)
    if key.startswith("sweep."):
        return data | {"sweep": sweep | {key.removeprefix("sweep."): value}}
    # An axis would hide the new value. So the value takes its place, or enters each of its values.
    hidden = CHECKPOINT_AXES if key in CHECKPOINT_AXES else (key,)
    sweep = {k: v for k, v in sweep.items() if k not in hidden}
    for axis in sorted(sweep.keys() - CHECKPOINT_AXES, key=len, reverse=True):
        if key.startswith(f"{axis}.") and isinstance(sweep[axis], list):
            last = axis.rpartition(".")[2]
            inner = last + key.removeprefix(axis)
            changed = [v and with_value({last: v}, inner, value)[last] for v in sweep[axis]]
            return data | {"sweep": sweep | {axis: changed}}
    return with_value(data, key, value) | {"sweep": sweep}


def _workflow(data: dict[str, Any], path: Path | None) -> Workflow:
    folder = path.parent if path else Path.cwd()
    header = validated(Header, {k: v for k, v in data.items() if k in Header.model_fields})
    base = {key: value for key, value in data.items() if key not in Header.model_fields}
    base, sweep, epochs = with_checkpoints(base, header.sweep or {}, folder)
    axes: list[Axis] = []
    for key, values in sweep.items():
        axes.append(_axis(key, values, folder))
        check_cell_count(axes, complete=len(axes) == len(sweep))
    dimensions: dict[str, Axis] = {}
    for axis in axes:
        if (other := dimensions.setdefault(axis.dimension, axis)) is not axis:
            raise InputError(f"sweep: {other.key} and {axis.key} are one dimension; keep one")
    name = header.name or (path.stem if path else "")
    workflow = Workflow(name, header.timeout, base, axes, Folder(folder), tuple(header.drop))
    workflow.spec({})
    with located("files"):
        for pattern in [header.files] if isinstance(header.files, str) else header.files:
            workflow.folder.watch(pattern)
    return replace(workflow, axes=[_checked(axis, workflow) for axis in axes], epochs=epochs)


def _check_replaced(data: dict[str, Any]) -> None:
    """An axis replaces a whole section, so what only the section says would have no effect."""
    for key, values in sweep.items() if isinstance(sweep := data.get("sweep"), dict) else ():
        section: Any = data
        for part in key.split("."):
            section = section.get(part) if isinstance(section, dict) else None
        if not isinstance(section, dict) or not isinstance(values, list) or not values:
            continue
        if key == "checkpoint" and any(isinstance(value, str) for value in values):
            continue  # A path alone keeps the section's other keys.
        said = {"name", "path", *(name for v in values if isinstance(v, dict) for name in v)}
        if lost := [name for name in section if name not in said]:
            raise InputError(
                f"{key}.{lost[0]}: has no effect, since the axis `{key}` replaces all of `{key}`; "
                "write it in the axis's values, or remove it"
            )


def _axis(key: str, given: Any, folder: Path) -> Axis:
    with located(f"sweep.{key}"):
        root = key.partition(".")[0]
        if root in Header.model_fields:
            raise InputError(
                "does not affect results, so it cannot be an axis; move it out of `sweep`"
            )
        if root not in CellSpec.model_fields:
            hint = "" if "." in key else f" (a simulator's argument is env.{key})"
            raise InputError(f"unknown key; {suggestion(root, CellSpec.model_fields)}{hint}")
        if "" in key.split("."):
            raise InputError("a dot needs a name on each side")
        if key in ("env", "policy", "train") and isinstance(given, dict) and given:
            raise InputError(f"needs a list; for one argument, write {key}.{next(iter(given))}")
        key = "checkpoint" if key == "checkpoint.path" else key
        return Axis(key, expand(key, given, folder))


def _checked(axis: Axis, workflow: Workflow) -> Axis:
    """The axis with every value validated and in its setting's type: 1e3 trajectories is 1000."""
    values: list[Any] = []
    seen: set[tuple[int, str]] = set()
    with located(f"sweep.{axis.key}"):
        for value in axis.values:
            setting: Any = workflow.spec({axis.key: value})
            if axis.key == "train" and setting.train is None:
                raise InputError("cells must all train or all not; remove the null")
            for part in axis.key.split("."):
                setting = getattr(setting, part, value)
            values.append(setting if isinstance(setting, int | float) else value)
            names = {(0, identity(values[-1])), (1, label(values[-1]))}
            if names & seen:
                raise InputError(f"{label(value)} is given twice; keep one")
            seen |= names
    return Axis(axis.key, values)


def _check_cells(workflow: Workflow, remote: bool) -> None:
    """Find and hash every file, and check each distinct call of a factory."""
    calls: dict[str, Cell] = {}
    for point in _representative_points(workflow.axes):
        cell = workflow.cell_at(point)
        _check_sigma(workflow.spec(point))
        # Of an argument, only its name and a text can be at fault.
        shape = [
            (factory.target, {k: isinstance(v, str) and v for k, v in factory.arguments.items()})
            for factory in cell.factories.values()
        ]
        calls.setdefault(str([shape, [s.path for s in cell.needs.sources.values()]]), cell)
    with imports.temporary():
        for cell in calls.values():
            check_factories(cell, workflow.folder, remote)


def _check_sigma(spec: CellSpec) -> None:
    """Of the built-in policies. What another returns shows only when its cell runs."""
    name, std = spec.policy["name"], spec.policy.get("std")
    has_noise = name in _WITH_NOISE or (name == "mlp" and std in ("free", "state"))
    is_replaceable = spec.checkpoint and (spec.checkpoint.loader or spec.checkpoint.unpickle)
    if "sigma" in spec.model_fields_set and has_noise and not is_replaceable:
        raise InputError(UNUSED_SIGMA.format(policy=f"the policy {label(spec.policy)}"))


def _representative_points(axes: list[Axis]) -> Iterator[Point]:
    """Every value that can name a file, and every combination of factories."""
    naming = []
    for axis in axes:
        yield from ({axis.key: v} for v in axis.values if not isinstance(v, int | float))
        if axis.key.rpartition(".")[2] in ("name", "env", "policy", "value", "optimizer"):
            naming.append([(axis.key, value) for value in axis.values])
    yield from map(dict, product(*naming))
