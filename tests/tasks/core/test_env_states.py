"""Warming up once, and starting from where a simulator is."""

import numpy as np
import pytest
import torch
from shac import Actor, Swings, gradient_of

import gradsweep

SETTINGS = {"horizon": 3, "trajectories": 12, "curvature": ["finite_difference"], "check": False}


class Counted(Swings):
    steps = 0

    def seed(self, seed):
        self.generator.manual_seed(seed)

    def step(self, action):
        self.steps += 1
        return super().step(action)


class Stateless(Counted):
    get_state = None


class Forgetful(Counted):
    def set_state(self, state):
        self.state = state[0].clone()


class LikeRewarped(Counted):
    """Its checkpoint leaves out the clock."""

    get_state = None
    clock = property(
        lambda self: self.progress_buf, lambda self, x: setattr(self, "progress_buf", x)
    )

    def get_checkpoint(self):
        return {"state": self.state.clone(), "random": self.generator.get_state()}

    def clear_grad(self, checkpoint=None):
        if checkpoint:
            self.state = checkpoint["state"]
            self.generator.set_state(checkpoint["random"])


def test_a_saved_state_stands_in_for_warm_ups_only_if_it_is_complete():
    torch.manual_seed(0)
    actor, envs = Actor(), [Stateless(), Counted(), LikeRewarped(), Forgetful()]
    plain, *others = (gradsweep.analyze(env, actor, warmup=19, **SETTINGS) for env in envs)
    for result, env in zip(others, envs[1:], strict=True):
        assert result.drop_vars("simulator_steps").equals(plain.drop_vars("simulator_steps"))
        assert result.simulator_steps == 12 * env.steps
    rollouts = envs[0].steps // (19 + 3)
    assert envs[1].steps == envs[2].steps == 2 * 19 + 2 + 3 * rollouts


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize("kind", [Counted, LikeRewarped])
def test_an_analysis_starts_where_the_simulator_is_and_leaves_it_there(kind):
    torch.manual_seed(0)
    actor, env = Actor(), kind(limit=np.inf, length=9)
    actor.log_std.bias.data -= 60  # No noise, so that a plain loop can follow.
    env.step(torch.ones(12, 2, dtype=torch.float64))
    before = Swings.get_state(env)
    result = gradsweep.analyze(env, actor, start="current", **SETTINGS | {"check": True})
    assert all(map(torch.equal, before, Swings.get_state(env)))

    observation, loss, alive = env.observe(), 0.0, torch.ones(12, dtype=torch.bool)
    for _ in range(3):
        observation, reward, done, _ = env.step(actor(observation).mean)
        loss, alive = loss - reward * alive, alive & ~done
    assert not alive.all()
    found = result.gradient.sel(estimator="pathwise")
    np.testing.assert_allclose(found, gradient_of(loss.mean(), actor), atol=1e-9)


def test_a_current_start_needs_states():
    with pytest.raises(TypeError, match=r"needs get_state\(\) and set_state"):
        gradsweep.analyze(Stateless(), Actor(), start="current", **SETTINGS)
    with pytest.raises(ValueError, match="for a stateful simulator"):
        gradsweep.analyze(gradsweep.envs.LQR(), torch.nn.Linear(4, 2), start="current")
