"""Simulate one block, and hand it to the estimators as a `Batch`."""

from dataclasses import replace

import torch
from torch import Tensor

from ..backends.simulator import Simulator
from ..core.backend import Rollout
from ..core.backward import PLAIN, Adjoint, BackwardRule
from ..core.distributions import Gaussian
from ..core.problem import Problem
from ..core.randomness import BatchKey, Purpose
from ..core.trajectories import Trajectories
from ..core.trees import Tree, tree_map
from ..spec.capabilities import Capabilities
from ..spec.errors import UnsupportedError
from .batch import Batch
from .critic import Critic, closed


def simulate_batch(
    simulator: Simulator, block: int, backward: bool, first: BackwardRule = PLAIN
) -> Batch:
    """`backward` says whether any estimator needs a backward pass.

    A stateful simulator's can go to the rule `first`, and there is then no pathwise cotangent.
    """
    problem, keys = simulator.problem, simulator.keys(block, Purpose.GRADIENT)
    count, backward = max(problem.counted(block), 2), backward and problem.differentiable
    parts: list[Trajectories] = []
    adjoints: list[Adjoint] = []
    kept: Rollout | None = None
    # First, since a further rollout ends the use of a stateful simulator's graph.
    baseline = zero_noise_costs(simulator, keys, count)
    for key in keys:
        kept, adjoint = _first_pass(simulator, key, first if backward else None)
        parts.append(kept.trajectories())
        adjoints.append(adjoint)
        if len(keys) > 1 or not backward:  # Microbatches are there to save this memory.
            kept = None
    trajectories = Trajectories.join(parts)[:count]
    trajectories.require_positive_std()
    precision = torch.finfo(problem.actor.dtype).eps ** 0.5

    def vjp(rule: BackwardRule) -> Adjoint:
        nonlocal kept
        if not first.plain and not rule.mix and replace(rule, closing=()) == first:
            return _joined(adjoints, parts, trajectories)
        found = []
        for key, part in zip(keys, parts, strict=True):
            rollout, adjoint = simulator.vjp(key, rule.for_rows(key.rows), kept)
            if not rollout.costs.sum(1).allclose(part.loss, precision, 0, equal_nan=True):
                raise UnsupportedError("the simulator does not replay exactly")
            found.append(adjoint)
            kept = rollout if len(keys) == 1 else None
        return _joined(found, parts, trajectories)

    base = trajectories.distribution.base
    reason = base.no_pathwise or problem.adapter.why_not_differentiable(problem.actor)
    capabilities = Capabilities(
        gaussian=isinstance(base, Gaussian),
        stateful=problem.stateful,
        not_differentiable=reason and f"score only: {reason}",
        connected=not backward or any(adjoint.cotangent for adjoint in adjoints),
        custom_backward=any(adjoint.custom_backward for adjoint in adjoints),
    )
    plain = backward and first.plain and not reason
    pathwise = _joined(adjoints, parts, trajectories).cotangent if plain else ()
    return Batch(
        trajectories,
        problem.settings,
        capabilities,
        pathwise or (),
        vjp,
        baseline,
        _critic(problem, trajectories),
        actor=problem.actor,
    )


def _first_pass(
    simulator: Simulator, key: BatchKey, rule: BackwardRule | None
) -> tuple[Rollout, Adjoint]:
    if rule is None:
        return simulator.rollout(key), Adjoint(None)
    if rule.plain:
        return simulator.vjp(key, rule)
    rollout = simulator.rollout(key, rule=rule)
    critic = _critic(simulator.problem, rollout.trajectories())
    return simulator.vjp(key, closed(rule, critic), rollout)


def _critic(problem: Problem, trajectories: Trajectories) -> Critic | None:
    def value(observation: Tree) -> Tensor:
        assert problem.value is not None
        with problem.actor.snapshots.watching(problem.value), problem.stepper.held:
            return problem.value(observation)

    return None if problem.value is None else Critic(value, trajectories, problem.cost_weights)


def zero_noise_costs(simulator: Simulator, keys: list[BatchKey], count: int) -> Tensor | None:
    wanted = simulator.problem.settings.baseline == "zero_noise"
    return simulator.costs(keys, noisy=False)[:count] if wanted else None


def _joined(adjoints: list[Adjoint], parts: list[Trajectories], whole: Trajectories) -> Adjoint:
    """A stateful simulator may run more trajectories than count, and those are dropped."""
    pairs = zip(adjoints, parts, strict=True)
    found = [x.cotangent or tuple(map(torch.zeros_like, part.dist_params)) for x, part in pairs]
    cotangent = tuple(torch.cat(column)[: len(whole)] for column in zip(*found, strict=True))
    alphas = [x.alphas for x in adjoints if x.alphas is not None]
    mean_alphas = torch.stack(alphas).mean(0) if alphas else None
    states = tree_map(lambda *xs: torch.cat(xs)[: len(whole)], *(x.states for x in adjoints))
    return Adjoint(whole.masked(cotangent), mean_alphas, adjoints[0].custom_backward, states)
