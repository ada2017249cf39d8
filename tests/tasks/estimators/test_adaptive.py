"""`adaptive`, and what a stepwise mix does where pathwise fails."""

import numpy as np
import pytest
import torch
from shac import Actor, Swings, TapedSwings, fill, flat_grad, make_critic
from torch import nn

import gradsweep
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream

ROWS = 16


class Echo:
    """The next observation is the action."""

    action_size = 1

    def __init__(self, cost=torch.square):
        self.cost = cost

    def init(self, n, generator):
        return torch.zeros(n, 1, dtype=torch.float64)

    def observe(self, state):
        return state

    def transition(self, state, action):
        return action, -self.cost(action[:, 0]), state[:, 0] > 1e9


class Doubles(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.tensor([0.5], dtype=torch.float64))

    def forward(self, observation):
        return self.mean + 2 * observation


def noise(steps):
    return BatchKey(0, 0, Purpose.GRADIENT, ROWS).normal(Stream.ACTIONS, steps, 1)[..., 0].numpy()


def analysed(env, name, horizon, **more):
    settings = {"trajectories": ROWS, "sigma": 1, "curvature": [], "check": False} | more
    found = gradsweep.analyze(env, Doubles(), estimators=[name], horizon=horizon, **settings)
    return found.sel(estimator=name)


def centred(x):
    return x - (x.sum() - x) / (ROWS - 1)


def mix(score, pathwise):
    alpha = score.var() / (score.var() + np.nan_to_num(pathwise).var())
    return np.where(np.isnan(pathwise), score, score + alpha * (pathwise - score))


@pytest.mark.parametrize("backend", ["eager", "recorded", "native"])
def test_it_mixes_the_score_with_gae_into_each_step(backend):
    e0, e1 = noise(2)
    a0 = 0.5 + e0
    a1 = 0.5 + 2 * a0 + e1
    later = a1**2 + 3 * a1
    late = mix(centred(later - 3 * a0) * e1, 2 * a1 + 3)
    early = mix(centred(a0**2 + 0.05 * 3 * a0 + 0.95 * later) * e0, 2 * a0 + 2 * late)
    result = analysed(Echo(), "adaptive", 2, value=lambda x: -3 * x[:, 0], backend=backend)
    assert result.gradient.item() == pytest.approx((early + late).mean(), rel=1e-12)


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize("backend", ["eager", "recorded", "native"])
@pytest.mark.parametrize("name", ["adaptive", "total_propagation", "ivw_h"])
def test_a_row_with_no_finite_pathwise_gradient_counts_with_its_score(name, backend):
    env = Echo(lambda a: torch.where(a > 0, a.sqrt(), 0.0))
    action = 0.5 + (e := noise(1)[0])
    root = np.sqrt(np.where(action > 0, action, np.nan))
    assert np.isnan(root).any()
    result = analysed(env, name, 1, value=lambda x: 0 * x[:, 0], backend=backend)
    assert result.nonfinite == 0
    wanted = mix(centred(np.nan_to_num(root)) * e, 0.5 / root).mean()
    assert result.gradient.item() == pytest.approx(wanted, rel=1e-12)


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize("cost", [torch.floor, lambda a: a.detach().floor()])
def test_where_the_loss_is_flat_it_is_the_score(cost):
    result, e = analysed(Echo(cost), "adaptive", 1, value=lambda x: 0 * x[:, 0]), noise(1)[0]
    assert result.gradient.item() == pytest.approx((centred(np.floor(0.5 + e)) * e).mean())
    assert result.alpha == 0


def test_a_window_needs_one_backward_pass_for_it():
    found = []
    for simulator in (Swings, TapedSwings):
        torch.manual_seed(0)
        actor = Actor()
        window = fill(gradsweep.Window(actor, curvature=[]), simulator(), make_critic(), 6)
        assert 0 < window.backward("adaptive").alpha.sel(estimator="adaptive") < 1
        found.append(flat_grad(actor))
    torch.testing.assert_close(*found)
