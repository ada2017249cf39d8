"""Simulators that were written after the step's method was fixed. No method is tuned on them."""

from dataclasses import dataclass

import torch

from gradsweep.tasks.environments.base import GRAVITY, endless, uniform


class Drone:
    """A planar drone with two rotors, which is to hover level at the origin. It is smooth."""

    action_size = 2

    def init(self, n, generator):
        return uniform(n, 6, generator) * torch.tensor([1.0, 1.0, 0.3, 0.5, 0.5, 0.5])

    def observe(self, state):
        return state

    def transition(self, state, action):
        place, rate = state.chunk(2, -1)
        left, right = action.tanh().unbind(-1)
        lift, tilt = GRAVITY + 3 * (left + right), place[:, 2]
        pushes = [-lift * tilt.sin(), lift * tilt.cos() - GRAVITY, 6 * (right - left)]
        rate = rate + 0.05 * torch.stack(pushes, -1)
        place = place + 0.05 * rate
        cost = place.square().sum(-1) + 0.05 * rate.square().sum(-1)
        return endless(torch.cat([place, rate], -1), cost)


@dataclass(frozen=True)
class Parking:
    """A car steers from about (-1, 0), and earns `jump` at each step within 0.4 of (0, 0.4)."""

    jump: float = 1.0
    action_size = 2

    def init(self, n, generator):
        return 0.4 * uniform(n, 3, generator) - torch.tensor([1.0, 0.0, 0.0])

    def observe(self, state):
        return state

    def transition(self, state, action):
        x, y, heading = state.unbind(-1)
        speed, heading = 0.7 + 0.7 * action[:, 0].tanh(), heading + 0.2 * action[:, 1].tanh()
        x, y = x + 0.1 * speed * heading.cos(), y + 0.1 * speed * heading.sin()
        miss = x**2 + (y - 0.4) ** 2
        bonus = self.jump * (miss < 0.16).to(miss.dtype)
        return endless(torch.stack([x, y, heading], -1), 0.3 * miss - bonus)


@dataclass(frozen=True)
class Rattle:
    """Calm a ball that rattles between two stiff walls, by moving the box that holds it."""

    stiffness: float = 2e4
    action_size = 1

    def init(self, n, generator):
        return uniform(n, 3, generator) * torch.tensor([0.08, 2.0, 0.0])

    def observe(self, state):
        ball, velocity, box = state.unbind(-1)
        return torch.stack([10 * (ball - box), velocity / 2, 10 * box], -1)

    def transition(self, state, action):
        ball, velocity, box = state.unbind(-1)
        box_velocity = action[:, 0].tanh() - 2 * box
        for _ in range(4):
            gap = ball - box
            depth = torch.relu(gap - 0.1) - torch.relu(-gap - 0.1)
            velocity = velocity - 0.006 * self.stiffness * depth
            ball, box = ball + 0.006 * velocity, box + 0.006 * box_velocity
        return endless(torch.stack([ball, velocity, box], -1), 0.1 * velocity**2)


class Lorenz:
    """Hold the Lorenz system near one of its fixed points, for 4.8 units of time. It is chaotic."""

    action_size = 1

    def init(self, n, generator):
        return 8 * uniform(n, 3, generator) + torch.tensor([0.0, 0.0, 25.0])

    def observe(self, state):
        return (state - state.new_tensor([0.0, 0.0, 25.0])) / 10

    def transition(self, state, action):
        x, y, z = state.unbind(-1)
        push = 20 * action[:, 0].tanh()
        for _ in range(5):
            x = x + 0.015 * 10 * (y - x)
            y = y + 0.015 * (x * (28 - z) - y + push)
            z = z + 0.015 * (x * y - 8 / 3 * z)
        return endless(torch.stack([x, y, z], -1), 0.01 * (x - 8.5) ** 2)
