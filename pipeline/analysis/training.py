"""Sentences on how training went."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from .axes import ITERATION, SEED, at_end, has_status, setting_axes
from .regions import among, at, coordinates, positions
from .seeds import median, over_seeds
from .wording import counted, number, where


def training(history: xr.Dataset) -> Iterator[str]:
    if ITERATION not in history.dims or "loss" not in history:
        return
    done = has_status(history, "done")
    final = at_end(history)["loss"]
    diverged = done & ~(abs(final) < np.inf)
    final = final.where(~diverged, np.inf).where(done)  # A diverged run ranks last, not nowhere.
    start = median(history["loss"].isel({ITERATION: 0}, drop=True).where(done))
    end, known = median(final), done.any(SEED)
    if known.size == 1:
        which = "median loss" if int(done.sum()) > 1 else "loss"
        yield f"The {which} goes from {number(start.item())} to {number(end.item())}."
    elif (falls := end < start).any():
        yield f"The median loss ends below its start{among(falls, known)}."
    else:
        yield "The median loss ends below its start in no setting."
    if diverged.any():
        runs = counted(int(done.sum()), "run")
        yield f"The loss ends non-finite in {int(diverged.sum()):,} of {runs}."
    yield from _best(over_seeds(final), setting_axes(history))


def _best(final: xr.DataArray, axes: list[str]) -> Iterator[str]:
    """Rank ways of training. Other axes may change the problem, and so the scale of the loss."""
    ways = [axis for axis in axes if axis.startswith("train_")]
    if not ways:
        return
    contested = (final.sel(statistic="median", drop=True) < np.inf).sum(ways) > 1
    for problem in positions(contested) if int(contested.sum()) <= 4 else ():
        rivals = final.isel(problem, drop=True)
        middle = rivals.sel(statistic="median", drop=True)
        ranked = sorted(positions(middle.notnull()), key=lambda way: float(middle[way]))
        best, second = (rivals.isel(way) for way in ranked[:2])
        gap = float(second.sel(statistic="low") - best.sel(statistic="high"))
        if np.isnan(gap):
            spread = "one seed cannot say whether that gap is real"
        else:
            spread = f"their ranges over seeds {'do not overlap' if gap > 0 else 'overlap'}"
        first, next_best = (
            f"{number(float(middle[way]))} with {where(coordinates(middle, way))}"
            for way in ranked[:2]
        )
        yield f"The lowest final loss{at(final, problem)} is {first}, then {next_best}; {spread}."
