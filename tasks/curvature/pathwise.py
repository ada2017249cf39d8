"""Each trajectory's first and second derivative along a direction, by automatic differentiation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..gradients.layers import LinearLayers
from ..gradients.replay import Scope, quiet_vmap
from ..rollouts.actor import Actor, Decision
from ..rollouts.families import Family, Head
from ..rollouts.graphs import has_custom_backward
from ..rollouts.randomness import Draw
from ..rollouts.simulation import Simulation
from ..rollouts.trees import Tree, each


@dataclass(frozen=True)
class Derivatives:
    slope: Tensor
    curvature: Tensor
    custom_backward: bool = False


def differentiate(
    simulation: Simulation, draw: Draw, direction: Tensor, only_linear: frozenset[str] | None
) -> Derivatives:
    if only_linear is None:
        return _through_weights(simulation, draw, direction)
    actor = simulation.actor
    distance = torch.zeros(draw.count, dtype=actor.dtype, device=actor.device, requires_grad=True)
    moved = _MovedActor(actor, direction, distance, only_linear)
    loss = simulation.roll(simulation.start(draw), moved).loss
    slope = derivative(loss.sum(), [distance], create_graph=True)[0]
    curvature = derivative(slope.sum(), [distance])[0]
    return Derivatives(slope.detach(), curvature, has_custom_backward([loss]))


def _through_weights(simulation: Simulation, draw: Draw, direction: Tensor) -> Derivatives:
    """Slower, but plain autograd: a weighted sum's derivatives are linear in the weights."""
    weights, parts = simulation.actor.weights.values(), simulation.actor.unflatten(direction)

    def along(x: Tensor) -> Tensor:
        gradients = derivative(x, list(weights), create_graph=True)
        products = [
            (g.to_dense() * v).sum() for g, v in zip(gradients, parts.values(), strict=True)
        ]
        return torch.stack(products).sum()

    loss = simulation.roll(simulation.start(draw)).loss
    share = torch.ones_like(loss, requires_grad=True)
    slope = along((share * loss).sum())
    slopes, curvatures = (
        derivative(x, [share], retain_graph=True)[0] for x in (slope, along(slope))
    )
    return Derivatives(slopes, curvatures, has_custom_backward([loss]))


def derivative(output: Tensor, inputs: list[Tensor], **options: bool) -> list[Tensor]:
    """Zero where the output does not depend on an input, as with a linear loss."""
    if not output.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return list(torch.autograd.grad(output, inputs, materialize_grads=True, **options))  # type: ignore[arg-type]


class _MovedActor:
    """The policy with each trajectory's parameters moved its own distance along the direction.

    Then one backward pass gives every trajectory's derivative. A linear layer is never copied:
    (W + sV) x is W x + s V x.
    """

    def __init__(
        self, actor: Actor, direction: Tensor, distance: Tensor, only_linear: frozenset[str]
    ) -> None:
        self.actor, self.scope, self.distance = actor, Scope(actor), distance
        self.base = {name: p.detach() for name, p in actor.weights.items()}
        self.change = actor.unflatten(direction)
        self.layers = {name: actor.weights[name] for name in only_linear}
        self.others = [name for name in actor.weights if name not in only_linear]

    def __call__(self, observation: Tree, memory: Tree, rows: int) -> Decision:
        families: list[Family] = []

        def trajectory(distance: Tensor, observation: Tree, memory: Tree) -> tuple[Head, Tree]:
            def decide() -> Decision:
                with LinearLayers(self.layers, lambda *call: self._linear(distance, *call)):
                    return self.actor.forward(observation, memory, 1)

            moved = {name: self.base[name] + distance * self.change[name] for name in self.others}
            family, head, memory = self.scope.run(moved, decide) if moved else decide()
            families.append(family)
            return head, memory

        inputs = each(lambda x: x[:, None], (observation, memory))
        head, memory = each(lambda x: x.squeeze(1), quiet_vmap(trajectory, self.distance, *inputs))
        return families[0], head, memory

    def _linear(self, distance: Tensor, x: Tensor, weight: str, bias: str | None) -> Tensor:
        base, change = (
            linear(x, part[weight], part[bias] if bias else None)
            for part in (self.base, self.change)
        )
        return base + distance * change
