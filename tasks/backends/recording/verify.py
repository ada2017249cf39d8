"""Hold a recorded step to a rollout of the user's own code, in values and gradients.

Each step starts again from the user's values, so that chaos cannot amplify rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compiler.kernel import Group
from ...core.autograd import pull_back
from ...core.backward import PLAIN
from ...core.trees import choose, tensors
from ...spec.errors import UnsupportedError
from ..eager import AutogradRollout
from .step import RecordedStep

# A power of the precision's epsilon. The program runs the very operations that the user's did.
TOLERANCE = 0.6


def verify(step: RecordedStep, reference: AutogradRollout) -> None:
    """Raises `UnsupportedError` if they differ."""
    inputs = [tensors(x) for x in zip(reference.carries, reference.memories, strict=True)]
    for later in inputs[1:]:
        _require_same_types(later, inputs[0])
    weights = torch.where(reference.alive, reference.cost_weights, 0.0)
    moving, found, carried = _moving(step, reference, inputs), list[Group](), list[Tensor | None]()
    # From the last step back, so that the graph of only one is in memory beside the user's.
    for t in reversed(range(len(inputs))):
        leaves = _leaves(inputs[t], moving[t])
        dist_params, reward, following = _replayed(step, reference, t, leaves)
        following = _forced(following, inputs[t + 1]) if carried else []
        given = [weights[:, t].to(reward), *carried]
        pulled = list(pull_back([reward, *following], given, [*dist_params, *leaves]))
        found.insert(0, pulled[: len(dist_params)])
        carried = pulled[len(dist_params) :]
    if reference.problem.differentiable and not _same_cotangents(found, reference):
        raise UnsupportedError("its recording gives other gradients, so it depends on Python state")


def _moving(
    step: RecordedStep, reference: AutogradRollout, inputs: list[list[Tensor]]
) -> list[tuple[bool, ...]]:
    """Which inputs of each step depend on the weights, according to the recording."""
    moving, after = [tuple(x.requires_grad for x in inputs[0])], {}
    for t, own in enumerate(inputs[:-1]):
        if moving[t] not in after:
            following = _replayed(step, reference, t, _leaves(own, moving[t]))[2]
            _require_same_types(following, own)
            after[moving[t]] = tuple(x.requires_grad for x in following)
        moving.append(after[moving[t]])
    return moving


def _leaves(inputs: list[Tensor], moving: tuple[bool, ...]) -> list[Tensor]:
    return [x.detach().contiguous().requires_grad_(y) for x, y in zip(inputs, moving, strict=True)]


def _replayed(
    step: RecordedStep, reference: AutogradRollout, t: int, inputs: list[Tensor]
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """From the carry and the memory to the policy's output, the reward and the next inputs."""
    noise, parts = reference.start.noise, len(reference.dist_params[t])
    states, edge = (len(tensors(x)) for x in (reference.carries[t].state, reference.carries[t]))
    carry, memory = inputs[:edge], inputs[edge:]
    fixed = [*reference.problem.actor.weights.values(), *step.policy.constants]
    decided = step.policy.program.module(*carry[states:-1], *memory, *fixed)
    dist_params = _forced(decided[:parts], reference.dist_params[t])
    simulator = step.last if t + 1 == len(noise) else step.simulator
    *moved, _, reward = simulator.program.module(
        *carry, *dist_params, noise[t], *simulator.constants
    )
    return dist_params, _forced([reward], [reference.rewards[t]])[0], [*moved, *decided[parts:]]


def _same_cotangents(found: Sequence[Group], reference: AutogradRollout) -> bool:
    expected = reference.vjp(PLAIN).cotangent
    reached = any(x is not None for parts in found for x in parts)
    if expected is None or not reached:
        return expected is None and not reached
    for parts, whole in zip(zip(*found, strict=True), expected, strict=True):
        own = torch.stack([torch.zeros_like(whole[:, 0]) if x is None else x for x in parts], 1)
        if not _close(choose(reference.alive, own, 0.0), choose(reference.alive, whole, 0.0)):
            return False
    return True


def _require_same_types(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        raise UnsupportedError("the shapes or types of its state change from step to step")


def _forced(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Tensor]:
    """The expected values, with the graph of those that were found."""
    _require_same_types(found, expected)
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
