"""Simulators that only test the statistics of small batches. None has shaped a method."""

from dataclasses import dataclass

import torch

from gradsweep.tasks.environments.base import endless, uniform

from .feedback import FullyObserved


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


class Glucose(FullyObserved):
    """Insulin acts late, and is to bring the blood's sugar to 1 from anywhere between 1 and 4."""

    def init(self, n, generator):
        return torch.tensor([2.5, 0.2, 0.2]) + uniform(n, 3, generator) * torch.tensor(
            [1.5, 0.2, 0.2]
        )

    def transition(self, state, action):
        sugar, active, injected = state.unbind(-1)
        injected = 0.7 * injected + 0.3 * action[:, 0].sigmoid()
        active = 0.8 * active + 0.2 * injected
        sugar = (sugar + 0.1) * (-0.2 * active).exp()
        return endless(torch.stack([sugar, active, injected], -1), sugar.log().square())


class Convoy(FullyObserved):
    """Five lorries are to keep a gap of 1 and a speed of 1, against the air's drag."""

    action_size = 5

    def init(self, n, generator):
        return 1 + 0.6 * uniform(n, 10, generator)

    def transition(self, state, action):
        gap, speed = state.chunk(2, -1)
        speed = speed + 0.1 * (0.5 + action.tanh() - speed.square() * gap.sigmoid())
        gap = gap + 0.1 * (speed.roll(1, -1) - speed)
        cost = ((-2 * gap).exp() + (gap - 1).square() + (speed - 1).square()).sum(-1)
        return endless(torch.cat([gap, speed], -1), cost)


@dataclass(frozen=True)
class Kettle(FullyObserved):
    """It earns its steam, and boils over once its foam passes `limit`."""

    limit: float = 1.0

    def init(self, n, generator):
        return 0.5 + 0.3 * uniform(n, 2, generator)

    def lean(self, state):
        return state[:, 1]

    def transition(self, state, action):
        heat = 0.6 * state[:, 0] + 0.4 * (1 + action[:, 0])
        foam = 0.5 * state[:, 1] + 0.5 * heat.square()
        return torch.stack([heat, foam], -1), heat - 0.3 * action[:, 0].square(), foam > self.limit


@dataclass(frozen=True)
class Kite(FullyObserved):
    """Two lines steer a kite, which earns its pull. It is lost once it dives past `limit`."""

    limit: float = 1.0
    action_size = 2

    def init(self, n, generator):
        return 0.3 * uniform(n, 3, generator)

    def lean(self, state):
        return state[:, :2].square().sum(-1)

    def transition(self, state, action):
        (across, down, heading), (left, right) = state.unbind(-1), action.tanh().unbind(-1)
        heading, speed = heading + 0.4 * (left - right), 1 + 0.4 * (left + right)
        across = 0.9 * across + 0.1 * speed * heading.sin()
        down = 0.9 * down - 0.1 * speed * heading.cos() + 0.1
        state = torch.stack([across, down, heading], -1)
        return state, speed.square() * across.cos(), self.lean(state) > self.limit


@dataclass(frozen=True)
class Climber(FullyObserved):
    """Five holds share its weight. It earns its height, and falls once one bears over `limit`."""

    limit: float = 1.0
    action_size = 5

    def init(self, n, generator):
        return 0.5 * uniform(n, 6, generator)

    def lean(self, state):
        return state[:, 1:].softmax(-1).amax(-1)

    def transition(self, state, action):
        grips = 0.6 * state[:, 1:] + action
        height = state[:, :1] + 0.1 * grips.tanh().mean(-1, keepdim=True)
        state = torch.cat([height, grips], -1)
        return state, 1 + height[:, 0], self.lean(state) > self.limit


@dataclass(frozen=True)
class Centipede(FullyObserved):
    """Fourteen legs push it on. It trips once its two sides differ by more than `limit`."""

    limit: float = 1.0
    action_size = 14

    def init(self, n, generator):
        return uniform(n, 14, generator)

    def lean(self, state):
        left, right = state.chunk(2, -1)
        return (left - right).square().mean(-1)

    def transition(self, state, action):
        state = 0.3 * state.roll(2, -1) + action.tanh()
        reward = 0.5 + state.sin().mean(-1) - 0.1 * action.square().mean(-1)
        return state, reward, self.lean(state) > self.limit


class Ratchet(FullyObserved):
    """Three winches lift a load to 1. Each has a pawl that holds it at the last tenth."""

    action_size = 3

    def init(self, n, generator):
        return 0.3 + 0.3 * uniform(n, 3, generator)

    def transition(self, state, action):
        state = torch.maximum(state + 0.15 * action.tanh(), (10 * state).floor() / 10)
        return endless(state, (state - 1).square().sum(-1))


@dataclass(frozen=True)
class Wagons(FullyObserved):
    """Six wagons with slack couplings are to roll at a speed of 1."""

    stiffness: float = 1e4
    action_size = 6

    def init(self, n, generator):
        return torch.cat([0.02 * uniform(n, 6, generator), uniform(n, 6, generator)], -1)

    def transition(self, state, action):
        slack, speed = state.chunk(2, -1)
        for _ in range(4):
            pull = self.stiffness * (slack - slack.clamp(-0.03, 0.03))
            speed = speed + 0.004 * (5 * action.tanh() + pull - pull.roll(-1, -1))
            slack = slack + 0.004 * (speed.roll(1, -1) - speed)
        return endless(torch.cat([slack, speed], -1), (speed - 1).square().mean(-1))
