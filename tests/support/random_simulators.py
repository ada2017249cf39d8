"""Simulators whose step is a random program, with kinks, ties, infinities and NaNs."""

import math
import random

import torch
from torch.nn import functional as F

WIDTH = 6


def written(a, b):
    y = a.clone()
    y[:, 1::2] = b[:, :3]
    y[:, 0] *= 2
    return y


SMOOTH = [
    torch.add,
    torch.sub,
    torch.mul,
    written,
    lambda a, b: a / (1 + b * b),
    lambda a, b: a.sin() + b.cos(),
    lambda a, b: (a * b).tanh(),
    lambda a, b: F.softplus(a, 3.0) - F.silu(b),
    lambda a, b: F.gelu(a) + b.sigmoid(),
    lambda a, b: torch.atan2(a, b * b + 0.5),
    lambda a, b: F.layer_norm(a + b.roll(1, 1), [WIDTH], eps=0.1),
    lambda a, b: a.softmax(1) * b.sum(1, keepdim=True),
    lambda a, b: torch.linalg.cross(a.view(-1, 2, 3), b.view(-1, 2, 3)).flatten(1),
    lambda a, b: (a.view(-1, 3, 2) @ b[:, :4].view(-1, 2, 2)).flatten(1),
    lambda a, b: torch.stack([a[:, k] * b[:, -k] for k in range(WIDTH)], 1),
]
KINKED = [
    lambda a, b: a.relu() * b,
    lambda a, b: torch.maximum(a.relu(), b.relu()),
    lambda a, b: torch.minimum(a, a.clamp(-0.5, 0.5)) + b,
    lambda a, b: (a - a.clamp(min=0)).abs() + b,
    lambda a, b: torch.where(a > b, a * a, F.elu(b)),
    lambda a, b: a.relu() ** 1.5 + (2 * b).floor(),
    lambda a, b: a.clamp(max=0.3).amax(1, keepdim=True) * b,
    lambda a, b: a * b.detach(),
]
# Each is met by only some trajectories.
SINGULAR = [
    lambda a: (1.5 - a).sqrt(),
    lambda a: ((a + 1.5) * (a > -1.5)).sqrt(),
    lambda a: torch.where(a > -1.5, (a + 1.5).sqrt(), a),
    lambda a: torch.where(a > 1.5, math.inf, 1.0) * a,
    lambda a: (1 / ((1.5 - a) * (a < 1.5)).abs()).clamp(max=4),
]


class RandomSimulator:
    action_size = 2

    def __init__(self, seed, length=10):
        chance = random.Random(seed)
        self.lines = [
            (chance.choice(KINKED if k % 2 else SMOOTH), chance.randrange(k + 1))
            for k in range(length)
        ]
        self.singular = SINGULAR[seed % len(SINGULAR)]

    def init(self, n, generator):
        x = torch.randn(n, WIDTH, generator=generator, dtype=torch.float64)
        return {"x": x, "age": torch.randint(4, [n], generator=generator)}

    def observe(self, state):
        return state["x"][:, :3] * state["x"][:, 3:].cos()

    def transition(self, state, action):
        values = [state["x"], action.repeat(1, 3) + state["x"]]
        for function, earlier in self.lines:
            values.append(function(values[-1], values[earlier]))
        x = 0.9 * state["x"] + 0.3 * values[-1].tanh() + 0.1 * values[1]
        reward = self.singular(x[:, 0]) - x.square().mean(1)
        return {"x": x, "age": state["age"] + 1}, reward, (state["age"] > 4) | (x[:, 1] > 1.8)
