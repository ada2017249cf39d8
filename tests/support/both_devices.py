"""Holding a result on a GPU to the same result on the CPU."""

import numpy as np
import torch

from gradsweep.policies import MLP

# Another order of sums changes the last bits, and second differences magnify that.
TOLERANCE = 1e-6


def seeded(make, device):
    """The same float64 weights on any device, whatever torch's default device is."""
    with torch.device("cpu"):
        torch.manual_seed(0)
        return make().to(device, torch.float64)


def perceptron(device, observations=3, actions=2, **options):
    return seeded(lambda: MLP(observations, actions, hidden=[5], **options), device)


def assert_same_numbers(found, expected, tolerance=TOLERANCE):
    assert set(found.data_vars) == set(expected.data_vars)
    for name, variable in expected.data_vars.items():
        if variable.dtype.kind == "f" and "seconds" not in name:
            np.testing.assert_allclose(found[name], variable, tolerance, tolerance, err_msg=name)
