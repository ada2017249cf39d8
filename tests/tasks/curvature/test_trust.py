import itertools
import math

import numpy as np
import pytest
import torch
from numerics import Bandit, Constant, Springs, analyze, bandit, by_method, perceptron
from scipy.stats import norm
from torch import nn
from torch.autograd.function import once_differentiable

from gradsweep.tasks.environments import LQR
from gradsweep.tasks.policies import Linear, OpenLoop
from gradsweep.tasks.spec.settings import METHODS


def first_order_cube(wrap):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.tape = [x.detach()]
            return x**3

        @staticmethod
        @wrap
        def backward(ctx, gradient):
            return 3 * ctx.tape[0] ** 2 * gradient

    return Cube.apply


def freeing_its_tape(backward):
    def once(ctx, gradient):
        result = backward(ctx, gradient)
        del ctx.tape
        return result

    return once


def assert_near(result, exact, errors=4):
    assert abs(result.curvature - exact) <= errors * result.curvature_se + 1e-9


@pytest.mark.parametrize("wrap", [lambda f: f, once_differentiable, freeing_its_tape])
def test_a_first_order_simulator_gives_the_right_curvature_or_none(wrap):
    result = bandit(first_order_cube(wrap), 2.0)
    assert result.curvature_method == "finite_difference"
    assert_near(result, 12)
    assert result.gradient.sel(estimator="total_propagation") == pytest.approx(12.27, rel=0.05)
    alone = bandit(first_order_cube(wrap), 2.0, curvature=["pathwise"], action_hessian=True)
    assert np.isnan([alone.curvature, by_method(alone, "pathwise")[0]]).all()
    assert np.isnan(alone.action_hessian).all()
    assert "second derivative" in alone.curvature_note.item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_linear_loss_has_curvature_zero(dtype):
    result = bandit(lambda a: 3 * a, 1.0, dtype=dtype)
    assert (result.curvature, result.curvature_method) == (0, "pathwise")
    assert np.isnan(result.step_size)


def test_a_zero_gradient_has_no_direction():
    result = bandit(lambda a: 0 * a, 1.0, direction="hybrid")
    assert np.isnan([result.curvature, result.direction.item()]).all()
    assert "no direction" in result.curvature_note.item()


def test_a_kink_is_not_left_to_pathwise():
    result = bandit(torch.abs, 0.1, trajectories=4096)
    assert by_method(result, "pathwise") == (0, 0)
    assert result.curvature_method == "finite_difference"
    assert_near(result, 2 * norm.pdf(0.1, scale=0.3))


@pytest.mark.parametrize("mean", [0.0, 0.03, 0.3])
def test_a_jump_gives_the_right_curvature_or_none(mean):
    for seed in range(5):
        result = bandit(lambda a: (a > 0) + 0 * a, mean, seed=seed)
        assert result.curvature_method != "pathwise"
        if mean == 0.3 or result.curvature_method != "unresolved":
            assert_near(result, -mean / 0.09 * norm.pdf(mean, scale=0.3))


def test_score_sees_a_kink_in_the_policy():
    class Hinge(Constant):
        def forward(self, observation):
            return (self.mean + observation).relu()

    class RunningCovariance(Bandit):
        def init(self, n, generator):
            return -torch.rand(n, 1, generator=generator)

    settings = {"horizon": 1, "trajectories": 2**16, "block": 2**16, "direction": [1]}
    result = analyze(RunningCovariance(lambda a: a), Hinge(0.5), **settings)
    value, error = by_method(result, "score")
    assert abs(value - 1) < 4 * error < 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("make", [lambda: Linear(4, 2), lambda: OpenLoop(2, 6)])
def test_every_method_matches_lqr(make, dtype):
    torch.manual_seed(0)
    env, policy, settings = LQR(), make(), {"horizon": 6, "sigma": 0.5}
    result = analyze(env, policy, dtype, trajectories=4096, block=2048, **settings)
    exact = env.exact_curvature(policy, result.direction.values, **settings)
    assert result.curvature_method == "pathwise"
    for method in METHODS:
        value, error = by_method(result, method)
        assert abs(value - exact) <= 4 * error + 1e-5 * abs(exact)


