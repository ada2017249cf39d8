"""The diagnosis's measurements against published values and closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats

import gradsweep
from benchmarks.problems import planted
from gradsweep.policies import OpenLoop
from gradsweep.tasks.stats.pareto import pareto_k


class Lorenz:
    """By the midpoint rule. The action barely pushes it."""

    action_size, dt = 1, 0.02

    def init(self, n, generator):
        state = torch.randn(n, 3, generator=generator).double() + torch.tensor([1.0, 1, 20])
        for _ in range(1500):  # Until it is on the attractor.
            state = self.advance(state)
        return state

    def advance(self, state):
        def rate(state):
            x, y, z = state.unbind(1)
            return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

        return state + self.dt * rate(state + self.dt / 2 * rate(state))

    def observe(self, state):
        return state

    def transition(self, state, action):
        state = self.advance(state + 1e-3 * action)
        return state, -state[:, 2], torch.zeros(len(state), dtype=torch.bool)


class Ball:
    """The bounce of Zhong et al. (arXiv:2207.05060), in fewer steps. The reward is the last height.

    The one action shifts the first height. Only the vertical motion matters, so only it is here.
    """

    action_size, steps, radius = 1, 120, 0.1

    def __init__(self, time_of_impact):
        self.time_of_impact = time_of_impact

    def init(self, n, generator):
        return torch.tensor([1.0, -2.0, 0.0]).repeat(n, 1)

    def observe(self, state):
        return state

    def transition(self, state, action):
        height, speed, t = state.unbind(1)
        height = height + action[:, 0] * (t == 0) + speed / self.steps
        hit = (height < self.radius) & (speed < 0)  # fault
        if self.time_of_impact:
            height = torch.where(hit, 2 * self.radius - height, height)
        state = torch.stack([height, torch.where(hit, -speed, speed), t + 1], 1)
        return state, height * (t == self.steps - 1), torch.zeros_like(hit)


def test_the_exponent_of_the_lorenz_system():
    policy = OpenLoop(1, horizon=250).double()
    data = gradsweep.diagnose(Lorenz(), policy, horizon=250, trajectories=64).data
    assert data.lyapunov_exponent.item() / Lorenz.dt == pytest.approx(0.905, rel=0.1)
    assert data.root_cause == "explosion"


@pytest.mark.parametrize("k", [0.0, 0.3, 0.7, 1.2])
def test_pareto_k_of_a_known_tail(k):
    samples = stats.genpareto.rvs(k, size=(40, 20_000), random_state=0)
    assert np.mean([pareto_k(row) for row in samples]) == pytest.approx(k, abs=0.04)


@pytest.mark.parametrize(("time_of_impact", "slope"), [(True, -1), (False, 1)])
def test_an_impulse_without_its_time_of_impact_is_a_fault(time_of_impact, slope):
    env, policy = Ball(time_of_impact), OpenLoop(1, horizon=Ball.steps).double()
    settings = {"horizon": Ball.steps, "trajectories": 32, "sigma": 0.05}

    def last_height(shift):
        state = env.init(1, None).double()
        for _ in range(Ball.steps):
            state, reward, _ = env.transition(state, shift.view(1, 1))
        return reward.sum()

    # Autograd and a small finite difference agree, also on the wrong slope of +1.
    shift = torch.tensor(0.003, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(last_height(shift), shift)[0] == slope
    assert (last_height(shift + 1e-6) - last_height(shift)).item() == pytest.approx(1e-6 * slope)

    findings = gradsweep.diagnose(env, policy, **settings).findings
    expected = [] if time_of_impact else [("jump", *planted.guilty_lines(env))]
    assert [(found.cause, found.source) for found in findings] == expected
