"""Simulators on which the statistics of small batches were developed."""

from dataclasses import dataclass

import torch

from gradsweep.tasks.environments.base import GRAVITY, endless, uniform

from .feedback import FullyObserved


@dataclass(frozen=True)
class Chain:
    """Coupled pendulums, of which the first `action_size` have a motor. It is smooth."""

    links: int = 18
    action_size: int = 8

    def init(self, n, generator):
        return 0.5 * uniform(n, 2 * self.links, generator)

    def observe(self, state):
        return torch.cat([state, state[:, :1].cos()], -1)

    def transition(self, state, action):
        angle, spin = state.chunk(2, -1)
        torque = torch.cat([action.tanh(), 0 * angle[:, self.action_size :]], -1)
        pull = angle.roll(1, -1) + angle.roll(-1, -1) - 2 * angle
        spin = spin + 0.05 * (3 * torque + 4 * pull - 3 * angle.sin())
        angle = angle + 0.05 * spin
        cost = (angle - 0.3).square().sum(-1) + 0.1 * spin.square().sum(-1)
        return endless(torch.cat([angle, spin], -1), cost)


@dataclass(frozen=True)
class Walker(FullyObserved):
    """Upright pendulums that earn about 1 a step, until their mean lean passes `limit`."""

    action_size: int = 2
    limit: float = 1.0

    def init(self, n, generator):
        return 0.1 * uniform(n, 2 * self.action_size, generator)

    def lean(self, state):
        return state[:, : self.action_size].mean(-1).abs()

    def transition(self, state, action):
        angle, spin = state.chunk(2, -1)
        spin = spin + 0.1 * (action + angle.sin() - 0.5 * spin)
        angle = angle + 0.1 * spin
        reward = 1 + 0.3 * spin[:, 0] - angle.square().mean(-1)
        return torch.cat([angle, spin], -1), reward, angle.mean(-1).abs() > self.limit


@dataclass(frozen=True)
class Paddle(FullyObserved):
    """Keep a ball at a height of 0.3, with a stiff paddle."""

    stiffness: float = 1e4

    def init(self, n, generator):
        return uniform(n, 3, generator) * torch.tensor([0.1, 0.5, 0.0]) + torch.tensor([0.2, 0, 0])

    def transition(self, state, action):
        ball, velocity, paddle = state.unbind(-1)
        lift = action[:, 0].tanh() - 3 * paddle
        for _ in range(4):
            velocity = velocity + 0.008 * (self.stiffness * torch.relu(paddle - ball) - GRAVITY)
            ball, paddle = ball + 0.008 * velocity, paddle + 0.008 * lift
        return endless(torch.stack([ball, velocity, paddle], -1), 10 * (ball - 0.3) ** 2)


@dataclass(frozen=True)
class Tentacle(FullyObserved):
    """A planar arm whose joints follow their targets, and whose tip is to reach a point."""

    action_size: int = 16

    def init(self, n, generator):
        return 0.3 * uniform(n, self.action_size, generator)

    def transition(self, state, action):
        state = state + 0.2 * (action.tanh() - state)
        heading = state.cumsum(-1)
        miss = (heading.cos().mean(-1) - 0.3) ** 2 + (heading.sin().mean(-1) - 0.6) ** 2
        return endless(state, miss + 0.1 * state.square().mean(-1))


@dataclass(frozen=True)
class Ledge(FullyObserved):
    """Points drift on a ledge and earn 1 a step, until their mean strays past `limit`.

    Nearly all of the loss's variance comes from those falls.
    """

    action_size: int = 1
    limit: float = 1.0

    def init(self, n, generator):
        return 0.1 * uniform(n, self.action_size, generator)

    def lean(self, state):
        return state.mean(-1).abs()

    def transition(self, state, action):
        state = 0.5 * state + 0.5 * action
        return state, 1 - 0.1 * state.square().mean(-1), self.lean(state) > self.limit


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


