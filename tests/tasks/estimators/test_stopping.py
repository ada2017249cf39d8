"""A batch that grows until its recommendation is settled."""

import numpy as np
import pytest
import torch
from numerics import Springs, analyze, bandit, of, perceptron

from gradsweep.tasks.stats.stopping import Look

PLAIN = {"estimators": ["score", "pathwise"], "curvature": []}


def test_looks_double_up_to_the_limit_and_share_one_error_rate():
    counts = [100]
    while (following := Look(counts[-1], 100, 1234).next_count) > counts[-1]:
        counts.append(following)
    assert counts == [100, 200, 400, 800, 1200]
    assert Look(1200, 100, 9999).next_count == 1600
    assert 0.97 < sum(Look(100 << k, 100, 0).share for k in range(40)) < 1


def test_a_clear_case_stops_at_once():
    result = bandit(
        lambda a: (a >= 0) + 0 * a, 0.0, trajectories=512, max_trajectories=10**6, **PLAIN
    )
    assert (result.recommended, result.stop_reason, result.trajectory_count) == (
        "score",
        "certain",
        512,
    )


def test_a_grown_batch_is_the_larger_batch_with_errors_at_the_first_size():
    settings = {
        "horizon": 3,
        "block": 8,
        "estimators": ["score", "pathwise"],
        "keep_gradients": True,
    }
    grown = analyze(Springs(), perceptron(), trajectories=8, max_trajectories=30, **settings)
    whole = analyze(Springs(), perceptron(), trajectories=24, **settings)
    assert (grown.stop_reason, grown.trajectory_count, grown.error_batch_size) == ("limit", 24, 8)
    for name in ("loss", "gradient", "variance", "variance_se", "score_gradients"):
        np.testing.assert_array_equal(grown[name], whole[name])
    assert of(grown, "mse", "score") == pytest.approx(of(whole, "variance", "score") / 8)
    assert grown.bias_pvalue == pytest.approx(min(12 * whole.bias_pvalue.item(), 1))


def test_a_batch_smaller_than_a_block_grows_by_fresh_trajectories():
    result = bandit(
        torch.sin, 0.0, trajectories=5, max_trajectories=20, keep_gradients=True, **PLAIN
    )
    assert len(np.unique(result.trajectory_loss)) == result.trajectory_count == 20


def test_a_rare_jump_does_not_end_in_a_confident_stop():
    def loss(action):
        return action.square() + 30 * (action > 0.3 * 2.6)

    for seed in range(4):
        result = bandit(
            loss, 0.0, seed=seed, trajectories=64, max_trajectories=512, check=True, **PLAIN
        )
        assert (result.stop_reason, result.trajectory_count) == ("limit", 512)
        assert "jump" in result.verdict.item()


def test_a_limit_below_the_start_is_refused():
    with pytest.raises(ValueError, match="max_trajectories must be at least"):
        bandit(torch.sin, 0.0, trajectories=64, max_trajectories=32)
