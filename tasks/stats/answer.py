"""The errors, the batch that is needed and the verdict, from a series of one or more updates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..spec.remedies import is_label
from ..spec.results import Result
from .bias import SquaredMean, pooled_mean
from .errors import Errors, Interval, Z, errors_of, variances_of
from .evidence import Evidence
from .jumps import FEWEST_CROSSINGS
from .pool import SETTLED, Series, Update
from .unseen import outlier_weight, unseen_bias
from .verdict import ALARM, INCONCLUSIVE, Contest, decide

HEAVY_TAILS = "a few trajectories carry"
# An event that so many trajectories all missed is rarer than 1 in 100, or than 1 in 300.
NO_FALLS, OUT_OF_REACH = 300, 1000
# Only batches that missed a jump pass for calm, so the gradient must outlast one this much larger.
CLEAR_OF_JUMPS = 2.0
_UNKNOWN = Interval(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Answer:
    result: Result
    errors: Mapping[str, Errors]
    unbounded: str
    """Why nothing that a jump could change has an upper bound, or ""."""
    few_crossed: bool
    """Whether that is so for the latest batch alone."""
    outweighed: bool
    """Whether one unseen jump would outweigh all the differences that were seen."""


@np.errstate(all="ignore")
def answer(
    series: Series, evidence: Evidence, bias: SquaredMean | None, batch_size: int, z: float = Z
) -> Answer:
    """`evidence` and `bias`, which is that of pathwise, are those of the latest update alone."""
    latest, count = series.rows[-1], int(series("trajectory_count").sum())
    if bias and len(series.rows) > 1:
        bias = pooled_mean(series("bias_squared"), series("bias_detectable"))
    jump = next(filter(None, (row["jump"] for row in reversed(series.rows))), "")
    crossings = float(np.nansum(series("jump_crossings")))
    biased = bool(jump or evidence.suspects_pathwise or (bias and bias.pvalue < ALARM))
    errors = errors_of(series, batch_size, biased, z)
    fall_weight = latest["unseen_weight"] if evidence.may_fall else 0.0
    unbounded = _unbounded(fall_weight, jump, crossings, count)
    # What one batch alone reports needs crossings of its own.
    few = bool(unbounded) or (crossings > 0 and not latest["jump_crossings"] >= FEWEST_CROSSINGS)

    previous = series.rows[-2] if len(series.rows) > 1 else {}
    contest = Contest(
        errors=errors,
        bias=bias,
        count=count,
        updates=len(series.rows),
        jump=jump,
        crossings=crossings,
        unbounded=unbounded,
        previous=previous.get("recommended", ""),
        unseen=unseen_bias(series),
        outliers=outlier_weight(series) > 0,
    )
    recommended, verdict = decide(contest, evidence)
    values = {"recommended": recommended, **_history(recommended, previous)}
    if earlier := values["recommended_before"]:
        verdict += f"; until {values['recommended_for']} updates ago the answer was {earlier}"
    values |= {"verdict": verdict, "best_remedy": _best_remedy(series, errors, few)}
    values |= {"bias_pvalue": bias.pvalue if bias else math.nan, "pooled_updates": contest.updates}

    passes = bool(bias and bias.pvalue >= ALARM and contest.updates >= SETTLED)
    outweighed = count < min(NO_FALLS, latest["unseen_weight"])
    passes = passes and not contest.pathwise_is_mute
    signal = _signal(errors, passes, contest.unseen if count < NO_FALLS else 0.0, z)
    own = {name: x.variance for name, x in errors.items()}
    if contest.updates > 1:  # A calm batch may have missed the rare rows that the others met.
        alone = variances_of(Series([latest]))
        own = {name: replace(x, high=max(x.high, own[name].high)) for name, x in alone.items()}
    elif z != Z:
        own = variances_of(series)
    rows = [
        _reported(name, x, own[name], signal, contest, few)
        if (x := errors.get(name))
        else _columns(_UNKNOWN, _UNKNOWN, _UNKNOWN, math.nan, "")
        for name in latest["variance"]
    ]
    values |= {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return Answer(Result(values), errors, unbounded, few, outweighed)


def _unbounded(fall_weight: float, jump: str, crossings: float, count: int) -> str:
    if jump and crossings < FEWEST_CROSSINGS and (crossings or count < OUT_OF_REACH):
        return f"too few trajectories crossed the jump at {jump}"
    if not jump and count < min(NO_FALLS, fall_weight):
        return (
            f"none of the {count} trajectories fell, and a rare fall would outweigh all their "
            "other differences"
        )
    return ""


def _history(recommended: str, previous: Update) -> dict[str, object]:
    stood = previous.get("recommended_for", 0)
    before = previous.get("recommended_before", "")
    if recommended == previous.get("recommended"):
        return {"recommended_for": stood + 1, "recommended_before": before}
    before = previous["recommended"] if stood >= SETTLED else before
    return {"recommended_for": 1, "recommended_before": "" if before == recommended else before}


def _signal(
    errors: Mapping[str, Errors], pathwise_passes: bool, unseen: float, z: float
) -> Interval:
    """The true gradient's squared norm, by the estimator that brackets it most narrowly.

    Its value is NaN where it may be 0. Pathwise gives one even so, once it has passed the bias test
    for some updates, but the interval allows for the bias that the test could miss.
    """
    found = []
    for x in errors.values():
        if not x.heavy and math.isfinite(x.bias.high + x.signal.se):
            shift = math.sqrt(max(x.bias.high, unseen))  # An unseen jump misleads score as well.
            low = max(math.sqrt(x.signal.low(z)) - shift, 0.0) ** 2
            low *= x.signal.squared > CLEAR_OF_JUMPS**2 * unseen
            high = (math.sqrt(x.signal.high(x.reach)) + shift) ** 2
            found.append(Interval(x.signal.squared if low else math.nan, low, high))
    best = min(found, key=lambda x: (not x.low, x.high - x.low), default=_UNKNOWN)
    own = errors.get("pathwise") if pathwise_passes else None
    if own and not own.heavy and own.signal.low(z) > 0 and best.low == 0:
        return Interval(min(own.signal.squared, best.high), 0.0, best.high)
    return best


def _reported(
    name: str, pooled: Errors, variance: Interval, signal: Interval, contest: Contest, few: bool
) -> dict[str, object]:
    mse, scale = pooled.mse, pooled.variance.over(signal)
    note = contest.unbounded
    if pooled.heavy and not note:
        note = f"{HEAVY_TAILS} the {name} variance, so it may be far larger"
    if pooled.heavy or few:
        variance = Interval(variance.value, variance.low, math.inf)
    if not note and not math.isfinite(mse.high):
        note = "its bias could not be measured against an unbiased estimator"
    if note:
        mse = Interval(mse.value, mse.low, math.inf)
    elif math.isnan(signal.value):
        note = "the gradient cannot be told from zero"
    elif contest.may_have_missed_a_jump:
        note = f"a rare jump that all {contest.count} trajectories missed could cancel the gradient"
    if note:
        least = math.nan if contest.unbounded else np.divide(pooled.variance.low, signal.high)
        scale = Interval(math.nan, least, math.inf)
    return _columns(variance, mse, scale, math.nan if note else signal.value, note)


def _columns(
    variance: Interval, mse: Interval, scale: Interval, signal: float, note: str
) -> dict[str, object]:
    """An upper end that is not known is NaN, and so is an error that has none."""
    columns = {"mse": mse.value, "mse_se": mse.se, "variance_se": variance.se}
    columns |= {"noise_scale": scale.value, "snr": np.divide(signal, mse.value)}
    for name, interval in {"variance": variance, "mse": mse, "noise_scale": scale}.items():
        columns |= {f"{name}_low": interval.low, f"{name}_high": interval.high}
        if not math.isfinite(interval.high) and (interval is not scale or note):
            unknown = {name, f"{name}_se", f"{name}_high"} & columns.keys()
            columns |= dict.fromkeys(unknown, math.nan)
    return {**columns, "error_note": note}


def _best_remedy(series: Series, errors: Mapping[str, Errors], few_crossed: bool) -> str:
    """By cosine, since Adam and norm clipping ignore a gradient's length."""
    if not any(map(_is_damped, series.rows[-1]["variance"])):
        return ""
    plain = "pathwise" in errors and not errors["pathwise"].nonfinite
    cosine, se = (series(key, "pathwise") for key in ("true_cosine", "true_cosine_se"))
    # An exploding gradient points anywhere, and that doubt is no reason to keep it.
    se, gains = se if plain and not errors["pathwise"].heavy else np.zeros(len(se)), {}
    for name in filter(_is_damped, errors):
        gain = series("true_cosine", name) - (cosine if plain else 0.0)
        doubt = np.hypot(series("true_cosine_se", name), se)
        known = np.isfinite(gain + doubt)
        known[-1] &= not few_crossed
        if gain[known].sum() > Z * np.linalg.norm(doubt[known]):
            gains[name] = gain[known].mean()
    return max(gains, key=gains.__getitem__, default="pathwise" if plain else INCONCLUSIVE)


def _is_damped(name: str) -> bool:
    return is_label(name) and not name.startswith("gae")
