"""Datasets shaped like stores, whose answers are known because they were put there."""

import numpy as np
import xarray as xr

from gradsweep.tasks.spec.results import VARIABLES

TRAJECTORIES = 100
ESTIMATORS = ["score", "pathwise", "hybrid"]


def known_results(
    axes=None,
    *,
    score=100.0,
    pathwise=1.0,
    bias=0.0,
    relative_se=0.05,
    pvalue=0.5,
    curvature=4.0,
    loss=1.0,
    failed=False,
    pending=False,
    name="known",
):
    """A sweep in which the true gradient has length 2 and the batch has 100 trajectories.

    Each argument is a number, or a function of the axes such as `lambda a: a.stiffness / 10`.
    `score` and `pathwise` are variances, and `bias` is the squared bias of pathwise.
    """
    grid = xr.Dataset(coords=axes or {})
    zero = xr.DataArray(np.zeros(tuple(grid.sizes.values())), grid.coords, tuple(grid.sizes))

    def full(value):
        return zero + (value(grid) if callable(value) else value)

    def along(dim, labels, *values):
        return xr.concat([full(v) for v in values], dim).assign_coords({dim: labels})

    v0, v1, bias, curvature = full(score), full(pathwise), full(bias), full(curvature)
    e0, e1 = v0 / TRAJECTORIES, v1 / TRAJECTORIES + bias
    variance = along("estimator", ESTIMATORS, v0, v1, v1.where(e1 < e0, v0))
    mse = along("estimator", ESTIMATORS, e0, e1, np.fmin(e0, e1))
    close = abs(e0 - e1) <= 4 * full(relative_se) * np.fmin(e0, e1)
    step = (2 / curvature).where(curvature > 0)
    offset = along("profile_point", range(5), -1.0, -0.5, 0.0, 0.5, 1.0).drop_vars("profile_point")
    methods = ["pathwise", "score", "finite_difference"]
    values = {
        "loss": full(loss),
        "trajectory_count": full(TRAJECTORIES),
        "warnings": xr.where(zero == 0, "", ""),
        "gradient": (0 * variance + 1).expand_dims(parameter=4),
        "variance": variance,
        "variance_se": variance * full(relative_se),
        "variance_by_tensor": variance * along("tensor", ["0.weight", "0.bias"], 0.75, 0.25),
        "covariance": zero,
        "alpha": along("estimator", ESTIMATORS, 0.0, 1.0, 1.0 * (e1 < e0)),
        "nonfinite": 0 * variance,
        "norm_median": variance**0.5 / 2,
        "norm_p90": variance**0.5,
        "norm_p99": variance**0.5 * 3,
        "norm_max": variance**0.5 * 5,
        "bias_pvalue": full(pvalue),
        "bias_squared": bias,
        "bias_detectable": e0,
        "mse": mse,
        "mse_se": mse * full(relative_se),
        "snr": 4 / mse,
        "noise_scale": variance / 4,
        "recommended": xr.where(close, "inconclusive", xr.where(e1 < e0, "pathwise", "score")),
        "curvature": curvature,
        "curvature_se": abs(curvature) / 20,
        "curvature_method": xr.where(curvature.notnull(), "pathwise", "unresolved"),
        "curvature_note": xr.where(curvature.notnull(), "", "the methods disagree"),
        "curvature_by_method": along("method", methods, curvature, curvature + 1, curvature),
        "curvature_se_by_method": along("method", methods, 0.1, 2.0, 0.1),
        "slope": full(2.0),
        "step_size": step,
        "step_gain": step,
        "profile_offset": offset,
        "profile_loss": full(loss) + 2 * offset + curvature.fillna(0) * offset**2 / 2,
        "profile_se": abs(offset) / 10,
    }
    status = xr.where(full(failed) > 0, "failed", xr.where(full(pending) > 0, "pending", "done"))
    if "iteration" in status.dims:
        status = status.isel(iteration=0, drop=True)
    dataset = xr.Dataset(attrs={"name": name})
    for key, array in values.items():
        variable = VARIABLES[key]
        array = array.where(status == "done", "" if variable.dtype is str else np.nan)
        array = array.transpose(*grid.sizes, *variable.dims)
        dataset[key] = array.assign_attrs(long_name=variable.long_name)
    error = xr.where(status == "failed", "RuntimeError: it broke\nTraceback", "")
    return dataset.assign(status=status, error=error)


def with_steps(results, step=0.5):
    """Adds a search on a parabola whose fall is 3 times the best `step`, or none if that is 0."""
    step = 0 * results["loss"] + step
    tried = step.where(step > 0, 1) * xr.DataArray([0.1, 1, 3, np.nan], dims="search_point")
    gain = 6 * tried - 3 * tried**2 / step.where(step > 0, 0.01)
    return results.assign(
        best_step=step,
        best_gain=3 * step,
        best_gain_se=step / 10,
        search_step=tried,
        search_gain=gain,
        search_gain_se=tried / 10,
    )


def with_remedies(results, cosines):
    """Adds remedies with these true cosines. Pathwise has 0.1, and score and hybrid have 0.9."""
    cosines = dict(zip(ESTIMATORS, [0.9, 0.1, 0.9], strict=True)) | cosines
    cosine = xr.concat([0 * results["loss"] + x for x in cosines.values()], "estimator")
    cosine = cosine.assign_coords(estimator=list(cosines)).transpose(..., "estimator")
    return results.reindex(estimator=list(cosines)).assign(
        true_cosine=cosine,
        true_cosine_se=0 * cosine + 0.02,
        best_remedy=cosine.drop_sel(estimator=ESTIMATORS).idxmax("estimator"),
    )


def stiffness_sweep(**changes):
    """Pathwise error is stiffness * horizon / 2000 times that of score."""
    axes = {"horizon": [8, 32], "env_stiffness": [10, 100, 1000, 10000], "seed": [0, 1, 2]}
    return known_results(
        axes, **{"pathwise": lambda a: a.env_stiffness * a.horizon / 20, **changes}
    )
