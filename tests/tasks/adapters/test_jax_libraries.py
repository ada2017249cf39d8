"""Real objects of Equinox, Flax and gymnax, and JAX functions as values."""

from functools import partial

import numpy as np
import pytest
import torch

import gradsweep
from gradsweep.tasks.core import notices

jax = pytest.importorskip("jax")
eqx, gymnax = pytest.importorskip("equinox"), pytest.importorskip("gymnax")
import jax.numpy as jnp  # noqa: E402
from flax import linen, nnx  # noqa: E402
from jax_twins import Point, State, TorchPolicy, TorchTwin, assert_same, critic  # noqa: E402

SMALL = {"horizon": 3, "trajectories": 4, "curvature": [], "check": False}
QUIET = SMALL | {"sigma": 1e-6, "estimators": ["pathwise"]}
POINT = Point(lambda x, action: (x + action, -((x + action) ** 2)))


def by_hand(apply):
    """The loss on `POINT`, without noise."""

    def loss(params):
        x, total = jnp.ones((1, 1)), 0.0
        for _ in range(3):
            x = x + apply(params, x)
            total += x[0, 0] ** 2
        return total

    return loss


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def test_an_equinox_module_trains_its_arrays_only():
    key = jax.random.key(0)
    layers = [eqx.nn.MLP(1, 1, 3, 1, jnp.tanh, key=key), eqx.nn.Dropout(0.5, inference=True)]
    model = eqx.nn.Sequential(layers)

    def apply(model, obs):
        return jax.vmap(model)(obs)

    expected, policy = (
        eqx.filter_jit(eqx.filter_grad(by_hand(apply)))(model),
        gradsweep.JaxPolicy(apply, model),
    )
    result = gradsweep.analyze(POINT, policy, **QUIET)
    np.testing.assert_allclose(result.gradient[0], flat(expected), 1e-3, 1e-4)
    assert policy.params.layers[0].activation is jnp.tanh

    window = gradsweep.JaxWindow(jax.vmap(POINT.step), apply, **QUIET)
    state = State(np.ones((4, 1), "f"), np.ones((4, 1), "f"), np.zeros(4), np.zeros(4), {}, {})
    grads = window.grad(model, state, key, "pathwise").grads
    assert eqx.tree_equal(grads, expected, rtol=1e-3, atol=1e-4)


def test_functions_and_text_in_a_pytree_are_constants():
    def apply(params, obs):
        return params["squash"](obs @ params["gain"]) * params["sign"][params["side"]]

    params = {"gain": np.ones((1, 1), "f"), "sign": {"left": -1}, "side": "left"}
    policies = [gradsweep.JaxPolicy(apply, params | {"squash": f}) for f in (jnp.tanh, jnp.sin)]
    found = [policy(torch.ones(1, 1)).item() for policy in policies]
    assert found == pytest.approx([-np.tanh(1), -np.sin(1)])
    assert [name for name, _ in policies[0].named_parameters()] == ["gain"]


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_flax_modules(kind):
    if kind == "linen":
        module = linen.Dense(1)
        variables = module.init(jax.random.key(0), jnp.ones((1, 1)))
        expected = jax.jit(jax.grad(by_hand(module.apply)))(variables)
    else:
        module, variables = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), None
        expected = nnx.jit(nnx.grad(by_hand(lambda layer, x: layer(x))))(module)
    result = gradsweep.analyze(POINT, gradsweep.JaxPolicy.from_flax(module, variables), **QUIET)
    np.testing.assert_allclose(result.gradient[0], flat(expected), 1e-3, 1e-4)


def test_gymnax_runs_and_says_where_it_stops_gradients():
    env, params = gymnax.make("Pendulum-v1")
    policy = gradsweep.JaxPolicy(lambda gain, obs: obs @ gain, np.full((3, 1), 0.1, "f"))
    stopped = gradsweep.analyze(env, policy, **SMALL).sel(estimator="pathwise")
    assert "with_transition_gradients" in stopped.estimator_note.item()
    assert np.isnan(stopped.gradient).all()

    # The limit ends the episodes, and the critic must see the observation before the reset.
    task = env.with_transition_gradients(), params.replace(max_steps_in_episode=2, g=3.0)
    run = partial(gradsweep.analyze, task, value=lambda obs: jnp.square(obs[:, 2]), **SMALL)
    result = run(policy)
    assert run(policy, horizon=2).loss.item() == pytest.approx(result.loss.item(), rel=1e-5)
    moved = [gradsweep.JaxPolicy(policy.network.apply, policy.params + h) for h in (0.01, -0.01)]
    slope = (run(moved[0]).loss - run(moved[1]).loss).item() / 0.02
    assert result.gradient.sel(estimator="pathwise").sum().item() == pytest.approx(slope, rel=0.01)


def test_gymnax_with_discrete_actions():
    class Choice(torch.nn.Linear):
        def forward(self, obs):
            return torch.distributions.Categorical(logits=super().forward(obs))

    result = gradsweep.analyze(gymnax.make("CartPole-v1"), Choice(4, 2), **SMALL)
    assert result.loss.item() == -3


def test_an_environment_of_ones_own_with_gymnaxs_five_results():
    class Line:
        default_params = 2.0

        def action_space(self, params):
            return gymnax.environments.spaces.Box(-1, 1, ())

        def reset(self, key, params):
            return jnp.ones(1), jnp.ones(1)

        def step(self, key, state, action, params):
            return state + action, state + action, -params * (state[0] + action) ** 2, False, {}

    gain, linear = np.full((1, 1), -0.5, "f"), lambda gain, obs: obs @ gain
    result = gradsweep.analyze(Line(), gradsweep.JaxPolicy(linear, gain), **QUIET)
    expected = 2 * jax.grad(by_hand(linear))(gain).item()
    assert result.gradient.item() == pytest.approx(expected, rel=1e-3)


def _jax_critic(scale, obs):
    return scale * jnp.sin(jnp.square(obs["speeds"]).sum(1)) + obs["angles"].prod(1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_jax_function_as_value_equals_its_torch_twin(wrap):
    run = partial(gradsweep.analyze, TorchTwin(), TorchPolicy(), backend="eager", **SMALL)
    assert_same(run(value=wrap(partial(_jax_critic, 1.0))), run(value=critic))


def test_slow_compiling_is_announced_once(monkeypatch, caplog):
    monkeypatch.setattr(notices, "SILENT_SECONDS", 0.0)
    policy = gradsweep.JaxPolicy(lambda gain, obs: 7 * obs @ gain, np.zeros((1, 1), "f"))
    for count in (1, 0):
        caplog.clear()
        gradsweep.analyze(POINT, policy, **QUIET)
        assert caplog.text.count("gradsweep is compiling the rollout's backward pass") == count
