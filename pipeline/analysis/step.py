"""Sentences on how far to step, and on why some settings have no answer."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from .axes import measured
from .regions import among, at, extreme, span
from .seeds import median
from .wording import commonest, counted, number, percent, with_error

_PROFILE = ("profile_offset", "profile_loss", "profile_se")


def measured_step(found: xr.Dataset) -> Iterator[str]:
    size, gain = found["best_step"], found["best_gain"]
    known = found["seeds"] > 0
    if (steps := size > 0).any():
        size, gain = size.where(steps), gain.where(steps)
        if int(steps.sum()) == 1:
            fall = with_error(float(gain.max()), float(found["best_gain_se"].where(steps).max()))
            length = number(float(size.max()))
        else:
            fall, length = span(gain), span(size)
        yield f"A step of length {length} lowers the loss by {fall}{among(steps, known)}."
    if (stuck := found["best_step"] == 0).any():
        yield f"No step that was tried clearly lowers the loss{among(stuck, known)}."


def step(dataset: xr.Dataset, found: xr.Dataset) -> Iterator[str]:
    """The measured step with its limits, and the parabola's where none was measured."""
    yield from measured_step(found)
    size = found["best_step"].where(found["best_step"] > 0)
    if size.count() and float(size.max()) > 2 * float(size.min()):
        yield f"The shortest is{at(size, extreme(size, np.nanargmin))}."
    if size.count() and "step_note" in dataset:
        notes = dataset["step_note"].where(dataset["best_step"] > 0, "")
        if note := commonest(notes):
            cells = counted(int((notes != "").sum()), "cell")
            yield f"The step comes with a note in {cells}, such as “{note}”."
    yield from _parabola(dataset, found, found["best_step"].isnull())


def _parabola(dataset: xr.Dataset, found: xr.Dataset, wanted: xr.DataArray) -> Iterator[str]:
    tried = found["curvature_tried"]
    size, curvature = found["step_size"].where(wanted), found["curvature"].where(wanted)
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
    if (unresolved := tried & wanted & ~steps & curvature.isnull()).any():
        yield f"The curvature is unresolved{among(unresolved, tried)}, so there is no step."
        if "curvature_note" in dataset:
            cells = unresolved & measured(dataset, "curvature").isnull()
            if reason := commonest(dataset["curvature_note"].where(cells, "")):
                yield f"The {'commonest ' if int(cells.sum()) > 1 else ''}reason: “{reason}”."


def _against_the_profile(dataset: xr.Dataset, steps: xr.DataArray) -> str:
    unchecked = "That prediction is local; set “step_search” to measure the step."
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
