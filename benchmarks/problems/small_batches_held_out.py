"""Simulators that were written after the statistics of small batches were fixed."""

from dataclasses import dataclass

import torch

from gradsweep.tasks.environments.base import GRAVITY, endless, uniform

from .feedback import FullyObserved


class Tanks(FullyObserved):
    """A pump feeds three tanks in a row, which start at any level. The last is to hold 1."""

    def init(self, n, generator):
        return 2.1 + 2 * uniform(n, 3, generator)

    def transition(self, state, action):
        outflow = 0.15 * state.sqrt()
        state = state + torch.cat([0.4 * action.sigmoid(), outflow[:, :2]], -1) - outflow
        state = (state.square() + 0.01).sqrt()
        return endless(state, (state[:, 2] - 1).square())


class Racer(FullyObserved):
    """A unicycle follows a circle. Its reward falls off exponentially with its distance from it."""

    action_size = 2

    def init(self, n, generator):
        return torch.tensor([1.0, 0.0, 1.5]) + 0.3 * uniform(n, 3, generator)

    def transition(self, state, action):
        (x, y, heading), speed = state.unbind(-1), action[:, 0].sigmoid()
        heading = heading + 0.1 + 0.3 * action[:, 1].tanh()
        x, y = x + 0.2 * speed * heading.cos(), y + 0.2 * speed * heading.sin()
        near = (-4 * (x.square() + y.square() - 1).square()).exp()
        return endless(torch.stack([x, y, heading], -1), -speed * near)


class Satellite(FullyObserved):
    """Three wheels are to stop a tumbling body, whose first spin is normal."""

    action_size = 3

    def init(self, n, generator):
        return torch.randn(n, 3, generator=generator)

    def transition(self, state, action):
        x, y, z = state.unbind(-1)
        state = state + 0.05 * (torch.stack([0.6 * y * z, -z * x, 0.4 * x * y], -1) + 2 * action)
        return endless(state, state.square().sum(-1) + 0.1 * action.square().sum(-1))


class Reacher(FullyObserved):
    """An arm of seven joints reaches for a random target."""

    action_size = 7

    def init(self, n, generator):
        return uniform(n, 9, generator)

    def transition(self, state, action):
        joints, target = state[:, :7] + 0.1 * action.tanh(), state[:, 7:]
        angles = joints.cumsum(-1)
        tip = torch.stack([angles.cos().mean(-1), angles.sin().mean(-1)], -1)
        cost = ((tip - target).square().sum(-1) + 0.01).sqrt()
        return endless(torch.cat([joints, target], -1), cost)


class Shops(FullyObserved):
    """Ten shops order stock. Their sales saturate, and what is left costs to store."""

    action_size = 10

    def init(self, n, generator):
        return (0.5 * torch.randn(n, 10, generator=generator)).exp()

    def transition(self, state, action):
        order, sales = action.sigmoid(), 0.6 * state.tanh()
        state = state + order - sales
        return endless(state, (0.5 * order + 0.05 * state.square() - sales).sum(-1))


class Grid(FullyObserved):
    """Sixteen generators on a ring are to keep in phase."""

    action_size = 16

    def init(self, n, generator):
        return torch.cat([2 * uniform(n, 16, generator), 0.3 * uniform(n, 16, generator)], -1)

    def transition(self, state, action):
        phase, rate = state.chunk(2, -1)
        flow = (phase.roll(1, -1) - phase).sin()
        rate = 0.9 * rate + 0.2 * (flow - flow.roll(-1, -1) + action.tanh())
        phase = phase + 0.2 * rate
        cost = (1 - (phase.roll(1, -1) - phase).cos() + rate.square()).mean(-1)
        return endless(torch.cat([phase, rate], -1), cost)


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
class Bicycle(FullyObserved):
    """It steers and pedals, earns its speed, and falls once it rolls past `limit`."""

    limit: float = 1.0
    action_size = 2

    def init(self, n, generator):
        return torch.tensor([0.0, 0.0, 1.0]) + uniform(n, 3, generator) * torch.tensor(
            [0.1, 0.1, 0.5]
        )

    def lean(self, state):
        return state[:, 0].abs()

    def transition(self, state, action):
        (roll, rate, speed), (steer, pedal) = state.unbind(-1), action.tanh().unbind(-1)
        rate = 0.7 * rate + 0.2 * ((0.5 - 2 * speed) * roll + speed * steer)
        speed = speed + 0.1 * (1 + pedal - speed)
        state = torch.stack([roll + 0.3 * rate, rate, speed], -1)
        return state, speed - 0.2 * steer.square(), self.lean(state) > self.limit


@dataclass(frozen=True)
class Lander(FullyObserved):
    """It is to hover at the origin. Once it sinks past `limit` it crashes, which costs 10."""

    limit: float = 1.0
    action_size = 3

    def init(self, n, generator):
        return 0.3 * uniform(n, 6, generator)

    def lean(self, state):
        return -state[:, 2]

    def transition(self, state, action):
        place, velocity = state.chunk(2, -1)
        velocity = 0.85 * velocity + 0.4 * action.tanh()
        state = torch.cat([place + 0.2 * velocity, velocity], -1)
        crashed = self.lean(state) > self.limit
        return state, -state.square().sum(-1) - 10.0 * crashed, crashed


