"""Hold a recorded step to a rollout of the user's own code, in values and gradients.

Each step starts again from the user's values, so that chaos cannot amplify rounding.

A long step takes long to replay, so its compiled kernels are put to the same test first. They add
in another order, and may fail by rounding alone. Only then does the replay decide.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest

import torch
from torch import Tensor

from ...compiler.kernel import Group
from ...compiler.sources import defined_at, located
from ...core.autograd import pull_back
from ...core.backward import PLAIN
from ...core.declining import Attempt
from ...core.distributions import DistParams
from ...core.torch_private import pytree_paths
from ...core.trees import Tree, choose, tensors
from ...spec.errors import UnsupportedError
from ..eager import AutogradRollout
from .step import RecordedStep

# A power of the precision's epsilon. The program runs the very operations that the user's did.
TOLERANCE = 0.6
# Each costs a few milliseconds, where a replay may cost seconds.
MOST_NUDGES = 16

Pair = tuple[Tensor, Tensor]
"""What the recording gives, and what the user's code gave."""
SimulatorCall = Callable[..., Sequence[Tensor]]
Kernels = Callable[[RecordedStep], Sequence[SimulatorCall]]
"""Gives a compiled form of each of a step's simulators, or nothing."""


def verify(step: RecordedStep, reference: AutogradRollout, kernels: Kernels) -> None:
    """Raises `UnsupportedError` if they differ."""
    inputs = [tensors(x) for x in zip(reference.carries, reference.memories, strict=True)]
    for carry, later in zip(reference.carries[1:], inputs[1:], strict=True):
        _require_same_entries(reference.carries[0].state, carry.state)
        _require_same_types(later, inputs[0])
    compared = partial(_compared, step, reference, inputs)
    expected = cache(lambda: reference.vjp(PLAIN).cotangent)

    def right_rows(found: Sequence[Group]) -> Tensor:
        return _same_cotangents(found, expected(), reference.alive)

    with Attempt():
        if (calls := kernels(step)) and _kernels_pass(calls, compared, right_rows):
            return
    wrong, found = compared(step.recordings[1:])
    if wrong is not None:
        raise _other_values(step, reference, wrong)
    if reference.problem.differentiable and not right_rows(found).all():
        raise _other_gradients(reference)


def _kernels_pass(
    calls: Sequence[SimulatorCall],
    compared: Callable[[Sequence[SimulatorCall]], tuple[int | None, list[Group]]],
    right_rows: Callable[[Sequence[Group]], Tensor],
) -> bool:
    wrong, found = compared(calls)
    if wrong is not None:
        return False
    right, generator = right_rows(found), torch.Generator().manual_seed(0)
    nudged = [partial(_nudged, x, generator) for x in calls]
    for _ in range(MOST_NUDGES):
        if not right.all():
            right |= right_rows(compared(nudged)[1])
    return bool(right.all())


def _nudged(call: SimulatorCall, generator: torch.Generator, *inputs: Tensor) -> Sequence[Tensor]:
    """With the inputs moved in their last bits. If rounding has put a trajectory on the other side
    of a kink, that may put it back."""

    def moved(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=generator, dtype=x.dtype)
        return x * (1 + 2 * torch.finfo(x.dtype).eps * noise)

    return call(*(moved(x) if x.is_floating_point() else x for x in inputs))


def _compared(
    step: RecordedStep,
    reference: AutogradRollout,
    inputs: list[list[Tensor]],
    simulators: Sequence[SimulatorCall],
) -> tuple[int | None, list[Group]]:
    """The first step with other values, and each step's cotangents of the policy's output."""
    weights = torch.where(reference.alive, reference.cost_weights, 0.0)
    found, carried, values = list[Group](), list[Tensor | None](), list[list[Pair]]()
    # From the last step back, so that the graph of only one is in memory beside the user's.
    for t in reversed(range(len(inputs))):
        leaves = [x.detach().contiguous().requires_grad_(x.requires_grad) for x in inputs[t]]
        simulator = simulators[-1 if t + 1 == len(inputs) else 0]
        decided, dist_params, reward, following = _replayed(step, simulator, reference, t, leaves)
        following, later = (following, inputs[t + 1]) if carried else ([], [])
        own = [*decided, reward, *following]
        users = [*reference.dist_params[t], reference.rewards[t], *later]
        _require_same_types(own, users)
        values.insert(0, [(x.detach(), y.detach()) for x, y in zip(own, users, strict=True)])
        if any(x.requires_grad > y.requires_grad for x, y in zip(following, later, strict=True)):
            raise _other_gradients(reference)
        given = [weights[:, t].to(reward), *carried]
        pulled = list(pull_back([reward, *following], given, [*dist_params, *leaves]))
        found.insert(0, pulled[: len(dist_params)])
        carried = pulled[len(dist_params) :]
    return _first_wrong_step(values), found


