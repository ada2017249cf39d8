"""Sentences on which estimator to use, how sure that is, and which remedy helps."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import xarray as xr

from ...tasks.spec.remedies import is_label
from ...tasks.stats.stopping import CERTAIN, CLOSE, LIMIT
from ...tasks.stats.verdict import INCONCLUSIVE
from ..errors import plain
from .axes import SEED, estimator_names, is_numeric, measured, text
from .regions import among, at, extreme, span
from .wording import commonest, label, listed, with_error

_MOST_RANGES = 3
_STOPS = {
    CERTAIN: "The batch grew until the choice was certain{}.",
    CLOSE: "The best estimators are about equally good{}.",
    LIMIT: "The batch reached max_trajectories before the choice was settled{}.",
}


def choice(found: xr.Dataset) -> Iterator[str]:
    recommended = found["recommended"]
    known, undecided = recommended != "", recommended == INCONCLUSIVE
    votes = Counter(recommended.values[(known & ~undecided).values].tolist())
    if len(votes) > 1 and (ranges := list(_by_ranges(recommended))):
        yield from ranges
    elif votes:
        uses = (f"{plain(x)}{among(recommended == x, known)}" for x, _ in votes.most_common())
        yield f"Use {'; '.join(uses)}."
    if undecided.any():
        yield f"No estimator is clearly the best{among(undecided, known)}."


def _by_ranges(recommended: xr.DataArray) -> Iterator[str]:
    """Such as "Use pathwise up to k=300, and hybrid from k=3000", if one axis decides most."""
    settled = {
        str(axis): _unanimous(recommended, str(axis))
        for axis in recommended.dims
        if is_numeric(recommended[axis])
    }
    usable = {axis: names for axis, names in settled.items() if _is_simple(names)}
    if not usable:
        return
    axis = max(usable, key=lambda axis: np.mean([bool(name) for name in usable[axis]]))
    values, names = recommended[axis].values, usable[axis]
    parts = []
    for name, run in groupby(range(len(names)), names.__getitem__):
        places = list(run)
        low, high = (f"{plain(axis)}={label(values[k])}" for k in (places[0], places[-1]))
        if len(places) == 1:
            reach = f"at {low}"
        elif places[0] == 0:
            reach = f"up to {high}"
        else:
            last = places[-1] == len(names) - 1
            reach = f"from {low}" + ("" if last else f" to {label(values[places[-1]])}")
        parts += [f"{plain(name)} {reach}"] * bool(name)
    yield f"Use {', '.join(parts[:-1])}, and {parts[-1]}."
    others = [str(dim) for dim in recommended.dims if dim != axis and recommended.sizes[dim] > 1]
    decided = (~recommended.isin(["", INCONCLUSIVE])).any(others).values.ravel()
    if mixed := [label(x) for k, x in enumerate(values) if decided[k] and not names[k]]:
        yield f"At {plain(axis)}={listed(mixed)} it also depends on {listed(map(plain, others))}."


def _unanimous(recommended: xr.DataArray, axis: str) -> list[str]:
    """For each value of the axis, the estimator that all of its settings recommend, or ""."""
    rows = recommended.transpose(axis, ...).values.reshape(recommended.sizes[axis], -1)
    votes = (set(row.tolist()) for row in rows)
    return [x.pop() if len(x) == 1 and INCONCLUSIVE not in x else "" for x in votes]


def _is_simple(names: list[str]) -> bool:
    runs = [name for name, _ in groupby(names) if name]
    return 1 < len(set(runs)) == len(runs) <= _MOST_RANGES and 2 * names.count("") <= len(names)


def certainty(dataset: xr.Dataset, found: xr.Dataset) -> Iterator[str]:
    known = found["recommended"] != ""
    decided = known & (found["recommended"] != INCONCLUSIVE)
    for reason, sentence in _STOPS.items():
        if (stopped := found["stop_reason"] == reason).any():
            yield sentence.format(among(stopped, known))
    if (polled := decided & (found["voters"] > 1)).any():
        if (split := polled & (found["votes"] < found["voters"])).any():
            yield f"Some seeds disagree with the choice{among(split, known)}."
        else:
            yield "The seeds agree on each choice." if known.size > 1 else "The seeds agree."
    if found["jumps"].any():
        places, unmet = dataset["jump"], measured(dataset, "jump_crossings") == 0
        if (crossed := ((places != "") & ~unmet).any(SEED)).any():
            where = _commonest_places(places.where(~unmet, ""))
            yield f"The loss jumps at {where}{among(crossed, known)}, which pathwise cannot see."
        if (near := found["jumps"] & ~crossed).any():
            where = _commonest_places(places.where(unmet, ""))
            yield f"No trajectory crossed the jump at {where}{among(near, known)}."
    if (rare := found["rare_jump"]).any():
        yield (
            f"Too few trajectories crossed the jump to bound any error{among(rare, known)}, so "
            "use more."
        )


def _commonest_places(places: xr.DataArray) -> str:
    counts = Counter(filter(None, places.values.ravel().tolist()))
    return listed((plain(place) for place, _ in counts.most_common()), 3)


def change(dataset: xr.Dataset) -> Iterator[str]:
    """Whether the answer has changed along a run."""
    before, stood = text(dataset, "recommended_before"), measured(dataset, "recommended_for")
    changed, pooled = before != "", measured(dataset, "pooled_updates") > 1
    if changed.size == 1 and changed.item():
        yield (
            f"That has changed along the run: until {stood.item():,.0f} analysed updates before "
            f"its end, the answer was {plain(before.item())}."
        )
    elif changed.any():
        where = among(changed.any(SEED), pooled.any(SEED))
        yield f"The answer changed along the run{where}; it was {commonest(before)} before."
    elif (pooled & (text(dataset, "recommended") != INCONCLUSIVE)).any():
        yield "The answer did not change along the run."


def scope(dataset: xr.Dataset) -> Iterator[str]:
    if measured(dataset, "variance", "adaptive").count():
        yield (
            "This ranks the errors of one window's gradient. It is no advice against training "
            "with adaptive, which accepts a bias in order to learn faster."
        )


def reason(dataset: xr.Dataset) -> Iterator[str]:
    if "verdict" in dataset and len(set(dataset["verdict"].values.flat) - {""}) == 1:
        yield f"The reason: “{commonest(dataset['verdict'])}”."


def remedy(dataset: xr.Dataset, found: xr.Dataset) -> Iterator[str]:
    best, cosine, plain_cosine = (found[x] for x in ("best_remedy", "cosine", "pathwise_cosine"))
    if (same := best == "pathwise").any():
        yield f"No remedy clearly helps{among(same, best != '')}."
    if (ranked := cosine.notnull() & ~same).any():
        place = extreme((cosine - plain_cosine.fillna(0)).where(ranked), np.nanargmax)
        here = found.isel(place)
        size = with_error(float(here["cosine"]), float(here["cosine_se"]))
        rival = float(here["pathwise_cosine"])
        against = "" if np.isnan(rival) else f", against {rival:.2f} for pathwise"
        name = plain(here["best_remedy"].item())
        if int(ranked.sum()) == 1:
            yield (
                f"The best remedy{at(best, place)} is {name}: its cosine with the true gradient "
                f"is {size}{against}."
            )
        else:
            sizes = span(cosine.where(ranked), "{:.2f}".format)
            yield f"Each setting's best remedy has a cosine of {sizes} with the true gradient."
            yield f"The one that helps most is {name}{at(best, place)}: {size}{against}."
    if (lost := (best != "") & ~ranked & ~same).any():
        yield (
            f"The remedies cannot be ranked{among(lost, best != '')}, because the batch does not "
            "show which way the true gradient points."
        )
    # A ladder's labels differ between cells, so only a stated reason marks one that did not run.
    names = filter(is_label, estimator_names(dataset) if "estimator_note" in dataset else ())
    if skipped := [x for x in names if (dataset["estimator_note"].sel(estimator=x) != "").any()]:
        why = commonest(dataset["estimator_note"].sel(estimator=skipped))
        yield f"Not measured: {listed(map(plain, skipped))} ({why})."
