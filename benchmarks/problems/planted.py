"""Simulators with one planted fault each, and sound ones that look as if they had one.

A guilty line ends in `# fault`. Each class says its `cause`, and its step (`when`), `row` and
`entry` if there is only one.
"""

import inspect
import math
from pathlib import Path

import numpy as np
import torch

from gradsweep.policies import MLP

DT = 0.1


def guilty_lines(env):
    lines, start = inspect.getsourcelines(type(env))
    name = Path(inspect.getfile(type(env))).name
    return [f"{name}:{start + k}" for k, line in enumerate(lines) if line.endswith("# fault\n")]


def policy_for(env, seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return MLP(getattr(env, "observed", 2), 1, hidden=[8], **options)


class Physics:
    """A mass on a spring. Subclasses change one of these methods."""

    cause = when = row = entry = None
    settings = {}  # noqa: RUF012

    def force(self, x, v, u, t):
        return 2 * u - 2 * x.sin() - 0.3 * v

    def move(self, x, v, u, t):
        v = v + DT * self.force(x, v, u, t)
        return x + DT * v, v

    def cost(self, x, v, u, t):
        return (x - 0.5).square() + 0.1 * v.square()

    def ended(self, x, v, t):
        return torch.zeros_like(x, dtype=torch.bool)


class Pure(Physics):
    """The state is position, velocity and a clock."""

    action_size = 1

    def init(self, n, generator):
        return torch.cat([torch.rand(n, 2, generator=generator) - 0.5, torch.zeros(n, 1)], 1)

    def observe(self, state):
        return state[:, :2]

    def transition(self, state, action):
        x, v, t = state.unbind(1)
        x, v = self.move(x, v, action[:, 0], t)
        cost = self.cost(x, v, action[:, 0], t)
        return torch.stack([x, v, t + 1], 1), -cost, self.ended(x, v, t)


class Hidden(Physics):
    num_actions = 1

    def __init__(self, num_envs=32):
        self.num_envs = num_envs

    def reset(self):
        self.x, self.v = torch.rand(2, self.num_envs) - 0.5
        self.t = torch.zeros(self.num_envs)
        return self.observe()

    def observe(self):
        return torch.stack([self.x, self.v], 1)

    def step(self, action):
        u, t, self.t = action[:, 0], self.t, self.t + 1
        self.x, self.v = self.move(self.x, self.v, u, t)
        return self.observe(), -self.cost(self.x, self.v, u, t), self.ended(self.x, self.v, t), {}


def at(t, step, row=None):
    now = t == step
    return now if row is None else now & (torch.arange(len(t)) == row)


class Rescaled(torch.autograd.Function):
    """The identity, whose backward pass is wrong by a factor."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.factor, None


class RootAtRest(Pure):
    cause, when, row = "nonfinite", 7, 5

    def force(self, x, v, u, t):
        slip = v * ~at(t, 7, 5)
        speed = slip.square().sqrt()  # fault
        return super().force(x, v, u, t) - 0.1 * speed * v


class LogOfNegative(Hidden):
    cause, when, row = "nonfinite", 11, 3

    def force(self, x, v, u, t):
        unused = torch.where(x > 9, (x - 9).detach().log(), 0.0)
        barrier = (5 - x - 10 * at(t, 11, 3)).log()  # fault
        return super().force(x, v, u, t) + 0.1 * barrier + unused


class UnchosenRoot(Hidden):
    cause = "nonfinite"

    def cost(self, x, v, u, t):
        extra = torch.where(x > 0, x.sqrt() ** 3, 0.0)  # fault
        return super().cost(x, v, u, t) + extra


class ScaledOnce(Pure):
    cause, when, row, entry = "wrong_derivative", 9, 4, 1

    def move(self, x, v, u, t):
        x, v = super().move(x, v, u, t)
        return x, Rescaled.apply(v, 1 + 2.0 * at(t, 9, 4))


class HiddenScaledOnce(Hidden):
    cause, when = "wrong_derivative", 12

    def force(self, x, v, u, t):
        return super().force(x, v, Rescaled.apply(u, 1 - 2.0 * at(t, 12)), t)


class StraightThrough(Pure):
    cause, when = "wrong_derivative", 0

    def force(self, x, v, u, t):
        u = u + (u.tanh() * 0.5 - u).detach()  # fault
        return super().force(x, v, u, t)


class DetachedOnce(Pure):
    cause, when, entry = "cut", 6, 1

    def move(self, x, v, u, t):
        v = torch.where(at(t, 6), v.detach(), v)  # fault
        return super().move(x, v, u, t)


class SpringInNumpy(Hidden):
    cause = "cut"

    def force(self, x, v, u, t):
        spring = torch.from_numpy(np.sin(x.detach().numpy()))  # fault
        return 2 * u - 2 * spring - 0.3 * v


class DragWithoutGrad(Pure):
    cause, when, entry = "cut", 1, 1

    def force(self, x, v, u, t):
        self.logged = x.detach().mean()
        with torch.no_grad():
            drag = 0.8 * v  # fault
        return 2 * u - 2 * x.sin() - drag


class Bonus(Pure):
    cause, when = "jump", 10

    def cost(self, x, v, u, t):
        soft = torch.where(x > 0.1, x - 0.1, 0.0)
        bonus = x > 0.1  # fault
        return super().cost(x, v, u, t) + soft - 1.0 * (bonus & at(t, 10))


class DryFriction(Hidden):
    cause = "jump"

    def force(self, x, v, u, t):
        return super().force(x, v, u, t) - 0.5 * v.sign()  # fault


class FallsOver(Pure):
    cause = "jump"

    def ended(self, x, v, t):
        return x < -0.6  # fault


class Chaos(Pure):
    cause = "explosion"

    def move(self, x, v, u, t):
        v = v + 8 * x.sin() + 0.1 * u
        return x + v, 0.5 * v

    def cost(self, x, v, u, t):
        return x.cos()


class HiddenChaos(Hidden):
    """Every finite difference saturates, which must not pass for a wrong derivative."""

    cause = "explosion"

    def force(self, x, v, u, t):
        return 3 * u + 900 * x.sin() - 5 * v

    def cost(self, x, v, u, t):
        return x.cos()


class HiddenKick(Hidden):
    cause, when = "explosion", 8

    def move(self, x, v, u, t):
        return super().move(x, v + 0.3 * at(t, 8) * (1000 * x).sin(), u, t)


class FarFromTheOrigin(Pure):
    cause = "precision"

    def move(self, x, v, u, t):
        x, v = super().move(x, v, u, t)
        world = x + 3e5  # fault
        return world - 3e5, v


class HalfPrecision(Hidden):
    cause = "precision"

    def move(self, x, v, u, t):
        x, v = super().move(x, v, u, t)
        return (x + 8).bfloat16().float() - 8, v  # fault


class Kinks(Pure):
    def force(self, x, v, u, t):
        wall = torch.where(x > 0.3, -8 * (x - 0.3), 0.0)
        return 2 * u.clamp(-0.4, 0.4) - 2 * x.sin() + wall - 0.5 * v.abs() * v + (-x).relu()

    def cost(self, x, v, u, t):
        return (x - 0.2).abs() + torch.maximum(v, -2 * v)


class HiddenKinks(Hidden):
    force, cost = Kinks.force, Kinks.cost


class Wrapped(Pure):
    observed = 3

    def move(self, x, v, u, t):
        x, v = super().move(x, v, u, t)
        return x.remainder(2 * math.pi), v

    def observe(self, state):
        return torch.stack([state[:, 0].sin(), state[:, 0].cos(), state[:, 1]], 1)

    def cost(self, x, v, u, t):
        return -x.cos() + 0.1 * v.square()


class TimedOut(Hidden):
    def ended(self, x, v, t):
        return t >= 5 + torch.arange(len(t)) % 7


class Bookkeeping(Pure):
    """It discards a NaN, and detaches an entry that nothing reads."""

    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        height = state[:, 0].detach()
        log = torch.where(height > 0, height.log(), 0.0)
        return torch.cat([state[:, :2], log[:, None]], 1), reward, done


class Delayed(Pure):
    """It looks pure, but keeps the last action to itself."""

    def init(self, n, generator):
        self.last = torch.zeros(n)
        return super().init(n, generator)

    def force(self, x, v, u, t):
        u, self.last = self.last, u
        return super().force(x, v, u, t)


class Gusts(Pure):
    def force(self, x, v, u, t):
        return super().force(x, v, u, t) + torch.randn_like(v)


class FreeMass(Pure):
    def move(self, x, v, u, t):
        return x + v, v + u


FAULTY = [
    *(RootAtRest, LogOfNegative, UnchosenRoot),
    *(ScaledOnce, HiddenScaledOnce, StraightThrough),
    *(DetachedOnce, SpringInNumpy, DragWithoutGrad),
    *(Bonus, DryFriction, FallsOver),
    *(Chaos, HiddenChaos, HiddenKick),
    *(FarFromTheOrigin, HalfPrecision),
]
SOUND = [Pure, Hidden, Kinks, HiddenKinks, Wrapped, TimedOut, Bookkeeping, Delayed, Gusts, FreeMass]
