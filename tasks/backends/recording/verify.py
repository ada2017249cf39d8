"""Hold a recorded step to a whole rollout of the user's own code, in values and gradients.

Each step starts again from the user's values, so that chaos cannot amplify rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.trajectories import AutogradRollout
from ...core.trees import choose, tensors
from ...spec.errors import UnsupportedError
from .step import RecordedStep

# A power of the precision's epsilon. The program runs the very operations that the user's did.
TOLERANCE = 0.6


def verify(
    step: RecordedStep, trace: AutogradRollout, weights: Sequence[Tensor], backward: bool
) -> None:
    """Raises `UnsupportedError` if they differ. The trace keeps its graph."""
    replayed = _replayed(step, trace, weights)
    if not backward:
        return
    found, expected = (x.head_gradients(keep_graph=x is trace) for x in (replayed, trace))
    alive = torch.stack(trace.alive, 1)
    if (found is None) != (expected is None) or not all(
        _close(choose(alive, a, 0.0), choose(alive, b, 0.0))
        for a, b in zip(found or (), expected or (), strict=True)
    ):
        raise UnsupportedError("its recording gives other gradients, so it depends on Python state")


def _replayed(
    step: RecordedStep, trace: AutogradRollout, weights: Sequence[Tensor]
) -> AutogradRollout:
    horizon, parts = len(trace.heads), len(trace.heads[0])
    now, memory = tensors(trace.moments[0]), tensors(trace.memories[0])
    seen = slice(len(tensors(trace.moments[0].state)), -1)
    replayed = AutogradRollout(trace.noise, trace.weights, alive=trace.alive)
    for t, noise in enumerate(trace.noise):
        decided = step.policy.program.module(*now[seen], *memory, *weights, *step.policy.constants)
        params = _forced(decided[:parts], trace.heads[t])
        simulator = step.recordings[-1] if t + 1 == horizon else step.simulator
        *moved, _, reward = simulator.program.module(*now, *params, noise, *simulator.constants)
        replayed.heads.append(tuple(params))
        replayed.rewards += _forced([reward], [trace.rewards[t]])
        if t + 1 < horizon:
            now = _forced(moved, tensors(trace.moments[t + 1]))
            memory = _forced(decided[parts:], tensors(trace.memories[t + 1]))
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
