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


@dataclass(frozen=True)
class Parcel(FullyObserved):
    """A gripper lifts a parcel to (1, 1, 1), and drops it at a jolt past `limit`. It goes on."""

    limit: float = 1.0
    action_size = 3

    def init(self, n, generator):
        return torch.cat([0.3 * uniform(n, 3, generator), torch.zeros(n, 1), torch.ones(n, 1)], -1)

    def lean(self, state):
        return state[:, 3]

    def transition(self, state, action):
        place, jolt, held = state.split([3, 1, 1], -1)
        jolt = 0.4 * jolt + (action + 0.2).square().sum(-1, keepdim=True)
        held = torch.where(jolt > self.limit, 0.0, held)
        place = place + 0.1 * held * (0.5 + action.tanh()) - 0.15 * (1 - held)
        return endless(torch.cat([place, jolt, held], -1), (place - 1).square().sum(-1))


@dataclass(frozen=True)
class Glider(FullyObserved):
    """It earns its speed, and stalls once its angle of attack passes `limit`."""

    limit: float = 1.0
    action_size = 3

    def init(self, n, generator):
        return 0.1 * uniform(n, 3, generator) + torch.tensor([1.0, 0.0, 0.0])

    def lean(self, state):
        return state[:, 1] - state[:, 2]

    def transition(self, state, action):
        (speed, pitch, climb), (stick, flap, brake) = state.unbind(-1), action.tanh().unbind(-1)
        pitch = 0.5 * pitch + 0.4 * stick
        climb = climb + 0.2 * (speed * (pitch - climb + 0.3 * flap) - climb)
        speed = speed + 0.1 * (1 - speed**2 * (1 + 0.3 * brake) - climb.sin())
        state = torch.stack([speed, pitch, climb], -1)
        return state, speed, self.lean(state) > self.limit


@dataclass(frozen=True)
class Pinball(FullyObserved):
    """Steer a ball past a round, stiff bumper to a goal behind it. Only some balls touch it."""

    stiffness: float = 2e4
    action_size = 2

    def init(self, n, generator):
        spread, centre = torch.tensor([0.05, 0.25, 0.3, 0.3]), torch.tensor([-0.4, 0, 1.5, 0])
        return centre + spread * uniform(n, 4, generator)

    def transition(self, state, action):
        place, velocity = state.chunk(2, -1)
        for _ in range(4):
            distance = (place.square().sum(-1, keepdim=True) + 1e-9).sqrt()
            bumper = self.stiffness * torch.relu(0.08 - distance) * place / distance
            velocity = velocity + 0.005 * (2 * action.tanh() + bumper)
            place = place + 0.005 * velocity
        cost = (place[:, 0] - 0.5).square() + place[:, 1].square()
        return endless(torch.cat([place, velocity], -1), cost)


class Barges(FullyObserved):
    """One tug moves three barges that start far apart, so the starts make most of score's noise."""

    def init(self, n, generator):
        return 8 * uniform(n, 3, generator)

    def transition(self, state, action):
        state = 0.99 * state + 0.05 * action.tanh() + 0.02 * state.roll(1, -1).sin()
        return endless(state, (1 + (state - 1).square()).sqrt().sum(-1))


class Weights(FullyObserved):
    """Three pendulums of a random, log-normal mass. The lightest have huge gradients."""

    action_size = 3

    def init(self, n, generator):
        return torch.randn(n, 7, generator=generator) * torch.tensor([1, 1, 1, 0.3, 0.3, 0.3, 0.7])

    def transition(self, state, action):
        angle, spin, log_mass = state.split([3, 3, 1], -1)
        spin = spin + 0.1 * (action - angle.sin()) / log_mass.exp()
        angle = angle + 0.1 * spin
        cost = angle.square().sum(-1) + 0.1 * spin.square().sum(-1)
        return endless(torch.cat([angle, spin, log_mass], -1), cost)


class Prospector(FullyObserved):
    """It earns 1 at each step in a field that few reach. All else is a hundredth of that."""

    action_size = 2

    def init(self, n, generator):
        return 0.2 * uniform(n, 2, generator)

    def transition(self, state, action):
        state = 0.8 * state + 0.3 * action
        found = (state.mean(-1) > 0.1).to(state.dtype)
        return endless(state, 0.01 * state.square().sum(-1) - found)


