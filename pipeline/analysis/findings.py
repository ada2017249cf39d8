"""One record per setting: who wins, whether pathwise is biased, the batch and the step to take."""

import numpy as np
import xarray as xr

from ...tasks.stats.jumps import FEWEST_CROSSINGS
from ...tasks.stats.stopping import CERTAIN, CLOSE, LIMIT
from ...tasks.stats.verdict import INCONCLUSIVE
from .axes import SEED, curvature_tried, estimator_names, has_status, measured, text
from .bias import pooled_pvalue, rejected
from .comparison import PairwiseComparison
from .seeds import majority, median


def findings(dataset: xr.Dataset) -> xr.Dataset:
    """Reduce the seeds of a dataset that `in_memory` and `at_end` have prepared."""
    done, tried = has_status(dataset, "done"), curvature_tried(dataset)
    pvalue, recommended = pooled_pvalue(dataset), recommendation(dataset)
    # Where no estimator is recommended, an unbiased one is at least safe.
    has_cv = measured(dataset, "variance", "score_cv").notnull().any(SEED)
    undecided = recommended.isin([INCONCLUSIVE, ""])
    trusted = xr.where(undecided, xr.where(has_cv, "score_cv", "score"), recommended)
    signal = _of(dataset, "snr", trusted) * _of(dataset, "mse", trusted)
    found = {
        "seeds": done.sum(SEED),
        "loss": _typical(measured(dataset, "loss"), done),
        "score_variance": median(measured(dataset, "variance", "score")),
        "pathwise_variance": median(measured(dataset, "variance", "pathwise")),
        "variance_ratio": PairwiseComparison(variable="variance").ratio(dataset),
        "error_ratio": PairwiseComparison().ratio(dataset),
        "lead": PairwiseComparison().lead(dataset),
        "bias_pvalue": pvalue,
        "biased": rejected(pvalue),
        "bias": _relative(measured(dataset, "bias_squared"), signal),
        "bias_detectable": _relative(measured(dataset, "bias_detectable"), signal),
        "bias_unseen": _relative(_hidden_bias(dataset), signal),
        "recommended": recommended,
        "bounded": _of(dataset, "mse", trusted).notnull().any(SEED),
        "noise_scale": _noise_scale(dataset, trusted),
        "noise_scale_low": median(_of(dataset, "noise_scale_low", trusted)),
        "noise_scale_high": median(_of(dataset, "noise_scale_high", trusted)),
        "curvature_tried": tried.any(SEED),
        "curvature": _typical(measured(dataset, "curvature"), tried),
        "step_size": _typical(measured(dataset, "step_size"), tried),
        "step_gain": _typical(measured(dataset, "step_gain"), tried),
    }
    found |= _certainty(dataset, recommended) | _step(dataset) | _remedy(dataset)
    return xr.Dataset({name: array.drop_attrs() for name, array in found.items()})


def recommendation(dataset: xr.Dataset) -> xr.DataArray:
    """The estimator that most seeds recommend, else "inconclusive", or "" with no verdict."""
    if "recommended" not in dataset:
        return xr.full_like(has_status(dataset, "done").any(SEED), "", dtype=str)
    verdicts = dataset["recommended"]
    judged = verdicts != ""
    choice: xr.DataArray = xr.where(judged.any(SEED), INCONCLUSIVE, "")
    for name in estimator_names(dataset):
        choice = xr.where(majority(verdicts == name, judged), name, choice)
    return choice


def _certainty(dataset: xr.Dataset, recommended: xr.DataArray) -> dict[str, xr.DataArray]:
    verdicts, stops = text(dataset, "recommended"), text(dataset, "stop_reason")
    grown, jumps = stops != "", text(dataset, "jump") != ""
    stop = xr.where(majority(stops != LIMIT, grown), CLOSE, xr.where(grown.any(SEED), LIMIT, ""))
    few = measured(dataset, "jump_crossings") < FEWEST_CROSSINGS
    # Pooled updates, or a batch so large that the jump is out of reach, bound the error even so.
    bounded = measured(dataset, "mse_high", "score").notnull()
    return {
        "votes": (verdicts == recommended).sum(SEED),
        "voters": (verdicts != "").sum(SEED),
        "stop_reason": xr.where(majority(stops == CERTAIN, grown), CERTAIN, stop),
        "jumps": jumps.any(SEED),
        "rare_jump": majority(few & ~bounded, jumps),
    }


def _step(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """Medians over the seeds that found a step, or 0 unless most did."""
    step = measured(dataset, "best_step")
    searched, agreed = step.notnull().any(SEED), majority(step > 0, step.notnull())
    return {
        name: median(measured(dataset, name).where(step > 0)).where(agreed, 0).where(searched)
        for name in ("best_step", "best_gain", "best_gain_se")
    }


def best_remedy(dataset: xr.Dataset) -> xr.DataArray:
    """The remedy that the most seeds name. The higher cosine breaks a tie."""
    named = text(dataset, "best_remedy")
    best, most = xr.where((named != "").any(SEED), INCONCLUSIVE, ""), xr.DataArray(0.5)
    for name in sorted(set(named.values.flat) & set(estimator_names(dataset))):
        cosine = median(measured(dataset, "true_cosine", name))
        support = (named == name).sum(SEED) + cosine.fillna(0) / 4
        best, most = xr.where(support > most, name, best), xr.where(support > most, support, most)
    return best  # type: ignore[no-any-return]


def _remedy(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    best = best_remedy(dataset)
    return {
        "best_remedy": best,
        "cosine": median(_of(dataset, "true_cosine", best)),
        "cosine_se": median(_of(dataset, "true_cosine_se", best)),
        "pathwise_cosine": median(measured(dataset, "true_cosine", "pathwise")),
    }


def _hidden_bias(dataset: xr.Dataset) -> xr.DataArray:
    """`bias_detectable` knows neither the earlier updates nor unseen jumps. The error does."""
    detectable = measured(dataset, "bias_detectable")
    more = (measured(dataset, "pooled_updates") > 1) | (measured(dataset, "unseen_weight") > 0)
    return measured(dataset, "mse_high", "pathwise").where(more).fillna(detectable)


def _typical(array: xr.DataArray, tried: xr.DataArray) -> xr.DataArray:
    """The median, or NaN unless most of the seeds have a value."""
    return median(array).where(majority(array.notnull(), tried))


def _of(dataset: xr.Dataset, name: str, estimators: xr.DataArray) -> xr.DataArray:
    """A variable of the estimator that is named for each setting."""
    value = measured(dataset, name, "")
    for estimator in np.unique(estimators).tolist():
        value = measured(dataset, name, estimator).where(estimators == estimator, value)
    return value


def _noise_scale(dataset: xr.Dataset, estimators: xr.DataArray) -> xr.DataArray:
    """A gradient too small to resolve needs more trajectories than any other, not none."""
    estimated = _of(dataset, "mse", estimators).notnull()
    return median(_of(dataset, "noise_scale", estimators).fillna(np.inf).where(estimated))


def _relative(squared: xr.DataArray, signal: xr.DataArray) -> xr.DataArray:
    """A length over that of the gradient, from their squares. Infinite if the latter is lost."""
    ratio = (squared.clip(min=0) / signal.where(signal > 0)) ** 0.5
    return median(ratio.fillna(np.inf).where(squared.notnull()))
