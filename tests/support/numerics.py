"""Small problems, and the slow reference that the numerics are tested against.

`GRADSWEEP_TEST_DEVICE=cuda pytest tests/tasks` runs every `analyze` below on that device.
"""

import os
import warnings

import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution

import gradsweep
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream
from gradsweep.tasks.spec.errors import GradsweepWarning

DEVICE = os.environ.get("GRADSWEEP_TEST_DEVICE", "cpu")


def analyze(env, policy, dtype=torch.float64, **settings):
    """Warnings are left to the `warnings` variable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GradsweepWarning)
        return gradsweep.analyze(env, policy.to(DEVICE, dtype), **{"check": False} | settings)


def of(result, name, estimator):
    return result[name].sel(estimator=estimator).values


def by_method(result, method):
    """The curvature and its standard error."""
    names = ("curvature_by_method", "curvature_se_by_method")
    return tuple(result[name].sel({"method": method}).item() for name in names)


class Springs:
    """Three observations and two actions, smooth and nonlinear. Episodes end past `limit`."""

    action_size = 2

    def __init__(self, limit=float("inf"), rate=0.3):
        self.limit, self.rate = limit, rate

    def init(self, n, generator):
        return torch.randn(n, 3, generator=generator, dtype=torch.float64)

    def observe(self, state):
        return state

    def transition(self, state, action):
        force = torch.cat([action, action[:, :1] * action[:, 1:]], 1)
        state = state + self.rate * (force - state.roll(1, 1).sin())
        return state, -state.square().sum(1) - action[:, 0].cos(), state[:, 0] > self.limit


class Bandit:
    """The same loss of a single action at every step."""

    action_size = 1

    def __init__(self, loss):
        self.loss = loss

    def init(self, n, generator):
        return torch.zeros(n, 1)

    def observe(self, state):
        return state

    def transition(self, state, action):
        return state, -self.loss(action.reshape(-1)), state[:, 0] > 0


class Constant(nn.Module):
    def __init__(self, *mean):
        super().__init__()
        self.mean = nn.Parameter(torch.tensor(mean, dtype=torch.float64))

    def forward(self, observation):
        return self.mean.expand(len(observation), -1)


def bandit(loss, mean, **settings):
    return analyze(Bandit(loss), Constant(mean), **{"horizon": 1, "direction": [1.0]} | settings)


def perceptron(activation=nn.Tanh, width=5):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, width), activation(), nn.Linear(width, 2))


def trajectories(env, policy, *, horizon, trajectories, purpose, sigma=0.3, discount=1.0, seed=0):
    """One at a time, on gradsweep's noise: (costs, log-probabilities of the fixed actions)."""
    draw = BatchKey(seed, 0, purpose, trajectories)
    starts = env.init(trajectories, torch.Generator().manual_seed(draw.integer(Stream.START)))
    noise = draw.normal(Stream.ACTIONS, horizon, env.action_size).to(DEVICE)
    for row in range(trajectories):
        state, costs, log_probs = starts[row : row + 1].to(DEVICE, torch.float64), [], []
        memory = fixed_memory = (
            policy.initial_state(1) if hasattr(policy, "initial_state") else None
        )
        for t in range(horizon):
            observation = env.observe(state)
            mean, std, memory = _call(policy, observation, memory, sigma)
            action = mean + std * noise[t, row]
            mean, std, fixed_memory = _call(policy, observation.detach(), fixed_memory, sigma)
            log_probs.append(torch.distributions.Normal(mean, std).log_prob(action.detach()).sum())
            state, reward, done = env.transition(state, action)
            costs.append(-(discount**t) * reward[0])
            if done[0]:
                break
        yield torch.stack(costs), torch.stack(log_probs)


def _call(policy, observation, memory, sigma):
    output, memory = (policy(observation), None) if memory is None else policy(observation, memory)
    parts = output if isinstance(output, tuple) else (output, sigma)
    for part in parts:
        if isinstance(part, Distribution):
            return part.mean, part.stddev, memory
    return *parts, memory


def flat_gradient(output, policy, create_graph=False):
    weights = [p for p in policy.parameters() if p.requires_grad]
    found = torch.autograd.grad(output, weights, None, True, create_graph, materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


def loop(env, policy, baseline="leave_one_out", reward_to_go=True, **settings):
    """Losses, score gradients and pathwise gradients by plain autograd."""
    rollouts = list(trajectories(env, policy, purpose=Purpose.GRADIENT, **settings))
    returns = np.zeros((len(rollouts), settings["horizon"]))
    for row, (costs, _) in zip(returns, rollouts, strict=True):
        for t in range(len(row)):
            row[t] = costs[t if reward_to_go else 0 :].sum().item()
    score, pathwise = [], []
    for k, (costs, log_probs) in enumerate(rollouts):
        others = np.delete(returns, k, 0).mean(0) if baseline == "leave_one_out" else 0
        advantage = torch.tensor(returns[k] - others, device=DEVICE)[: len(costs)]
        score.append(flat_gradient(advantage @ log_probs, policy).cpu().numpy())
        pathwise.append(flat_gradient(costs.sum(), policy).cpu().numpy())
    return returns[:, 0], np.array(score), np.array(pathwise)


def loop_curvature(env, policy, direction, **settings):
    """The mean pathwise slope and curvature on the curvature stage's noise."""
    rollouts = trajectories(env, policy, purpose=Purpose.CURVATURE, **settings)
    loss = torch.stack([costs.sum() for costs, _ in rollouts]).mean()
    vector = torch.tensor(np.array(direction), device=DEVICE)
    slope = flat_gradient(loss, policy, create_graph=True) @ vector
    return slope.item(), (flat_gradient(slope, policy) @ vector).item()


def assert_equals_loop(env, policy, compile=False, backend="auto", **settings):
    settings = {"horizon": 5, "trajectories": 10} | settings
    result = analyze(
        env,
        policy,
        keep_gradients=True,
        curvature=["pathwise"],
        compile=compile,
        backend=backend,
        **settings,
    )
    expected = loop(env, policy, **settings)
    names = ("trajectory_loss", "score_gradients", "pathwise_gradients")
    for name, values in zip(names, expected, strict=True):
        np.testing.assert_allclose(result[name], values, rtol=1e-9, atol=1e-9, err_msg=name)
    shape = {k: x for k, x in settings.items() if k not in ("baseline", "reward_to_go")}
    # cuDNN's recurrent layers have no second derivative.
    with torch.backends.cudnn.flags(enabled=False):
        expected = loop_curvature(env, policy, result.direction, **shape)
    np.testing.assert_allclose(by_method(result, "pathwise")[0], expected[1], 1e-8, 1e-9)
    if result.jump == "":  # At a jump in so few trajectories, no slope or curvature is trusted.
        np.testing.assert_allclose([result.slope, result.curvature], expected, 1e-8, 1e-9)
    return result