def test_score_curvature_is_right_for_a_learned_std():
    class Widening(Constant):
        def forward(self, observation):
            std = super().forward(observation).exp()
            return 0 * std, std

    settings = {"horizon": 1, "trajectories": 2**17, "block": 2**17, "direction": [1]}
    result = analyze(Bandit(torch.square), Widening(0.0), curvature=["score"], **settings)
    assert_near(result, 4)
    assert result.curvature_se < 0.5


def test_each_value_is_the_same_alone_or_with_others():
    def run(**settings):
        return analyze(Springs(limit=1.5), perceptron(), horizon=4, trajectories=24, **settings)

    whole = run()
    for methods in [*itertools.permutations(METHODS, 1), METHODS[::-1]]:
        part = run(curvature=methods, estimators=["score"])
        for method in methods:
            assert by_method(part, method) == pytest.approx(by_method(whole, method), rel=1e-7)
    for name in whole.estimator.values:
        part = run(estimators=[name], curvature=[])
        for variable in ("gradient", "variance", "alpha"):
            np.testing.assert_allclose(part[variable][0], whole[variable].sel(estimator=name))


def test_an_idle_square_root_at_zero_does_no_harm():
    result = bandit(lambda a: a.relu().sqrt() + a * a, -3.0, curvature=["pathwise"], horizon=4)
    assert result.curvature == pytest.approx(8)
    assert "left out" not in result.curvature_note.item()


def test_the_step_lands_on_the_minimum_of_a_quadratic():
    result = bandit(lambda a: 2 * (a - 1) ** 2, 3.0, sigma=0.01, profile=7)
    assert result.step_size == pytest.approx(2, rel=1e-3)
    assert result.step_gain == pytest.approx(8, rel=1e-3)
    expected = 2 * (2 + result.profile_offset) ** 2
    np.testing.assert_allclose(result.profile_loss, expected, atol=0.01)
    assert result.profile_offset.min() < -2 < 0 < result.profile_offset.max()


def test_a_slope_within_its_noise_allows_no_step():
    steps = [bandit(torch.square, 0.0, trajectories=64, seed=k).step_size for k in range(9)]
    assert np.median(np.abs(steps)) == 0


@pytest.mark.parametrize("horizon", [3, 12])
def test_eigenvalues_and_trace_match_the_dense_hessian(horizon):
    env, policy, size = LQR(), OpenLoop(2, horizon), 2 * horizon
    settings = {"eigenvalues": 2, "trace_probes": 16, "action_hessian": True, "block": 3}
    result = analyze(env, policy, horizon=horizon, trajectories=4, **settings)

    def loss(actions):
        state, total = torch.zeros(1, 4).double(), 0
        for action in actions.view(horizon, 1, 2):
            state, reward, _ = env.transition(state, action)
            total = total - reward.sum()
        return total

    hessian = torch.autograd.functional.hessian(loss, torch.zeros(size).double()).numpy()
    top = np.linalg.eigvalsh(hessian)[::-1][:2]
    np.testing.assert_allclose(result.hessian_eigenvalues, top, rtol=1e-3)
    assert abs(result.hessian_trace - hessian.trace()) <= 4 * result.hessian_trace_se + 1e-9
    np.testing.assert_allclose(result.action_hessian, hessian[:2, :2])


def test_the_hessian_is_unresolved_where_pathwise_is_wrong():
    result = bandit(torch.abs, 0.0, eigenvalues=1)
    assert math.isnan(result.hessian_eigenvalues.item())
    assert "the Hessian is unresolved" in result.warnings.item()


def test_a_smooth_float32_problem_is_trusted_at_small_noise():
    policy = perceptron(nn.Tanh, width=32)
    settings = {"horizon": 16, "trajectories": 128, "sigma": 0.003, "direction": "pathwise"}
    single = analyze(Springs(rate=0.05), policy, torch.float32, **settings)
    double = analyze(Springs(rate=0.05), policy, torch.float64, **settings)
    assert single.curvature == pytest.approx(double.curvature.item(), rel=1e-3)


def test_episode_ends_are_jumps_even_if_no_difference_straddles_one():
    class Ledge(Bandit):
        """Each step costs 1 + a², and an action above 0 ends the episode."""

        def transition(self, state, action):
            return state, -1 - action[:, 0] ** 2, action[:, 0] > 0

    for seed in range(20):
        settings = {"horizon": 2, "trajectories": 16, "seed": seed, "direction": [1]}
        assert analyze(Ledge(None), Constant(0.1), **settings).curvature_method != "pathwise"
