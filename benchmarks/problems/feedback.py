"""Feedback problems on which the step, the remedies and `hybrid` are measured.

Each has a perceptron of tanh units as its policy. `PROBLEMS[name].analyze(...)` runs one, and
`.with_jump(size)` changes the size of its discontinuity, if it has one.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

import gradsweep
from gradsweep import envs
from gradsweep.tasks.environments import observation_size
from gradsweep.tasks.environments.base import endless, uniform

from .held_out import Drone, Lorenz, Parking, Rattle

TRUTH_SEED = 10**6


class FullyObserved:
    action_size = 1

    def observe(self, state):
        return state


@dataclass(frozen=True)
class BonusPendulum(FullyObserved):
    """A hanging pendulum that earns `jump` at each step within 0.5 of the bottom."""

    jump: float = 10.0

    def init(self, n, generator):
        return uniform(n, 2, generator) * torch.tensor([1.5, 1.0])

    def transition(self, state, action):
        angle, spin = state.unbind(-1)
        spin = spin + 0.1 * (2 * action[:, 0] - 4 * angle.sin())
        angle = angle + 0.1 * spin
        bonus = self.jump * (angle.abs() < 0.5).to(angle.dtype)
        return endless(torch.stack([angle, spin], -1), angle**2 + 0.1 * spin**2 - bonus)


@dataclass(frozen=True)
class FrictionBlock(FullyObserved):
    """Push a block to 0.5 against Coulomb friction of strength `jump`."""

    jump: float = 0.3

    def init(self, n, generator):
        return 0.5 * uniform(n, 2, generator)

    def transition(self, state, action):
        position, velocity = state.unbind(-1)
        velocity = velocity + 0.1 * (2 * action[:, 0] - self.jump * velocity.sign())
        position = position + 0.1 * velocity
        return endless(torch.stack([position, velocity], -1), (position - 0.5) ** 2)


@dataclass(frozen=True)
class Problem:
    env: object
    horizon: int
    sigma: float = 0.3
    width: int = 8
    depth: int = 1

    @property
    def has_jump(self):
        return hasattr(self.env, "jump")

    def with_jump(self, size):
        return replace(self, env=replace(self.env, jump=size))

    @torch.no_grad()
    def with_falls(self, share):
        """With the `limit` on the simulator's `lean` that this share of the trajectories passes."""
        env, policy, generator = self.env, self.policy(), torch.Generator().manual_seed(0)
        state, leans = env.init(8192, generator).double(), []
        for _ in range(self.horizon):
            mean = policy(env.observe(state))
            noise = self.sigma * torch.randn(mean.shape, generator=generator)
            state = env.transition(state, mean + noise)[0]
            leans.append(env.lean(state))
        limit = torch.stack(leans).amax(0).quantile(1 - share).item()
        return replace(self, env=replace(env, limit=limit))

    def policy(self, seed=0):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            sizes = observation_size(self.env), self.env.action_size
            return gradsweep.policies.MLP(*sizes, [self.width] * self.depth).double()

    def prepare(self, policy=None, **settings):
        own = {"horizon": self.horizon, "sigma": self.sigma, "check": False}
        own["backend"] = "native"  # A study repeats its batch, so even a small one repays it.
        return gradsweep.prepare(self.env, policy or self.policy(), **own | settings)

    def analyze(self, policy=None, **settings):
        return self.prepare(policy, **settings)()

    def truth(self, policy=None, trajectories=2**16):
        """The gradient from a large independent batch, and the squared error that it still has."""
        settings = {"block": 4096, "seed": TRUTH_SEED, "curvature": []}
        result = self.analyze(policy, trajectories=trajectories, estimators="score_cv", **settings)
        return np.asarray(result.gradient[0]), result.variance.item() / trajectories


# The methods were developed on these.
PROBLEMS = {
    "smooth pendulum": Problem(envs.Pendulum(), 16),
    "friction block": Problem(FrictionBlock(), 16),
    "bonus pendulum": Problem(BonusPendulum(), 16),
    "stiff hopper": Problem(envs.Hopper(3e4), 48, width=16),
}

# These only test them.
HELD_OUT = {
    "smooth drone": Problem(Drone(), 24),
    "bonus parking": Problem(Parking(), 20),
    "stiff rattle": Problem(Rattle(), 48),
    "chaotic Lorenz": Problem(Lorenz(), 64),
}
