"""`JaxWindow` against `jax.grad` of its loss, and against `Window` on the same physics in torch."""

import logging
from collections import OrderedDict
from dataclasses import make_dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import gradsweep

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
import jax.numpy as jnp  # noqa: E402
from jax_twins import FIRST, TorchPolicy, apply, dynamics, observe, weights  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
ROWS, HORIZON, LIMIT = 16, 6, 4
SETTINGS = {"horizon": HORIZON, "discount": 0.9, "reward_scale": 0.5, "squash": 2.0}
CRITIC = np.array([0.7, -0.4])


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


class State(NamedTuple):
    x: Any
    obs: Any
    reward: Any
    done: Any
    info: Any


def physics(xp, x, age, action):
    """Some rows fall, and the others time out. Both start again."""
    x, reward = dynamics(xp, x, action, 1.0, 0 * x[:, 0])
    fell = x[:, 0] > 0.42
    late = (age + 1 >= LIMIT) & ~fell
    done, first = fell | late, xp.asarray(np.array(FIRST))
    return xp.where(done[:, None], first, x), (age + 1) * ~done, reward, done, late, observe(xp, x)


def step(state, action):
    x, age, reward, done, late, last = physics(jnp, state.x, state.info["age"], action)
    info = {"age": age, "truncation": late, "obs_before_reset": last}
    info["kink"] = jnp.linalg.norm(0 * x, axis=1)  # Only reported, and its derivative is NaN.
    return State(x, observe(jnp, x), reward, done, info)


def first_state():
    x = np.array(FIRST) + 0.05 * np.random.default_rng(0).standard_normal((ROWS, 4))
    zeros = np.zeros(ROWS, int)  # The reward's type changes in the first step.
    info = {"age": np.arange(ROWS) % 3, "truncation": zeros > 0, "kink": zeros}
    return State(x, observe(np, x), zeros, zeros > 0, info | {"obs_before_reset": observe(np, x)})


def critic(params, obs):
    return (obs["speeds"] ** 2 + obs["angles"]) @ params


def noise_of(key):
    return jax.random.normal(key, (HORIZON, ROWS, 2))


def loss(params, state, key):
    def one(carry, given):
        (state, weight), (noise, last) = carry, given
        mean, std = apply(params, state.obs)
        state = step(state, 2 * jnp.tanh(mean + std * noise))
        valued = state.info["truncation"] | (last & ~state.done)
        earned = 0.5 * state.reward + 0.9 * valued * critic(CRITIC, state.info["obs_before_reset"])
        return (state, jnp.where(state.done, 1.0, 0.9 * weight)), -weight * earned

    state = state._replace(reward=1.0 * state.reward, info=state.info | {"kink": jnp.zeros(ROWS)})
    columns = noise_of(key), jnp.arange(HORIZON) == HORIZON - 1
    (state, _), costs = jax.lax.scan(one, (state, jnp.ones(ROWS)), columns)
    return costs.sum(0).mean(), state


def record(window, state, key):
    x, age = torch.tensor(np.array(state.x)), torch.tensor(np.array(state.info["age"]))
    for noise in torch.tensor(np.array(noise_of(key))):
        action = window.sample(observe(torch, x), noise=noise)
        x, age, reward, done, late, last = physics(torch, x, age, action)
        window.record(reward, done, critic(torch.tensor(CRITIC), last) * (late | ~done))


def assert_close(found, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-8, 1e-11), found, expected)


@pytest.fixture(scope="module")
def shared():
    """Its first key is 1, so a later call with that key knows of no other window."""
    window = gradsweep.JaxWindow(step, apply, value=critic, **SETTINGS)
    with jax.enable_x64(True):
        window.grad(weights(), first_state(), jax.random.key(1), "score", value_params=CRITIC)
    return window


def test_windows_with_resets_and_a_critic_equal_jax_grad(shared):
    params, state, by_hand = (
        weights(),
        first_state(),
        jax.jit(jax.value_and_grad(loss, has_aux=True)),
    )
    for key in jax.random.split(jax.random.key(0), 3):
        out = shared.grad(params, state, key, "pathwise", value_params=CRITIC)
        (mean, state), grads = by_hand(params, state, key)
        assert_close((out.grads, out.result.loss.item(), out.state), (grads, mean, state))
        steps = jax.device_get(out.trajectories)
        assert steps.timed_out.any()
        fell = steps.done & ~steps.timed_out
        assert fell.any()
        assert_close(steps.next_value, critic(CRITIC, steps.next_obs) * ~fell)
        assert all(isinstance(x, jax.Array) for x in jax.tree.leaves((out.grads, out.trajectories)))
        params = {name: x - 0.05 * np.array(grads[name]) for name, x in params.items()}


