"""How training went, and which way of training ended best."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from .axes import ITERATION, SEED, at_end, has_status, measured, setting_axes, text
from .regions import among, at, coordinates, positions, span
from .seeds import median
from .wording import counted, listed, number, where

RETURN = "episode_return"
LEVEL = 0.05
# With fewer, even two settings whose seeds do not overlap fail the rank test.
FEWEST_SEEDS = 4
_MOST_PROBLEMS, _MOST_RIVALS = 6, 3


def training(history: xr.Dataset) -> Iterator[str]:
    if ITERATION not in history.dims or "loss" not in history:
        return
    final, ways = at_end(history), ways_of_training(history, setting_axes(history))
    if RETURN not in history:
        yield from _losses(history, final)
        yield from _ranking(-_final_losses(final), ways, "lowest final loss", -1)
        return
    done = has_status(final, "done")
    if (running := done & final[RETURN].isnull()).any():
        yield (
            f"There is no final return{among(running.any(SEED), done.any(SEED))}, and so no "
            "ranking: most episodes were still running at the end. Train for longer, or shorten "
            "the episodes."
        )
    # The runs whose episodes have not ended may well be the best.
    returns = final_returns(final).where(~running.any([*ways, SEED]))
    yield from _ranking(returns, ways, "highest final return", 1)
    steps = measured(history, "simulator_steps")
    if returns.count() and ITERATION in steps.dims:
        steps = steps.sum(ITERATION).where(done)
        if (steps.max([*ways, SEED]) > 1.25 * steps.min([*ways, SEED])).any():
            yield f"The runs are not equally long: they took {span(steps)} simulator steps."


def ways_of_training(history: xr.Dataset, axes: list[str]) -> list[str]:
    """The axes along which outcomes can be compared. The others change their scale."""
    if RETURN in history:
        return [axis for axis in axes if not axis.startswith(("env", "train_episode_length"))]
    return [axis for axis in axes if axis.startswith("train")]


def final_returns(final: xr.Dataset) -> xr.DataArray:
    """Per cell. A training that diverged has -inf, and so ranks last, not nowhere."""
    return final[RETURN].where(~_gave_up(final), -np.inf)


def interquartile_mean(values: np.ndarray) -> tuple[float, float, float]:
    """Over seeds, with its 95% bootstrap interval. NaN is left out."""
    from scipy import stats

    def mean(x: np.ndarray, axis: int = 0) -> Any:
        cut = x.shape[axis] // 4
        return np.sort(x, axis).take(range(cut, x.shape[axis] - cut), axis).mean(axis)

    if len(values := values[~np.isnan(values)]) < 2 or not np.isfinite(values).all():
        return float(mean(values)) if len(values) else np.nan, np.nan, np.nan
    found = stats.bootstrap((values,), mean, method="percentile", rng=0).confidence_interval
    return float(mean(values)), float(found.low), float(found.high)


def with_interval(values: np.ndarray) -> str:
    """Such as "5.1 (4.7 to 5.6)", or "" without values."""
    middle, low, high = interquartile_mean(values)
    if not np.isfinite(middle):
        return "" if np.isnan(middle) else "diverged"
    return number(middle) + (f" ({number(low)} to {number(high)})" if low < high else "")


def _gave_up(final: xr.Dataset) -> xr.DataArray:
    return text(final, "error").astype(str).str.contains("NoGradientError")


def _final_losses(final: xr.Dataset) -> xr.DataArray:
    values = final["loss"].where(abs(final["loss"]) < np.inf, np.inf)
    return values.where(has_status(final, "done") | _gave_up(final))


def _losses(history: xr.Dataset, final: xr.Dataset) -> Iterator[str]:
    done = has_status(history, "done")
    losses = _final_losses(final).where(done)
    start = median(history["loss"].isel({ITERATION: 0}, drop=True).where(done))
    end, known = median(losses), done.any(SEED)
    if known.size == 1:
        which = "median loss" if int(done.sum()) > 1 else "loss"
        yield f"The {which} goes from {number(start.item())} to {number(end.item())}."
    elif (falls := end < start).any():
        yield f"The median loss ends below its start{among(falls, known)}."
    else:
        yield "The median loss ends below its start in no setting."
    if diverged := int((losses == np.inf).sum()):
        yield f"The loss ends non-finite in {diverged:,} of {counted(int(done.sum()), 'run')}."


def _ranking(gains: xr.DataArray, ways: list[str], best: str, sign: int) -> Iterator[str]:
    """Rank the `ways` in each problem. `gains` times `sign` are the values to show."""
    entered = (gains > -np.inf).any(SEED).sum(ways)
    contested = entered > (sign < 0)  # A loss with no rival has had its sentence.
    if int(contested.sum()) > _MOST_PROBLEMS:
        return
    for problem in positions(contested):
        rivals = gains.isel(problem, drop=True)
        seeds = {
            where(coordinates(rivals, way)): rivals.isel(way).dropna(SEED).values
            for way in positions(rivals.notnull().any(SEED))
        }
        names = sorted(seeds, key=lambda name: -interquartile_mean(seeds[name])[0])
        told = [f"{with_interval(sign * seeds[x])} with {x}" for x in names[: 1 + _MOST_RIVALS]]
        if len(names) == 1:
            yield f"The final return{at(gains, problem)} is {told[0].removesuffix(' with ')}."
            continue
        yield f"The {best}{at(gains, problem)} is {'; then '.join(told)}."
        if min(map(len, seeds.values())) >= FEWEST_SEEDS:
            yield _told_apart({name: seeds[name] for name in names})
    counts = gains.count(SEED).where(contested)
    if counts.max() > 1:
        yield "These are interquartile means over seeds, with 95% bootstrap intervals."
    if (entered > 1).any() and counts.where(counts > 0).min() < FEWEST_SEEDS:
        yield (
            f"With fewer than {FEWEST_SEEDS} seeds no settings can be told apart, and any interval "
            "is too narrow."
        )


def _told_apart(ranked: dict[str, np.ndarray]) -> str:
    """By a rank test of the first against each other, since few seeds make a bootstrap too sure."""
    from scipy import stats

    (_, first), *others = ranked.items()
    pvalues = stats.false_discovery_control(
        [stats.mannwhitneyu(first, x).pvalue for _, x in others]
    )
    close = [name for (name, _), p in zip(others, pvalues, strict=True) if p > LEVEL]
    if not close:
        return "The first is clearly ahead."
    which = "any other" if len(close) == len(others) > 1 else listed(f"({x})" for x in close)
    return f"The first cannot be told apart from {which}."
