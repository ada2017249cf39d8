"""The simulator's half of a step: from the policy's output to the next observation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .actor import Actor
from .autograd import with_autograd
from .distributions import ActionDistribution, DistParams
from .env_adapters import EnvAdapter, Transition
from .placement import stray_tensors_named
from .randomness import BatchKey
from .restarts import hides_time_outs
from .trees import Tree, choose, detach_where, tree_map
from .value import Held, Value

HIDDEN_LAST_OBSERVATION = (
    "an episode timed out, but the value function cannot see its last observation; "
    "put that in info['obs_before_reset']"
)
RESTARTS_ITSELF = (
    "the simulator restarts itself when an episode times out, so the value function cannot see "
    "its last observation. Leave the restart out, since gradsweep ends episodes by itself. A JAX "
    "step may instead put that observation in info['obs_before_reset']"
)


class Carry(NamedTuple):
    """What one step hands to the next."""

    state: Tree
    observation: Tree
    alive: Tensor


@dataclass(frozen=True, eq=False)
class Start:
    """Where step 0 begins. No gradient flows into it."""

    key: BatchKey
    state: Tree
    observation: Tree
    memory: Tree | None
    """A recurrent policy's memory after the warm-up, or None without a warm-up."""
    noise: Tensor
    """Standard normal numbers [step, trajectory, action]."""
    noisy: bool = True
    """False if every action is its distribution's mode. The noise is then 0."""

    @cached_property
    def without_noise(self) -> "Start":
        return replace(self, noise=torch.zeros_like(self.noise), noisy=False)

    def begin(self, actor: Actor) -> tuple[Carry, Tree]:
        """The first carry, and the memory that the policy's present parameters start with."""
        rows = self.key.count
        alive = torch.ones(rows, dtype=torch.bool, device=actor.device)
        memory = actor.initial_memory(rows) if self.memory is None else self.memory
        return Carry(self.state, self.observation, alive), memory


class Plan(NamedTuple):
    """What a step does that no tensor decides."""

    distribution: ActionDistribution
    noisy: bool
    masked: bool
    valued: bool
    """Whether the terminal value is due, because this is the last step."""


class Stepper:
    """Calls the user's code."""

    def __init__(self, adapter: EnvAdapter, actor: Actor, value: Value | None) -> None:
        self.adapter, self.actor, self.value, self.settings = adapter, actor, value, actor.settings
        self.held = Held(actor.weights.values())
        self._examined = False

    @cached_property
    def differentiable(self) -> bool:
        return not self.adapter.why_not_differentiable(self.actor)

    def require_last_observations(self, key: BatchKey, steps: int) -> None:
        """Refuse a pure simulator whose value would be a restart's, within so many steps."""
        if self.value is not None and not self._examined:
            if hides_time_outs(self.adapter, self.actor, key, steps):
                raise ValueError(RESTARTS_ITSELF)
            self._examined = True

    def advance(
        self, plan: Plan, carry: Carry, dist_params: DistParams, noise: Tensor
    ) -> tuple[Carry, Tensor, Tensor]:
        """Sample an action and take it. Gives the next carry, the raw sample and the reward."""
        base = plan.distribution.base
        sample = base.sample(dist_params, noise) if plan.noisy else base.mode(dist_params)
        action = plan.distribution.action(sample if self.differentiable else sample.detach())
        step = self.adapter.step(
            carry.state, detach_where(carry.alive, action) if plan.masked else action, self.actor
        )
        reward = self._reward(step, carry.alive, last=plan.valued)
        if not plan.masked and not step.done.any():
            return Carry(step.state, step.observation, carry.alive), sample, reward
        # Ended trajectories pass no gradient back, and keep showing the policy a sound observation.
        alive = carry.alive & ~step.done
        state = tree_map(lambda x: detach_where(alive, x), step.state)
        observation = tree_map(
            lambda new, old: choose(alive, new, old.detach()), step.observation, carry.observation
        )
        return Carry(state, observation, alive), sample, reward

    def _reward(self, step: Transition, alive: Tensor, *, last: bool) -> Tensor:
        """The step's scaled reward, with the terminal value where an episode is cut short."""
        settings = self.settings
        reward = step.reward if settings.reward_scale == 1 else settings.reward_scale * step.reward
        if self.value is None:
            return reward
        ends = [(alive & ~step.done, step.observation)] if last else []
        if step.timed_out is not None:
            timed_out = alive & step.timed_out
            if step.last_observation is not None:
                ends.append((timed_out, step.last_observation))
            elif timed_out.any():
                raise ValueError(HIDDEN_LAST_OBSERVATION)
        for mask, observation in ends:
            seen = tree_map(lambda x, mask=mask: detach_where(mask, x), observation)
            named = stray_tensors_named(self.value, "value function", self.actor.device)
            with self.actor.snapshots.watching(self.value), self.held, named:
                value = with_autograd(self.value, seen)
            reward = reward + settings.discount * torch.where(mask, value.reshape(mask.shape), 0.0)
        return reward