@pytest.mark.parametrize(
    "estimator",
    ["score", "hybrid", "adaptive", "total_propagation", "ivw_h", "decay(0.5)", "truncate(2)"],
)
def test_it_equals_window_on_the_same_physics(shared, estimator):
    policy, key = TorchPolicy(), jax.random.key(1)
    twin = gradsweep.Window(policy, curvature=[], **SETTINGS)
    record(twin, first_state(), key)
    expected = twin.backward(estimator)
    out = shared.grad(weights(), first_state(), key, estimator, value_params=CRITIC)
    assert_close(out.grads, {name: x.grad.numpy() for name, x in policy.named_parameters()})
    for name in ("variance", "alpha"):
        assert_close(*(x[name].sel(estimator=estimator).item() for x in (out.result, expected)))
    if estimator != "adaptive":
        assert out.result.verdict.item() == expected.verdict.item()


def test_update_equals_windows_and_compiles_only_the_first_time(caplog):
    policy, optimizer = TorchPolicy(), optax.adam(0.01)
    twin, adam = gradsweep.Window(policy, **SETTINGS), torch.optim.Adam(policy.parameters(), 0.01)
    window = gradsweep.JaxWindow(step, apply, value=critic, every=2, **SETTINGS)
    params, state, opt_state = weights(), first_state(), optimizer.init(weights())
    for k, key in enumerate(jax.random.split(jax.random.key(2), 3)):
        record(twin, state, key)
        expected = twin.update(adam)
        with jax.log_compiles(k > 0), caplog.at_level(logging.WARNING):
            out = window.update(params, state, key, optimizer, opt_state, value_params=CRITIC)
        params, state, opt_state = out.params, out.state, out.opt_state
        assert out.result.update_steps == expected.update_steps > 1
        assert_close(params, {name: x.detach().numpy() for name, x in policy.named_parameters()})
    assert "Compiling" not in caplog.text


class Inner:
    def step(self, state, action):
        x = state.x + action
        late = jnp.arange(len(x)) % 2 == 0
        return State(
            x, x, -(x[:, 0] ** 2), late, {"truncation": late, "time": state.info["time"] + 1}
        )


class AutoResetWrapper:
    """It overwrites the last observation, as Brax's does."""

    env = Inner()

    def step(self, state, action):
        state = self.env.step(state, action)
        x = jnp.where(state.done[:, None], 0.0, state.x)
        return state._replace(x=x, obs=x)


def small_state():
    no = np.zeros(4, bool)
    return State(np.ones((4, 1)), np.ones((4, 1)), np.zeros(4), no, {"truncation": no, "time": 0.0})


def linear(params, obs):
    return obs @ params


def test_a_time_out_is_valued_before_a_wrappers_reset_or_refused():
    wrapper, key, gain = AutoResetWrapper(), jax.random.key(0), np.full((1, 1), 0.5)
    window = gradsweep.JaxWindow(jax.jit(wrapper.step), linear, value=linear, horizon=1, sigma=0.1)
    out = window.grad(gain, small_state(), key, "pathwise", value_params=np.array([3.0]))
    x = 1.5 + 0.1 * np.array(jax.random.normal(key, (4,)))
    assert_close(out.grads.item(), np.mean(2 * x - 3))
    assert isinstance(wrapper.env, Inner)
    hidden = gradsweep.JaxWindow(lambda *xs: wrapper.step(*xs), linear, value=linear, horizon=1)
    with pytest.raises(ValueError, match="obs_before_reset"):
        hidden.grad(gain, small_state(), key, value_params=np.array([3.0]))


