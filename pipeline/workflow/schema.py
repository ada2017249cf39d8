"""The keys of a workflow, and messages that say how to fix a wrong one."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails, to_jsonable_python

from ...tasks.spec.results import VARIABLES
from ...tasks.spec.settings import Real, Settings, known_estimator
from ...tasks.spec.train_settings import CriticSettings, TrainSettings, require_suited_to_a_critic
from ..errors import InputError, suggestion

Model = TypeVar("Model", bound=BaseModel)
UNUSED_SIGMA = "`sigma` would have no effect, since {policy} has its own noise; leave `sigma` out"


def _named(component: Any) -> Any:
    if isinstance(component, str):
        return {"name": component}
    if not isinstance(component, dict) or not isinstance(component.get("name"), str):
        raise ValueError(f"needs a `name`, as in {{name: file.py:factory}}; found {component}")
    return component


Component = Annotated[dict[str, Any], BeforeValidator(_named)]


class Checkpoint(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str = Field(description="File or folder to load into the policy")
    unpickle: bool = Field(False, description="Allow pickled objects, which can run code")
    loader: str | None = Field(None, description="`file.py:function` taking the policy and a path")
    ignore: tuple[str, ...] = Field((), description="Entries on which the actions do not depend")

    @field_validator("ignore", mode="before")
    @classmethod
    def _for_our_loaders(cls, names: Any, info: ValidationInfo) -> Any:
        if names and info.data.get("loader"):
            raise ValueError("has no effect, since your `loader` reads the file; remove it")
        return [names] if isinstance(names, str) else names


class CellSpec(Settings):
    """Everything that decides one cell's numbers. Any of it can be an axis."""

    env: Component = Field(description="The simulator's factory and its arguments")
    policy: Component = Field(description="The policy's factory and its arguments")
    value: Component | None = Field(None, description="Factory of a terminal value function")
    checkpoint: Checkpoint | None = Field(None, description="Weights for the policy")
    train: TrainSettings | None = Field(None, description="Optimise the policy in each cell")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where the policy runs")
    dtype: Literal["float32", "float64"] | None = Field(None, description="The policy's type")
    compile: bool | Literal["auto"] = Field("auto", description="Run fused kernels")

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _path_alone(cls, checkpoint: Any) -> Any:
        return {"path": checkpoint} if isinstance(checkpoint, str) else checkpoint

    @field_validator("train")
    @classmethod
    def _suits_the_settings(cls, train: TrainSettings | None, info: ValidationInfo) -> Any:
        if train and train.estimator:
            known_estimator(train.estimator, info.data.get("estimators"))
        if train and train.critic:
            require_suited_to_a_critic(Settings.model_construct(**info.data))
        return train

    def settings(self) -> Settings:
        """They know which were given, since a given `sigma` must have an effect."""
        values = {key: getattr(self, key) for key in _SETTINGS}
        return Settings.model_construct(self.model_fields_set & values.keys(), **values)


class Header(BaseModel):
    """The keys that affect no result, and may therefore change between runs on one store."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    name: str | None = Field(None, description="Title of the study")
    timeout: Real | None = Field(None, gt=0, le=1e9, description="Seconds that one task may take")
    files: list[str] | str = Field([], description="Further files that must not change")
    drop: list[str] = Field([], description="Result variables that are not stored")
    sweep: dict[str, Any] | None = Field(None, description="Axes, each a key and its values")

    @field_validator("drop", mode="before")
    @classmethod
    def _variables(cls, names: Any) -> Any:
        names = [names] if isinstance(names, str) else names or []
        known = [name for name in VARIABLES if name not in _NEVER_DROPPED]
        for name in names if isinstance(names, list) else ():
            if name in _NEVER_DROPPED:
                raise ValueError(f"{name} is needed to read and resume the store; remove it")
            if name not in known:
                raise ValueError(f"{name!r} is not a result; {suggestion(str(name), known)}")
        return names


_NEVER_DROPPED = (
    *("status", "error", "loss", "trajectory_count", "stop_reason"),
    *("method_version", "code_version"),
)
_SETTINGS = tuple(Settings.model_fields)
_KEYS = {
    (): [*CellSpec.model_fields, *Header.model_fields],
    ("checkpoint",): list(Checkpoint.model_fields),
    ("train",): list(TrainSettings.model_fields),
    ("train", "critic"): list(CriticSettings.model_fields),
}


def present_defaults() -> dict[str, Any]:
    """Each setting's default as JSON data, by dotted key."""
    sections: dict[str, type[BaseModel]] = {"": CellSpec, "train.": TrainSettings}
    return {
        prefix + name: to_jsonable_python(field.get_default(call_default_factory=True))
        for prefix, model in sections.items()
        for name, field in model.model_fields.items()
        if not field.is_required()
    }


def validated(model: type[Model], data: dict[str, Any]) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems: dict[str, str] = {}
        # A misspelt key is also a missing one, and the misspelling is the better message.
        for details in sorted(error.errors(), key=lambda details: details["type"] == "missing"):
            problems.setdefault(*_problem(details))
        raise InputError("\n".join(f"{key}: {text}" for key, text in problems.items())) from None


def _problem(details: ErrorDetails) -> tuple[str, str]:
    place, kind, found = details["loc"], details["type"], details["input"]
    key = ".".join(map(str, place[: 1 + sum(place[:k] in _KEYS for k in (1, 2))])) or "settings"
    if kind == "extra_forbidden":
        known = _KEYS[tuple(map(str, place[:-1]))]
        if "." in str(place[-1]):
            return key, "a dotted key belongs under `sweep`; elsewhere, nest it"
        return key, f"unknown key; {suggestion(str(place[-1]), known)}"
    if kind == "missing":
        return key, "this key is required"
    if kind == "value_error":
        message = details["msg"].removeprefix("Value error, ")
        return key, message.replace("an estimator;", "known;") if key == "estimators" else message
    if kind == "literal_error":
        choices = re.findall(r"'(\w+)'", details["ctx"]["expected"])
        return key, f"{found!r} is not known; {suggestion(str(found), choices)}"
    message = "needs keys and values" if kind in ("model_type", "dict_type") else details["msg"]
    message = message.replace("Input should be", "must be")
    hint = "; to try several values, put the key under `sweep`" if isinstance(found, list) else ""
    return key, f"{message}, found {'nothing' if found is None else repr(found)[:80]}{hint}"
