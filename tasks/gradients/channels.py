"""The cotangents of the score estimator, and of the rules that mix with it step by step."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..rollouts.actor import Decision
from ..rollouts.families import Head
from ..rollouts.simulation import Simulation, Start
from ..rollouts.tape import Tape, stack_steps
from ..rollouts.trees import Tree, choose
from ..settings import Settings


def to_go(x: Tensor) -> Tensor:
    """The sum from each step on."""
    return x.flip(1).cumsum(1).flip(1)


def advantages(costs: Tensor, zero_noise_costs: Tensor | None, settings: Settings) -> Tensor:
    """What multiplies each step's score: a return, less a baseline that its noise cannot move."""

    def returns(x: Tensor) -> Tensor:
        return to_go(x) if settings.reward_to_go else x.sum(1, keepdim=True).expand_as(x)

    own = returns(costs)
    if zero_noise_costs is not None:
        return own - returns(zero_noise_costs)
    if settings.baseline == "none":
        return own
    finite = costs.sum(1, keepdim=True).isfinite()
    count = finite.sum()
    centred = own - torch.where(finite, own, 0.0).sum(0) / count
    return torch.where(count > 1, centred * count / (count - 1), own)


def weigh(score: Head, advantage: Tensor) -> Head:
    """The score cotangent."""
    return tuple(
        part * advantage.to(part.dtype).reshape(advantage.shape + (1,) * (part.ndim - 2))
        for part in score
    )


def ivw_h(score: Head, pathwise: Head, tape: Tape) -> tuple[Head, float]:
    """Inverse-variance weights for each step and action dimension, and their mean."""
    mixed, weights = [], []
    for zeroth, first in zip(score, pathwise, strict=True):
        weight = _inverse_variance(_variance(zeroth), _variance(first))
        mixed.append(_mix(weight, zeroth, first))
        weights.append(weight.reshape(len(weight), -1))
    return tuple(mixed), torch.cat(weights, 1)[tape.alive.any(0)].mean().item()


def total_propagation(
    simulation: Simulation, start: Start, score: Head, loss: Tensor, count: int
) -> tuple[Head, float] | None:
    """A backward pass that mixes at every head and sends the mix on. None if rollouts differ.

    It simulates again, because many simulators can run their backward pass only once. The first
    `count` trajectories set the weights.
    """
    heads: list[Head] = []
    mixed: dict[int, Head] = {}
    weights: list[Tensor] = []

    def mix_step(t: int, pathwise: Head) -> Head:
        own = tuple(part[:, t] for part in score)
        variances = [sum(_variance(x[:count]).sum() for x in head) for head in (own, pathwise)]
        weights.append(_inverse_variance(*variances))  # type: ignore[arg-type]
        mixed[t] = tuple(_mix(weights[-1], *pair) for pair in zip(own, pathwise, strict=True))
        return mixed[t]

    def decide(observation: Tree, memory: Tree, rows: int) -> Decision:
        family, head, memory = simulation.decide(observation, memory, rows)
        head = tuple(x if x.requires_grad else x.detach().requires_grad_() for x in head)
        heads.append(head)
        return family, _OnBackward.apply(partial(mix_step, len(heads) - 1), *head), memory

    trace = simulation.roll(start, decide)
    if not _same_losses(trace.loss.detach(), loss, simulation.actor.dtype):
        return None
    # The zeros bring every head into the pass, also those that the loss does not depend on.
    parts = [part for head in trace.heads for part in head]
    outputs = [*parts, trace.loss] if trace.loss.requires_grad else parts
    cotangents = [*map(torch.zeros_like, parts), torch.ones_like(trace.loss)][: len(outputs)]
    torch.autograd.grad(outputs, [part for head in heads for part in head], cotangents)
    reached = torch.stack(trace.alive[::-1]).any(1)
    return stack_steps([mixed[t] for t in sorted(mixed)]), torch.stack(weights)[
        reached
    ].mean().item()


class _OnBackward(torch.autograd.Function):
    """The identity, whose backward passes all its gradients through one function."""

    @staticmethod
    def forward(
        ctx: torch.autograd.function.FunctionCtx, function: Callable[[Head], Head], *head: Tensor
    ) -> Head:
        ctx.function = function  # type: ignore[attr-defined]
        return tuple(part.clone() for part in head)

    @staticmethod
    def backward(
        ctx: torch.autograd.function.FunctionCtx, *gradients: Tensor
    ) -> tuple[Tensor | None, ...]:
        return None, *ctx.function(gradients)  # type: ignore[attr-defined]


def _same_losses(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    precision = torch.finfo(dtype).eps ** 0.5
    return torch.allclose(first, second, rtol=precision, atol=0, equal_nan=True)


def _variance(x: Tensor) -> Tensor:
    """Over the trajectories, up to a factor that cancels in a weight. Non-finite ones count as 0."""
    return x.double().nan_to_num(0, 0, 0).var(0, correction=0)


def _inverse_variance(zeroth: Tensor, first: Tensor) -> Tensor:
    return (zeroth / (zeroth + first)).nan_to_num(0)


def _mix(weight: Tensor, zeroth: Tensor, first: Tensor) -> Tensor:
    return (weight * first.double() + (1 - weight) * zeroth.double()).to(zeroth.dtype)


def masked(head: Head, tape: Tape) -> Head:
    return tuple(choose(tape.alive, part, 0.0) for part in head)
