"""Sentences on where pathwise has a lower error than score, and where that ends."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ..errors import plain
from .axes import SEED, estimator_names, is_numeric, measured, setting_axes
from .comparison import IF_UNBIASED, PairwiseComparison
from .regions import among, at, positions, span
from .wording import commonest, label, listed


def winner(dataset: xr.Dataset, found: xr.Dataset) -> Iterator[str]:
    lead, ratio = found["lead"], found["error_ratio"]
    known = lead.notnull()
    if not known.any():
        yield from _no_comparison(dataset)
        return
    crossings = list(crossovers(dataset, lead))
    yield from crossings
    wins, losses, unclear = lead == 1, lead == -1, lead == 0
    for name, mask, factor in [("Pathwise", wins, 1 / ratio), ("Score", losses, ratio)]:
        if mask.any():
            loser = measured(dataset, "mse", "score" if name == "Pathwise" else "pathwise")
            bound = bool((loser.isnull().any(SEED) & mask).any())
            margin = _margin(factor.where(mask), "at least" if bound else "about")
            yield f"{name} has the lower error{among(mask, known)}{margin}."
    if (conditional := lead == IF_UNBIASED).any():
        margin = _margin(1 / found["variance_ratio"].where(conditional))
        yield (
            f"Pathwise has the lower variance{among(conditional, known)}{margin}, but wins "
            "there only if it is unbiased: the batch cannot rule out a bias large enough to make "
            "it lose."
        )
    if unclear.any():
        yield f"The errors of pathwise and score are too uncertain to rank{among(unclear, known)}."
    if not crossings and (abs(lead) > 0).any() and (axes := _numeric_axes(dataset)):
        yield f"No clear crossover is seen along {listed(map(plain, axes))} in the range swept."
    dropped = (measured(dataset, "nonfinite", "pathwise") > 0).any(SEED)
    if (spared := dropped & (lead > 0)).any():
        yield f"Pathwise leads only after dropping non-finite trajectories{among(spared, known)}."


def _margin(factor: xr.DataArray, how: str = "about") -> str:
    return f", by a factor of {how} {span(factor)}" if float(factor.max()) < np.inf else ""


def _no_comparison(dataset: xr.Dataset) -> Iterator[str]:
    for name in ("pathwise", "score"):
        if measured(dataset, "variance", name).isnull().all():
            notes = dataset.get("estimator_note")
            listed_here = notes is not None and name in notes["estimator"]
            reason = commonest(dataset["estimator_note"].sel(estimator=name)) if listed_here else ""
            if listed_here or len(estimator_names(dataset)) > 1:
                yield f"There is no {name} gradient to compare" + (
                    f": {reason}." if reason else "."
                )
            return
    if "error_note" in dataset and (note := commonest(dataset["error_note"])):
        yield f"The errors of pathwise and score cannot be compared, since {note}."
        return
    yield "No cell holds the error of both pathwise and score, and variance alone cannot rank them."


def _numeric_axes(dataset: xr.Dataset) -> list[str]:
    return [a for a in setting_axes(dataset) if dataset.sizes[a] > 1 and is_numeric(dataset[a])]


def crossovers(dataset: xr.Dataset, lead: xr.DataArray) -> Iterator[str]:
    crossing = [a for a in _numeric_axes(dataset) if ((lead > 0).any(a) & (lead < 0).any(a)).any()]
    # The axis that decides most often comes first.
    lines = {axis: PairwiseComparison().crossover(dataset, axis) for axis in crossing}
    crossing.sort(key=lambda axis: -float((lines[axis]["crossings"] > 0).mean()))
    for axis in crossing[:2]:
        yield from _along(plain(axis), lines[axis], lead.notnull().any(axis))


def _along(axis: str, crossover: xr.Dataset, known: xr.DataArray) -> Iterator[str]:
    for leader, verb in [("pathwise", "stops"), ("score", "starts")]:
        crosses = (crossover["crossings"] > 0) & (crossover["leader"] == leader)
        if not crosses.any():
            continue
        opening = f"As {axis} rises, pathwise {verb} beating score"
        if int(crosses.sum()) <= 3:
            places = [_bracket(crossover.isel(p)) + at(crosses, p) for p in positions(crosses)]
            yield f"{opening} {', and '.join(places)}."
        else:
            low, high = (
                crossover["low"].where(crosses).min(),
                crossover["high"].where(crosses).max(),
            )
            yield (
                f"{opening} somewhere between {label(float(low))} and {label(float(high))}, in "
                f"{int(crosses.sum()):,} of {int(known.sum()):,} combinations of the other axes."
            )
    if ((crossover["crossings"] > 0) & crossover["assumes_unbiased"]).any():
        yield "That holds if pathwise has no bias that the test missed."
    if (crossover["crossings"] > 1).any():
        yield f"Further along {axis} the lead changes hands again, so this is not one threshold."


def _bracket(line: xr.Dataset) -> str:
    return f"between {label(float(line['low']))} and {label(float(line['high']))}"
