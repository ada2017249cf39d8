"""A checked workflow, and the cells of its sweep."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ...tasks.spec.settings import Settings, is_factory
from ...tasks.spec.train_settings import Component, TrainSettings
from ..errors import InputError, located
from .axes import Axis, label
from .files import Factory, File, Folder, Requirements
from .saved_agents import FROM_CHECKPOINT, with_checkpoint
from .schema import CellSpec, validated

Point = Mapping[str, Any]
"""A cell's value on each axis, by the axis's key."""


@dataclass(frozen=True)
class Cell:
    """One point of a sweep, with all that a worker needs to build it."""

    coordinates: Point
    settings: Settings
    factories: dict[str, Factory]
    needs: Requirements = field(repr=False)
    checkpoint: File | None
    unpickle: bool
    ignore: tuple[str, ...]
    train: TrainSettings | None
    device: str
    dtype: str | None

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={label(value)}" for key, value in self.coordinates.items())


@dataclass(frozen=True)
class Workflow:
    name: str
    timeout: float | None
    base: dict[str, Any]
    axes: list[Axis]
    folder: Folder
    drop: tuple[str, ...] = ()
    # By dotted key, the defaults of an older store that differ from the present ones.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Of the checkpoints that record theirs, by path.
    epochs: Mapping[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes)

    def points(self) -> Iterator[Point]:
        """Each cell's value on each axis. The last axis varies fastest."""
        keys = [axis.key for axis in self.axes]
        for values in product(*(axis.values for axis in self.axes)):
            yield dict(zip(keys, values, strict=True))

    def cells(self) -> Iterator[Cell]:
        return map(self.cell_at, self.points())

    def cell(self, number: int) -> Cell:
        point = {}
        for axis in reversed(self.axes):
            number, index = divmod(number, len(axis.values))
            point[axis.key] = axis.values[index]
        return self.cell_at(point)

    def spec(self, point: Point) -> CellSpec:
        """The settings at a point. An axis that it leaves out takes its first value."""
        data = self.base
        # `env` before `env.stiffness`, so that the finer axis is not overwritten.
        for axis in sorted(self.axes, key=lambda axis: axis.key.count(".")):
            value = point.get(axis.key, axis.values[0])
            if axis.key == "checkpoint" and isinstance(value, str):
                data = with_value(data, "checkpoint.path", value)
            else:
                data = with_value(data, axis.key, value)
        for key, default in self.defaults.items():
            section, _, name = key.rpartition(".")
            given = data.get(section) if section else data
            if isinstance(given, dict) and name not in given:
                data = with_value(data, key, default)
        return validated(CellSpec, data)

    def cell_at(self, point: Point) -> Cell:
        spec, factories, checkpoint = self.spec(point), {}, None
        needs = Requirements(listed=self.folder.listed)
        for role, component in components(spec).items():
            with located(role):
                component = with_checkpoint(component, spec, self.folder.path)
                factories[role] = self.folder.factory(role, component, needs)
        if spec.checkpoint and spec.policy["name"] not in FROM_CHECKPOINT:
            with located("checkpoint"):
                checkpoint = self.folder.file(spec.checkpoint.path)
            needs.files.append(checkpoint)
        return Cell(
            coordinates={axis.key: point.get(axis.key, axis.values[0]) for axis in self.axes},
            settings=spec.settings(),
            factories=factories,
            needs=needs,
            checkpoint=checkpoint,
            unpickle=bool(spec.checkpoint and spec.checkpoint.unpickle),
            ignore=spec.checkpoint.ignore if spec.checkpoint else (),
            train=spec.train,
            device=spec.device,
            dtype=spec.dtype,
        )

    def values(self, key: str) -> list[Any]:
        """What a key such as `horizon` or `train.iterations` is along the axis that sets it."""
        for axis in self.axes:
            if axis.key == key:
                return axis.values
        wider = [axis for axis in self.axes if key.startswith(f"{axis.key}.")]
        values: list[Any] = [self.spec({a.key: value}) for a in wider for value in a.values]
        values = values or [self.spec({})]
        for part in key.split("."):
            values = [getattr(value, part, None) for value in values]
        return values


def components(spec: CellSpec) -> dict[str, Component]:
    """The factories that a cell names, by key."""
    loader = spec.checkpoint and spec.checkpoint.loader
    named = {
        "env": spec.env,
        "policy": spec.policy,
        "value": spec.value,
        "checkpoint.loader": {"name": loader} if loader else None,
        "train.optimizer": spec.train.optimizer if spec.train else None,
        "train.transform": spec.train.transform if spec.train else None,
    }
    choices = {
        **{f"estimators[{k}]": choice for k, choice in enumerate(spec.estimators or ())},
        "direction": spec.direction,
        "train.estimator": spec.train and spec.train.estimator,
        "backend": spec.backend,
    }
    named |= {role: {"name": choice} for role, choice in choices.items() if is_factory(choice)}
    return {role: component for role, component in named.items() if component}


def with_value(data: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of `data` with the dotted `key` set."""
    head, _, rest = key.partition(".")
    if not rest:
        return data | {head: value}
    inner = data.get(head)
    if head == "critic" and inner is True:
        inner = {}
    if isinstance(inner, str):
        inner = {"path" if head == "checkpoint" else "name": inner}
    if not isinstance(inner, dict | None):
        raise InputError(f"{key}: {head} is {label(inner)}, which has no keys")
    return data | {head: with_value(inner or {}, rest, value)}
