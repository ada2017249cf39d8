"""Verdicts name the jumps in a simulator's code, and only those."""

import inspect
import math
import re

import numpy as np
import pytest
import torch
from numerics import Constant, Springs, analyze, of, perceptron
from scipy.stats import norm

SMALL = {"horizon": 6, "trajectories": 64, "curvature": [], "check": True}


class Slider:
    """A point mass. `extra` of the position is added to the cost, and `force` to the push."""

    action_size = 1

    def __init__(self, extra=torch.zeros_like, force=torch.zeros_like, wall=math.inf):
        self.extra, self.force, self.wall = extra, force, wall

    def init(self, n, generator):
        return torch.cat([torch.zeros(n, 1), torch.randn(n, 1, generator=generator)], 1)

    def observe(self, state):
        return state[:, :1]

    def transition(self, state, action):
        x, goal = state.unbind(1)
        x = x + action[:, 0] + self.force(x)
        cost = (x - 0.1 * goal.sign()).square() + self.extra(x)
        return torch.stack([x, goal], 1), -cost, x > self.wall


class Hidden:
    """The same physics, with its state inside."""

    num_envs, num_actions = 64, 1

    def __init__(self, pure):
        self.pure = pure

    def reset(self, seed):
        self.state = self.pure.init(64, torch.Generator().manual_seed(seed)).double()
        return self.pure.observe(self.state)

    def step(self, action):
        self.state, reward, done = self.pure.transition(self.state, action)
        if done.any():
            self.state = torch.where(done[:, None], 0.0, self.state)
        return self.pure.observe(self.state), reward, done, {}


def wrapped(x):
    return (8 * x + math.pi) % (2 * math.pi) - math.pi


def under_no_grad(x):
    with torch.no_grad():
        past = x > 0.5
    return 3.0 * past


JUMPS = {
    "a bonus": Slider(lambda x: torch.where(x.abs() < 0.5, -1.0, 0.0)),
    "a wall that no one reaches": Slider(lambda x: 30 * (x > 3)),
    "friction": Slider(force=lambda x: -0.1 * (x - 0.2).sign()),
    "stairs": Slider(lambda x: (3 * x).floor()),
    "a cast": Slider(lambda x: (3 * x).long()),
    "a detached comparison": Slider(lambda x: 3.0 * (x.detach() > 0.5)),
    "a comparison without gradients": Slider(under_no_grad),
    "an episode's end": Slider(wall=1.0),
    "a contact with an offset": Slider(force=lambda x: torch.where(x > 0.3, -0.5 * x, 0.0)),
    "a sawtooth": Slider(wrapped),
}
SMOOTH = {
    "no switch but the goal's": Slider(),
    "kinks": Slider(lambda x: x.relu() + x.abs() + x.clamp(-0.2, 0.3)),
    "huber": Slider(lambda x: torch.where(x.abs() < 0.5, x * x, x.abs() - 0.25)),
    "a spring that starts at 0": Slider(force=lambda x: (x > 0.3) * (0.3 - x)),
    "quadratic drag": Slider(force=lambda x: -0.1 * x.sign() * x * x),
    "two masks": Slider(lambda x: (x > 0.2) * (x + 1) + (x <= 0.2) * (2 * x + 0.8)),
    "a safe root": Slider(lambda x: torch.where(x > 0, torch.where(x > 0, x, 1.0) ** 1.5, 0.0)),
    "a wrapped angle": Slider(lambda x: wrapped(x).square()),
    "a wall out of reach": Slider(wall=1e6),
    "a gust": Slider(force=lambda x: 0.1 * (torch.rand_like(x) < 0.3)),
    "an unused flag": Slider(lambda x: (x > 0.1, 0 * x)[1]),
}


@pytest.mark.parametrize("route", ["recorded", "eager", "stateful"])
@pytest.mark.parametrize("name", JUMPS | SMOOTH)
def test_only_a_jump_is_named(name, route):
    env, backend = (JUMPS | SMOOTH)[name], "recorded" if route == "recorded" else "eager"
    dtype = torch.float32 if route == "eager" else torch.float64
    env = Hidden(env) if route == "stateful" else env
    settings = SMALL | {"estimators": ["score", "pathwise"], "backend": backend}
    verdict = analyze(env, Constant(0.0), dtype, **settings).verdict.item()
    assert ("jump at test_jumps.py:" in verdict) == (name in JUMPS), verdict


def test_the_verdict_gives_the_line_and_counts_who_crossed():
    env = Slider(lambda x: 1000.0 * (x > 1.2))
    line = inspect.currentframe().f_lineno - 1
    result = analyze(env, Constant(0.0), keep_gradients=True, **SMALL)
    crossed = int((result.trajectory_loss > 1000).sum())
    assert crossed > 0
    assert f"test_jumps.py:{line}, which {crossed} of 64 trajectories" in result.verdict.item()
    assert "at most" not in result.verdict.item()
    assert result.recommended != "pathwise"


def test_a_rare_jump_is_named_whether_or_not_the_batch_met_it():
    wall = 0.3 * norm.ppf(0.98)
    env, counts = Slider(lambda x: 30 * (x > wall)), set()
    for seed in range(12):
        verdict = analyze(env, Constant(0.0), seed=seed, **SMALL | {"horizon": 1}).verdict.item()
        assert "at most" not in verdict
        counts.add(int(re.search(r"jump .* which (\d+) of 64", verdict)[1]))
    assert {0, 1} <= counts


def test_unread_code_widens_the_bound_by_the_bias_that_could_hide():
    settings = SMALL | {"trajectories": 512, "horizon": 8}
    read, unread = (
        analyze(Springs(rate=0.1), perceptron(), **settings | {"check": check})
        for check in (True, False)
    )
    bounds = [float(re.search(r"at most (\S+)\)", x.verdict.item())[1]) for x in (read, unread)]
    assert read.recommended == unread.recommended == "pathwise"
    highs = [of(x, "mse_high", "pathwise") for x in (read, unread)]
    np.testing.assert_allclose(bounds, highs, rtol=0.06)
    hidden = float(re.search(r"a squared bias of (\S+) would", unread.verdict.item())[1])
    assert 0.7 < (highs[1] - highs[0]) / hidden < 1.5
