"""The regressions in C equal those in torch."""

import math

import pytest
import torch

from gradsweep.tasks.estimators.native_regression import NativeRegressions
from gradsweep.tasks.estimators.regression import Regressions


@pytest.mark.parametrize(("size", "rows"), [(1, 2), (3, 9), (11, 8), (9, 75), (37, 256)])
def test_with_outliers_constants_repeats_and_steps_that_few_reach(size, rows):
    torch.manual_seed(0)
    x = torch.randn(8, size, rows, dtype=torch.float64)
    x[1, 0], x[2, -1], x[3, 0, 0], x[4, :, -1] = 5, x[2, 0], math.nan, 1e4
    fitted = (torch.arange(rows) % 2 == 0).double().repeat(8, 1, 1)
    fitted[5], fitted[6, :, 1:] = 0, 0
    noise = torch.logspace(-3, 1, 8)[:, None, None] * torch.randn(8, 2, rows)
    targets = x.nan_to_num().sum(1, keepdim=True) + noise
    targets[7, 0, 1] = math.inf

    def results(fit):
        seen = fit.standardized(x, fitted, 6.0)
        left = fit.residuals(seen, fitted, *targets.split(1, 1))
        return seen, left, fit.coefficients(seen, fitted, targets)

    found, expected = results(NativeRegressions()), results(Regressions())
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)
