"""The measured step, against losses whose means are known."""

import numpy as np
import pytest
import torch
from numerics import Bandit, Constant, analyze, bandit
from scipy.stats import norm
from torch import nn

import gradsweep
from gradsweep.tasks.environments import CartPole, Pendulum
from gradsweep.tasks.policies import MLP


class Hidden:
    """A pure environment behind `reset` and `step`, which counts its steps."""

    def __init__(self, env, num_envs, after=lambda x: x):
        self.env, self.num_envs, self.num_actions = env, num_envs, env.action_size
        self.after, self.steps = after, 0

    def reset(self):
        self.state = self.env.init(self.num_envs, torch.default_generator).double()
        return self.env.observe(self.state)

    def step(self, action):
        self.steps += 1
        self.state, reward, done = self.env.transition(self.state, self.after(action))
        return self.env.observe(self.state), reward, done, {}


class Taped(torch.autograd.Function):
    """sin, with a backward pass whose own derivative is wrong."""

    graphs = 0

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        Taped.graphs += torch.is_grad_enabled()
        return ctx.slope * gradient


def one_step(env, policy, **settings):
    return analyze(env, policy, **{"horizon": 1, "trajectories": 256, "direction": [1]} | settings)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("sigma", [1e-3, 0.3, 3.0])
def test_it_finds_the_minimum_of_a_quadratic_at_any_number_of_natural_steps(sigma, stateful):
    env = Bandit(lambda a: 2 * (a - 1) ** 2)
    result = one_step(Hidden(env, 256) if stateful else env, Constant(3.0), sigma=sigma)
    real = 8 - 2 * (2 - result.best_step) ** 2
    assert real > 0.9 * 8
    assert abs(result.best_gain - real) < 3 * result.best_gain_se
    assert result.secant_curvature == pytest.approx(4)


@pytest.mark.parametrize("reward_scale", [1e-12, 1e12])
@pytest.mark.parametrize(("unit", "start"), [(1e-6, 0.0), (1e6, 0.0), (1e-6, 1.0), (1e6, 1.0)])
def test_the_scales_of_parameters_and_rewards_change_only_the_units(unit, start, reward_scale):
    class Scaled(Constant):
        def forward(self, observation):
            return (super().forward(observation) / unit).tanh()

    env = Bandit(lambda a: (a + 0.5) ** 2)
    result = one_step(env, Scaled(start * unit), reward_scale=reward_scale)
    before, after = ((np.tanh(start - x) + 0.5) ** 2 for x in (0, result.best_step.item() / unit))
    assert before - after > 0.9 * before
    assert abs(result.best_gain - reward_scale * (before - after)) < 3 * result.best_gain_se


def test_a_loss_that_only_jumps_has_a_step():
    result = one_step(Bandit(lambda a: 1.0 * (a.abs() > 0.5) + 0 * a), Constant(1.0))
    before, after = (
        norm.cdf(0.5, mean, 0.3) - norm.cdf(-0.5, mean, 0.3) for mean in (1, 1 - result.best_step)
    )
    assert after - before > 0.8 * (0.904 - before)
    assert abs(result.best_gain - (after - before)) < 3 * result.best_gain_se


def test_a_discrete_policy_has_a_step():
    class Coin(Constant):
        def forward(self, observation):
            logit = super().forward(observation)
            return torch.distributions.Categorical(logits=torch.cat([0 * logit, logit], 1))

    class Toll(Bandit):
        def transition(self, state, action):
            return state, -action.reshape(-1).to(state), torch.zeros(len(state), dtype=torch.bool)

    result = one_step(Toll(None), Coin(0.0))
    real = 0.5 - torch.tensor(-result.best_step.item()).sigmoid().item()
    assert real > 0.45
    assert result.best_step < 200  # The loss is level long before that.
    assert abs(result.best_gain - real) < 3 * result.best_gain_se


def test_no_step_is_taken_uphill():
    result = one_step(Bandit(torch.square), Constant(-1.0))
    assert (result.best_step, result.best_gain) == (0, 0)
    assert "no step" in result.step_note.item()
    assert result.secant_curvature == pytest.approx(2)
    assert (result.search_gain.dropna("search_point") < 0).all()


