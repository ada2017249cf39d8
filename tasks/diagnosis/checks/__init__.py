"""Checks of the assumptions behind every result, on the user's own simulator and policy.

`all_checks` runs them at the full horizon. `quick_failures` runs the cheap ones on a few steps.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from ...adapters import adapt, runs_own_analysis
from ...core.problem import Problem
from ...core.value import Value
from ...spec.findings import Finding
from ...spec.settings import Settings
from . import derivatives
from .cost import project
from .findings import Checks, crash
from .independence import Independence
from .probe import Probe

__all__ = ["Checks", "all_checks", "obstacle_to_differences", "quick_failures", "quick_findings"]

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
        env = adapt(env, settings)
        probe = Probe(env, policy, settings, value, TRAJECTORIES)
        with probe.problem.actor.isolated():
            with _collecting(errors):  # If the analysis fails, the other checks may say why.
                cost = project(probe.problem, analyse)
                probe = probe.shortened(cost.safe_horizon)
            findings.extend(_all(probe))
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
    short = {"horizon": min(settings.horizon, QUICK_HORIZON), "warmup": 0}
    probe = Probe(
        adapt(env, settings), policy, settings.model_copy(update=short), value, QUICK_TRAJECTORIES
    )
    findings: list[Finding] = []
    errors: list[Exception] = []
    # An error that only the checks provoke must not cost the user the analysis.
    with probe.problem.actor.isolated(), _collecting(errors):
        findings.extend(_quick(probe))
    findings += [crash("quick checks", error, "`check=False` skips them") for error in errors]
    return tuple(finding for finding in findings if finding.status == "failed")


def quick_findings(
    env: Any,
    policy: nn.Module,
    settings: Settings,
    value: Value | None = None,
    episode_ended: bool = True,
) -> list[str]:
    findings = list(quick_failures(env, policy, settings, value))
    if not episode_ended:
        note = "This does not affect this result, in which no episode ended"
        findings = [replace(x, remedy=note) if x.check == "reset" else x for x in findings]
    return [str(finding) for finding in findings]


def obstacle_to_differences(problem: Problem) -> Finding | None:
    """A failure that makes finite differences meaningless. One in the gradients alone does not."""
    probe = Probe(problem.env, problem.policy, problem.settings, problem.value, QUICK_TRAJECTORIES)
    probe.problem.actor.snapshots = problem.actor.snapshots
    independence = Independence(probe, losses_only=True)
    checks = (independence.replay, independence.leakage)
    return next((found for check in checks if (found := check()).status == "failed"), None)


def _all(probe: Probe) -> Iterator[Finding]:
    independence = Independence(probe)
    yield (replay := independence.replay())
    yield derivatives.finite(probe)

    blocked = "needs rollouts that repeat" if replay.status == "failed" else ""
    yield (leakage := _skip("leakage", blocked) or independence.leakage())
    blocked = blocked or ("needs independent trajectories" if leakage.status == "failed" else "")
    yield _skip("reset", blocked) or independence.reset()

    blocked = derivatives.not_differentiable(probe) or blocked
    yield (
        connected := _skip("connected", blocked)
        or derivatives.connected(probe, independence.actions_matter)
    )
    blocked = blocked or ("needs a gradient" if connected.status != "passed" else "")
    yield (gradient := _skip("gradient", blocked) or derivatives.gradient(probe))
    blocked = blocked or ("needs a right gradient" if gradient.status == "failed" else "")
    yield _skip("second derivative", blocked) or derivatives.second_derivative(probe)


def _quick(probe: Probe) -> Iterator[Finding]:
    independence = Independence(probe)
    yield derivatives.finite(probe)
    # Trajectories that others leave alone have also been replayed.
    leakage, reset = independence.leakage(), independence.reset(kicks=())
    if leakage.status != "passed" or reset.status == "failed":
        replay = independence.replay()
        failures = [finding for finding in (replay, leakage, reset) if finding.status == "failed"]
        yield from failures[:1]
        # A faulty reset leaves the gradient of unbroken episodes to be checked.
        if failures and (
            failures[0] is not reset or probe.base.lengths.min() < probe.settings.horizon
        ):
            return
    if derivatives.not_differentiable(probe):
        return
    # A gradient of 0 in so few trajectories proves nothing, so only a missing one fails here.
    if probe.base.gradient is None:
        yield derivatives.connected(probe, independence.actions_matter)
    else:
        yield derivatives.gradient(probe)


def _skip(name: str, reason: str) -> Finding | None:
    return Finding(name, "skipped", reason) if reason else None


@contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)
