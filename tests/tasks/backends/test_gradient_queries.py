"""Score alone needs no graph, so it sees a step as it is with gradients off."""

import numpy as np
import pytest
import torch
from numerics import Constant, analyze

QUERIES = {
    "action": lambda state, action: action.requires_grad,
    "state": lambda state, action: state.grad_fn is not None,
    "mode": lambda state, action: torch.is_grad_enabled(),
}


class Ball:
    """It falls through the floor whenever `skips` says so."""

    action_size = 1

    def __init__(self, skips):
        self.skips = skips

    def init(self, n, generator):
        return torch.ones(n, 1, dtype=torch.float64)

    def observe(self, state):
        return state

    def transition(self, state, action):
        moved = state + action
        if not self.skips(state, action):
            moved = moved.abs()
        return moved, -(moved[:, 0] - 1).square(), moved[:, 0] > 99


class StatefulBall:
    num_envs, num_actions = 8, 1

    def __init__(self, skips):
        self.ball = Ball(skips)

    def reset(self):
        self.state = self.ball.init(8, None)
        return self.state

    def step(self, action):
        self.state, reward, done = self.ball.transition(self.state, action)
        return self.state, reward, done, {}


def assert_bounces(kind, query, **settings):
    settings = {"horizon": 4, "trajectories": 8, "estimators": "score"} | settings
    found = analyze(kind(QUERIES[query]), Constant(-0.6), **settings)
    bounces, falls = (
        analyze(kind(lambda *_, x=x: x), Constant(-0.6), **settings | {"backend": "eager"})
        for x in (False, True)
    )
    assert falls.loss > 2 * bounces.loss
    np.testing.assert_allclose(found.loss, bounces.loss, rtol=1e-12)
    np.testing.assert_allclose(found.best_gain, bounces.best_gain, rtol=1e-9)
    scores = (x.gradient.sel(estimator="score") for x in (found, bounces))
    np.testing.assert_allclose(*scores, rtol=1e-12)


@pytest.mark.parametrize("backend", ["auto", "eager", "recorded", "native", "inductor"])
@pytest.mark.parametrize("query", QUERIES)
def test_on_every_backend(query, backend):
    assert_bounces(Ball, query, backend=backend, curvature=[])


@pytest.mark.parametrize("query", QUERIES)
def test_in_a_stateful_simulator(query):
    assert_bounces(StatefulBall, query, curvature=[])


@pytest.mark.parametrize("query", QUERIES)
def test_where_the_curvature_would_like_a_graph(query):
    assert_bounces(Ball, query)


@pytest.mark.parametrize("kind", [Ball, StatefulBall])
@pytest.mark.parametrize("query", QUERIES)
def test_with_every_estimator_once_the_checks_have_found_it(kind, query):
    assert_bounces(kind, query, estimators=None, direction="score", check=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_in_torchscript(monkeypatch):
    @torch.jit.script
    def scripted(state, action):
        return action.requires_grad

    monkeypatch.setitem(QUERIES, "scripted", scripted)
    assert_bounces(Ball, "scripted")