def test_keys_frozen_leaves_and_float32_compile_only_the_first_time(caplog):
    def gusty(state, action):
        key, own = jax.random.split(state.info["key"])
        x = state.x + action + jax.random.normal(own, (4, 1))
        return State(x, x, -(x[:, 0] ** 2), state.done, {"key": key})

    def normalised(params, obs):
        return (obs - params["mean"]) @ params["gain"]

    with jax.enable_x64(False):
        window = gradsweep.JaxWindow(gusty, normalised, frozen="mean", horizon=3)
        state = small_state()._replace(info={"key": jax.random.key(0)})
        params = {"gain": jnp.ones((1, 1)), "mean": jnp.ones(1)}
        for k, key in enumerate(jax.random.split(jax.random.key(1), 3)):
            with jax.log_compiles(k > 0), caplog.at_level(logging.WARNING):
                out = window.grad(params, state, key, "state_clip(1)")
            state = out.state
    assert "Compiling" not in caplog.text
    assert out.grads["mean"].item() == 0 != out.grads["gain"].item()


def test_a_step_with_no_backward_pass_leaves_the_score():
    def looped(state, action):
        return Inner().step(state, jax.lax.while_loop(lambda x: x.max() > 9, jnp.sqrt, action))

    window = gradsweep.JaxWindow(looped, linear, horizon=2)
    given = np.ones((1, 1)), small_state(), jax.random.key(0)
    assert_close(window.grad(*given, "hybrid").grads, window.grad(*given, "score").grads)
    with pytest.raises(ValueError, match="JAX cannot go back"):
        window.grad(*given, "pathwise")


def test_rows_that_share_a_statistic_are_refused():
    def normalised(state, action):
        state = Inner().step(state, action)
        return state._replace(reward=state.reward / state.reward.std())

    window = gradsweep.JaxWindow(normalised, linear, horizon=2)
    with pytest.raises(ValueError, match="another row's actions"):
        window.grad(np.ones((1, 1)), small_state(), jax.random.key(0), "score")


def test_an_update_depends_on_its_arguments_even_after_an_error(shared):
    def updated(params, state):
        given = jax.random.key(1), sgd, sgd.init(params)
        return shared.update(params, state, *given, value_params=CRITIC, reuse=False).params

    sgd, state = optax.sgd(0.1), first_state()
    expected = updated(weights(), state)
    updated(weights(seed=1), state)
    with pytest.raises(ValueError, match="at least 2 environments"):
        updated(weights(), jax.tree.map(lambda x: x[0], state))
    assert_close(updated(weights(), state), expected)


def test_results_go_into_a_log(shared, tmp_path):
    with gradsweep.Log(tmp_path / "loop.zarr") as log:
        out = shared.grad(weights(), first_state(), jax.random.key(0), value_params=CRITIC)
        log.append(out.result)
    assert gradsweep.open_results(tmp_path / "loop.zarr").loss.item() == out.result.loss.item()


def test_misuse_names_its_cause():
    window, key = gradsweep.JaxWindow(Inner().step, linear, horizon=2), jax.random.key(0)
    with pytest.raises(TypeError, match="between your jitted functions"):
        jax.jit(lambda x: window.grad(x, small_state(), key).grads)(np.ones((1, 1)))
    with pytest.raises(ValueError, match="at least 2 environments"):
        window.grad(np.ones((1, 1)), State(np.ones(1), np.ones(1), 0.0, False, {}), key)
    opaque = jax.tree_util.Partial(abs, np.ones((4, 1)))
    with pytest.raises(TypeError, match="an observation must be an array, or dictionaries"):
        window.grad(np.ones((1, 1)), small_state()._replace(obs=opaque), key)
    with pytest.raises(ValueError, match="measures no step_search"):
        gradsweep.JaxWindow(step, apply, step_search=True)


def drifting(observe=lambda x: x, reward=lambda state: 0, **info):
    """A step of points that their actions move, and its first state in float32."""

    def step(state, action):
        x = state.x + action
        return state._replace(x=x, obs=observe(x), reward=reward(state) - x[:, 0] ** 2)

    x = np.linspace(1, 2, ROWS, dtype="f")[:, None]
    return step, State(x, observe(x), np.zeros(ROWS, "f"), np.zeros(ROWS, bool), info)


GAIN, KEY = np.full((1, 1), -0.3), np.zeros(2, np.uint32)


