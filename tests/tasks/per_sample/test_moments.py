from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import Springs, analyze, bandit, of, perceptron

from gradsweep.tasks.per_sample.accumulator import Accumulator, sketch_signs
from gradsweep.tasks.per_sample.native_accumulator import NativeAccumulator
from gradsweep.tasks.stats.moments import SKETCH, Moments, pooled


def summarise(gradients, sizes, chunk, first=0):
    accumulator = Accumulator(sizes, first)
    for part in gradients.split(chunk, 1):
        accumulator.add(part)
    return accumulator.moments()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 40), st.integers(1, 9), st.integers(1, 20), st.sampled_from([0, 1e8]))
def test_any_split_gives_the_moments_of_the_whole(n, chunk, block, offset):
    gradients = offset + torch.randn(2, n, 5, generator=torch.Generator().manual_seed(n)).double()
    blocks = [pooled(summarise(x, [2, 3], chunk), [0, 1]) for x in gradients.split(block, 1)]
    running = reduce(Moments.merge, blocks).running
    values = gradients.numpy() - offset
    expected = sum(np.cov(values[:, :, k]) for k in range(5))
    np.testing.assert_allclose(running.covariance, expected, atol=1e-6)
    np.testing.assert_allclose(running.mean - offset, values.mean(1), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("sizes", [[3], [SKETCH - 3, 20, SKETCH + 2]])
def test_the_moments_in_c_equal_numpys(count, sizes):
    generator, size = torch.Generator().manual_seed(0), sum(sizes)
    gradients = 3 + torch.randn(count, 11, size, generator=generator)
    accumulator = NativeAccumulator(sizes, 0, torch.float32)
    for part in gradients.split(4, 1):
        accumulator.add(part)
    [found] = accumulator.moments().values()

    values = gradients.double().numpy()
    centred = values - values.mean(1, keepdims=True)
    parts = np.split(centred, np.cumsum(sizes)[:-1], 2)
    folding = np.eye(min(size, SKETCH))[np.arange(size) % SKETCH]
    sketches = centred * sketch_signs(size, gradients.device, torch.float64).numpy() @ folding
    np.testing.assert_allclose(found.running.mean, values.mean(1))
    np.testing.assert_allclose(found.running.comoment, [np.einsum("arp,brp", x, x) for x in parts])
    np.testing.assert_allclose(found.products, np.einsum("arp,brp->rab", values, values))
    np.testing.assert_allclose(found.deviations, np.einsum("arp,brp->rab", sketches, sketches))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_outside_float32_are_still_right(scale):
    gradients = torch.tensor([[[1.0], [3.0]]]) * scale
    variance = pooled(summarise(gradients, [1], 2), [0]).running.covariance.item()
    assert variance / scale**2 == pytest.approx(2)


def test_deviations_of_long_gradients_survive_the_sketch():
    size = 5 * SKETCH + 7
    gradients = 1 + torch.randn(1, 40, size, generator=torch.Generator().manual_seed(0)).double()
    found = pooled(summarise(gradients, [size], 8), [0]).deviations[:, 0, 0]
    exact = (gradients - gradients.mean(1))[0].square().sum(1)
    assert np.square(found / exact.numpy() - 1).mean() < 1.5 * 2 / SKETCH


def test_results_equal_numpy_on_the_kept_gradients():
    result = analyze(
        Springs(), perceptron(), horizon=3, trajectories=50, block=16, keep_gradients=True, clip=5
    )
    score, pathwise = result.score_gradients.values, result.pathwise_gradients.values
    covariance = sum(np.cov(a, b)[0, 1] for a, b in zip(score.T, pathwise.T, strict=True))
    assert result.covariance == pytest.approx(covariance)
    for name in ("score", "pathwise", "ivw", "min_variance"):
        row = result.sel(estimator=name)
        alpha = row.alpha.item()
        mixed = alpha * pathwise + (1 - alpha) * score
        variances, norms = mixed.var(0, ddof=1), np.linalg.norm(mixed, axis=1)
        np.testing.assert_allclose(row.gradient, mixed.mean(0))
        np.testing.assert_allclose(row.variance, variances.sum())
        np.testing.assert_allclose(
            row.variance_by_tensor, np.add.reduceat(variances, [0, 15, 20, 30])
        )
        np.testing.assert_allclose([row.norm_median, row.norm_max], [np.median(norms), norms.max()])

    row, norms = result.sel(estimator="pathwise"), np.linalg.norm(pathwise, axis=1, keepdims=True)
    clipped = pathwise * np.minimum(1, 5 / norms)
    removed = pathwise - clipped
    np.testing.assert_allclose(row.clipped_gradient, clipped.mean(0))
    assert row.clipped_variance == pytest.approx(clipped.var(0, ddof=1).sum())
    assert row.clip_fraction == (norms > 5).mean() > 0
    bias = np.square(removed.mean(0)).sum() - removed.var(0, ddof=1).sum() / 50
    assert row.clip_bias_squared == pytest.approx(bias)
    cosine = score.mean(0) @ row.gradient.values / np.linalg.norm(score.mean(0)) / row.gradient_norm
    assert row.cosine.sel(other_estimator="score") == pytest.approx(cosine.item())


def root_of_zero_at_row_3(action):
    return action.square() + ((torch.arange(8, device=action.device) != 3) + 0 * action).sqrt()


def test_one_nan_gradient_is_counted_and_the_others_are_unchanged():
    options = {"trajectories": 8, "keep_gradients": True}
    result, clean = (
        bandit(root_of_zero_at_row_3, 1.0, **options),
        bandit(torch.square, 1.0, **options),
    )
    assert (of(result, "nonfinite", "pathwise"), of(result, "nonfinite", "score")) == (1, 0)
    assert "1 of 8 trajectories have a non-finite gradient" in result.warnings.item()
    others = np.delete(clean.pathwise_gradients.values, 3, 0)
    np.testing.assert_array_equal(np.delete(result.pathwise_gradients.values, 3, 0), others)
    assert of(result, "variance", "pathwise") == pytest.approx(others.var(ddof=1))
    assert np.isfinite(result.gradient).all()


def test_a_nan_loss_is_left_out_of_everything():
    result = bandit(torch.log, 0.3, trajectories=64, keep_gradients=True)
    lost = int(np.isnan(result.trajectory_loss).sum())
    assert lost > 0
    assert (result.nonfinite == lost).all()
    assert np.isfinite(result.gradient).all()
    assert result.loss == pytest.approx(np.nanmean(result.trajectory_loss))


def test_with_no_finite_trajectory_every_number_is_nan():
    result = bandit(torch.log, -9.0, trajectories=8, direction="hybrid")
    assert np.isnan([result.loss, result.curvature, *result.variance]).all()
    assert (result.recommended, result.curvature_method) == ("inconclusive", "unresolved")
