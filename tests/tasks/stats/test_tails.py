"""A product of random gains has a tail that most small batches miss."""

import numpy as np
import pytest
import torch
from numerics import analyze, of

import gradsweep

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
STEPS = 8
SETTINGS = {"horizon": STEPS, "estimators": ["score", "pathwise"], "curvature": []}


class Gains:
    """Each step multiplies x by its own log-normal gain, adds the action, and costs x."""

    action_size = 1

    def __init__(self, spread):
        self.spread = spread

    def init(self, n, generator):
        gains = (self.spread * torch.randn(n, STEPS, generator=generator)).exp()
        return torch.cat([100 * torch.randn(n, 1, generator=generator), gains], 1)

    def observe(self, state):
        return 0 * state[:, :1]

    def transition(self, state, action):
        x = state[:, 1:2] * state[:, :1] + action
        return torch.cat([x, state[:, 1:].roll(-1, 1)], 1), -x[:, 0], x[:, 0] > torch.inf

    def variance(self):
        """The gradient in the policy's bias sums the products of the gains from s to t."""
        spans = [
            (s < np.arange(STEPS)) & (np.arange(STEPS) <= t)
            for s, t in np.ndindex(STEPS, STEPS)
            if s <= t
        ]
        shared = self.spread**2 * np.array(spans, float) @ np.transpose(spans)
        means = np.exp(shared.diagonal() / 2)
        return means @ np.expm1(shared) @ means


def policy():
    return torch.nn.Linear(1, 1).double()


def test_unevenness_is_the_spread_of_the_slopes_and_of_their_growth():
    class Fixed(Gains):
        def init(self, n, generator):
            return starts[:n]

    starts = Gains(0.5).init(16, torch.Generator().manual_seed(0)).double()
    slopes = np.ones((16, STEPS))
    for t in reversed(range(STEPS - 1)):
        slopes[:, t] += starts[:, t + 2].numpy() * slopes[:, t + 1]
    squares = slopes**2
    growth = [squares[:, t] / squares[:, t + 1 :].sum(1) for t in range(STEPS - 1)]
    expected = np.mean([x.std() / x.mean() for x in [*squares.T, *growth]])
    result = analyze(Fixed(0.5), policy(), trajectories=16, block=16, **SETTINGS)
    assert result.unevenness.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("spread", "reported"), [(0.1, (1.0, 1.0)), (0.8, (0.0, 0.15))])
def test_a_variance_has_an_interval_that_holds_or_none(spread, reported):
    env = Gains(spread)
    prepared = gradsweep.prepare(env, policy(), trajectories=32, check=True, **SETTINGS)
    highs = np.array([of(prepared(seed=k), "variance_high", "pathwise") for k in range(60)])
    assert reported[0] <= np.isfinite(highs).mean() <= reported[1]
    assert (highs < env.variance()).mean() <= 0.05
