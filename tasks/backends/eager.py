"""The user's own code under plain autograd. It is the reference for every other backend."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from ..compiler.jet_rules import jet_of
from ..compiler.jets import Taylor, moving
from ..core.actor import Decision
from ..core.autograd import has_custom_backward
from ..core.backend import Derivatives
from ..core.backward import Adjoint, BackwardRule, StepMixer
from ..core.custom_distributions import Reparameterized
from ..core.declining import refusals_as
from ..core.distributions import ActionDistribution, DistParams
from ..core.precision import Precision, coarsest
from ..core.problem import Problem
from ..core.randomness import Stream, seed_globals
from ..core.step import Carry, Plan, Start
from ..core.trajectories import Trajectories, costs_of, stack_steps
from ..core.trees import Tree, tensors
from ..spec.errors import UnsupportedError
from ..tools.precision import PrecisionWatch

Decide = Callable[[Tree, Tree, int], Decision]
"""Stands in for `Actor.forward`."""


@dataclass
class AutogradRollout:
    """A rollout with its graph. Each list has one entry a step."""

    start: Start
    problem: Problem
    distributions: list[ActionDistribution] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)
    memories: list[Tree] = field(default_factory=list)
    dist_params: list[DistParams] = field(default_factory=list)
    samples: list[Tensor] = field(default_factory=list)
    rewards: list[Tensor] = field(default_factory=list)
    graph_freed: bool = False

    @property
    def alive(self) -> Tensor:
        return torch.stack([carry.alive for carry in self.carries]).T

    @cached_property
    def costs(self) -> Tensor:
        with torch.enable_grad():
            return costs_of(stack_steps(self.rewards), self.alive, self.problem.cost_weights)

    @property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    @torch.no_grad()
    def trajectories(self) -> Trajectories:
        steps = zip(
            self.distributions, self.dist_params, self.samples, self.start.noise, strict=True
        )
        own = isinstance(self.distributions[0].base, Reparameterized)
        return Trajectories(
            self.distributions[0],
            stack_steps([carry.observation for carry in self.carries]),
            stack_steps(self.dist_params),
            stack_steps(self.samples),
            self.start.noise.transpose(0, 1),
            self.alive,
            self.costs.detach(),
            stack_steps(self.memories),
            any(x.requires_grad for x in tensors(self.memories[0])),
            stack_steps([x.base.score(y, sample, e) for x, y, sample, e in steps]) if own else (),
        )

    def vjp(self, rule: BackwardRule) -> Adjoint:
        """Trajectories are independent, so the gradient of their sum holds each one's own."""
        if rule.acts_on_state:
            raise UnsupportedError("it cannot apply this backward rule")
        if self.graph_freed:
            raise UnsupportedError("this simulator's backward pass can run only once")
        parts = {
            (t, k): part
            for t, step in enumerate(self.dist_params)
            for k, part in enumerate(step)
            if part.requires_grad
        }
        if not parts or not self.costs.requires_grad or self.distributions[0].base.no_pathwise:
            return Adjoint(None)
        # Many hand-written backward passes can run only once.
        custom = has_custom_backward([self.costs])
        self.graph_freed = custom or self.problem.stateful
        mixer = StepMixer(rule, len(self.costs)) if rule.mix else None
        with ExitStack() as hooks:
            for place, part in parts.items():
                if mixer:
                    hooks.enter_context(part.register_hook(partial(mixer, *place)))
            found = torch.autograd.grad(
                self.costs.sum(), [*parts.values()], None, not self.graph_freed, allow_unused=True
            )
        known = {place: x for place, x in zip(parts, found, strict=True) if x is not None}
        if mixer:
            return Adjoint(mixer.mixed, mixer.alphas, custom)
        if not known:
            return Adjoint(None, custom_backward=custom)
        by_step = [
            tuple(
                known[t, k] if (t, k) in known else torch.zeros_like(x) for k, x in enumerate(step)
            )
            for t, step in enumerate(self.dist_params)
        ]
        return Adjoint(stack_steps(by_step), custom_backward=custom)


class EagerBackend:
    name = "eager"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.spare: AutogradRollout | None = None
        """A rollout made to verify a recording that was then refused. It serves as the result,
        because the user's code may keep count of its calls."""

    def rollout(self, start: Start, rule: BackwardRule | None) -> AutogradRollout:
        spare, self.spare = self.spare, None
        return spare if spare and spare.start is start else self.run(start)

    def jet(self, start: Start, direction: Sequence[Tensor]) -> Derivatives:
        start, weights = self._unused(start), list(self.problem.actor.weights.values())
        jets = [(part, None) for part in direction]
        with moving(weights, jets), refusals_as(UnsupportedError), Taylor():
            rollout = self.run(start)
            return Derivatives.of_jet(*jet_of(rollout.loss), rollout)

    @torch.no_grad()
    def precision(self, start: Start) -> tuple[Precision, AutogradRollout]:
        start, actor = self._unused(start), self.problem.actor
        watch = PrecisionWatch(actor.weights.values())
        in_policy = set(watch.dtypes)

        def decide(observation: Tree, memory: Tree, rows: int) -> Decision:
            elsewhere, watch.dtypes = watch.dtypes, in_policy
            decision = actor.forward(observation, memory, rows)
            watch.dtypes = elsewhere
            return decision

        with watch:
            rollout = self.run(start, decide)
        return Precision(coarsest(*in_policy), coarsest(watch.dtype, *in_policy)), rollout

    def run(self, start: Start, decide: Decide | None = None) -> AutogradRollout:
        """Step through the horizon, with `decide` in the policy's place if it is given."""
        problem, actor = self.problem, self.problem.actor
        decide, seed = decide or actor.forward, start.key.integer(Stream.GLOBAL_STEPS)
        seed_globals(seed, actor.device)
        rollout = AutogradRollout(start, problem)
        carry, memory = start.begin(actor)
        all_alive = carry.alive
        # Masks cost time until an episode ends, but looking for an end would stall a GPU.
        masked = actor.device.type != "cpu"

        for t, noise in enumerate(start.noise):
            if problem.stateful:
                # Else one trajectory's reset would shift the random numbers of all the others.
                seed_globals((seed + t + 1) % 2**32, actor.device)
            distribution, dist_params, next_memory = decide(carry.observation, memory, len(noise))
            rollout.distributions.append(distribution)
            rollout.carries.append(carry)
            rollout.memories.append(memory)
            rollout.dist_params.append(dist_params)
            valued = t + 1 == len(start.noise) and problem.value is not None
            plan = Plan(distribution, start.noisy, masked, valued)
            carry, sample, reward = problem.stepper.advance(plan, carry, dist_params, noise)
            rollout.samples.append(sample)
            rollout.rewards.append(reward)
            memory, masked = next_memory, masked or carry.alive is not all_alive
        return rollout

    def _unused(self, start: Start) -> Start:
        """A new start if the user's code has stepped from this one, and so may have changed it."""
        spare, self.spare = self.spare, None
        return self.problem.start(start.key) if spare else start
