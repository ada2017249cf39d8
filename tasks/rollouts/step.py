"""One step, as two functions of tensors. The head lies between them, so autograd can reach it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .actor import Actor, Decision
from .families import Family, Head
from .trees import Tree, choose, cut, each
from .worlds import Step, World

Value = Callable[[Tree], Tensor]


class Moment(NamedTuple):
    state: Tree
    observation: Tree
    alive: Tensor


class Plan(NamedTuple):
    """What a step does that no tensor decides."""

    family: Family
    noisy: bool
    masked: bool
    valued: bool
    """Whether the terminal value is due, because this is the last step."""


class Stepper(Protocol):
    def begin(self) -> bool:
        """Start a rollout, and say whether to mask ended trajectories from its first step."""

    def decide(self, observation: Tree, memory: Tree, rows: int) -> Decision: ...

    def advance(
        self, plan: Plan, now: Moment, head: Head, noise: Tensor
    ) -> tuple[Moment, Tensor, Tensor]:
        """Sample an action and take it. Gives the next moment, the raw sample and the reward."""


class PlainStepper:
    """Calls the user's code."""

    def __init__(self, world: World, actor: Actor, value: Value | None) -> None:
        self.world, self.actor, self.value, self.settings = world, actor, value, actor.settings
        self.differentiable = bool(getattr(world.env, "differentiable", True))

    def begin(self) -> bool:
        # Masks cost time until an episode ends, but looking for an end would stall a GPU.
        return self.actor.device.type != "cpu"

    def decide(self, observation: Tree, memory: Tree, rows: int) -> Decision:
        return self.actor.forward(observation, memory, rows)

    def advance(
        self, plan: Plan, now: Moment, head: Head, noise: Tensor
    ) -> tuple[Moment, Tensor, Tensor]:
        base = plan.family.base
        sample = base.sample(head, noise) if plan.noisy else base.mode(head)
        action = plan.family.action(sample if self.differentiable else sample.detach())
        step = self.world.step(
            now.state, cut(now.alive, action) if plan.masked else action, self.actor
        )
        reward = self._reward(step, now.alive, last=plan.valued)
        if not plan.masked and not step.done.any():
            return Moment(step.state, step.observation, now.alive), sample, reward
        # Ended trajectories pass no gradient back, and keep showing the policy a sound observation.
        alive = now.alive & ~step.done
        state = each(lambda x: cut(alive, x), step.state)
        observation = each(
            lambda new, old: choose(alive, new, old.detach()), step.observation, now.observation
        )
        return Moment(state, observation, alive), sample, reward

    def _reward(self, step: Step, alive: Tensor, *, last: bool) -> Tensor:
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
                raise ValueError(
                    "an episode timed out, but the value function cannot see its last "
                    "observation; put that in info['obs_before_reset']"
                )
        for mask, observation in ends:
            value = self.value(each(lambda x, mask=mask: cut(mask, x), observation))
            reward = reward + settings.discount * torch.where(mask, value.reshape(mask.shape), 0.0)
        return reward
