"""Small rollouts of one fixed batch, which the checks disturb in different ways.

Derivatives are taken in the action noise. That passes through the simulator and the policy's
feedback, keeps trajectories apart with one backward pass, and has a natural unit: one std.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.eager import AutogradRollout, EagerBackend
from ...core.actor import Decision
from ...core.distributions import DistParams
from ...core.problem import Problem
from ...core.randomness import BatchKey, Purpose, Stream, preserved_globals
from ...core.trees import Tree, choose
from ...core.value import Value
from ...spec.settings import Settings


@dataclass(frozen=True)
class ProbeRun:
    """Tensors have trajectories first, in float64."""

    costs: Tensor
    lengths: Tensor
    gradient: Tensor | None
    """Of the loss in the noise, flattened. None if it was not asked for or there is no graph."""

    @property
    def loss(self) -> Tensor:
        return self.costs.sum(1)


class Probe:
    """Use it inside `probe.problem.actor.isolated()`."""

    def __init__(
        self, env: Any, policy: nn.Module, settings: Settings, value: Value | None, rows: int
    ) -> None:
        self.env, self.settings = env, settings
        self.problem = Problem(env, policy, settings, value)
        self.rows: int = self.problem.adapter.fixed_size or rows
        self._key = BatchKey(settings.seed, 0, Purpose.CHECK, self.rows)
        self.gaussian = False
        self.no_pathwise = ""
        self.epsilon = torch.finfo(self.problem.actor.dtype).eps

    def shortened(self, horizon: int) -> "Probe":
        settings = self.settings.model_copy(update={"horizon": horizon})
        problem = self.problem
        probe = Probe(self.env, problem.actor.policy, settings, problem.value, self.rows)
        probe.problem.actor.snapshots = problem.actor.snapshots
        return probe

    @cached_property
    def direction(self) -> Tensor:
        """A second draw of noise, [step, trajectory, action]."""
        key, actor = replace(self._key, block=1), self.problem.actor
        noise = key.normal(Stream.ACTIONS, self.settings.horizon, self.problem.adapter.width)
        return noise.to(actor.device, actor.dtype)

    @cached_property
    def base(self) -> ProbeRun:
        """The undisturbed batch."""
        return self.run(gradient=True)

    @property
    def differentiable(self) -> bool:
        return self.problem.differentiable and self.gaussian

    def run(
        self,
        shift: Tensor | float = 0.0,
        *,
        gradient: bool = False,
        counted: Tensor | None = None,
        before_step: Callable[[int], None] | None = None,
    ) -> ProbeRun:
        """Shift the noise along `direction`. The gradient is of the `counted` losses' sum."""
        with torch.set_grad_enabled(gradient):
            rollout, noise = self._roll(shift, before_step)
            loss = rollout.loss if counted is None else rollout.loss[counted]
            found = _gradient(loss.sum(), noise) if gradient and self.differentiable else None
        lengths = rollout.alive.sum(1)
        return ProbeRun(
            rollout.costs.detach(), lengths, None if found is None else _by_trajectory(found)
        )

    def slope(self, run: ProbeRun) -> Tensor:
        if run.gradient is None:
            return torch.zeros_like(run.loss)
        return (run.gradient * _by_trajectory(self.direction)).sum(1)

    def second_derivative(self) -> Tensor:
        """Along `direction`, by a double backward pass."""
        rollout, noise = self._roll(0.0, None)
        first = _gradient(rollout.loss.sum(), noise, create_graph=True)
        second = None if first is None else _gradient((first * self.direction).sum(), noise)
        return self.slope(
            replace(self.base, gradient=None if second is None else _by_trajectory(second))
        )

    def policy_repeats(self) -> bool:
        """Whether the policy alone gives one output for one observation."""
        with torch.no_grad():
            start = self.problem.start(self._key)
            memory = self.problem.actor.initial_memory(self.rows)
            outputs = [self.problem.actor(start.observation, memory, self.rows)[1] for _ in "ab"]
        return all(torch.allclose(a, b, equal_nan=True) for a, b in zip(*outputs, strict=True))

    def _roll(
        self, shift: Tensor | float, before_step: Callable[[int], None] | None
    ) -> tuple[AutogradRollout, Tensor]:
        problem, steps = self.problem, count()
        start = problem.start(self._key)
        offset = (shift[:, None] if isinstance(shift, Tensor) else shift) * self.direction
        offset = offset.to(start.noise)
        noise = (start.noise + offset).requires_grad_(torch.is_grad_enabled())

        def decide(observation: Tree, memory: Tree, rows: int) -> Decision:
            step = next(steps)
            if before_step is not None:
                with preserved_globals(noise.device):
                    before_step(step)
            distribution, dist_params, memory = problem.actor(observation, memory, rows)
            self.gaussian = distribution.gaussian
            self.no_pathwise = distribution.base.no_pathwise
            if not self.gaussian and isinstance(shift, Tensor):
                distribution = replace(distribution, base=_Redrawn(distribution.base, shift != 0))
            return distribution, dist_params, memory

        rollout = EagerBackend(problem).run(replace(start, noise=noise), decide)
        if rollout.rewards[0].is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(rollout.rewards[0].dtype).eps)
        return rollout, noise


class _Redrawn:
    """A distribution that takes no noise is disturbed by a second draw in the `moved` rows."""

    def __init__(self, base: Any, moved: Tensor) -> None:
        self.base, self.moved = base, moved

    def sample(self, dist_params: DistParams, noise: Tensor) -> Tensor:
        first = self.base.sample(dist_params, noise)
        with preserved_globals(first.device):
            return choose(self.moved, self.base.draw(dist_params), first)


def _gradient(total: Tensor, noise: Tensor, create_graph: bool = False) -> Tensor | None:
    if not total.requires_grad:
        return None
    return torch.autograd.grad(total, noise, create_graph=create_graph, allow_unused=True)[0]


def _by_trajectory(by_step: Tensor) -> Tensor:
    return by_step.detach().transpose(0, 1).flatten(1).double()
