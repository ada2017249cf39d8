"""Sentences on how far to step, and on why some settings have no answer."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from .axes import measured
from .regions import among, at, extreme, span
from .seeds import median
from .wording import commonest, percent

_PROFILE = ("profile_offset", "profile_loss", "profile_se")


def step(dataset: xr.Dataset, found: xr.Dataset) -> Iterator[str]:
    tried, size, curvature = found["curvature_tried"], found["step_size"], found["curvature"]
    if (steps := size > 0).any():
        size, gain = size.where(steps), found["step_gain"].where(steps)
        yield (
            f"The curvature and the noise allow a step of length {span(size)} against the "
            f"gradient{among(steps, tried)}, predicted to lower the loss by {span(gain)}."
        )
        if float(size.max()) > 2 * float(size.min()):
            yield f"The shortest is{at(size, extreme(size, np.nanargmin))}."
        yield _against_the_profile(dataset, steps)
    if (unbounded := ~steps & (curvature <= 0)).any():
        yield f"The curvature is not positive{among(unbounded, tried)}, so it sets no step length."
    if (stuck := ~steps & (curvature > 0)).any():
        yield f"The noise leaves no step that can be trusted to help{among(stuck, tried)}."
    if (unresolved := tried & ~steps & curvature.isnull()).any():
        yield f"The curvature is unresolved{among(unresolved, tried)}, so there is no step."
        if "curvature_note" in dataset:
            cells = unresolved & measured(dataset, "curvature").isnull()
            if reason := commonest(dataset["curvature_note"].where(cells, "")):
                yield f"The {'commonest ' if int(cells.sum()) > 1 else ''}reason: “{reason}”."


def _against_the_profile(dataset: xr.Dataset, steps: xr.DataArray) -> str:
    unchecked = "That prediction is local; set “profile” to measure the loss along the step."
    if "profile_loss" not in dataset:
        return unchecked
    with np.errstate(all="ignore"):
        fall, se = xr.apply_ufunc(
            _fall,
            *(dataset[name] for name in (*_PROFILE, "curvature", "step_size")),
            input_core_dims=[["profile_point"]] * len(_PROFILE) + [[], []],
            output_core_dims=[[], []],
            vectorize=True,
        )
    predicted = dataset["step_gain"].where(steps & (dataset["step_gain"] > 0))
    share, at_most = median(fall / predicted), median((fall + 2 * se) / predicted)
    if not share.count():
        return unchecked
    if (overshoots := at_most < 0.5).any():
        return (
            f"Step less far{among(overshoots, steps)}: the measured loss falls by under half of "
            "that prediction, or rises."
        )
    return f"The measured loss falls by {span(share, percent)} of that prediction."


def _fall(
    offset: np.ndarray, loss: np.ndarray, se: np.ndarray, curvature: float, step: float
) -> tuple[float, float]:
    """How far the profile has fallen at the step, and the standard error of that."""
    known = np.isfinite(offset)
    if not (step > 0 and known.any()):
        return np.nan, np.nan
    offset, loss, se = offset[known], loss[known], se[known]
    # With the parabola taken out, interpolation is exact for a quadratic loss.
    start, end = np.interp([0, -step], offset, loss - curvature * offset**2 / 2, left=np.nan)
    return start - end - curvature * step**2 / 2, float(np.interp(-step, offset, se))
