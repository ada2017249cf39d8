"""What a JAX environment may hold and do, and what is refused."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch

import gradsweep

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
from jax_twins import JaxTwin, Point, TorchPolicy, critic  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

QUICK = {"horizon": 2, "trajectories": 32, "curvature": [], "check": False, "backend": "eager"}


def analyze(env, dtype=torch.float32, **changes):
    policy = gradsweep.policies.OpenLoop(1, 2).to(dtype)
    return gradsweep.analyze(env, policy, **QUICK | changes)


def test_keys_in_the_state_draw_what_jax_draws():
    class Seeded(JaxTwin):
        def reset(self, key):
            return super().reset(jax.random.PRNGKey(7))

    def by_hand():
        first = env.step(env.reset(None), jnp.zeros(2))
        return -first.reward - env.step(first, jnp.zeros(2)).reward

    env, policy = Seeded(bound=9.0, spread=0.1), gradsweep.policies.OpenLoop(2, 2).double()
    found = gradsweep.analyze(env, policy, sigma=1e-12, estimators="score", **QUICK)
    with jax.enable_x64():
        assert found.loss.item() == pytest.approx(float(jax.jit(by_hand)()), rel=1e-10)


def test_a_changed_environment_is_traced_again():
    gain = [1.0]
    env = Point(lambda x, action: (x, gain[0] * action))
    first = analyze(env).gradient.sel(estimator="pathwise")
    gain[0] = 3.0
    np.testing.assert_allclose(
        [first, analyze(env).gradient.sel(estimator="pathwise")], [[-1, -1], [-3, -3]]
    )


def test_a_while_loop_leaves_the_score_estimator():
    def settle(x, action):
        x = jax.lax.while_loop(lambda x: jnp.abs(x[0]) > 0.1, lambda x: x / 2, x + action)
        return x, action

    found = analyze(Point(settle), trajectories=256, backend="auto")
    assert (found.backend, found.recommended) == ("jax", "score")
    assert "use lax.scan" in found.verdict.item()
    np.testing.assert_allclose(found.gradient.sel(estimator="score"), -1, atol=0.3)


def test_a_step_that_rounds_to_float32_is_refused_in_float64():
    env = Point(lambda x, action: ((x + action).astype(jnp.float32), x))
    with pytest.raises(ValueError, match="the environment's step computes in float32"):
        analyze(env, torch.float64)


def test_a_jump_is_named_and_a_kink_is_not():
    def rule(x, action):
        ramp = jnp.where(action > 0, action, 0.0)
        return x + ramp, jnp.where(action > 0.1, 1.0, 0.0) + x

    line = inspect.getsourcelines(rule)[1] + 2
    verdict = analyze(Point(rule), check=True).verdict.item()
    assert f"a jump at test_jax_env.py:{line}, which" in verdict
    assert "more)" not in verdict


def test_the_quick_checks_find_a_wrong_custom_vjp():
    halved = jax.custom_vjp(lambda x: x)
    halved.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))
    found = analyze(Point(lambda x, action: (x, halved(action))), check=True, trajectories=8)
    assert "50% off finite differences" in found.checks.item()


def test_discrete_actions():
    env = Point(lambda x, action: (x, jnp.array([0.0, 2.0])[action]))
    env.action_size = 2
    policy = gradsweep.policies.CategoricalMLP(1, 2, hidden=[])
    torch.nn.init.zeros_(policy.layers[0].weight), torch.nn.init.zeros_(policy.layers[0].bias)
    found = gradsweep.analyze(env, policy, **QUICK | {"trajectories": 512, "backend": "auto"})
    np.testing.assert_allclose(found.gradient.sel(estimator="score"), [1, -1, 1, -1], atol=0.15)


class AutoReset:
    action_size = 2

    def __init__(self, env, keep):
        self.env, self.keep = env, keep

    def reset(self, key):
        return self._keeping(state := self.env.reset(key), state.obs)

    def step(self, state, action):
        state = self.env.step(state, action)
        blank = jax.tree.map(lambda x: jnp.where(state.done, 0, x), state.obs)
        return self._keeping(state._replace(obs=blank), state.obs)

    def _keeping(self, state, seen):
        return state._replace(info=state.info | {"final_obs": seen}) if self.keep else state


def test_a_value_needs_the_observation_before_an_automatic_reset():
    def loss(env):
        options = QUICK | {"estimators": "score", "value": critic}
        return gradsweep.analyze(env, TorchPolicy(), **options).loss.item()

    assert loss(AutoReset(JaxTwin(limit=1), keep=True)) == pytest.approx(loss(JaxTwin(limit=1)))
    with pytest.raises(ValueError, match="cannot see its last observation"):
        loss(AutoReset(JaxTwin(limit=1), keep=False))


class Batched(Point):
    def reset(self, key):
        return jax.vmap(super().reset)(jax.random.split(key, 4))


class Growing(Point):
    def step(self, state, action):
        return state._replace(info={"late": 1})


@pytest.mark.parametrize(
    ("kind", "message"),
    [(Batched, "already a batch"), (Growing, "info.late is missing after reset")],
)
def test_refusals_name_their_cause(kind, message):
    with pytest.raises(ValueError, match=message):
        analyze(kind(None))


def test_everything_else_works_without_jax():
    script = """
import sys
sys.modules["jax"] = None
import gradsweep
from gradsweep.pipeline.cli.builtins import *
from gradsweep import *
result = analyze(envs.Pendulum(), policies.Linear(3, 1), horizon=2, trajectories=32)
assert result.variance.notnull().any()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
