"""The estimate stage: merged rollouts become the gradient half of a result."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..spec.results import VARIABLES
from ..spec.settings import ESTIMATORS, Settings
from ..stats.covariance import Array
from ..stats.verdict import decide, upper
from .block import Capabilities, GradientStats
from .rows import Row, Rows
from .rules import RULES

# The tail of fewer trajectories than this says nothing.
FEWEST_FOR_TAILS = 64


@dataclass(frozen=True)
class Estimate:
    names: list[str]
    values: dict[str, Any]
    direction: Array | None
    """A unit vector, or None if the gradient is zero or not finite."""
    capabilities: Capabilities
    warnings: list[str]
    steps: int


def channels_for(settings: Settings, with_direction: bool) -> set[str]:
    names = list(settings.estimators or ESTIMATORS)
    if with_direction and isinstance(settings.direction, str):
        names.append(settings.direction)
    return set().union(*(RULES[name].channels for name in names))


@np.errstate(all="ignore")
def estimate(
    rollouts: GradientStats, settings: Settings, sizes: list[int], precision: float
) -> Estimate:
    capabilities, source = rollouts.capabilities, Rows(rollouts, settings, precision)
    applicable = [
        x
        for x in ESTIMATORS
        if x in ("score", "pathwise") or not RULES[x].skip_reason(capabilities)
    ]
    names = list(settings.estimators or applicable + ["hybrid"] * bool(capabilities.no_score))
    rows = {name: source.row(name) for name in names}
    values = _columns(list(rows.values()), sizes, settings) | _signal(list(rows.values()), settings)

    loss, bias = rollouts.loss, source.bias("pathwise")
    values["loss"] = loss.mean[0, 0] if loss.count else math.nan
    values["loss_se"] = np.sqrt(loss.covariance[0, 0] / loss.count)
    values["covariance"] = source.covariance()
    for name in ("pvalue", "squared", "detectable"):
        values[f"bias_{name}"] = getattr(bias, name, math.nan)
    values["recommended"], values["verdict"] = decide(
        rows, bias, loss.count, capabilities.no_pathwise
    )
    for name in rollouts.kept[0] if rollouts.kept else ():
        parts = [block[name] for block in rollouts.kept]
        values[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if settings.keep_gradients and capabilities.no_pathwise and "pathwise" in names:
        values["pathwise_gradients"] = np.full((settings.trajectories, sum(sizes)), np.nan, "f4")
    if capabilities.no_score and "score_gradients" in values:
        values["score_gradients"] = np.full_like(values["score_gradients"], np.nan)

    warnings = _warnings(rows, rollouts, settings)
    return Estimate(
        names, values, _direction(source, settings), capabilities, warnings, rollouts.steps
    )


def _columns(rows: list[Row], sizes: list[int], settings: Settings) -> dict[str, Any]:
    lengths = {"parameter": sum(sizes), "tensor": len(sizes)}
    columns: dict[str, Any] = {}
    for name, variable in VARIABLES.items():
        wanted = settings.clip is not None or not name.startswith("clip")
        if variable.dims[:1] == ("estimator",) and name != "cosine" and wanted:
            shape = [lengths[dim] for dim in variable.dims[1:]]
            blank = "" if variable.dtype is str else np.full(shape, np.nan)
            columns[name] = np.array([row.values.get(name, blank) for row in rows])
    norms = columns["gradient_norm"]
    cosine = columns["gradient"] @ columns["gradient"].T / np.outer(norms, norms)
    return columns | {"cosine": cosine.clip(-1, 1)}


def _signal(rows: list[Row], settings: Settings) -> dict[str, Any]:
    """Ratios to the true gradient's squared norm, which the surest estimator gives."""
    surest = min((row for row in rows if math.isfinite(upper(row))), key=upper, default=None)
    if surest is None:
        return {}
    noise = surest["variance"] / (settings.trajectories - surest["nonfinite"])
    signal = np.float64(max(surest["gradient_norm"] ** 2 - noise, 0.0))
    return {
        "snr": signal / np.array([row["mse"] for row in rows]),
        "noise_scale": np.array([row["variance"] for row in rows]) / signal,
    }


def _direction(source: Rows, settings: Settings) -> Array | None:
    if not isinstance(settings.direction, str):
        vector = np.array(settings.direction)
    elif source.computed(settings.direction):
        vector = source.row(settings.direction).values.get("gradient", np.zeros(1))
    else:
        return None
    largest = np.abs(vector).max()
    if not 0 < largest < math.inf:
        return None
    unit: Array = vector / largest / np.linalg.norm(vector / largest)
    return unit


def _warnings(rows: dict[str, Row], rollouts: GradientStats, settings: Settings) -> list[str]:
    n, capabilities = settings.trajectories, rollouts.capabilities
    found = list(filter(None, [capabilities.no_score, capabilities.policy_warning]))
    if rollouts.loss.count < n:
        found.append(
            f"{n - rollouts.loss.count} of {n} trajectories have a non-finite loss and are left out"
        )
    lost = {name: int(row["nonfinite"]) for name, row in rows.items()}
    lost = {name: count for name, count in lost.items() if count > n - rollouts.loss.count}
    if lost:
        found.append(
            f"up to {max(lost.values())} of {n} trajectories have a non-finite gradient and are "
            f"left out of {', '.join(lost)}, which may bias the rest"
        )
    if (
        capabilities.no_pathwise
        and not capabilities.not_differentiable
        and "pathwise" in rollouts.channels
    ):
        found.append(f"pathwise is {capabilities.no_pathwise}")
    for name in ("score", "pathwise"):
        if name in rows and rows[name].few_share > 0.5 and n >= FEWEST_FOR_TAILS:
            found.append(
                f"a few trajectories carry {rows[name].few_share:.0%} of the {name} variance, so "
                "it is uncertain and may be far larger"
            )
    return found
