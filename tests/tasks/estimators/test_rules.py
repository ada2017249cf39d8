import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from numerics import Bandit, Constant, Springs, analyze, bandit, loop, of, perceptron
from scipy.stats import norm, sem, skew

from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream
from gradsweep.tasks.environments import LQR, Pendulum
from gradsweep.tasks.policies import MLP, Linear, OpenLoop
from gradsweep.tasks.stats import weights

MANY = {"trajectories": 2**18, "block": 2**16, "curvature": []}
PAIR = weights.Pair(
    n=100, v0=9.0, v1=1.0, covariance=1.0, square0=16.0, square1=4.0, gap=4.0, reach=6.0,
    parameters=3, loss_variance=1.0, sigma=1.0, gamma=None,
)  # fmt: skip


def step(action):
    return (action >= 0) + 0 * action


def test_a_linear_reward():
    result = bandit(torch.neg, 0.0, sigma=1, trajectories=4096)
    assert of(result, "gradient", "score") == pytest.approx(-1, abs=0.1)
    assert (of(result, "gradient", "pathwise"), of(result, "variance", "pathwise")) == (-1, 0)
    assert result.bias_pvalue == 1


def test_variances_of_a_square_include_the_covariance():
    result = bandit(torch.square, 1.0, sigma=1, baseline="zero_noise", **MANY)
    expected = {"score": 23, "pathwise": 4, "ivw": 3588 / 729, "min_variance": 56 / 15}
    for name, variance in expected.items():
        assert of(result, "variance", name) == pytest.approx(variance, rel=0.03)
    assert result.covariance == pytest.approx(6, rel=0.03)
    assert of(result, "alpha", "ivw") == pytest.approx(23 / 27, rel=0.01)
    assert of(result, "alpha", "min_variance") == pytest.approx(17 / 15, rel=0.02)
    # A chi-squared variance has the standard error variance * sqrt(2 / n).
    assert of(result, "variance_scatter", "pathwise") == pytest.approx(2**-8.5, rel=0.03)
    # The manual's formula adds an allowance for the tail.
    reach = 1.1 * 2**-8.5 + 5 * of(result, "tail_index", "pathwise") ** 2 * 2**-9
    own, low, high = (of(result, f"variance{x}", "pathwise") for x in ("", "_low", "_high"))
    ends = np.log([own / low, high / own]) / 1.96
    assert ends == pytest.approx([1.3 * 2**-8.5, reach], rel=0.03)
    assert of(result, "variance_se", "pathwise") == pytest.approx((own - low) / 1.96)
    assert of(result, "noise_scale", "score") == pytest.approx(23 / 4, rel=0.03)
    assert of(result, "snr", "score") == pytest.approx(2**18 * 4 / 23, rel=0.03)


@pytest.mark.parametrize("make", [lambda: Linear(4, 2), lambda: OpenLoop(2, 6)])
def test_every_estimator_matches_lqr(make):
    torch.manual_seed(0)
    env, policy, settings = LQR(), make(), {"horizon": 6, "sigma": 0.5, "discount": 0.9}
    result = analyze(env, policy, trajectories=2048, curvature=[], **settings)
    assert ("ddcg" in result.estimator) == isinstance(policy, OpenLoop)
    errors = np.square(result.gradient - env.exact_gradient(policy, **settings).numpy())
    assert (errors.sum("parameter") < 6 * result.variance / 2048).all()
    assert abs(result.loss - env.exact_loss(policy, **settings)) < 4 * result.loss_se


def test_aobg_follows_its_formula():
    log = math.log(4 / 0.05)
    radius = math.sqrt(2 * 9 * log / 100) + 2 * 6 * log / 300
    assert weights.aobg(replace(PAIR, gamma=radius / 2)) == 0
    assert weights.aobg(replace(PAIR, gamma=radius + 1)) == pytest.approx(0.5)
    assert weights.aobg(PAIR) == 0.9


def test_ddcg_follows_its_formula():
    edge = (1 + 2 * 4) / (2 * 0.7)
    assert weights.ddcg(replace(PAIR, loss_variance=0.99 * edge)) == 0.9
    assert weights.ddcg(replace(PAIR, loss_variance=1.01 * edge)) == 0


def test_ddcg_says_where_it_does_not_apply():
    result = analyze(Springs(), perceptron(), horizon=2, estimators=["ddcg"], curvature=[])
    assert np.isnan([result.alpha.item(), result.variance.item()]).all()
    assert "open-loop" in result.estimator_note.item()


def test_hybrid_has_the_weight_of_least_error():
    pair = replace(PAIR, covariance=0.5, bias=0.03)
    alpha = np.linspace(0, 1, 1001)
    variance = (1 - alpha) ** 2 * 9 + alpha**2 + 2 * alpha * (1 - alpha) * 0.5
    best = alpha[np.argmin(variance / 100 + alpha**2 * 0.03)]
    assert weights.hybrid(pair) == pytest.approx(best, abs=1e-3)


