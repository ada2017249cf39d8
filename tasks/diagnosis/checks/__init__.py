"""Checks of the assumptions behind every result, on the user's own simulator and policy.

`all_checks` runs them at the full horizon. `quick_failures` runs the cheap ones on a few steps.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...adapters import adapt, adapt_value, runs_own_analysis
from ...backends.choice import choose_backends
from ...backends.recording.recorder import RecordingCache
from ...core.backend import Backend
from ...core.backward import PLAIN
from ...core.declining import Attempt
from ...core.problem import Problem
from ...core.value import Value
from ...jumps.search import is_engine
from ...spec.findings import GRADIENTS_ON, Finding
from ...spec.settings import Settings
from ..experiment import Experiment
from . import derivatives
from .cost import project
from .findings import Checks, crash
from .independence import Independence

__all__ = ["Checks", "all_checks", "obstacle_to_differences", "quick_failures"]

TRAJECTORIES = 32
QUICK_TRAJECTORIES = 8
QUICK_HORIZON = 3


def all_checks(
    env: Any,
    policy: nn.Module,
    settings: Settings,
    value: Value | None,
    analyse: Callable[[Settings], object],
) -> Checks:
    """`analyse` runs a smaller analysis of the same problem, from which the cost is projected."""
    if runs_own_analysis(env):
        return Checks((Finding("all", "skipped", "this environment runs an analysis of its own"),))
    findings: list[Finding] = []
    errors: list[Exception] = []
    cost = None
    with _collecting(errors):
        problem = Problem(adapt(env, settings), policy, settings, adapt_value(value))
        with problem.actor.isolated():
            with _collecting(errors):  # If the analysis fails, the other checks may say why.
                cost = project(problem, analyse)
            horizon = cost.safe_horizon if cost else settings.horizon
            findings.extend(_all(Experiment.small(problem, TRAJECTORIES, horizon=horizon)))
    if errors:
        remedy = "Mend this first; gradsweep.analyze shows the whole traceback"
        findings.append(crash("runs", errors[0], remedy))
    if cost is None:
        return Checks(tuple(findings))
    return Checks((*findings, *cost.findings()), cost.seconds, cost.memory)


def quick_failures(
    env: Any, policy: nn.Module, settings: Settings, value: Value | None = None
) -> tuple[Finding, ...]:
    """The cheap checks that fail. A sound simulator costs a few rollouts of three steps."""
    problem = Problem(adapt(env, settings), policy, settings, value)
    findings: list[Finding] = []
    errors: list[Exception] = []
    # An error that only the checks provoke must not cost the user the analysis.
    with problem.actor.isolated(), _collecting(errors):
        findings.extend(_quick(problem))
    findings += [crash("quick checks", error, "`check=False` skips them") for error in errors]
    return tuple(finding for finding in findings if finding.status == "failed")


def obstacle_to_differences(problem: Problem) -> Finding | None:
    """A failure that makes finite differences meaningless. One in the gradients alone does not."""
    independence = Independence(Experiment.small(problem, QUICK_TRAJECTORIES), gradients=False)
    checks = (independence.replay, independence.leakage, independence.gradients_on)
    return next((found for check in checks if (found := check()).status == "failed"), None)


def _all(experiment: Experiment) -> Iterator[Finding]:
    independence = Independence(experiment)
    base = independence.base
    yield (replay := independence.replay())
    yield derivatives.finite(base)

    blocked = "needs rollouts that repeat" if independence.blocks(replay) else ""
    yield (gradients_on := _skip(GRADIENTS_ON, blocked) or independence.gradients_on())
    yield (leakage := _skip("leakage", blocked) or independence.leakage())
    blocked = blocked or ("needs independent trajectories" if leakage.status == "failed" else "")
    yield _skip("reset", blocked) or independence.reset()

    blocked = derivatives.not_differentiable(experiment) or blocked
    yield (connected := _skip("connected", blocked) or derivatives.connected(independence))
    blocked = blocked or ("needs a gradient" if connected.status != "passed" else "")
    blocked = blocked or ("needs the same values" if gradients_on.status == "failed" else "")
    yield (gradient := _skip("gradient", blocked) or derivatives.gradient(experiment, base))
    blocked = blocked or ("needs a right gradient" if gradient.status == "failed" else "")
    yield _skip("second derivative", blocked) or derivatives.second_derivative(experiment, base)


def _quick(problem: Problem) -> Iterator[Finding]:
    horizon = min(problem.settings.horizon, QUICK_HORIZON)
    experiment = Experiment.small(problem, QUICK_TRAJECTORIES, horizon=horizon, warmup=0)
    for backend in choose_backends(problem, RecordingCache())[:-1] if is_engine(problem) else ():
        with Attempt():
            yield from _quick_for_engine(experiment, backend)
            return
    independence = Independence(experiment)
    base = independence.base
    yield derivatives.finite(base)
    # Trajectories that others leave alone have also been replayed.
    if not independence.all_alike():
        yield (replay := independence.replay())
        if independence.blocks(replay):
            return
    found = independence.gradients_on()
    if independence.depends_on_gradients and found.status != "failed":
        # What it then does differently, such as a collision, may come late.
        found = Independence(Experiment.small(problem, QUICK_TRAJECTORIES), False).gradients_on()
    yield found
    yield (leakage := independence.leakage())
    if "failed" in (found.status, leakage.status):
        return
    yield (reset := independence.reset(kicks=()))
    # A faulty reset leaves the gradient of unbroken episodes to be checked.
    if derivatives.not_differentiable(experiment) or (
        reset.status == "failed" and not base.alive.all()
    ):
        return
    # A gradient of 0 in so few trajectories proves nothing, so only a missing one fails here.
    if base.gradient is None and independence.actions_matter:
        yield derivatives.connected(independence)
    else:
        yield derivatives.gradient(experiment, base)


def _quick_for_engine(experiment: Experiment, backend: Backend) -> list[Finding]:
    """By the backward pass that the analysis compiles anyway, which can take a minute.

    The step is a pure function of one trajectory, so it repeats and cannot leak.
    """
    base, problem = experiment.base, experiment.problem
    if derivatives.not_differentiable(experiment):
        return [derivatives.finite(base)]
    rollout = backend.rollout(problem.start(experiment.key), PLAIN)
    taken: Any = rollout.trajectories()
    cotangent, std = rollout.vjp(PLAIN).cotangent, taken.distribution.base.std(taken.dist_params)
    assert cotangent is not None
    base = base._replace(gradient=(cotangent[0] * std).flatten(2).transpose(0, 1).cpu().double())
    return [derivatives.finite(base), derivatives.slopes(experiment, base)]


def _skip(name: str, reason: str) -> Finding | None:
    return Finding(name, "skipped", reason) if reason else None


@contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)
