"""The statistics that a training leaves on a policy, as a deployed controller meets them."""

import pytest
import torch

import gradsweep


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
def test_a_trained_policy_takes_one_observation_or_any_batch():
    torch.manual_seed(0)
    policy, settings = torch.nn.Linear(3, 1), {"horizon": 2, "trajectories": 8, "check": False}
    gradsweep.train(gradsweep.envs.Pendulum(), policy, critic=True, iterations=1, **settings)
    seen = torch.randn(4, 3, 3)
    standard = (seen - policy.observation_mean) / (policy.observation_var + 1e-5).sqrt()
    wanted = standard @ policy.weight.T + policy.bias
    for part in ((), (0,), (0, 0)):
        torch.testing.assert_close(policy(seen[part]), wanted[part])
    with pytest.warns():  # Tracing is deprecated, and takes shapes for constants.
        traced = torch.jit.trace(policy, seen[0])
    torch.testing.assert_close(traced(seen[0, :1]), wanted[0, :1])
    with pytest.raises(ValueError, match="observations of 3 entries"):
        policy(torch.zeros(4))
