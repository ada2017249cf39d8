"""One answer from a run whose updates were each judged alone, as a new `Window` judges them."""

import numpy as np
import xarray as xr

from ...tasks.spec.results import Result
from ...tasks.spec.settings import Settings
from ...tasks.stats.answer import answer
from ...tasks.stats.bias import pooled_mean
from ...tasks.stats.evidence import Evidence
from ...tasks.stats.pool import BY_ESTIMATOR, OVERALL, Pool, Series, update_of
from .axes import ITERATION, SEED, estimator_names, sweep_axes, text

# A long run is judged at every so many updates, which is enough to see its answer change.
STRIDE = 5


def pooled(history: xr.Dataset) -> xr.Dataset:
    """With the last analysis as a reused `Window` would have given it. `in_memory` comes first."""
    needed = [*OVERALL, *BY_ESTIMATOR, "pooled_updates", "estimator_note"]
    lone = {axis: 0 for axis in [*sweep_axes(history), SEED] if history.sizes[axis] == 1}
    run = history.isel(lone)
    if any(name not in run for name in needed) or run["recommended"].dims != (ITERATION,):
        return history
    analysed = np.flatnonzero(run["pooled_updates"].values == 1)
    # A failed check has the last word, whatever the numbers say.
    if len(analysed) < 2 or (run["pooled_updates"] > 1).any() or (text(run, "checks") != "").any():
        return history

    columns = {name: run[name].transpose(ITERATION, ...).values for name in needed}
    pool, labels = Pool(Settings().pool), {"estimator": estimator_names(run)}
    found = Result({"recommended_for": 0})
    for count, k in enumerate(analysed):
        result = Result({name: column[k] for name, column in columns.items()}, labels)
        if count % STRIDE == 0 or k == analysed[-1]:
            found = _judged(result, pool)
        else:
            found |= Result({"recommended_for": found.values["recommended_for"] + 1})
        pool.add(result | found)

    last = xr.DataArray(np.arange(run.sizes[ITERATION]) == analysed[-1], dims=ITERATION)
    answers = Result(found.values, labels).to_dataset().data_vars
    return history.assign(
        {name: history[name].where(~last, x) for name, x in answers.items() if name in history}
    )


def _judged(result: Result, pool: Pool) -> Result:
    latest = update_of(result)
    notes = dict(zip(result.labels["estimator"], result.values["estimator_note"], strict=True))
    lost = latest["nonfinite"].get("pathwise", 0) - latest["nonfinite"].get("score", 0)
    evidence = Evidence(no_pathwise=notes.get("pathwise", ""), lost_by_pathwise=int(max(lost, 0)))
    alone = Series([latest])
    bias = pooled_mean(alone("bias_squared"), alone("bias_detectable"))
    series, size = Series([*pool.updates, latest]), int(latest["trajectory_count"])
    return answer(series, evidence, bias if np.isfinite(bias.squared) else None, size).result
