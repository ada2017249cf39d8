"""The settings as keywords, so that editors and `help` show them on every entry point."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from .settings import MethodName, Named, Settings

Function = TypeVar("Function", bound=Callable[..., Any])


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings`, which holds their defaults and meanings."""

    horizon: int
    trajectories: int
    max_trajectories: int | None
    block: int
    seed: int
    sigma: float
    discount: float
    reward_scale: float
    squash: float | None
    start: Literal["reset", "current"]
    warmup: int
    baseline: Literal["leave_one_out", "zero_noise", "none"]
    reward_to_go: bool
    estimators: Sequence[str | Named] | Named | None
    remedies: bool
    diagnose: bool
    aobg_gamma: float | None
    clip: float | None
    curvature: Sequence[MethodName] | MethodName | None
    direction: str | Named | Iterable[float]
    step_search: bool | None
    profile: int
    eigenvalues: int
    trace_probes: int
    action_hessian: bool
    keep_gradients: bool
    backend: str | Callable[..., object]
    compile: bool | Literal["auto"]
    check: bool


def shows_settings(function: Function) -> Function:
    """Put the settings in place of `**settings`, in the signature and the docstring."""
    signature = inspect.signature(function)
    parameters = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
    lines = [inspect.cleandoc(function.__doc__ or ""), "", "Settings:"]
    for name, field in Settings.model_fields.items():
        kind, annotation = inspect.Parameter.KEYWORD_ONLY, SettingsKeywords.__annotations__[name]
        parameters.append(
            inspect.Parameter(name, kind, default=field.default, annotation=annotation)
        )
        lines.append(textwrap.indent(f"{name}: {field.description}.", "    "))
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__doc__ = "\n".join(lines)
    return function
