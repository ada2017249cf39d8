"""The same physics in JAX and in torch must give the same numbers, by every route."""

import numpy as np
import pytest

import gradsweep

pytest.importorskip("jax")
from jax_twins import JaxTwin, TorchPolicy, TorchTwin, jax_policy

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


def critic(observation):
    return observation["speeds"].square().sum(1).sin() + observation["angles"].prod(1)


# The second block is short. Some episodes fall and then turn NaN, and the others time out.
SETTINGS = {"horizon": 8, "trajectories": 40, "block": 24, "discount": 0.9, "reward_scale": 0.7}
SETTINGS |= {"squash": 1.5, "value": critic, "keep_gradients": True, "check": False}
LIMIT = 7


def assert_same(found, expected):
    for name, variable in expected.data_vars.items():
        if variable.dtype.kind == "f":
            np.testing.assert_allclose(found[name], variable, 1e-8, 1e-10, err_msg=name)


@pytest.fixture(scope="module")
def reference():
    return gradsweep.analyze(TorchTwin(limit=LIMIT), TorchPolicy(), backend="eager", **SETTINGS)


@pytest.mark.parametrize("policy", [TorchPolicy, jax_policy])
def test_every_number_equals_the_torch_twins(policy, reference):
    found = gradsweep.analyze(JaxTwin(limit=LIMIT), policy(), **SETTINGS)
    assert (found.backend, found.backend_note) == ("jax", "")
    assert np.isfinite(found.pathwise_gradients).all()
    assert np.isfinite(found.curvature_by_method.sel({"method": "pathwise"}))
    assert_same(found, reference)
