"""The bias test, the estimated errors and the recommendation."""

import numpy as np
import pytest
import torch
from numerics import Springs, analyze, bandit, of, perceptron
from scipy.stats import norm

from gradsweep.tasks.per_sample.accumulator import Accumulator
from gradsweep.tasks.stats.bias import measure_bias
from gradsweep.tasks.stats.moments import pooled

PLAIN = {"estimators": ["score", "pathwise"], "curvature": []}


def step(action):
    return (action >= 0) + 0 * action


def biases(size, shift, batches, n=64):
    """Differences with decaying scales, so that no one count of dimensions describes them."""
    generator = torch.Generator().manual_seed(size)
    scales = torch.arange(1, size + 1.0) ** -0.5
    for _ in range(batches):
        gradients = torch.zeros(2, n, size)
        gradients[1] = scales * torch.randn(n, size, generator=generator)
        gradients[1, :, 0] += shift
        accumulator = Accumulator([size], 0)
        accumulator.add(gradients)
        yield measure_bias(pooled(accumulator.moments(), [0, 1]), 1, 0, 0.0)


@pytest.mark.parametrize("size", [1, 10, 2000])
def test_the_test_holds_its_level_and_finds_what_it_says_it_can(size):
    null = list(biases(size, 0.0, 300))
    assert 0.02 <= np.mean([bias.pvalue < 0.05 for bias in null]) <= 0.08
    squared = np.array([bias.squared for bias in null])
    assert abs(squared.mean()) < 4 * squared.std() / 300**0.5
    detectable = np.median([bias.detectable for bias in null])
    assert np.mean([bias.pvalue < 0.05 for bias in biases(size, detectable**0.5, 100)]) > 0.7


def test_a_step_is_detected_and_pathwise_is_not_recommended_for_its_zero_variance():
    result = bandit(step, 0.0, sigma=0.2, trajectories=256)
    assert result.bias_pvalue < 1e-6
    assert result.bias_squared == pytest.approx(norm.pdf(0, scale=0.2) ** 2, rel=0.3)
    assert of(result, "mse", "pathwise") == result.bias_squared
    assert result.recommended == "score"
    assert "pathwise is biased" in result.verdict.item()


def test_a_step_that_no_trajectory_reaches_is_inconclusive():
    assert bandit(step, 5.0, trajectories=256).recommended == "inconclusive"


def test_pathwise_alone_has_no_error_and_no_verdict():
    result = bandit(step, 0.0, estimators=["pathwise"], curvature=[])
    assert np.isnan([result.mse.item(), result.bias_pvalue, result.snr.item()]).all()
    assert result.recommended == "inconclusive"


def test_score_alone_makes_no_claim_about_pathwise():
    result = bandit(torch.square, 1.0, estimators=["score"], curvature=[])
    assert (result.recommended, result.warnings) == ("inconclusive", "")


def test_pathwise_is_recommended_on_a_smooth_problem():
    result = analyze(Springs(rate=0.1), perceptron(), horizon=8, trajectories=512, curvature=[])
    assert result.recommended == "pathwise"


def test_heavy_tails_are_named():
    result = bandit(lambda a: (3000 * a).tanh(), 0.0, **PLAIN)
    assert "carry the pathwise variance" in result.warnings.item()
    assert of(result, "tail_share", "pathwise") > 0.9
    assert result.recommended == "score"


@pytest.mark.parametrize("edge", [1.5, 2.0])
def test_the_score_variance_at_a_jump_is_covered_or_has_no_interval(edge):
    settings = {"sigma": 1, "trajectories": 256, "curvature": [], "estimators": "score"}
    results = [bandit(lambda a: step(a - edge), 0.0, seed=k, **settings) for k in range(30)]
    # The gradient is (1[a > edge] - p) a, for a standard normal a.
    p, mean = norm.sf(edge), norm.pdf(edge)
    exact = (1 - 2 * p) * (p + edge * mean) + p**2 - mean**2
    misses = [x.variance_low > exact or x.variance_high < exact for x in results]
    assert np.mean(misses) <= 0.1
    assert not bandit(torch.sin, 0.0, **settings).warnings.item()


def test_reported_errors_match_the_scatter_between_batches():
    settings = {"sigma": 1, "trajectories": 128, "curvature": []}
    settings["estimators"] = ["score", "pathwise", "ivw", "hybrid"]
    results = [
        bandit(lambda a: a.sin() + 0.3 * step(a), 0.5, seed=k, **settings) for k in range(50)
    ]
    truth = np.cos(0.5) * np.exp(-0.5) + 0.3 * norm.pdf(0.5)

    def column(name):
        return np.array([result[name].values.ravel() for result in results])

    true_error = np.square(column("gradient") - truth).mean(0)
    misses = (column("mse_low") > true_error) | (column("mse_high") < true_error)
    assert (misses.mean(0) < 0.12).all()
    assert np.isfinite(column("mse")).mean() > 0.9
    plain = column("variance") * column("variance_scatter")
    np.testing.assert_allclose(plain.mean(0)[:2], column("variance").std(0)[:2], rtol=0.3)
    assert column("alpha_se").mean(0)[2] == pytest.approx(column("alpha").std(0)[2], rel=0.3)
