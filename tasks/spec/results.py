"""Every quantity that an analysis can report. To add one, declare it here and return it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True)
class Variable:
    long_name: str
    dims: tuple[str, ...] = ()
    dtype: type = float


# Raise it when a release changes the numbers that the same settings give.
METHOD_VERSION = 3

_EACH = ("estimator",)
_FINDING, _QUANTILE = ("finding",), "adjoint_quantile"

VARIABLES: dict[str, Variable] = {
    "loss": Variable("mean loss"),
    "loss_se": Variable("standard error of the mean loss"),
    "loss_std": Variable("standard deviation of one trajectory's loss"),
    "trajectory_count": Variable("trajectories simulated for the gradient", dtype=int),
    "parameter_count": Variable("trainable parameters", dtype=int),
    "simulator_steps": Variable("transitions simulated for gradients and curvature", dtype=int),
    "warnings": Variable("what needs care in this result, one a line", dtype=str),
    "checks": Variable("findings of the quick checks, one a line", dtype=str),
    "backend": Variable("backend that simulated the gradient's trajectories", dtype=str),
    "backend_note": Variable("why faster backends declined, one a line", dtype=str),
    "device_name": Variable("where the policy ran", dtype=str),
    # Estimators
    "gradient": Variable("estimate of the gradient", ("estimator", "parameter")),
    "gradient_norm": Variable("norm of the estimate", _EACH),
    "gradient_detectable": Variable("least squared norm that could be told from zero", _EACH),
    "variance": Variable("trace of the covariance of one trajectory's gradient", _EACH),
    "variance_se": Variable("standard error of the variance", _EACH),
    "variance_low": Variable("lower end of the variance's 95% interval", _EACH),
    "variance_high": Variable("upper end of the variance's 95% interval", _EACH),
    "variance_scatter": Variable("plain relative standard error of the variance", _EACH),
    "tail_index": Variable("Hill's index of the tail of the terms of the variance", _EACH),
    "variance_by_tensor": Variable("variance in each parameter tensor", ("estimator", "tensor")),
    "covariance": Variable("trace of the score and pathwise cross-covariance"),
    "alpha": Variable("weight on pathwise", _EACH),
    "alpha_se": Variable("standard error of the weight", _EACH),
    "nonfinite": Variable("trajectories left out for a non-finite gradient", _EACH, int),
    "estimator_note": Variable("why the estimator has no value, if it has none", _EACH, str),
    "cosine": Variable("cosine between two estimates", ("estimator", "other_estimator")),
    "norm_median": Variable("median norm of one trajectory's gradient", _EACH),
    "norm_p90": Variable("90th percentile of the norm", _EACH),
    "norm_p99": Variable("99th percentile of the norm", _EACH),
    "norm_max": Variable("largest norm", _EACH),
    "tail_share": Variable("share of the variance in the top 1% of trajectories", _EACH),
    # Error
    "bias_pvalue": Variable("p-value of pathwise and score having the same mean"),
    "bias_squared": Variable("estimated squared bias of pathwise"),
    "bias_detectable": Variable("smallest squared bias that the batch could detect"),
    "bias_squared_by_estimator": Variable("estimated squared bias", _EACH),
    "bias_detectable_by_estimator": Variable("smallest squared bias that could be detected", _EACH),
    "mse": Variable("estimated mean squared error of the estimate", _EACH),
    "mse_se": Variable("standard error of the mean squared error", _EACH),
    "mse_low": Variable("lower end of the error's 95% interval", _EACH),
    "mse_high": Variable("upper end of the error's 95% interval", _EACH),
    "error_note": Variable("why the error or the noise scale is not known", _EACH, str),
    "true_cosine": Variable("cosine between the estimate and the true gradient", _EACH),
    "true_cosine_se": Variable("standard error of the cosine with the true gradient", _EACH),
    "best_remedy": Variable("pathwise, or the remedy that clearly points best", dtype=str),
    "snr": Variable("squared gradient norm over the estimate's mean squared error", _EACH),
    "noise_scale": Variable("trajectories at which the noise equals the gradient", _EACH),
    "noise_scale_low": Variable("lower end of the noise scale's 95% interval", _EACH),
    "noise_scale_high": Variable("upper end of the noise scale's 95% interval", _EACH),
    "pooled_updates": Variable("updates whose evidence the errors and the verdict pool", dtype=int),
    "recommended_for": Variable("analysed updates for which the answer has stood", dtype=int),
    "recommended_before": Variable("the answer before that, if it has changed", dtype=str),
    "recommended": Variable("recommended estimator, or inconclusive", dtype=str),
    "verdict": Variable("reason for the recommendation", dtype=str),
    "jump": Variable("where the loss jumps; of several, the least often crossed", dtype=str),
    "jump_crossings": Variable("trajectories that crossed that jump, at least"),
    "unseen_weight": Variable("trajectories whose variance one unseen jump could equal"),
    "outlier_weight": Variable("trajectories whose variance an outlier's jump could equal"),
    "unevenness": Variable("how much pathwise slopes and their growth differ within a step"),
    # Curvature
    "direction": Variable("unit vector along which curvature is measured", ("parameter",)),
    "curvature": Variable("trusted second derivative of the loss along the direction"),
    "curvature_se": Variable("standard error of the curvature"),
    "curvature_method": Variable("method that gave the curvature, or unresolved", dtype=str),
    "curvature_note": Variable("why that method was trusted, or none was", dtype=str),
    "curvature_by_method": Variable("curvature by each method", ("method",)),
    "curvature_se_by_method": Variable("standard error of each method", ("method",)),
    "slope": Variable("derivative of the loss along the direction, on fresh noise"),
    "slope_se": Variable("standard error of the slope"),
    "step_size": Variable("distance to step against the direction"),
    "step_gain": Variable("predicted fall in the loss from that step"),
    "best_step": Variable("distance against the direction with the lowest measured loss"),
    "best_gain": Variable("measured fall in the loss at the best step"),
    "best_gain_se": Variable("standard error of the measured fall"),
    "step_note": Variable("what limits the best step, or why there is none", dtype=str),
    "secant_curvature": Variable("curvature of the measured losses around the best step"),
    "secant_curvature_se": Variable("standard error of the secant curvature"),
    "search_step": Variable("distance against the direction that was tried", ("search_point",)),
    "search_gain": Variable("mean fall in the loss at that distance", ("search_point",)),
    "search_gain_se": Variable("standard error of that fall", ("search_point",)),
    "profile_offset": Variable("distance along the direction", ("profile_point",)),
    "profile_loss": Variable("mean loss at that distance", ("profile_point",)),
    "profile_se": Variable("standard error of the change in loss", ("profile_point",)),
    "hessian_eigenvalues": Variable("largest eigenvalues of the Hessian", ("eigenvalue",)),
    "hessian_trace": Variable("trace of the Hessian"),
    "hessian_trace_se": Variable("standard error of the trace"),
    "action_hessian": Variable("Hessian in the first action", ("action", "other_action")),
    # With `clip`
    "clipped_gradient": Variable("mean of the clipped gradients", ("estimator", "parameter")),
    "clipped_variance": Variable("variance of the clipped gradients", _EACH),
    "clip_bias_squared": Variable("squared bias of the clipped gradients", _EACH),
    "clip_bias_squared_se": Variable("standard error of that squared bias", _EACH),
    "clip_fraction": Variable("fraction of trajectories clipped", _EACH),
    # With `diagnose`
    "root_cause": Variable("cause of the first finding, or none", dtype=str),
    "finding_cause": Variable("kind of fault", _FINDING, str),
    "finding_step": Variable("step at which the fault acts", _FINDING),
    "finding_trajectory": Variable("a trajectory that shows the fault", _FINDING),
    "finding_entry": Variable("entry of the state or the observation", _FINDING),
    "finding_source": Variable("file and line in the user's code", _FINDING, str),
    "finding_detail": Variable("what was found", _FINDING, str),
    "finding_remedy": Variable("what to do about it", _FINDING, str),
    "unchecked": Variable("what the diagnosis could not check, one a line", dtype=str),
    "adjoint_norm": Variable("norm of the loss's gradient in the state", ("step", _QUANTILE)),
    "adjoint_by_entry": Variable("peak over steps of an entry's adjoint", ("entry", _QUANTILE)),
    "variance_share": Variable("each step's share of the pathwise variance", ("step",)),
    "gap_share": Variable("each step's share of the gap between pathwise and score", ("step",)),
    "lyapunov_exponent": Variable("largest Lyapunov exponent, per step"),
    "pareto_k": Variable("Pareto shape of the tail of the pathwise gradient norms"),
    # In routing
    "valid_fraction": Variable("fraction of sampled tours that are valid"),
    "tour_length": Variable("mean length of the valid sampled tours"),
    "valid_variance": Variable("variance of the gradient among valid tours"),
    "invalid_variance": Variable("variance of the gradient among invalid tours"),
    "greedy_valid_fraction": Variable("fraction of instances whose greedy tour is valid"),
    "greedy_length": Variable("mean length of the valid greedy tours"),
    "greedy_tour": Variable("cities of the greedy tour in order, from 0", ("instance", "stop")),
    # In training
    "update_norm": Variable("distance that the parameters moved after this analysis"),
    "update_steps": Variable("optimizer's steps that were taken on this window"),
    "update_kl": Variable("mean KL divergence of the actions from before those steps to after"),
    "mean_reward": Variable("mean reward for a step in this window"),
    "episode_return": Variable("mean undiscounted return of each row's last whole episode"),
    "episode_length": Variable("mean steps of each row's last whole episode"),
    # In a store, if some cells are not up to date
    "method_version": Variable("version of gradsweep's methods that gave this result", dtype=int),
    "code_version": Variable("version of the user's code and data that gave it", dtype=int),
    # With `max_trajectories`
    "stop_reason": Variable("why the batch stopped growing: certain, close or limit", dtype=str),
    "error_batch_size": Variable("trajectories for which `mse` and `snr` are stated", dtype=int),
    # With `keep_gradients`
    "trajectory_loss": Variable("each trajectory's loss", ("trajectory",)),
    "score_gradients": Variable("each trajectory's score gradient", ("trajectory", "parameter")),
    "pathwise_gradients": Variable(
        "each trajectory's pathwise gradient", ("trajectory", "parameter")
    ),
}


@dataclass(frozen=True)
class Result:
    """One analysis as plain arrays, which cost far less to build and send than a dataset.

    `labels` names the entries of dimensions such as `estimator`; the others are positional.
    """

    values: Mapping[str, Any]
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, record: object) -> "Result":
        """From a record whose fields are named as variables. Those that are None are left out."""
        return cls({name: x for name, x in vars(record).items() if x is not None})

    def __or__(self, other: "Result") -> "Result":
        return Result({**self.values, **other.values}, {**self.labels, **other.labels})

    def to_dataset(self) -> "xarray.Dataset":
        arrays = {}
        for name, value in self.values.items():
            array, dtype = np.asarray(value), VARIABLES[name].dtype
            arrays[name] = (
                array if dtype is float and array.dtype.kind == "f" else array.astype(dtype)
            )
        shapes = tuple((name, x.shape) for name, x in arrays.items())
        labels = tuple((dim, tuple(names)) for dim, names in self.labels.items())
        return _blank(shapes, labels).copy(data=arrays)


@lru_cache(maxsize=16)
def _blank(
    shapes: tuple[tuple[str, tuple[int, ...]], ...], labels: tuple[tuple[str, tuple[str, ...]], ...]
) -> "xarray.Dataset":
    """Filling a copy of a dataset takes a quarter of the time of building one."""
    import xarray

    variables = {}
    for name, shape in shapes:
        variable, nothing = VARIABLES[name], np.broadcast_to(np.nan, shape)
        variables[name] = variable.dims, nothing, {"long_name": variable.long_name}
    return xarray.Dataset(variables, {dim: list(names) for dim, names in labels})