@dataclass(frozen=True)
class Broom(FullyObserved):
    """A broom is balanced on its end, and earns about 1 a step until it tilts past `limit`."""

    limit: float = 1.0
    action_size = 4

    def init(self, n, generator):
        return 0.1 * uniform(n, 4, generator)

    def lean(self, state):
        return state[:, :2].abs().amax(-1)

    def transition(self, state, action):
        tilt, rate = state.chunk(2, -1)
        rate = rate + 0.1 * (6 * tilt.sin() + action[:, :2] + 0.3 * action[:, 2:])
        state = torch.cat([tilt := tilt + 0.1 * rate, rate], -1)
        reward = 1 - 0.3 * tilt.square().sum(-1) - 0.05 * action.square().sum(-1)
        return state, reward, self.lean(state) > self.limit


class Tanks(FullyObserved):
    """A pump feeds three tanks in a row, which start at any level. The last is to hold 1."""

    def init(self, n, generator):
        return 2.1 + 2 * uniform(n, 3, generator)

    def transition(self, state, action):
        outflow = 0.15 * state.sqrt()
        state = state + torch.cat([0.4 * action.sigmoid(), outflow[:, :2]], -1) - outflow
        state = (state.square() + 0.01).sqrt()
        return endless(state, (state[:, 2] - 1).square())


@dataclass(frozen=True)
class Skier(FullyObserved):
    """It earns its speed, which turning takes away. It leaves the piste past `limit`."""

    limit: float = 1.0

    def init(self, n, generator):
        return torch.tensor([0.0, 0.0, 1.0]) + 0.3 * uniform(n, 3, generator)

    def lean(self, state):
        return state[:, 0].abs()

    def transition(self, state, action):
        across, heading, speed = state.unbind(-1)
        heading = 0.7 * heading + 0.4 * action[:, 0].tanh()
        speed = speed + 0.1 * (1.5 * heading.cos() - speed - action[:, 0].square())
        state = torch.stack([across + 0.2 * speed * heading.sin(), heading, speed], -1)
        return state, speed, self.lean(state) > self.limit


@dataclass(frozen=True)
class Stack(FullyObserved):
    """Twelve blocks earn their overhang, and topple once their centre is past `limit`."""

    limit: float = 1.0
    action_size = 12

    def init(self, n, generator):
        return 0.1 * uniform(n, 12, generator)

    def lean(self, state):
        return state.cumsum(-1).mean(-1)

    def transition(self, state, action):
        state = 0.8 * state + 0.1 * action.tanh()
        reward = 0.5 + state.sum(-1) - 2 * state.square().sum(-1)
        return state, reward, self.lean(state) > self.limit


class Thermostat(FullyObserved):
    """The action is a relay's set point, and the room is to stay at 0.3."""

    def init(self, n, generator):
        return 0.5 * uniform(n, 2, generator)

    def transition(self, state, action):
        room, radiator = state.unbind(-1)
        radiator = 0.6 * radiator + 0.4 * (room < action[:, 0]).to(state.dtype)
        room = room + 0.2 * (radiator - room - 0.3)
        cost = (room - 0.3).square() + 0.02 * action[:, 0].square()
        return endless(torch.stack([room, radiator], -1), cost)


@dataclass(frozen=True)
class Trampoline(FullyObserved):
    """A gymnast pushes while the bed is down, and is to reach a height of 0.5."""

    stiffness: float = 6e3

    def init(self, n, generator):
        return torch.tensor([0.15, 0.0]) + uniform(n, 2, generator) * torch.tensor([0.1, 1.0])

    def transition(self, state, action):
        height, speed = state.unbind(-1)
        for _ in range(4):
            bed = self.stiffness * torch.relu(-height) * (1 + 0.3 * action[:, 0].tanh())
            speed = speed + 0.005 * (bed - GRAVITY)
            height = height + 0.005 * speed
        return endless(torch.stack([height, speed], -1), (height - 0.5).square())