class Stair(FullyObserved):
    """One action, whose loss is a sine with a step of 0.3 at -0.5."""

    def init(self, n, generator):
        return torch.zeros(n, 1)

    def transition(self, state, action):
        return endless(state, action[:, 0].sin() + 0.3 * (action[:, 0] >= -0.5))


@dataclass(frozen=True)
class Bowl(FullyObserved):
    """Calm a marble that bounces about a round dish with a stiff rim, by tilting the dish."""

    stiffness: float = 1e4
    action_size = 2

    def init(self, n, generator):
        return uniform(n, 4, generator) * torch.tensor([0.1, 0.1, 2.0, 2.0])

    def transition(self, state, action):
        place, velocity = state.chunk(2, -1)
        for _ in range(3):
            radius = (place.square().sum(-1, keepdim=True) + 1e-9).sqrt()
            rim = self.stiffness * torch.relu(radius - 0.2) * place / radius
            velocity = velocity + 0.01 * (3 * action.tanh() - rim)
            place = place + 0.01 * velocity
        return endless(torch.cat([place, velocity], -1), 0.1 * velocity.square().sum(-1))


@dataclass(frozen=True)
class Tightrope(FullyObserved):
    """A walker with a pole earns 1 a step, and falls to either side once it leans past `limit`."""

    limit: float = 1.0
    action_size = 2

    def init(self, n, generator):
        return 0.05 * uniform(n, 3, generator)

    def lean(self, state):
        return state[:, 0].abs()

    def transition(self, state, action):
        tilt, spin, pole = state.unbind(-1)
        pole = 0.6 * pole + 0.4 * action[:, 1]
        spin = 0.6 * spin + 0.3 * (action[:, 0] - pole) - 0.4 * tilt.sin()
        state = torch.stack([tilt + 0.5 * spin, spin, pole], -1)
        return state, 1 - 0.2 * pole**2, self.lean(state) > self.limit


@dataclass(frozen=True)
class SpeedTrap(FullyObserved):
    """A car pays a fine at each step above `limit`, and drives on. No episode ends."""

    limit: float = 1.0
    action_size = 2

    def init(self, n, generator):
        return 0.2 * uniform(n, 2, generator)

    def lean(self, state):
        return state[:, 0]

    def transition(self, state, action):
        state = 0.6 * state + 0.4 * action
        fine = 6 * (self.lean(state) > self.limit).to(state.dtype)
        return endless(state, (state[:, 0] - 1) ** 2 + state[:, 1] ** 2 + fine)


@dataclass(frozen=True)
class Winch(FullyObserved):
    """Five winches raise a load, which slips back to the ground if their pull passes `limit`.

    The jump is in the state, and no episode ends.
    """

    limit: float = 1.0
    action_size = 5

    def init(self, n, generator):
        return 0.1 * uniform(n, 6, generator)

    def lean(self, state):
        return state[:, 1:].sum(-1)

    def transition(self, state, action):
        state = torch.cat([state[:, :1], 0.5 * state[:, 1:] + 0.5 * action.tanh()], -1)
        pull = self.lean(state)
        height = torch.where(pull > self.limit, 0.0, state[:, 0] + 0.2 + 0.05 * pull)
        return endless(torch.cat([height[:, None], state[:, 1:]], -1), (height - 3) ** 2)


@dataclass(frozen=True)
class Fuse(FullyObserved):
    """Two lamps are to shine, until their heat passes `limit` and blows a fuse. No episode ends."""

    limit: float = 1.0
    action_size = 2

    def init(self, n, generator):
        return torch.cat([0.1 * uniform(n, 1, generator), torch.ones(n, 1)], -1)

    def lean(self, state):
        return state[:, 0]

    def transition(self, state, action):
        light = state[:, 1:] * (2 * action).sigmoid()
        heat = 0.5 * state[:, 0] + 0.3 * light.square().sum(-1)
        whole = torch.where(heat > self.limit, 0.0, state[:, 1])
        return endless(torch.stack([heat, whole], -1), (1 - light).square().sum(-1))