def test_hybrid_blends_score_with_score_cv_for_the_least_variance():
    def stair(action):
        return action.sin() + 0.3 * step(action + 0.5)

    result = bandit(stair, 0.0, sigma=1, trajectories=2**13, block=32, curvature=[])
    score, cv, pathwise, hybrid = (
        of(result, "gradient", x).item() for x in ("score", "score_cv", "pathwise", "hybrid")
    )
    alpha = of(result, "alpha", "hybrid")
    assert alpha < 0.05  # The bias is plain at this size.
    assert 0.1 < ((hybrid - alpha * pathwise) / (1 - alpha) - cv) / (score - cv) < 0.9
    parts = [of(result, "variance", x) for x in ("score", "score_cv")]
    assert of(result, "variance", "hybrid") < 0.8 * min(parts)


def test_loss_se_allows_for_the_skew_of_all_blocks():
    settings = {"trajectories": 96, "block": 40, "keep_gradients": True, "curvature": []}
    result = bandit(torch.exp, 0.0, sigma=1, check=True, **settings)
    losses = result.trajectory_loss.values
    lean = 1.96 * skew(losses) / math.sqrt(96) / 2
    assert lean > 0.1
    assert result.loss_se == pytest.approx(sem(losses) * (lean + math.hypot(1, lean)))


def test_ivw_h_weighs_each_step_and_action_alone():
    policy, settings = OpenLoop(2, 3, 0.2).double(), {"horizon": 3, "trajectories": 12}
    result = analyze(Springs(), policy, **settings)
    _, score, pathwise = loop(Springs(), policy, **settings)
    weight = score.var(0) / (score.var(0) + pathwise.var(0))
    mixed = weight * pathwise + (1 - weight) * score
    np.testing.assert_allclose(of(result, "gradient", "ivw_h"), mixed.mean(0))
    assert of(result, "alpha", "ivw_h") == pytest.approx(weight.mean())


def test_total_propagation_sends_the_mix_backward():
    class Echo(Bandit):
        """The next observation is the action."""

        def transition(self, state, action):
            return action, -(action[:, 0] ** 2), state[:, 0] > math.inf

    class Doubles(Constant):
        def forward(self, observation):
            return self.mean + 2 * observation

    settings = {"horizon": 2, "trajectories": 9, "sigma": 1, "baseline": "none"}
    result = analyze(Echo(None), Doubles(0.5), **settings)
    e0, e1 = BatchKey(0, 0, Purpose.GRADIENT, 9).normal(Stream.ACTIONS, 2, 1)[..., 0].numpy()
    a0 = 0.5 + e0
    a1 = 0.5 + 2 * a0 + e1

    def mix(score, pathwise):
        return score + score.var() / (score.var() + pathwise.var()) * (pathwise - score)

    late = mix(a1**2 * e1, 2 * a1)
    early = mix((a0**2 + a1**2) * e0, 2 * a0 + 2 * late)
    assert of(result, "gradient", "total_propagation") == pytest.approx((early + late).mean())


class Learned(Constant):
    def forward(self, observation):
        return super().forward(observation).chunk(2, 1)


def test_score_cv_is_unbiased_across_a_jump_in_mean_and_std():
    """Small blocks would show any bias from a model that had seen its own trajectory."""
    mean, std, n = 0.2, 0.5, 4096
    env = Bandit(lambda a: a * a + step(a))
    settings = {"horizon": 1, "trajectories": n, "block": 16, "curvature": []}
    result = analyze(env, Learned(mean, std), estimators=["score_cv"], **settings)
    jump = norm.pdf(mean, scale=std)
    error = result.gradient[0] - [2 * mean + jump, 2 * std - mean / std * jump]
    assert np.square(error).sum() < 6 * result.variance.item() / n


def test_score_cv_is_as_quiet_as_pathwise_on_feedback_lqr():
    torch.manual_seed(0)
    result = analyze(LQR(), Linear(4, 2), horizon=8, trajectories=256, curvature=[])
    assert of(result, "variance", "score_cv") < 1.1 * of(result, "variance", "pathwise")
    assert of(result, "variance", "score") > 100 * of(result, "variance", "pathwise")


def test_score_cv_gains_from_the_zero_noise_baseline():
    torch.manual_seed(0)
    policy, settings = MLP(3, 1, [4]), {"horizon": 12, "trajectories": 256, "curvature": []}
    plain = analyze(Pendulum(), policy, **settings)
    helped = analyze(Pendulum(), policy, baseline="zero_noise", **settings)
    assert of(helped, "variance", "score_cv") < of(plain, "variance", "score_cv") / 5


def test_on_a_step_only_the_careful_mixes_are_right():
    result = bandit(step, 0.0, sigma=0.2)
    assert (of(result, "variance", "pathwise"), of(result, "gradient", "ivw")) == (0, 0)
    for name in ("score", "score_cv", "hybrid", "ddcg"):
        assert of(result, "gradient", name) == pytest.approx(norm.pdf(0, scale=0.2), rel=0.1)
