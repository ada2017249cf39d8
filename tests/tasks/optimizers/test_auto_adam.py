import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import gradsweep
from gradsweep import AutoAdam
from gradsweep.envs import LQR

SMALL = {"horizon": 8, "trajectories": 32, "estimators": "pathwise", "check": False}
SMALL |= {"curvature": [], "step_search": False}


class ScaledGains(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale
        self.gains = nn.Parameter(scale * torch.linspace(-0.2, 0.2, 8).double().view(4, 2))

    def forward(self, observation):
        return observation @ self.gains / self.scale


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_scale_of_parameters_or_rewards_changes_nothing(factor):
    def losses(scale=1.0, reward_scale=1.0):
        settings = SMALL | {"iterations": 12, "reward_scale": reward_scale}
        return gradsweep.train(LQR(), ScaledGains(scale), **settings).loss.values / reward_scale

    plain = losses()
    assert plain[-1] < 0.9 * plain[0]
    np.testing.assert_allclose(losses(scale=factor), plain, rtol=1e-6)
    np.testing.assert_allclose(losses(reward_scale=factor), plain, rtol=1e-6)


def test_only_the_first_iteration_simulates_more_and_its_steps_are_counted():
    steps = gradsweep.train(LQR(), ScaledGains(), iterations=3, **SMALL).simulator_steps.values
    assert steps.tolist() == [2 * 8 * 32, 8 * 32, 8 * 32]


def test_without_a_landscape_it_finds_a_far_minimum_of_a_steep_loss():
    x = torch.ones(3, requires_grad=True)
    optimizer = AutoAdam([x])

    def closure():
        optimizer.zero_grad()
        (1e25 * (x - 30).square().sum()).backward()

    for _ in range(150):
        optimizer.step(closure)
    np.testing.assert_allclose(x.detach(), 30, atol=1e-2)


def test_a_step_that_clearly_raised_the_loss_is_taken_back():
    x = torch.ones(2, requires_grad=True)
    x.grad, optimizer = torch.ones(2), AutoAdam([x])
    optimizer.step(loss=1.0, loss_se=0.1)
    rate = optimizer.rate
    optimizer.step(loss=math.nan)
    assert x.tolist() == pytest.approx([1, 1])
    assert optimizer.rate == rate / 2


def test_a_gradient_that_is_zero_or_not_finite_changes_nothing():
    x = torch.ones(2, requires_grad=True)
    x.grad, optimizer = torch.zeros(2), AutoAdam([x])
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    x.grad = torch.tensor([1, math.inf])
    with pytest.raises(FloatingPointError, match="no step was taken"):
        optimizer.step()
    assert (x.tolist(), optimizer.rate, optimizer.state_dict()) == ([1, 1], None, before)


def test_a_window_sets_the_rate_in_the_users_loop_at_any_scale():
    def trained(scale):
        torch.manual_seed(0)
        env, policy = LQR(), ScaledGains(scale)
        window = gradsweep.Window(policy, curvature=[])
        optimizer = AutoAdam(policy.parameters())
        for _ in range(8):
            state = env.init(32, torch.default_generator).double()
            for _ in range(24):
                state, reward, _ = env.transition(state, window.sample(state))
                window.record(reward)
            optimizer.zero_grad()
            window.backward("pathwise")
            optimizer.step(landscape=window.landscape)
        return env.exact_loss(nn_linear(policy), horizon=24, sigma=0.3)

    def nn_linear(policy):
        linear = gradsweep.policies.Linear(4, 2).double()
        linear.weight.data, linear.bias.data = policy.gains.data.T / policy.scale, 0 * linear.bias
        return linear

    start = LQR().exact_loss(nn_linear(ScaledGains()), horizon=24, sigma=0.3)
    assert (end := trained(1.0)) < 0.9 * start
    assert trained(1e-3) == pytest.approx(end, rel=1e-6)
