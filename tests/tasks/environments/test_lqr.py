import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from gradsweep.tasks.environments import LQR
from gradsweep.tasks.policies import MLP, Linear, OpenLoop

ENV = LQR(masses=3, stiffness=2, action_cost=0.3, spread=0.4, timestep=0.1)
SETTINGS = {"horizon": 6, "sigma": 0.7, "discount": 0.9}


def lyapunov_loss(gain, offsets):
    """The textbook recursion for the state's mean and covariance, with explicit matrices."""
    eye, h = np.eye(3), 0.1
    springs = 2 * (np.ones((3, 3)) - 3 * eye)
    a = np.block([[eye + h * h * springs, h * eye], [h * springs, eye]])
    b = np.vstack([h * h * eye, h * eye])
    q = np.diag([1, 1, 1, 0.1, 0.1, 0.1])
    mean, covariance, loss = np.repeat([1.0, 0.0], 3), 0.16 * np.eye(6), 0.0
    for t, offset in enumerate(offsets):
        action = gain @ mean + offset
        effort = action @ action + np.trace(gain @ covariance @ gain.T) + 3 * 0.49
        mean = a @ mean + b @ action
        covariance = (a + b @ gain) @ covariance @ (a + b @ gain).T + 0.49 * b @ b.T
        loss += 0.9**t * (mean @ q @ mean + np.trace(q @ covariance) + 0.3 * effort)
    return loss


CASES = {
    "linear": (
        lambda: Linear(6, 3),
        lambda theta: lyapunov_loss(theta[:18].reshape(3, 6), [theta[18:]] * 6),
    ),
    "no bias": (
        lambda: Linear(6, 3, bias=False),
        lambda theta: lyapunov_loss(theta.reshape(3, 6), np.zeros((6, 3))),
    ),
    "open loop that holds its last action": (
        lambda: OpenLoop(3, 4, [0.1, -0.5, 0.2]),
        lambda theta: lyapunov_loss(np.zeros((3, 6)), theta.reshape(4, 3)[[0, 1, 2, 3, 3, 3]]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_exact_values_match_the_lyapunov_recursion(case):
    make, loss = CASES[case]
    torch.manual_seed(0)
    policy = make()
    theta = parameters_to_vector(policy.parameters()).detach().double().numpy()
    steps = 1e-4 * np.eye(len(theta))
    v = np.random.default_rng(0).normal(size=len(theta))

    with torch.no_grad():
        assert ENV.exact_loss(policy, **SETTINGS) == pytest.approx(loss(theta), rel=1e-12)
        assert ENV.exact_gradient(policy, **SETTINGS).numpy() == pytest.approx(
            [(loss(theta + step) - loss(theta - step)) / 2e-4 for step in steps], abs=1e-6
        )
        assert ENV.exact_curvature(policy, v, **SETTINGS) == pytest.approx(
            (loss(theta + 1e-4 * v) - 2 * loss(theta) + loss(theta - 1e-4 * v)) / 1e-8, rel=1e-5
        )


def test_the_exact_loss_is_the_mean_of_simulated_losses():
    torch.manual_seed(0)
    policy = Linear(6, 3).double().requires_grad_(False)
    state, losses = ENV.init(20_000, torch.Generator().manual_seed(1)), 0
    for t in range(6):
        action = policy(ENV.observe(state)) + 0.7 * torch.randn(20_000, 3)
        state, reward, _ = ENV.transition(state, action)
        losses = losses - 0.9**t * reward
    error = losses.std().item() / 20_000**0.5
    assert losses.mean().item() == pytest.approx(ENV.exact_loss(policy, **SETTINGS), abs=4 * error)


def test_frozen_parameters_are_left_out():
    policy = Linear(6, 3)
    whole = ENV.exact_gradient(policy, **SETTINGS)
    policy.weight.requires_grad_(False)
    torch.testing.assert_close(ENV.exact_gradient(policy, **SETTINGS), whole[18:])


def test_a_nonlinear_policy_has_no_exact_value():
    with pytest.raises(TypeError, match="linear or open_loop"):
        ENV.exact_loss(MLP(6, 3), **SETTINGS)
