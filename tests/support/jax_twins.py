"""One physics written twice, in torch and in JAX, and one network written twice.

Two coupled pendulums with a soft wall. An episode ends when the first swings too far, and the
state is NaN from the step after. It times out after `limit` steps.
"""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import gradsweep

# These tests spend their time compiling, and workers inherit this.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

FIRST = [0.3, -0.2, 0.5, 0.1]
TRACES = []


def dynamics(xp, x, action, stiffness, ended):
    q, v = x[..., :2], x[..., 2:]
    pull = stiffness * (q.sum(-1)[..., None] - 2 * q)
    v = v + 0.1 * (3 * action - 4 * xp.sin(q) + pull - xp.log1p(xp.exp(5 * q - 3)))
    x = xp.concatenate([q + 0.1 * v, v], -1) * xp.sqrt(1.0 - 2.0 * ended)[..., None]
    return x, xp.cos(x[..., :2]).sum(-1) - 0.1 * (action**2).sum(-1) - 0.05 * (v**2).sum(-1)


def observe(xp, x):
    return {"angles": xp.sin(x[..., :2]), "speeds": x[..., 2:]}


class TorchTwin:
    action_size = 2

    def __init__(self, stiffness=1.0, bound=0.39, limit=100):
        self.stiffness, self.bound, self.limit = stiffness, bound, limit

    def init(self, n, generator):
        x = torch.tensor(FIRST, dtype=torch.float64).expand(n, 4)
        return {"x": x, "steps": torch.zeros(n, dtype=torch.int64)}

    def observe(self, state):
        return observe(torch, state["x"])

    def transition(self, state, action):
        ended = (state["x"][:, 0] > self.bound).to(action)
        x, reward = dynamics(torch, state["x"], action, self.stiffness, ended)
        steps = state["steps"] + 1
        return {"x": x, "steps": steps}, reward, x[:, 0] > self.bound, steps >= self.limit


class State(NamedTuple):
    x: Any
    obs: Any
    reward: Any
    done: Any
    metrics: Any
    info: Any


class JaxTwin:
    action_size = 2

    def __init__(self, stiffness=1.0, bound=0.39, limit=100, spread=0.0):
        self.stiffness, self.bound, self.limit, self.spread = stiffness, bound, limit, spread

    def reset(self, key):
        x = jnp.array(FIRST) + self.spread * jax.random.normal(key, (4,))
        info = {"steps": 0, "truncation": 0, "key": jax.random.wrap_key_data(key), "raw": key}
        return State(x, observe(jnp, x), 0, 0, {"kink": 0.0}, info)

    def step(self, state, action):
        TRACES.append(action.dtype)
        ended = (state.x[0] > self.bound).astype(action.dtype)
        x, reward = dynamics(jnp, state.x, action, self.stiffness, ended)
        key, draw = jax.random.split(state.info["key"])
        raw, other = jax.random.split(state.info["raw"])
        reward += self.spread * (jax.random.normal(draw) + jax.random.normal(other))
        steps, fell = state.info["steps"] + 1, x[0] > self.bound
        info = {"steps": steps, "truncation": (steps >= self.limit) & ~fell, "key": key, "raw": raw}
        metrics = {"kink": jnp.linalg.norm(0 * x)}  # Its derivative is NaN.
        return State(x, observe(jnp, x), reward, fell | (steps >= self.limit), metrics, info)


def weights(seed=0):
    generator = np.random.default_rng(seed)
    shapes = {"a": (4, 5), "b": (5,), "c": (5, 2), "d": (2,)}
    return {name: 0.3 * generator.standard_normal(shape) for name, shape in shapes.items()}


def network(xp, params, obs):
    hidden = xp.tanh(xp.concatenate([obs["angles"], obs["speeds"]], -1) @ params["a"] + params["b"])
    return hidden @ params["c"], 0.5 * xp.exp(params["d"])


def apply(params, obs):
    return network(jnp, params, obs)


class TorchPolicy(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        for name, x in weights(seed).items():
            self.register_parameter(name, nn.Parameter(torch.tensor(x)))

    def forward(self, obs):
        return network(torch, dict(self.named_parameters()), obs)


def jax_policy(seed=0):
    return gradsweep.JaxPolicy(apply, weights(seed))


def critic(observation):
    return observation["speeds"].square().sum(1).sin() + observation["angles"].prod(1)


def assert_same(found, expected):
    for name, variable in expected.data_vars.items():
        if variable.dtype.kind == "f":
            np.testing.assert_allclose(found[name], variable, 1e-8, 1e-10, err_msg=name)


class Point:
    """A point on a line, with the state `x`. `rule(x, action)` gives the next x and the reward."""

    action_size = 1

    def __init__(self, rule):
        self.rule = rule

    def reset(self, key):
        return State(jnp.ones(1), jnp.ones(1), 0.0, False, {}, {})

    def step(self, state, action):
        x, reward = self.rule(state.x, action)
        return state._replace(x=x, obs=x, reward=reward.sum())
