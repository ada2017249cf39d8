"""The least worst error that any estimator can have at rare falls, in an exactly solved model.

    python -m benchmarks.trust.limit

A batch has Poisson numbers of falls to the left and to the right, and each adds -1 or 1 to score.
Pathwise is 0. With the rates a and b, the true gradient is b - a, the error of score is a + b, and
that of pathwise (b - a)². Where `agreement` = ((b - a) / (a + b))² is 1, all falls pull one way.

An estimator is any function of the two counts. For any weights on the problems, none has a lower
weighted mean of its ratios than the posterior mean. So that mean bounds its worst ratio from below.
"""

import numpy as np
from scipy.stats import poisson

FALLS, COUNTS = np.geomspace(0.5, 24, 12), np.arange(60)


def least_worst_ratio(least_agreement):
    """Over the error of the better of score and pathwise, among the problems that agree more."""
    leans = np.sqrt(np.geomspace(least_agreement, 1, 7))
    falls, lean = (x.ravel() for x in np.meshgrid(FALLS, [*leans, *-leans]))
    left, right = (poisson.pmf(COUNTS, (falls * (1 + x) / 2)[:, None]) for x in (-lean, lean))
    chances, truth = (left[:, :, None] * right[:, None]).reshape(len(falls), -1), falls * lean
    unit, weights, bound = np.minimum(falls, truth**2), np.ones(len(falls)) / len(falls), 0.0
    for _ in range(1500):
        estimate = (weights / unit * truth) @ chances / ((weights / unit) @ chances + 1e-300)
        ratios = (chances @ estimate**2 - 2 * truth * (chances @ estimate) + truth**2) / unit
        bound = max(bound, weights @ ratios)
        weights *= np.exp(0.1 * ratios / ratios.max())
        weights /= weights.sum()
    return bound


if __name__ == "__main__":
    for agreement in (0.1, 0.02, 0.005, 0.001):
        print(f"Agreement from {agreement}: at least {least_worst_ratio(agreement):.2f}")
