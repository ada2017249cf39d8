"""The steps of one window, as the user's loop hands them over."""

from collections.abc import Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.gates import Gates
from ...backends.graph import Graph
from ...core.actor import Actor
from ...core.backward import Adjoint, BackwardRule
from ...core.custom_distributions import Reparameterized
from ...core.distributions import DistParams
from ...core.torch_private import pytree_map
from ...core.trajectories import Trajectories, stack_steps
from ...core.trees import Tree, choose, tensors, tree_map
from .paths import DIRECT, SAMPLE, mark
from .sampling import Draw, draw


def as_tensors(observation: Any) -> Tree:
    return pytree_map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, observation)


def _ended_before(ends: Tensor) -> Tensor:
    """[row, step]: whether an earlier step was an end."""
    return ends.cumsum(1) > ends


class WindowSteps:
    """Each list has one entry a step. The cached properties are for when the window is over."""

    def __init__(self, actor: Actor, rows: int, memory: Tree | None) -> None:
        self.actor, self.rows, self.settings = actor, rows, actor.settings
        self.graph, self.token = Graph(Gates()), object()
        self.memory = actor.initial_memory(rows) if memory is None else memory
        self.learned_memory = any(x.requires_grad for x in tensors(self.memory))
        self.draws: list[Draw] = []
        self.inputs: list[tuple[Tree, Tree]] = []
        """Copies of the observation and the memory that the policy got."""
        self.observed: list[Tree] = []
        """The observation with its graph, which the user can no longer overwrite."""
        self.rewards: list[Tensor] = []
        self.dones: list[Tensor] = []
        self.may_end = False
        """Whether the loop says where episodes end."""
        self.values: list[Tensor | None] = []
        self._first = {name: x.detach().clone() for name, x in self._policy_tensors().items()}

    @property
    def awaits_record(self) -> bool:
        return len(self.draws) > len(self.rewards)

    def sample(self, observation: Tree, noise: Tensor | None) -> Tensor:
        observation = tree_map(Tensor.clone, observation)
        inputs = tree_map(Tensor.detach, (observation, self.memory))
        try:
            seen, memory = self.graph.policy_inputs(observation, self.memory)
            drawn, self.memory = draw(self.actor, seen, memory, self.rows, noise)
        except BaseException:
            del self.graph.observations[len(self.draws) :], self.graph.memories[len(self.draws) :]
            raise
        mark(drawn.to_sample, self.token, SAMPLE)
        mark(drawn.to_user, self.token, DIRECT)
        self.graph.dist_params.append(drawn.to_sample)
        self.draws.append(drawn)
        self.inputs.append(inputs)
        self.observed.append(observation)
        return drawn.action

    def outcome(
        self, reward: Any, done: Any = None, next_value: Any = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Checked copies, since simulators overwrite their buffers."""
        reward = self._per_row(reward, "reward", torch.float64)
        done = self._per_row(torch.zeros_like(reward) if done is None else done, "done", torch.bool)
        if next_value is not None:
            next_value = self._per_row(next_value, "next_value", torch.float64)
        return reward, done, next_value

    def record(self, reward: Any, done: Any, next_value: Any) -> None:
        reward, ended, next_value = self.outcome(reward, done, next_value)
        self.rewards.append(reward)
        self.dones.append(ended)
        self.may_end |= done is not None
        self.values.append(next_value)
        if self.actor.recurrent and done is not None:
            first = self.actor.initial_memory(self.rows)
            self.memory = tree_map(partial(choose, self.dones[-1]), first, self.memory)

    def changed(self) -> list[str]:
        """The policy's parameters and buffers that differ from what they were at the first step."""
        first, now = self._first, self._policy_tensors()
        if gone := [x for x in first if x not in now or now[x].shape != first[x].shape]:
            return gone
        same = [now[x].isclose(first[x], 0, 0, True).all().to(self.actor.device) for x in first]
        # Stacked, so that a GPU is asked once.
        return [x for x, kept in zip(first, torch.stack(same).tolist(), strict=True) if not kept]

    @cached_property
    def ends(self) -> Tensor:
        return torch.stack(self.dones, 1)

    @cached_property
    def alive(self) -> Tensor:
        """Whether each step counts. A loop that resets nothing stays `done` and earns nothing after
        an episode's end, and its rows then stop there, as in `analyze`."""
        later = _ended_before(self.ends)
        idle = self.ends & (self.costs == 0)
        return ~(later & (idle | ~later).all())

    @cached_property
    def lengths(self) -> Tensor:
        """Each row's steps up to its first fall. An end with a `next_value` is a time-out."""
        falls = self.ends.clone()
        for t, value in self.closing_values.items():
            falls[:, t] &= value == 0
        return (~_ended_before(falls)).sum(1)

    @cached_property
    def closes(self) -> Tensor:
        """Where `next_value` counts: at an episode's end, and at the last step."""
        closes = self.ends.clone()
        closes[:, -1] = True
        return closes

    @cached_property
    def closing_values(self) -> dict[int, Tensor]:
        """By step, the values of which some count."""
        steps = enumerate(zip(self.values, self.closes.any(0).tolist(), strict=True))
        return {t: value for t, (value, counts) in steps if counts and value is not None}

    @cached_property
    def weights(self) -> Tensor:
        """The factor from each reward to its cost: -discount**(steps since the episode began)."""
        steps = torch.arange(len(self.rewards), device=self.ends.device)
        began = torch.where(self.ends, steps + 1, 0).cummax(1).values.roll(1, 1)
        began[:, 0] = 0
        return -(self.settings.discount ** (steps - began).double())

    @cached_property
    @torch.enable_grad()
    def earned(self) -> list[Tensor]:
        """The scaled rewards, with the discounted values that count."""
        earned = [self.settings.reward_scale * reward for reward in self.rewards]
        for t, value in self.closing_values.items():
            earned[t] = earned[t] + self.settings.discount * value.where(self.closes[:, t], 0.0)
        return earned

    @cached_property
    @torch.enable_grad()
    def costs(self) -> Tensor:
        """As in `Trajectories`, with the graph."""
        return torch.stack(self.earned, 1) * self.weights

    @cached_property
    @torch.enable_grad()
    def bootstraps(self) -> list[Tensor]:
        """The discounted values. Empty unless every step has one."""
        given = [self.settings.discount * value for value in self.values if value is not None]
        return given if len(given) == len(self.values) else []

    @property
    def values_ahead(self) -> Tensor | None:
        """`Trajectories.values` for the first step of the next window."""
        last = self.values[-1]
        return None if last is None else -last.detach().where(~self.dones[-1], torch.nan)

    def vjp(self, rule: BackwardRule) -> Adjoint:
        self.graph.rewards = self.earned
        if rule.truncate:
            pairs = zip(self.bootstraps, self.closes.T, strict=False)
            self.graph.bootstraps = [value.where(~closed, 0.0) for value, closed in pairs]
        return self.graph.vjp(rule, self.alive, self.weights)

    @torch.no_grad()
    def trajectories(self, direct: DistParams) -> Trajectories:
        draws, kind = self.draws, self.draws[0].kind
        observations, memories = stack_steps(self.inputs)
        own_score = [
            x.kind.base.score(x.to_sample, x.sample, x.noise)
            for x in (draws if isinstance(kind.base, Reparameterized) else ())
        ]
        return Trajectories(
            kind,
            observations,
            stack_steps([x.to_sample for x in draws]),
            stack_steps([x.sample for x in draws]),
            stack_steps([x.noise for x in draws]),
            self.alive,
            self.costs.detach(),
            memories,
            self.learned_memory,
            stack_steps(own_score) if own_score else (),
            ends=self.ends,
            values=self._own_values() if self.bootstraps else None,
            direct=direct,
        )

    def _own_values(self) -> Tensor:
        reached = torch.stack(self.bootstraps, 1) * self.weights
        values = reached.where(~self.closes, torch.nan).roll(1, 1)
        return values.where(self.alive, 0.0)

    def _policy_tensors(self) -> dict[str, Tensor]:
        policy = self.actor.policy
        named = chain(policy.named_parameters(), policy.named_buffers())
        return {name: x for name, x in named if x.is_floating_point() and not x.is_sparse}

    def _per_row(self, x: Any, name: str, dtype: torch.dtype) -> Tensor:
        tensor = None if isinstance(x, Mapping) else torch.as_tensor(x)
        if tensor is None or (name == "next_value" and tensor.dtype == torch.bool):
            raise TypeError(
                f"record() takes the reward, done and next_value, but its {name} is "
                f"{'a dict' if tensor is None else 'boolean'}; done is terminated | truncated"
            )
        tensor = tensor.to(self.actor.device, dtype, copy=True)
        if tensor.shape not in ((self.rows,), (self.rows, 1)):
            raise ValueError(
                f"{name} needs shape [{self.rows}], one for each environment; "
                f"found {list(tensor.shape)}"
            )
        return tensor.reshape(self.rows)