@dataclass(frozen=True)
class Stilts(FullyObserved):
    """Three stilts swing outward by themselves. It earns 2 a step until one is past `limit`."""

    limit: float = 1.0
    action_size = 6

    def init(self, n, generator):
        return 0.2 * uniform(n, 3, generator)

    def lean(self, state):
        return state.abs().amax(-1)

    def transition(self, state, action):
        hip, ankle = action.tanh().chunk(2, -1)
        state = state + 0.15 * state.sin() + 0.15 * hip + 0.05 * ankle * state.cos()
        return state, 2 + hip.mean(-1) - state.square().sum(-1), self.lean(state) > self.limit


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


@dataclass(frozen=True)
class Rowers(FullyObserved):
    """Sixteen rowers pay for each step and stroke. Their race ends once they pass `limit`."""

    limit: float = 1.0
    action_size = 16

    def init(self, n, generator):
        return 0.1 * uniform(n, 2, generator)

    def lean(self, state):
        return state[:, 0]

    def transition(self, state, action):
        speed = 0.7 * state[:, 1] + action.tanh().mean(-1)
        state = torch.stack([state[:, 0] + 0.3 * speed, speed], -1)
        reward = 0.5 * speed - 0.2 - 0.3 * action.square().mean(-1)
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
class Tug(FullyObserved):
    """Four ropes pull a sledge east. The first snaps under a load past `limit`, and it goes on."""

    limit: float = 1.0
    action_size = 4

    def init(self, n, generator):
        return torch.cat([0.2 * uniform(n, 2, generator), torch.ones(n, 1)], -1)

    def lean(self, state):
        return state[:, 1]

    def transition(self, state, action):
        (speed, load, whole), pull = state.unbind(-1), (2 * action).sigmoid()
        load = 0.5 * load + pull[:, 0] - 0.2 * speed
        whole = torch.where(load > self.limit, 0.0, whole)
        speed = 0.7 * speed + 0.3 * (2 * whole * pull[:, 0] + pull[:, 1:].mean(-1))
        cost = (speed - 2).square() + 0.1 * pull.square().sum(-1)
        return endless(torch.stack([speed, load, whole], -1), cost)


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


@dataclass(frozen=True)
class Pincers(FullyObserved):
    """Two fingers are to push a bead between them to 0.3."""

    stiffness: float = 4e3
    action_size = 2

    def init(self, n, generator):
        centre, spread = torch.tensor([-0.1, 0, 0.1, 0, 0, 0]), torch.tensor([0.03] * 3 + [1.0] * 3)
        return centre + spread * uniform(n, 6, generator)

    def transition(self, state, action):
        place, velocity = state.chunk(2, -1)
        left, right = (3 * action.tanh()).unbind(-1)
        for _ in range(4):
            near, far = (self.stiffness * torch.relu(0.04 - place.diff())).unbind(-1)
            force = torch.stack([2 + left - near, near - far, far + right - 2], -1)
            velocity = velocity + 0.005 * (force - velocity)
            place = place + 0.005 * velocity
        return endless(torch.cat([place, velocity], -1), (place[:, 1] - 0.3).square())


@dataclass(frozen=True)
class Curling(FullyObserved):
    """Two stones slide to the origin, against friction that grips at a low speed."""

    stiffness: float = 150.0
    action_size = 4

    def init(self, n, generator):
        return uniform(n, 8, generator)

    def transition(self, state, action):
        place, velocity = state.chunk(2, -1)
        for _ in range(3):
            velocity = velocity + 0.01 * (4 * action - 1.5 * (self.stiffness * velocity).tanh())
            place = place + 0.01 * velocity
        return endless(torch.cat([place, velocity], -1), place.square().sum(-1))


@dataclass(frozen=True)
class Whip(FullyObserved):
    """Eight joints swing between hard stops. The tip is to move fast."""

    stiffness: float = 3e3
    action_size = 8

    def init(self, n, generator):
        return torch.cat([0.2 * uniform(n, 8, generator), 2 * uniform(n, 8, generator)], -1)

    def transition(self, state, action):
        angle, spin = state.chunk(2, -1)
        for _ in range(3):
            stop = self.stiffness * (angle - angle.clamp(-0.25, 0.25))
            spin = spin + 0.008 * (10 * action.tanh() - stop + 0.3 * stop.roll(1, -1) - spin)
            angle = angle + 0.008 * spin
        return endless(torch.cat([angle, spin], -1), (spin.sum(-1) - 2).square() / 10)


@dataclass(frozen=True)
class Crowd(FullyObserved):
    """Eight people in a ring jostle their neighbours, as they all make for the middle."""

    stiffness: float = 2e3
    action_size = 16

    def init(self, n, generator):
        angles = torch.arange(8) * torch.pi / 4
        ring = torch.cat([angles.cos(), angles.sin()])
        return torch.cat([0.4 * ring, -ring]) + 0.04 * uniform(n, 32, generator)

    def transition(self, state, action):
        place, velocity = (x.unflatten(-1, (2, 8)) for x in state.chunk(2, -1))
        for _ in range(3):
            gap = place - place.roll(1, -1)
            distance = (gap.square().sum(1, keepdim=True) + 1e-9).sqrt()
            push = self.stiffness * torch.relu(0.2 - distance) * gap / distance
            will = 3 * action.tanh().unflatten(-1, (2, 8)) - 8 * place - velocity
            velocity = velocity + 0.008 * (will + push - push.roll(-1, -1))
            place = place + 0.008 * velocity
        state = torch.cat([place.flatten(1), velocity.flatten(1)], -1)
        return endless(state, place.square().sum((1, 2)))
