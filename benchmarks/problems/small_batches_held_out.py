"""Simulators that were written after the statistics of small batches were fixed."""

from dataclasses import dataclass

import torch

from gradsweep.tasks.environments.base import GRAVITY, endless, uniform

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


class Boats(FullyObserved):
    """Two boats, each with a throttle and a rudder, are to meet at the origin."""

    action_size = 4

    def init(self, n, generator):
        return 1.5 * uniform(n, 6, generator)

    def transition(self, state, action):
        (x, y, heading), (throttle, rudder) = state.chunk(3, -1), action.tanh().chunk(2, -1)
        heading = heading + 0.3 * rudder
        x, y = x + 0.2 * throttle * heading.cos(), y + 0.2 * throttle * heading.sin()
        cost = (x.square() + y.square()).sum(-1) + (x[:, 0] - x[:, 1]) ** 2
        return endless(torch.cat([x, y, heading], -1), cost)


class Oven(FullyObserved):
    """Twelve heaters on a ring, which conducts and radiates, are to hold a temperature of 1."""

    action_size = 12

    def init(self, n, generator):
        return 0.7 + 0.7 * uniform(n, 12, generator)

    def transition(self, state, action):
        flow = state.roll(1, -1) + state.roll(-1, -1) - 2 * state
        state = state + 0.2 * (flow + action.sigmoid() - 0.3 * state**4)
        return endless(state, (state - 1).square().sum(-1))


@dataclass(frozen=True)
class Tray(FullyObserved):
    """Eight glasses on a tray earn their height, until one of them is raised past `limit`."""

    limit: float = 1.0
    action_size = 8

    def init(self, n, generator):
        return 0.2 * uniform(n, 8, generator)

    def lean(self, state):
        return state.amax(-1)

    def transition(self, state, action):
        state = 0.4 * state + 0.1 * state.roll(1, -1) + 0.5 * action
        return state, 1 + 0.5 * state.tanh().mean(-1), self.lean(state) > self.limit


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
class Hammers(FullyObserved):
    """Sixteen linked hammers bounce on a stiff anvil, and are to stay at a height of 0.1."""

    stiffness: float = 1e4
    action_size = 16

    def init(self, n, generator):
        return torch.cat([0.06 + 0.05 * uniform(n, 16, generator), uniform(n, 16, generator)], -1)

    def transition(self, state, action):
        height, speed = state.chunk(2, -1)
        for _ in range(3):
            link = 40 * (height.roll(1, -1) - height)
            push = self.stiffness * torch.relu(-height) + link + 4 * action - GRAVITY
            speed = speed + 0.01 * push
            height = height + 0.01 * speed
        return endless(torch.cat([height, speed], -1), 30 * (height - 0.1).square().mean(-1))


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


@dataclass(frozen=True)
class Gears(FullyObserved):
    """Three motors each turn a load to an angle of 0.5, through gears with play between them."""

    stiffness: float = 5e3
    action_size = 3

    def init(self, n, generator):
        return torch.cat([0.03 * uniform(n, 6, generator), uniform(n, 6, generator)], -1)

    def transition(self, state, action):
        motor, load, motor_speed, load_speed = state.chunk(4, -1)
        for _ in range(4):
            twist = motor - load
            teeth = self.stiffness * (twist - twist.clamp(-0.1, 0.1))
            motor_speed = motor_speed + 0.005 * (8 * action.tanh() - teeth - motor_speed)
            load_speed = load_speed + 0.005 * (teeth - load_speed) / 2
            motor, load = motor + 0.005 * motor_speed, load + 0.005 * load_speed
        cost = ((load - 0.5).square() + 0.05 * load_speed.square()).sum(-1)
        return endless(torch.cat([motor, load, motor_speed, load_speed], -1), cost)


@dataclass(frozen=True)
class Crane(FullyObserved):
    """A crane earns its speed to the east, and drops its load once that swings past `limit`.

    The load can swing any way. The third action winds the rope.
    """

    limit: float = 1.0
    action_size = 3

    def init(self, n, generator):
        return 0.05 * uniform(n, 7, generator)

    def lean(self, state):
        return state[:, :2].square().sum(-1)

    def transition(self, state, action):
        (swing, rate, speed, rope), push = state.split([2, 2, 2, 1], -1), action[:, :2].tanh()
        rope = 0.8 * rope + 0.2 * action[:, 2:].tanh()
        rate = 0.85 * rate - 0.3 * (push + 2 * swing.sin()) / (1 + 0.5 * rope)
        state = torch.cat([swing + 0.3 * rate, rate, 0.9 * speed + 0.2 * push, rope], -1)
        return state, 1 + 0.4 * state[:, 4] - 0.2 * state[:, 5] ** 2, self.lean(state) > self.limit


class Darts(FullyObserved):
    """A dart is steered for a few steps. It earns its nearness to the bull, and 1 a step in it."""

    action_size = 2

    def init(self, n, generator):
        return 0.4 + 0.2 * uniform(n, 2, generator)

    def transition(self, state, action):
        state = state + 0.4 * action
        miss = state.square().sum(-1)
        return endless(state, miss - (miss < 0.09).to(state.dtype))


@dataclass(frozen=True)
class Leashes(FullyObserved):
    """Three dogs on one post run for a bone, each on a slack leash that snaps taut."""

    stiffness: float = 8e3
    action_size = 6

    def init(self, n, generator):
        return torch.cat([0.15 * uniform(n, 6, generator), 1.5 * uniform(n, 6, generator)], -1)

    def transition(self, state, action):
        place, velocity = state.chunk(2, -1)
        for _ in range(3):
            reach = (place.square() + place.roll(3, -1).square() + 1e-9).sqrt()
            pull = self.stiffness * torch.relu(reach - 0.3) * place / reach
            velocity = velocity + 0.01 * (5 * action.tanh() - pull - 0.5 * velocity)
            place = place + 0.01 * velocity
        return endless(torch.cat([place, velocity], -1), (place - 0.2).square().sum(-1))


class Fishery(FullyObserved):
    """Three stocks grow logistically and compete. The catch of each is worth its square root."""

    action_size = 3

    def init(self, n, generator):
        return 0.5 + 0.4 * uniform(n, 3, generator)

    def transition(self, state, action):
        catch = 0.4 * action.sigmoid() * state
        state = (state - catch) * (0.6 * (1 - state - 0.4 * state.roll(1, -1))).exp()
        return endless(state, -catch.sqrt().sum(-1))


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
class Doorway(FullyObserved):
    """An arm of six joints is to unfold. Its tip pays 4 at each step that it scrapes the frame."""

    limit: float = 1.0
    action_size = 6

    def init(self, n, generator):
        return 0.1 + 0.05 * uniform(n, 6, generator)

    def lean(self, state):
        return state.cumsum(-1).sin().mean(-1)

    def transition(self, state, action):
        state = 0.8 * state + 0.1 * action.tanh()
        scrapes = self.lean(state) > self.limit
        return endless(state, (state - 0.15).square().sum(-1) + 4.0 * scrapes)
