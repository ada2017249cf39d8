import copy

import pytest
import xarray
from numerics import Springs, analyze, perceptron


@pytest.mark.parametrize("horizon", [2, 5], ids=["own code", "recorded"])
def test_a_critic_that_shares_the_policys_weights_is_held_fixed(horizon):
    def with_critic(critic):
        settings = {"horizon": horizon, "trajectories": 16, "profile": 3, "trace_probes": 2}
        return analyze(Springs(), policy, value=lambda x: 9 * critic(x)[:, 0], **settings)

    policy = perceptron()
    shared = with_critic(policy)
    xarray.testing.assert_identical(
        shared, with_critic(copy.deepcopy(policy).requires_grad_(False))
    )
