"""The curvature from a window's own graph, by differentiating its loss twice."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...core.autograd import nodes_behind
from ...core.declining import Attempt
from ...core.precision import Precision
from ...curvature.differences import Stencils
from ...curvature.pathwise import by_autograd
from ...curvature.samples import Samples
from ...curvature.step import with_parabola
from ...curvature.trust import Curvature, trusted
from ...estimators.estimate import Estimate
from ...estimators.protocol import Mixture
from ...estimators.selection import Selection
from ...spec.errors import UnsupportedError
from ...spec.results import Result
from ...spec.settings import Settings
from ...stats.best_step import BestStep
from ...stats.gradient_stats import GradientStats
from ...stats.moments import pooled
from .audit import CARRIED_OVER, SHARED_CRITIC
from .gradients import Gradients

BY_REPLAY = "Give Window the simulator as env, to measure it by replay"
NO_SEARCH = "the measured step needs a replay: give Window the simulator as env, and step_search"
# A p-value. A loop tests at every update, so the usual 5% would drop many sound ones.
CLEAR_BIAS = 1e-3
# Autograd's second derivative of these is 0, though the mean over noise bends at their corners.
PIECEWISE = (
    *("Relu", "LeakyRelu", "Threshold", "Hardtanh", "Clamp", "ClampMin", "ClampMax", "Abs"),
    *("Maximum", "Minimum", "Where", "MaskedFill"),
)
SELECTING = ("Max", "Min", "Amax", "Amin", "Sort", "Topk", "Median", "MaxPool2DWithIndices")


def own_curvature(
    gradients: Gradients,
    estimate: Estimate,
    stats: GradientStats,
    selection: Selection,
    settings: Settings,
) -> Result:
    """The curvature of this window's mean loss, at its own noise, and the parabola's step."""
    actor, no_step = gradients.actor, Result.of(BestStep(NO_SEARCH))
    if settings.curvature == ():
        return Result.of(Curvature("no method was asked for")) | no_step
    with Attempt() as attempt, actor.isolated():
        if reason := _unsound(gradients, estimate):
            raise UnsupportedError(reason)
        loss = gradients.recording.costs.sum(1)
        with _refusing_kinks(loss, gradients.recording.ends):
            direction = torch.tensor(estimate.direction, device=actor.device)
            found = by_autograd(actor, loss, direction, None)
        slope = found.slope - _optimism(estimate, stats, selection)
        columns = {"pathwise": found.curvature, "pathwise_slope": slope}
        arrays = {name: np.asarray(x.cpu(), np.float64) for name, x in columns.items()}
        samples = Samples(arrays, len(loss), precision=Precision(actor.dtype, actor.dtype))
        curvature = trusted(samples, ["pathwise"], gradients.capabilities, Stencils(), math.inf)
        report = Result.of(with_parabola(curvature, {}, searched=False)) | no_step
        return report | Result({}, {"method": ["pathwise"]})
    note = f"this window has no sound second derivative: {attempt.failure}. {BY_REPLAY}"
    return Result.of(Curvature(note)) | no_step


def _optimism(estimate: Estimate, stats: GradientStats, selection: Selection) -> float:
    """How much steeper the slope looks on the noise that chose the direction: the covariance of
    that estimate with pathwise, over the estimate's norm."""
    if selection.direction is None:
        return 0.0
    chosen, values = selection.get(selection.direction, stats.capabilities), estimate.result.values
    row, weights = list(estimate.result.labels["estimator"]).index(selection.direction), {}
    if isinstance(chosen, Mixture):
        weights = {chosen.base: 1 - values["alpha"][row], "pathwise": values["alpha"][row]}
    mix = {stats.estimators.index(x): w for x, w in (weights or {chosen.name: 1.0}).items()}
    pathwise = stats.estimators.index("pathwise")
    moments = pooled(stats.moments, [*mix, pathwise])
    assert moments is not None
    covariance = sum(w * moments.running.covariance[k, pathwise] for k, w in mix.items())
    return float(covariance / moments.running.count / values["gradient_norm"][row])


def _unsound(gradients: Gradients, estimate: Estimate) -> str:
    capabilities, warnings = gradients.capabilities, gradients.audit.warnings
    reasons = {
        capabilities.no_pathwise: bool(capabilities.no_pathwise),
        "a hand-written backward may have a wrong second derivative": capabilities.custom_backward,
        "the graph reaches into an earlier window": CARRIED_OVER in warnings,
        "next_value shares weights with the policy": SHARED_CRITIC in warnings,
        "pathwise is biased": estimate.result.values["bias_pvalue"] < CLEAR_BIAS,
        "there is no direction, since the gradient is 0": estimate.direction is None,
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


@contextmanager
def _refusing_kinks(loss: Tensor, ends: Tensor) -> Iterator[None]:
    """Watch a backward pass for an operation whose slope differs between rows, resets aside."""
    kinks: list[str] = []

    def watch(name: str, inputs: tuple[Tensor | None, ...], outputs: tuple[Tensor | None]) -> None:
        given = outputs[0]
        for passed in inputs:
            if given is None or passed is None or not given.ndim or not given.any():
                continue
            if name in SELECTING or (passed.shape == given.shape and _bends(passed, given, ends)):
                kinks.append(name)

    with ExitStack() as hooks:
        for node in nodes_behind([loss]):
            if (name := node.name().partition("Backward")[0]) in (*PIECEWISE, *SELECTING):
                hooks.enter_context(node.register_hook(partial(watch, name)))
        yield
    if kinks:
        raise UnsupportedError(f"rows lie on both sides of a kink or a jump in {kinks[0]}")


@torch.no_grad()
def _bends(passed: Tensor, given: Tensor, ends: Tensor) -> bool:
    slopes = (passed / given).reshape(len(given), -1)

    def varies(x: Tensor) -> bool:
        top, bottom = x.nan_to_num(-torch.inf).amax(0), x.nan_to_num(torch.inf).amin(0)
        return bool((top - bottom > 1e-3).any())

    if not varies(slopes):
        return False
    resets = [done for done in ends.T.unique(dim=0) if done.any() and not done.all()]
    return len(slopes) != len(ends) or all(varies(slopes[x]) or varies(slopes[~x]) for x in resets)
