"""Simulators that were written after the statistics of small batches were fixed."""

from dataclasses import dataclass

import torch

from gradsweep.tasks.environments.base import endless, uniform

from .feedback import FullyObserved


class Pucks(FullyObserved):
    """Eight pucks on a plane, which repel each other softly, are to gather at (1, 1)."""

    action_size = 16

    def init(self, n, generator):
        return uniform(n, 16, generator)

    def transition(self, state, action):
        gaps = state - state.roll(2, -1)
        state = state + 0.15 * (action.tanh() + gaps * (-gaps.square()).exp())
        return endless(state, (1 + (state - 1).square()).sqrt().sum(-1))


@dataclass(frozen=True)
class Sprinter(FullyObserved):
    """It earns 1 a step and its speed, but pushing tips it forward, and past `limit` it falls."""

    action_size: int = 4
    limit: float = 1.0

    def init(self, n, generator):
        return 0.1 * uniform(n, 2, generator)

    def lean(self, state):
        return state[:, 1]

    def transition(self, state, action):
        speed = 0.9 * state[:, 0] + 0.3 * action.tanh().mean(-1)
        tilt = 0.7 * state[:, 1] + 0.3 * action[:, 0] + 0.2 * speed
        return torch.stack([speed, tilt], -1), 1 + 0.3 * speed, tilt > self.limit


@dataclass(frozen=True)
class Beads(FullyObserved):
    """Beads on a wire, between two walls, knock each other through springs. They are to rest."""

    stiffness: float = 3e3
    action_size: int = 4

    def init(self, n, generator):
        places = torch.arange(self.action_size) - (self.action_size - 1) / 2
        return torch.cat([places.expand(n, -1), 3 * uniform(n, self.action_size, generator)], -1)

    def transition(self, state, action):
        x, v = state.chunk(2, -1)
        wall = torch.ones_like(x[:, :1]) * (self.action_size + 1) / 2
        for _ in range(2):
            gaps = torch.cat([x, wall], -1) - torch.cat([-wall, x], -1)
            push = self.stiffness * torch.relu(0.7 - gaps)
            v = v + 0.015 * (push[:, :-1] - push[:, 1:] + 5 * action)
            x = x + 0.015 * v
        return endless(torch.cat([x, v], -1), 0.1 * v.square().mean(-1))
