"""The statistics of the search, on losses made of known means and Gaussian noise."""

import numpy as np
import pytest

from gradsweep.tasks.stats.best_step import best_step
from gradsweep.tasks.stats.line import stencil
from gradsweep.tasks.stats.line_search import search

DISTANCES = [0, 1, 2, 3, 4, 5, 6]


def noisy(falls, seed, n=64):
    noise = np.random.default_rng(seed).normal(size=(len(falls), n))
    return 100 * noise[0] - np.array(falls)[:, None] + noise * (np.arange(len(falls)) > 0)[:, None]


def test_choosing_among_equal_steps_does_not_inflate_the_gain():
    batches = [noisy([0] + [1] * 6, seed) for seed in range(300)]
    found = [best_step(DISTANCES, losses) for losses in batches]
    errors = np.array([x.best_gain - 1 for x in found])
    assert np.mean([(x[0] - x).mean(1).max() - 1 for x in batches]) > 0.14
    assert abs(errors.mean()) < 0.03
    assert np.mean(np.abs(errors) < 3 * np.array([x.best_gain_se for x in found])) > 0.97


def test_a_level_loss_rarely_gives_a_step():
    steps = [best_step(DISTANCES, noisy([0] * 7, seed)).best_step for seed in range(200)]
    assert np.mean(np.array(steps) > 0) < 0.05


def test_a_sure_fall_beats_a_larger_one_that_is_noise():
    losses = noisy([0, 1, 0], 0)
    losses[2, 0] -= 1000
    assert best_step([0, 1, 2], losses).best_step == 1


def test_trajectories_that_picked_the_distances_do_not_count_in_the_gain():
    losses = np.zeros((2, 64))
    losses[1] = -1
    losses[1, :16] = -2
    assert best_step([0, 1], losses, searched=16).best_gain == pytest.approx(1)


def test_a_stencil_is_exact_for_its_polynomials():
    points = np.array([-1, 0, 1, 2.5, 7]) * 1e-3
    values = np.polyval([5e6, -2e3, 3, 4, 1], points)
    assert [stencil(k, points) @ values for k in (1, 2)] == pytest.approx([4, 6])


@pytest.mark.parametrize("minimum", [0.1, 0.6, 40, 3000])
@pytest.mark.parametrize(
    "shape", [lambda x: x * (x - 2), lambda x: x**4 / 3 - 4 * x / 3, lambda x: -x * np.exp(1 - x)]
)
def test_the_search_closes_in_on_a_minimum_far_from_its_start(shape, minimum):
    def measure(distance):
        return np.full(4, shape(distance / minimum))

    losses = search(measure, {x: measure(x) for x in (0.0, 1.0, -1.0)}, 9)
    assert best_step(list(losses), list(losses.values())).best_gain > 0.9


@pytest.mark.parametrize("minimum", [0.2, 1.0, 2.0, 4.0, 9.0, 40.0])
@pytest.mark.parametrize("widths", [(0.9,), (0.9, 0.3, 0.1), (0.9, 0.3, 2.7)])
def test_the_last_bits_of_the_natural_step_decide_nothing(minimum, widths):
    bends = np.random.default_rng(0).uniform(0.5, 1.5, 64)

    def found(scale):
        def loss(distance):
            return np.sqrt(1 + bends * (distance / minimum - 1) ** 2)

        known = [0.0, *(sign * width * scale for width in widths for sign in (1, -1))]
        losses = search(loss, {x: loss(x) for x in known}, 9)
        best = best_step(list(losses), list(losses.values()))
        return [best.best_step, best.secant_curvature, *sorted(losses)]

    for bits in range(1, 12):
        assert found(0.7 + bits * 2**-53) == pytest.approx(found(0.7), rel=1e-9)
