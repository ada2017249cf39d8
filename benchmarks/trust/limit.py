"""The least worst error that any estimator can have, in two exactly solved models.

    python -m benchmarks.trust.limit

An estimator is any function of what the model shows. For any weights on the problems, none has a
lower weighted mean of its ratios than the posterior mean. So that mean bounds its worst ratio from
below. A ratio is to the error of the better of score and pathwise.

Rare falls: a batch has Poisson numbers of falls to the left and to the right, and each adds -1 or 1
to score. Pathwise is 0. With the rates a and b, the true gradient is b - a, the error of score is
a + b, and that of pathwise (b - a)². Where `agreement` = ((b - a) / (a + b))² is 1, all falls pull
one way.

A bias of unknown size: score and pathwise are independent normal numbers with known variances.
Their mix of least variance is independent of their gap, so only the gap shows the bias.
"""

import numpy as np
from scipy.stats import norm, poisson

FALLS, COUNTS = np.geomspace(0.5, 24, 12), np.arange(60)


def least_worst_ratio(chances, truth, unit, floor=0.0):
    """`chances` are [problem, outcome]. No estimator can remove the part `floor` of the error."""
    weights, bound = np.ones(len(truth)) / len(truth), 0.0
    for _ in range(1500):
        estimate = (weights / unit * truth) @ chances / ((weights / unit) @ chances + 1e-300)
        errors = chances @ estimate**2 - 2 * truth * (chances @ estimate) + truth**2
        ratios = (floor + errors) / unit
        bound = max(bound, weights @ ratios)
        weights *= np.exp(0.1 * ratios / ratios.max())
        weights /= weights.sum()
    return bound


def at_falls(falls, agreement):
    """For problems with these mean numbers of falls, and their mirror images."""
    falls, lean = np.tile(falls, 2), np.outer([1, -1], np.sqrt(agreement)).ravel()
    left, right = (poisson.pmf(COUNTS, (falls * (1 + x) / 2)[:, None]) for x in (-lean, lean))
    chances, truth = (left[:, :, None] * right[:, None]).reshape(len(falls), -1), falls * lean
    return least_worst_ratio(chances, truth, np.minimum(falls, truth**2))


def at_any_bias(ratio):
    """Where pathwise has `ratio` times the variance of score. Errors are in units of score's."""
    biases, spread = np.linspace(-9, 9, 91), np.sqrt(1 + ratio)
    chances = norm.pdf(np.linspace(-15, 15, 301) - biases[:, None] / spread)
    chances /= chances.sum(1, keepdims=True)
    unit = np.minimum(1, ratio + biases**2)
    return least_worst_ratio(chances, biases / (1 + ratio), unit, ratio / (1 + ratio))


if __name__ == "__main__":
    for least in (0.1, 0.02, 0.005, 0.001):
        problems = map(np.ravel, np.meshgrid(FALLS, np.geomspace(least, 1, 7)))
        print(f"Agreement from {least}: at least {at_falls(*problems):.2f}")
    pair = at_falls([0.03 * 64, 0.1 * 32], [0.02, 1.0])
    print(f"Only the ledge with 64 rows and the sprinter with 32: at least {pair:.2f}")
    for ratio in (0.5, 0.2, 0.1, 0.01, 0.001):
        print(f"V1 / V0 = {ratio}: at least {at_any_bias(ratio):.2f}")