def _replayed(
    step: RecordedStep,
    simulator: SimulatorCall,
    reference: AutogradRollout,
    t: int,
    inputs: list[Tensor],
) -> tuple[Sequence[Tensor], list[Tensor], Tensor, list[Tensor]]:
    """The policy's output, the same with the user's values, the reward and the next inputs."""
    noise, parts = reference.start.noise, len(reference.dist_params[t])
    states, edge = (len(tensors(x)) for x in (reference.carries[t].state, reference.carries[t]))
    carry, memory = inputs[:edge], inputs[edge:]
    decided = step.policy(*carry[states:-1], *memory, *reference.problem.actor.weights.values())
    dist_params = _forced(decided[:parts], reference.dist_params[t])
    *moved, _, reward = simulator(*carry, *dist_params, noise[t])
    return decided[:parts], dist_params, reward, [*moved, *decided[parts:]]


def _forced(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Tensor]:
    """The expected values, with the graph of those that were found."""
    _require_same_types(found, expected)
    forced = [x.clone() for x in found]
    for x, y in zip(forced, expected, strict=True):
        x.data = y.data
    return forced


def _first_wrong_step(values: list[list[Pair]]) -> int | None:
    """Each tensor is compared at all steps together, so a GPU is waited for only once."""
    right = torch.ones(len(values), dtype=torch.bool, device=values[0][0][0].device)
    for pairs in zip_longest(*values):  # The last step has no next inputs.
        found, expected = map(torch.stack, zip(*filter(None, pairs), strict=True))
        right[: len(found)] &= _close(found, expected).all(1).to(right.device)
    return next((t for t, same in enumerate(right.tolist()) if not same), None)


def _same_cotangents(found: Sequence[Group], expected: DistParams | None, alive: Tensor) -> Tensor:
    """For each trajectory."""
    reached = any(x is not None for parts in found for x in parts)
    same = alive.new_full([len(alive)], reached == (expected is not None))
    if expected is None or not reached:
        return same
    for parts, whole in zip(zip(*found, strict=True), expected, strict=True):
        own = torch.stack([torch.zeros_like(whole[:, 0]) if x is None else x for x in parts], 1)
        same &= _close(*(choose(alive, x, 0.0)[None] for x in (own, whole)))[0]
    return same


def _require_same_entries(first: Tree, later: Tree) -> None:
    old, new = (
        {k: f"{x.dtype} {list(x.shape)}" for k, x in pytree_paths(state) if isinstance(x, Tensor)}
        for state in (first, later)
    )
    for path in old | new:
        if old.get(path) != new.get(path):
            raise UnsupportedError(
                f"the shapes or types of its state change: state{path} goes from "
                f"{old.get(path, 'absent')} to {new.get(path, 'absent')}. Give it one form in "
                "`init` and `transition`"
            )


def _require_same_types(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        raise UnsupportedError("the shapes or types of its state change from step to step")


def _close(found: Tensor, expected: Tensor) -> Tensor:
    """For each entry of the first two dimensions. Non-finite entries must match, and the others
    agree on the scale of their trajectory and of a typical one."""
    found, expected = (x[..., None, None].flatten(2) for x in (found, expected))
    if not expected.is_floating_point() or not expected.numel():
        return (found == expected).all(2)
    finite = expected.isfinite()
    size = torch.where(finite, expected, 0.0).abs().amax(2, keepdim=True)
    typical = size.sort(1).values[:, (size.shape[1] - 1) // 2, None]
    allowed = torch.finfo(expected.dtype).eps ** TOLERANCE * (size + typical)
    close = torch.where(finite, (found - expected).abs() <= allowed, ~found.isfinite())
    return close.all(2)


def _other_values(step: RecordedStep, reference: AutogradRollout, t: int) -> UnsupportedError:
    """A recording of step `t` shows where the user's code first does something else."""
    problem, start, (state, observation, _) = (
        reference.problem,
        reference.start,
        reference.carries[t],
    )
    later = replace(start, state=state, observation=observation, memory=reference.memories[t])
    again = RecordedStep(problem.stepper, replace(later, noise=start.noise[t:]))
    changed = (x.first_change(y) for x, y in zip(step.recordings, again.recordings, strict=True))
    operation = next(filter(None, changed), None)
    place = located(operation.call, operation.source) if operation else defined_at(_code(reference))
    return UnsupportedError(
        f"its recording gives other values, from {place} on. That depends on Python state, or "
        "on something computed outside torch. Keep it in the state"
    )


def _other_gradients(reference: AutogradRollout) -> UnsupportedError:
    return UnsupportedError(
        f"the recording of {defined_at(_code(reference))} gives other gradients, so it depends on "
        "Python state. Keep what changes in the state"
    )


def _code(reference: AutogradRollout) -> object:
    return reference.problem.adapter.env.transition
