"""Checks that the simulator's derivatives exist, are finite and are those of its own rollouts."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.findings import Finding
from ..derivatives.comparison import TOLERANCE, Change, compare, terms
from ..experiment import Experiment, Trial, gradient_of
from ..float64 import replayed
from .independence import REFUSALS, Independence

OUTLIERS = 0.1  # A trajectory that starts on a kink is contradicted by bad luck.
WIDE = (1, 4, 16)  # In stds.
GROSS = 0.2
"""Beyond this error pathwise is ruled out. The bias test measures what a smaller one does."""
_SCORE_ONLY = "or use `estimators: [score]`"


def finite(base: Trial) -> Finding:
    steps, rows = base.costs.shape
    if bad := int((~base.loss.isfinite()).sum()):
        return Finding(
            "finite",
            "failed",
            f"{bad} of {rows} losses are NaN or infinite within {steps} steps",
            "The simulation diverges: shorten its time step, bound the actions with `squash`, "
            "or end such episodes",
        )
    if base.gradient is None:
        return Finding("finite", "passed", f"all {rows} losses are finite")
    if bad := int((~base.gradient.isfinite().all(2).all(0)).sum()):
        return Finding(
            "finite",
            "failed",
            f"{bad} of {rows} gradients are NaN or infinite, though their losses are finite",
            "Look for a sqrt, norm, acos or division at the edge of its domain, also in the "
            "unchosen side of a torch.where; gradsweep.diagnose finds the line",
        )
    return Finding("finite", "passed", f"all {rows} losses and gradients are finite")


def not_differentiable(experiment: Experiment) -> str:
    """Why derivatives are not checked, if they are not."""
    settings = experiment.problem.settings
    if reason := experiment.no_pathwise:
        return f"only the score estimator applies: {reason}"
    if not experiment.gaussian:
        return "needs a Gaussian policy"
    if settings.estimators == ("score",) and "pathwise" not in (settings.curvature or ()):
        return "only the score estimator is asked for"
    return ""


def connected(independence: Independence) -> Finding:
    gradient, (steps, rows) = independence.base.gradient, independence.base.costs.shape
    if gradient is not None and (gradient != 0).any():
        return Finding("connected", "passed", "gradients reach the actions")
    if not independence.actions_matter:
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
        f"the actions change the loss, but its gradient is 0 in all {rows} trajectories",
        "The loss moves in jumps, or on ramps too narrow for these samples, and pathwise sees "
        f"neither: smooth it, {_SCORE_ONLY}",
        "pathwise",
    )


class _Tally(NamedTuple):
    """Of the trajectories whose derivative is finite."""

    total: int
    agreeing: int
    errors: Tensor
    """The relative error of each that is contradicted."""
    gross: bool

    @property
    def wrong(self) -> bool:
        return len(self.errors) > OUTLIERS * self.total and len(self.errors) >= min(2, self.total)


_Test = Callable[[Experiment, Trial], _Tally]


def gradient(experiment: Experiment, base: Trial) -> Finding:
    if (cut := _across_steps(experiment)) and cut.gross:
        return Finding(
            "gradient",
            "failed",
            "100% off finite differences, since none passes from one step to the next",
            "Remove the detach() or stop_gradient from the state that a step hands on, also in a "
            f"reset of other trajectories; {_SCORE_ONLY}",
            "pathwise",
        )
    return slopes(experiment, base)


def slopes(experiment: Experiment, base: Trial) -> Finding:
    """The part of `gradient` that takes no backward pass besides that of `base`."""

    def test(experiment: Experiment, base: Trial) -> _Tally:
        def loss(size: float) -> Tensor:
            return experiment.run(noise=_moved(experiment, size)).loss if size else plain.loss

        plain = experiment.base
        return _tally(experiment, _slope(experiment, base.gradient), loss, plain.costs.abs().sum(0))

    remedy = (
        "Look for a detached state or observation, clipping inside a backward pass, or a "
        "hand-written backward that is wrong"
    )
    return _judge("gradient", experiment, base, test, remedy)


def second_derivative(experiment: Experiment, base: Trial) -> Finding:
    name, methods = "second derivative", experiment.problem.settings.curvature
    if methods is not None and "pathwise" not in methods:
        return Finding(name, "skipped", "pathwise curvature is not asked for")

    def test(experiment: Experiment, base: Trial) -> _Tally:
        def slope(size: float) -> Tensor:
            trial = experiment.differentiated(noise=_moved(experiment, size)) if size else base
            return _slope(experiment, trial.gradient)

        noise = experiment.noise.clone().requires_grad_()
        first = gradient_of(experiment.run(noise=noise, graph=True).objective(), noise, True)
        second = _slope(experiment, gradient_of(_slope(experiment, first), noise))
        size = 0 * second if base.gradient is None else base.gradient.abs().sum((0, 2))
        return _tally(experiment, second, slope, size)._replace(gross=False)

    remedy = (
        "The simulator is differentiable only once. `curvature` falls back on other methods by "
        "itself; `curvature: [score, finite_difference]` also saves the wasted pass"
    )
    try:
        return _judge(name, experiment, base, test, remedy)
    except Exception as error:  # The first derivative worked, so this is the double backward.
        reason = str(error).partition("\n")[0]
        return Finding(
            name, "failed", f"double backward raised {type(error).__name__}: {reason}", remedy
        )


def _across_steps(experiment: Experiment) -> _Tally | None:
    """If autograd says that the first action has no later effect, whether it has one.

    A cost on the actions can outweigh that effect over a few steps, and so hide the cut.
    """
    last, base = min(experiment.horizon - 1, 2), experiment.base

    if not last:
        return None
    weights = experiment.normal(3, base.outputs.shape[2]) * (experiment.steps == last)[..., None]
    weights[..., : len(experiment.entries.state)], weights[last, :, -1] = 0, 1
    samples = base.samples.clone().requires_grad_()
    trial = experiment.run(samples=samples, steps=last + 1, graph=True)
    if (found := gradient_of(trial.objective(weights), samples)) is not None and found[0].any():
        return None
    move = experiment.direction(0) * (experiment.steps == 0)[..., None]

    def effects(h: float) -> Tensor:
        moved = experiment.run(samples=base.samples + h * move, steps=last + 1) if h else trial
        return terms(weights[last], moved.outputs[last], 0.0)

    size = effects(0).abs().sum(1)
    return _tally(experiment, torch.zeros_like(size), lambda h: effects(h).sum(1), size)


def _moved(experiment: Experiment, size: float) -> Tensor:
    return experiment.noise + size * experiment.normal(0)


def _slope(experiment: Experiment, gradient: Tensor | None) -> Tensor:
    """Of each trajectory, along the moves of `_moved`."""
    return (experiment.normal(0) * (0 if gradient is None else gradient)).sum((0, 2))


def _tally(
    experiment: Experiment, slope: Tensor, value: Callable[[float], Tensor], size: Tensor
) -> _Tally:
    """Compare `slope` with differences of `value`, which is a sum of terms of this `size`."""
    value, usable = cache(value), slope.isfinite() & size.isfinite()
    rounding = experiment.epsilon * size
    # A trajectory whose derivative happens to be near 0 is judged on the batch's scale.
    scale, total = slope.abs().fmax(slope.abs().nanmedian()), int(usable.sum())

    def change(h: float) -> Change:
        ahead, behind = value(h) - value(0), value(0) - value(-h)
        # Under chaos the two sides saturate, and are then unrelated to each other.
        straight = (ahead - behind).abs() <= (ahead + behind).abs() / 4 + 4 * rounding
        measured = ahead if glance else ahead.where(straight, torch.nan)
        return Change(h * slope, measured, abs(h) * scale, ahead.abs())

    for glance in (True, False):
        found = compare(change, rounding, experiment.epsilon, glance=glance)
        wrong = usable & (found.error > TOLERANCE)
        agreeing = int(
            (usable & (found.agrees | found.contradicted) & (found.error <= TOLERANCE)).sum()
        )
        if agreeing >= (1 - OUTLIERS) * total:
            break
    # A term that cancels, as 1 + cos(x) near pi, rounds far more coarsely than its value shows.
    # Narrow differences then agree with each other only because they all lose that term.
    with suppress(*REFUSALS):
        for h in WIDE if wrong.sum() > OUTLIERS * total else ():
            wide = (value(h) - value(-h)) / (2 * h)
            nearer = (wide - slope).abs() < (found.measured - slope).abs() / 3
            # The widest also shrink where actions saturate, which excuses no slope that is too low.
            wrong &= ~(nearer & ((h == 1) | (wide.abs() > found.measured.abs())))
    # A value that does not move at all has a deliberate surrogate gradient, or has lost its digits.
    gross = wrong & (found.error > GROSS) & (found.measured != 0)
    return _Tally(total, agreeing, found.error[wrong], bool(gross.sum() >= max(total / 2, 1)))


def _judge(name: str, experiment: Experiment, base: Trial, test: _Test, remedy: str) -> Finding:
    """Over a long horizon differences drown in chaos, so shorten it until they can tell."""
    found, steps = test(experiment, base), experiment.horizon
    among = f"of {found.total} rollouts of {steps} step{'s' * (steps > 1)}"
    if found.wrong and replayed(experiment, lambda x: test(x, x.differentiated()).wrong, True):
        error, count = found.errors.median(), len(found.errors)
        detail = f"{error:.0%} off finite differences in {count} {among}"
        return Finding(name, "failed", detail, remedy, "pathwise" if found.gross else "nothing")
    if not found.wrong and found.agreeing >= 0.75 * found.total > 0:
        detail = f"within {TOLERANCE:.0%} of finite differences in {found.agreeing} {among}"
        return Finding(name, "passed", detail)
    if steps < 8:
        detail = f"finite differences confirm it in only {found.agreeing} {among}"
        remedy = "Rounding or stiffness hides the derivative; try `dtype: float64`"
        return Finding(name, "unresolved", detail, remedy)
    shorter = Experiment.small(experiment.problem, experiment.rows, horizon=steps // 4)
    return _judge(name, shorter, shorter.differentiated(), test, remedy)