def cliff_of_nan(action):
    return action + 0 * (action + 4).sqrt()


def cliff_of_errors(action):
    if action.min() < -4:
        raise FloatingPointError("the solver diverged")
    return action


@pytest.mark.parametrize("cost", [cliff_of_nan, cliff_of_errors])
def test_a_step_that_breaks_the_simulator_is_never_the_best(cost):
    result = one_step(Bandit(cost), Constant(0.0), backend="eager")
    assert 1 < result.best_step < 4
    assert result.best_gain == pytest.approx(result.best_step.item())
    assert ("the solver diverged" in result.step_note.item()) == (cost is cliff_of_errors)


def test_a_step_does_not_make_a_std_negative():
    class Spread(Constant):
        def forward(self, observation):
            std = super().forward(observation)
            return 0 * std, std

    result = one_step(Bandit(lambda a: (a.abs() - 0.1) ** 2), Spread(1.0))
    assert 0.5 < result.best_step < 1


@pytest.mark.parametrize(
    ("settings", "rollouts"),
    [({"curvature": []}, 1), ({"curvature": ["pathwise"]}, 2), ({"step_search": False}, 4)],
)
def test_no_search_runs_unless_it_is_wanted(settings, rollouts):
    env = Hidden(Pendulum(), 8)
    result = analyze(env, MLP(3, 1, [4]), horizon=4, trajectories=16, **settings)
    assert env.steps == 2 * 4 * rollouts
    assert np.isnan(result.best_step)
    assert "step_search" in result.step_note.item()


def test_the_search_runs_without_curvature_if_asked():
    result = bandit(torch.square, 1.0, curvature=[], step_search=True)
    assert result.best_step == pytest.approx(1, rel=0.1)
    assert np.isnan(result.curvature)


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize("blocks", [1, 2, 7])
def test_a_stateful_simulator_takes_seven_rollouts_a_block_with_the_checks(blocks):
    torch.manual_seed(0)
    env = Hidden(Pendulum(), 32, Taped.apply)
    result = gradsweep.analyze(env, MLP(3, 1, [4]).double(), horizon=16, trajectories=32 * blocks)
    assert env.steps <= max(7 * 16 * blocks, 6 * 16 + 6 * 3)  # The checks roll out 3 steps 6 times.
    assert result.best_gain > 3 * result.best_gain_se
    assert result.curvature_method != "pathwise"


def test_a_wrong_double_backward_is_not_taken_in_further_blocks():
    env, Taped.graphs = Hidden(Bandit(lambda a: a), 16, Taped.apply), 0
    result = one_step(env, Constant(1.0), trajectories=64)
    assert Taped.graphs == 1
    assert "wrong second derivative" in result.curvature_note.item()
    assert abs(result.curvature + np.sin(1) * np.exp(-0.045)) < 3 * result.curvature_se


def test_the_parabola_is_withdrawn_where_the_measured_loss_leaves_it():
    result = one_step(Bandit(lambda a: (1 + a * a).sqrt()), Constant(4.0))
    assert result.slope**2 / result.curvature / 2 > 5 * result.loss
    assert np.isnan([result.step_size, result.step_gain]).all()
    assert "leaves its parabola" in result.curvature_note.item()


@pytest.mark.parametrize("seed", range(5))
def test_cartpole_is_never_promised_more_than_it_gains(seed):
    torch.manual_seed(seed)
    policy = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
    result = analyze(CartPole(), policy, seed=seed, trajectories=128, estimators=["hybrid"])
    assert not result.step_gain > 1.5 * (result.best_gain + 3 * result.best_gain_se)
    assert result.best_gain < result.loss


@pytest.mark.parametrize("seed", range(6))
def test_backends_agree_on_the_step_to_rounding(seed):
    torch.manual_seed(seed)
    env, policy = gradsweep.envs.Pendulum(), gradsweep.policies.Linear(3, 1)
    native, eager = (
        analyze(env, policy, horizon=8, trajectories=64, seed=seed, backend=backend)
        for backend in ("native", "eager")
    )
    for name in ("best_step", "search_step", "secant_curvature"):
        np.testing.assert_allclose(native[name], eager[name], rtol=1e-7)