def test_an_observation_may_be_a_dataclass():
    seen = jax.tree_util.register_dataclass(make_dataclass("Seen", ["x"]))
    grads = []
    for nest, policy in (lambda x: x, linear), (seen, lambda gain, obs: obs.x @ gain):
        step, state = drifting(nest)
        grads.append(gradsweep.JaxWindow(step, policy, horizon=3).grad(GAIN, state, KEY).grads)
    np.testing.assert_allclose(*grads, rtol=1e-6)


def test_a_repeated_key_is_pooled_once_and_a_time_out_is_no_fall():
    drift, state = drifting(age=np.arange(ROWS) % 4, truncation=np.zeros(ROWS, bool))

    def timed(state, action):
        late = state.info["age"] == 3
        info = {"age": (state.info["age"] + 1) % 4, "truncation": late}
        return drift(state, action)._replace(done=late, info=info)

    window = gradsweep.JaxWindow(timed, linear, horizon=3)
    results = [window.grad(GAIN, state, jax.random.key(k)).result for k in (0, 1, 1, 1, 2)]
    assert [x.pooled_updates.item() for x in results] == [1, 2, 2, 2, 3]
    assert results[-1].jump == ""


def test_a_fall_outranks_a_time_out_on_the_same_step():
    rows = np.arange(ROWS)
    step, state = drifting(truncated=rows < 8, terminated=rows < 4, final_obs=np.ones((ROWS, 1)))
    window = gradsweep.JaxWindow(step, linear, value=linear, horizon=1)
    steps = window.grad(GAIN, state, KEY, "score", value_params=np.array([3.0])).trajectories
    assert steps.next_value[0, :8].tolist() == [0] * 4 + [3] * 4


def test_numpys_float64_and_pixels_in_an_ordered_dictionary_are_read_as_jax_reads_them():
    def observe(x):
        return OrderedDict(x=x, pixel=jnp.full(x.shape, 200, jnp.uint8))

    with jax.enable_x64(False):
        step, state = drifting(observe)
        window = gradsweep.JaxWindow(step, lambda p, obs: obs["pixel"] @ p, horizon=1, sigma=1.0)
        out = window.grad(GAIN, state, KEY, "score")
        noise = jax.random.normal(KEY, (1, ROWS, 1))
        np.testing.assert_allclose(out.trajectories.action, noise - 60, 1e-6)
    assert out.state.x.dtype == np.float32
    np.testing.assert_array_equal(out.trajectories.obs["x"][0], state.x)


def test_a_frozen_normaliser_with_an_integer_count_passes_through_optax():
    def normalised(params, obs):
        return (obs - params["statistics"]["mean"]) @ params["gain"]

    step, state = drifting()
    params = {"gain": GAIN, "statistics": {"mean": np.ones(1), "count": np.uint32(2**31 + 1)}}
    optimizer = optax.chain(optax.clip_by_global_norm(1e-3), optax.sgd(1.0))
    window = gradsweep.JaxWindow(step, normalised, frozen="statistics", horizon=1)
    out = window.update(params, state, KEY, optimizer, optimizer.init(params), reuse=False)
    assert_close(out.params, params | {"gain": GAIN - 1e-3})


def test_a_float_is_not_rounded_where_the_first_state_had_an_integer():
    step, state = drifting(reward=lambda state: state.info["bonus"])
    window = gradsweep.JaxWindow(step, linear, horizon=1, check=False, estimators=["score"])
    first, second = (
        window.grad(GAIN, state._replace(info={"bonus": x}), KEY, "score").result for x in (0, 0.5)
    )
    assert_close(second.loss.item(), first.loss.item() - 0.5)


def test_a_row_that_is_not_finite_is_left_out_and_a_shared_clock_clips_no_row():
    def reward(state):
        return 1e6 * state.info["clock"] + 0 * jnp.sqrt(1.99 - state.x[:, 0])

    step, state = drifting(reward=reward, clock=0.0)
    window = gradsweep.JaxWindow(step, linear, horizon=2, sigma=1e-9)
    plain, clipped = (window.grad(GAIN, state, KEY, x) for x in ("pathwise", "state_clip(100)"))
    expected = np.mean(np.float64(state.x[:-1]) ** 2) * (2 * 0.7 + 4 * 0.7**3)
    np.testing.assert_allclose([plain.grads.item(), clipped.grads.item()], expected, 1e-7)
    assert plain.result.nonfinite.sel(estimator="pathwise") == 1
