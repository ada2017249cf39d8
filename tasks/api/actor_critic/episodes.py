"""Episodes that follow one another without end, as a pure simulator whose step can be recorded."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.actor import Actor
from ...core.env_adapters import EnvAdapter, require_same_parts
from ...core.step import HIDDEN_LAST_OBSERVATION
from ...core.trees import Tree, choose, tree_map
from ...normalizers import as_vector, standardized

DIVERGED = 1e6
"""From the mean observation, in standard deviations of at least 1. An entry that has been
constant so far, as a contact force is before the first touch, has none."""


class Progress(NamedTuple):
    """Where each row is, and what the step that led there brought."""

    state: Tree
    seen: Tree
    age: Tensor
    weight: Tensor
    """The discount since the start of the window or of the episode."""
    reward: Tensor
    fell: Tensor
    diverged: Tensor
    """It counts as a fall."""
    timed_out: Tensor
    last_seen: Tree
    """What the latest episode that timed out saw at its end."""

    @classmethod
    def at(cls, state: Tree, seen: Tree, age: Tensor, dtype: torch.dtype) -> "Progress":
        """At a window's start."""
        one, no = torch.ones_like(age, dtype=dtype), torch.zeros_like(age, dtype=torch.bool)
        return tree_map(Tensor.clone, cls(state, seen, age, one, 0 * one, no, no, no, seen))  # type: ignore[no-any-return]


class Fixed(NamedTuple):
    """What holds for one window. As a part of the state, it can change with no new recording."""

    state: Tree
    """Where a row starts again."""
    seen: Tree
    mean: Tensor
    scale: Tensor


@dataclass(frozen=True)
class Episodes:
    """`length` is None if the simulator resets itself."""

    adapter: EnvAdapter
    actor: Actor
    length: int | None
    standardizes: bool
    _unseen: list[Tensor] = field(default_factory=list)
    """For each step that gave no last observation, the rows that timed out."""

    @property
    def action_size(self) -> int:
        return self.adapter.width

    def init(self, n: int, generator: torch.Generator) -> Tree:
        raise NotImplementedError("a window starts where the last one ended")

    def observe(self, state: tuple[Progress, Fixed]) -> tuple[Tree, Progress]:
        """The policy's input, and all that training reads from a rollout."""
        now, fixed = state
        given = standardized(now.seen, fixed.mean, fixed.scale) if self.standardizes else now.seen
        return given, now

    def transition(
        self, state: tuple[Progress, Fixed], action: Tensor
    ) -> tuple[tuple[Progress, Fixed], Tensor, Tensor]:
        (now, fixed), settings = state, self.actor.settings
        own = tree_map(Tensor.clone, now.state)  # A step may write into it, and `now` is kept.
        step, age = self.adapter.step(own, action, self.actor), now.age + 1
        require_same_parts(step.state, fixed.state)
        distance = (as_vector(step.observation).detach() - fixed.mean) * fixed.scale.clamp(max=1)
        diverged = ~((distance.abs() < DIVERGED).all(1) & (step.reward.abs() < math.inf))
        timed_out = torch.zeros_like(diverged) if step.timed_out is None else step.timed_out
        fell = (step.done & ~timed_out) | diverged
        timed_out = (timed_out if self.length is None else timed_out | (age >= self.length)) & ~fell
        ended, last_seen = fell | timed_out, now.last_seen
        if step.last_observation is not None:
            last_seen = _by_row(timed_out, step.last_observation, last_seen)
        else:
            self._unseen.append(timed_out)
        restarts = diverged if self.length is None else ended
        reward = torch.where(diverged, 0.0, step.reward.to(now.weight.dtype))
        reached = Progress(
            _by_row(restarts, fixed.state, step.state),
            _by_row(restarts, fixed.seen, step.observation),
            torch.where(ended, 0, age),
            torch.where(ended, 1.0, settings.discount * now.weight),
            *(reward, fell, diverged, timed_out, last_seen),
        )
        earned = settings.reward_scale * now.weight * reward
        return (reached, fixed), earned, torch.zeros_like(ended)

    def require_last_observations(self) -> None:
        """Once a window, since asking at each step would wait for a GPU."""
        unseen, self._unseen[:] = [*self._unseen], []
        if unseen and torch.stack(unseen).any():
            raise ValueError(HIDDEN_LAST_OBSERVATION)


def _by_row(mask: Tensor, chosen: Tree, other: Tree) -> Tree:
    return tree_map(partial(_either, mask), other, chosen)


def _either(mask: Tensor, other: Tensor, chosen: Tensor) -> Tensor:
    return choose(mask, chosen, other) if other.ndim else other
