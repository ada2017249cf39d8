"""Checks that the simulator's derivatives exist, are finite and are those of its own rollouts."""

from collections.abc import Callable

import torch

from ...spec.findings import Finding
from .differences import Comparison, compare
from .probe import Probe

_SCORE_ONLY = "or use `estimators: [score]`"


def finite(probe: Probe) -> Finding:
    base, steps = probe.base, probe.settings.horizon
    if bad := int((~base.loss.isfinite()).sum()):
        return Finding(
            "finite",
            "failed",
            f"{bad} of {probe.rows} losses are NaN or infinite within {steps} steps",
            "The simulation diverges: shorten its time step, bound the actions with `squash`, "
            "or end such episodes",
        )
    if base.gradient is None:
        return Finding("finite", "passed", f"all {probe.rows} losses are finite")
    if bad := int((~base.gradient.isfinite().all(1)).sum()):
        return Finding(
            "finite",
            "failed",
            f"{bad} of {probe.rows} gradients are NaN or infinite, though their losses are finite",
            "Look for a sqrt, norm, acos or division at the edge of its domain, also in the "
            "unchosen side of a torch.where; gradsweep.diagnose finds the line",
        )
    return Finding("finite", "passed", f"all {probe.rows} losses and gradients are finite")


def not_differentiable(probe: Probe) -> str:
    """Why derivatives are not checked, if they are not."""
    settings = probe.settings
    if not probe.problem.differentiable or probe.no_pathwise:
        return "only the score estimator applies"
    if not probe.gaussian:
        return "needs a Gaussian policy"
    if settings.estimators == ("score",) and "pathwise" not in (settings.curvature or ()):
        return "only the score estimator is asked for"
    return ""


def connected(probe: Probe, actions_matter: bool) -> Finding:
    gradient, steps = probe.base.gradient, probe.settings.horizon
    if gradient is not None and (gradient != 0).any():
        return Finding("connected", "passed", "gradients reach the actions")
    if not actions_matter:
        return Finding(
            "connected",
            "unresolved",
            f"the actions did not change the loss within {steps} steps",
            "See that the reward depends on them, or lengthen the horizon",
        )
    if gradient is None:
        return Finding(
            "connected",
            "failed",
            "the actions change the loss, but no graph joins them",
            "Look for detach(), no_grad or NumPy between action and reward, and turn the "
            f"simulator's gradients on; {_SCORE_ONLY}",
            "pathwise",
        )
    return Finding(
        "connected",
        "failed",
        f"the actions change the loss, but its gradient is 0 in all {probe.rows} trajectories",
        "The loss moves in jumps, or on ramps too narrow for these samples, and pathwise sees "
        f"neither: smooth it, {_SCORE_ONLY}",
        "pathwise",
    )


def gradient(probe: Probe) -> Finding:
    def comparison(probe: Probe) -> Comparison:
        base = probe.base
        rounding = probe.epsilon * base.costs.abs().sum(1)
        return compare(probe.slope(base), lambda shift: probe.run(shift).loss, rounding)

    remedy = (
        "Look for a detached state or observation, clipping inside a backward pass, or a "
        "hand-written backward that is wrong; until then trust only the score estimator"
    )
    return _judge("gradient", probe, comparison, remedy)


def second_derivative(probe: Probe) -> Finding:
    name, methods = "second derivative", probe.settings.curvature
    if methods is not None and "pathwise" not in methods:
        return Finding(name, "skipped", "pathwise curvature is not asked for")

    def comparison(probe: Probe) -> Comparison:
        gradient = probe.base.gradient
        size = torch.zeros_like(probe.base.loss) if gradient is None else gradient.abs().sum(1)
        return compare(
            probe.second_derivative(),
            lambda shift: probe.slope(probe.run(shift, gradient=True)),
            probe.epsilon * size,
        )

    remedy = (
        "The simulator is differentiable only once. `curvature` falls back on other methods by "
        "itself; `curvature: [score, finite_difference]` also saves the wasted pass"
    )
    try:
        return _judge(name, probe, comparison, remedy)
    except Exception as error:  # The first derivative worked, so this is the double backward.
        reason = str(error).partition("\n")[0]
        return Finding(
            name, "failed", f"double backward raised {type(error).__name__}: {reason}", remedy
        )


def _judge(
    name: str, probe: Probe, comparison: Callable[[Probe], Comparison], remedy: str
) -> Finding:
    """Over a long horizon differences drown in chaos, so shorten it until they can tell."""
    while True:
        found, steps = comparison(probe), probe.settings.horizon
        among = f"of {found.total} rollouts of {steps} step{'s' * (steps > 1)}"
        if found.wrong:
            detail = f"{found.error:.0%} off finite differences in {found.contradicted} {among}"
            gross = name == "gradient" and found.gross
            return Finding(name, "failed", detail, remedy, "pathwise" if gross else "nothing")
        if found.right:
            detail = f"{found.error:.0e} off finite differences in {found.agreeing} {among}"
            return Finding(name, "passed", detail)
        if steps < 8:
            return Finding(
                name,
                "unresolved",
                f"finite differences settle in only {found.agreeing + found.contradicted} {among}",
                "Rounding or stiffness hides the derivative; try `dtype: float64`",
            )
        probe = probe.shortened(steps // 4)
