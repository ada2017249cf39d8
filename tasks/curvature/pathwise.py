"""Each trajectory's first and second derivative along a direction, by automatic differentiation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..fallback import Attempt, UnsupportedError
from ..rollouts.randomness import Draw
from ..rollouts.simulation import Simulation
from ..rollouts.tape import Rollout
from ..taylor.mode import Taylor, moving
from ..taylor.rules import jet_of


@dataclass(frozen=True)
class Derivatives:
    slope: Tensor
    curvature: Tensor


def differentiate(
    simulation: Simulation, draw: Draw, direction: Tensor, custom_backward: bool
) -> tuple[Derivatives, Rollout | None]:
    """Also the rollout, if it left no graph behind."""
    # Only autograd knows of a hand-written backward. A stateful simulator could keep a jet.
    if not custom_backward and not simulation.world.fixed_size:
        with Attempt():
            return _forward(simulation, draw, direction)
    return _reverse(simulation, draw, direction), None


def _forward(simulation: Simulation, draw: Draw, direction: Tensor) -> tuple[Derivatives, Rollout]:
    actor = simulation.actor
    parts = list(actor.unflatten(direction).values())
    rollout: Rollout
    # A recorded jet is several times faster than following the user's code, even uncompiled.
    if scan := simulation.scan(draw):
        rollout, (slope, curvature) = scan.differentiate(parts)
    else:
        start = simulation.start(draw)
        with moving(list(actor.weights.values()), [(part, None) for part in parts]), Taylor():
            rollout = simulation.roll(start)
            slope, curvature = jet_of(rollout.loss)
    if slope is None:
        raise UnsupportedError("the derivative was lost on the way")
    return Derivatives(slope, torch.zeros_like(slope) if curvature is None else curvature), rollout


def _reverse(simulation: Simulation, draw: Draw, direction: Tensor) -> Derivatives:
    """Plain autograd. A weighted sum's derivatives are linear in the weights, one a trajectory."""
    loss = simulation.roll(simulation.start(draw)).loss
    weights, parts = list(simulation.actor.weights.values()), simulation.actor.unflatten(direction)
    share = torch.ones_like(loss, requires_grad=True)
    slope = along((share * loss).sum(), weights, list(parts.values()))
    curvature = along(slope, weights, list(parts.values()))
    return Derivatives(*(derivative(x, [share], retain_graph=True)[0] for x in (slope, curvature)))


def along(output: Tensor, inputs: list[Tensor], direction: list[Tensor]) -> Tensor:
    """The directional derivative, with its graph."""
    gradients = derivative(output, inputs, create_graph=True)
    products = [(g.to_dense() * v).sum() for g, v in zip(gradients, direction, strict=True)]
    return torch.stack(products).sum()


def derivative(
    output: Tensor, inputs: list[Tensor], *, create_graph: bool = False, retain_graph: bool = False
) -> list[Tensor]:
    """Zero where the output does not depend on an input, as with a linear loss."""
    if not output.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    found = torch.autograd.grad(
        output, inputs, None, retain_graph or create_graph, create_graph, materialize_grads=True
    )
    return list(found)
