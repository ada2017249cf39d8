"""The curvature from a window's own graph, by differentiating its loss twice."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...core.autograd import nodes_behind
from ...core.declining import Attempt
from ...core.precision import Precision
from ...curvature.pathwise import by_autograd
from ...curvature.samples import Samples
from ...spec.errors import UnsupportedError
from ...stats.estimate import Estimate
from .audit import CARRIED_OVER, SHARED_CRITIC, Audit
from .recording import WindowSteps

BY_REPLAY = "Give Window the simulator as env, to measure it by replay"
# A p-value. A loop tests at every update, so the usual 5% would drop many sound ones.
CLEAR_BIAS = 1e-3
# Autograd's second derivative of these is 0, though the mean over noise bends at their corners.
PIECEWISE = (
    *("Relu", "LeakyRelu", "Threshold", "Hardtanh", "Clamp", "ClampMin", "ClampMax", "Abs"),
    *("Maximum", "Minimum", "Where", "MaskedFill"),
)
SELECTING = ("Max", "Min", "Amax", "Amin", "Sort", "Topk", "Median", "MaxPool2DWithIndices")


def own_samples(
    steps: WindowSteps, audit: Audit, estimate: Estimate, chosen_by: Callable[[Tensor], Tensor]
) -> Samples:
    """Each row's derivatives at the window's own noise.

    A row bends more along a direction that it helped to choose. So each half of the rows is
    measured along the gradient of the other half, which `chosen_by` gives for a mask of rows.
    """
    actor = steps.actor
    with Attempt() as attempt, actor.isolated():
        if reason := _unsound(audit, estimate):
            raise UnsupportedError(reason)
        loss = steps.costs.sum(1)
        odd = torch.arange(len(loss), device=loss.device) % 2 == 1
        halves = [chosen_by(rows) for rows in (~odd, odd)]
        length = torch.stack(halves).mean(0).norm()
        with _refusing_kinks(loss, steps.ends):
            first = by_autograd(actor, loss, halves[0] / length, None)
        same = halves[0].equal(halves[1])
        second = first if same else by_autograd(actor, loss, halves[1] / length, None)
        square = torch.stack(halves).square().sum() / 2 / length**2
        columns = {
            "pathwise": first.curvature.where(odd, second.curvature) / square,
            "pathwise_slope": first.slope.where(odd, second.slope),
        }
        arrays = {name: np.asarray(x.cpu(), np.float64) for name, x in columns.items()}
        return Samples(arrays, len(loss), precision=Precision(actor.dtype, actor.dtype))
    note = f"this window has no sound second derivative: {attempt.failure}. {BY_REPLAY}"
    return Samples({}, failure=note)


def _unsound(audit: Audit, estimate: Estimate) -> str:
    reasons = {
        "the graph reaches into an earlier window": CARRIED_OVER in audit.warnings,
        "next_value shares weights with the policy": SHARED_CRITIC in audit.warnings,
        "rows fell, so the loss jumps": any(x.crossed for x in estimate.evidence.jumps),
        "pathwise is biased": estimate.result.values["bias_pvalue"] < CLEAR_BIAS,
    }
    applying = (reason for reason, applies in reasons.items() if applies)
    return estimate.capabilities.no_second_derivative or next(applying, "")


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
