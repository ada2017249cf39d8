"""Hold a recorded step to a whole rollout of the user's own code, in values and gradients.

Each step starts again from the user's values, so that chaos cannot amplify rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.backward import PLAIN
from ...core.trees import choose, tensors
from ...spec.errors import UnsupportedError
from ..eager import AutogradRollout
from .step import RecordedStep

# A power of the precision's epsilon. The program runs the very operations that the user's did.
TOLERANCE = 0.6


def verify(step: RecordedStep, reference: AutogradRollout) -> None:
    """Raises `UnsupportedError` if they differ."""
    replayed = _replayed(step, reference)
    if not reference.problem.differentiable:
        return
    found, expected = (rollout.vjp(PLAIN).cotangent for rollout in (replayed, reference))
    if (found is None) != (expected is None) or not all(
        _close(choose(reference.alive, a, 0.0), choose(reference.alive, b, 0.0))
        for a, b in zip(found or (), expected or (), strict=True)
    ):
        raise UnsupportedError("its recording gives other gradients, so it depends on Python state")


def _replayed(step: RecordedStep, reference: AutogradRollout) -> AutogradRollout:
    start, problem = reference.start, reference.problem
    horizon, parts = len(start.noise), len(reference.dist_params[0])
    carry, memory = tensors(reference.carries[0]), tensors(reference.memories[0])
    seen = slice(len(tensors(reference.carries[0].state)), -1)
    fixed = [*problem.actor.weights.values(), *step.policy.constants]
    replayed = AutogradRollout(start, problem, reference.distributions, reference.carries)
    for t, noise in enumerate(start.noise):
        decided = step.policy.program.module(*carry[seen], *memory, *fixed)
        dist_params = _forced(decided[:parts], reference.dist_params[t])
        simulator = step.last if t + 1 == horizon else step.simulator
        *moved, _, reward = simulator.program.module(
            *carry, *dist_params, noise, *simulator.constants
        )
        replayed.dist_params.append(tuple(dist_params))
        replayed.rewards.extend(_forced([reward], [reference.rewards[t]]))
        if t + 1 < horizon:
            carry = _forced(moved, tensors(reference.carries[t + 1]))
            memory = _forced(decided[parts:], tensors(reference.memories[t + 1]))
    return replayed


def _forced(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Tensor]:
    """The expected values, with the graph of those that were found."""
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        raise UnsupportedError("the shapes or types of its state change from step to step")
    forced = list(found)
    for k, (a, b) in enumerate(zip(found, expected, strict=True)):
        if a.equal(b):
            continue
        if not a.is_floating_point() or not _close(a.detach(), b.detach()):
            raise UnsupportedError(
                "its recording gives other values, so it depends on Python state or computes "
                "something outside torch"
            )
        forced[k] = a.clone()
        forced[k].data = b.data
    return forced


def _close(found: Tensor, expected: Tensor) -> bool:
    """On the scale of each trajectory and of a typical one. Non-finite entries must match."""
    found, expected = (x.reshape(len(x) if x.ndim else 1, -1) for x in (found, expected))
    finite = expected.isfinite()
    size = torch.where(finite, expected, 0.0).abs().amax(1, keepdim=True)
    allowed = torch.finfo(expected.dtype).eps ** TOLERANCE * (size + size.median())
    return bool(torch.where(finite, (found - expected).abs() <= allowed, ~found.isfinite()).all())
