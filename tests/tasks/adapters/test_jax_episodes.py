"""Time limits and repeated actions in JAX. The libraries are stood in for by their conventions."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest

import gradsweep
from gradsweep.tasks.adapters.brax_envs import brax, playground

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
import jax_twins  # noqa: E402, F401 - makes XLA compile quickly

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

QUICK = {"horizon": 3, "trajectories": 8, "sigma": 1e-9, "curvature": [], "check": False}


class State(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    info: Any

    def replace(self, **changes):
        return self._replace(**changes)


class Counter:
    """The state goes 1, 2, 3, 4, and is also the reward. Its reset has other types than a step."""

    action_size = 1

    def __init__(self, fall=99):
        self.fall = fall

    def reset(self, key):
        return State(jnp.ones(1), 0, jnp.zeros(()), {})

    def step(self, state, action):
        x = state.obs + 1 + action
        return state.replace(obs=x, reward=x[0], done=(jnp.abs(x[0] - self.fall) < 0.5) * 1.0)


class Task(Counter):
    def __init__(self, fall=99, impl="jax", action_repeat=2, episode_length=1000):
        super().__init__(fall)
        self._config = SimpleNamespace(action_repeat=action_repeat, episode_length=episode_length)


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    registry = SimpleNamespace(
        ALL_ENVS=["count"], load=lambda _, config_overrides: Task(**config_overrides)
    )
    envs = SimpleNamespace(_envs=["count"], get_environment=lambda _, **options: Counter(**options))
    for name in ("brax", "mujoco_playground"):
        module = SimpleNamespace(__spec__=ModuleSpec(name, None), registry=registry, envs=envs)
        monkeypatch.setitem(sys.modules, name, module)


def analyze(env, value=None, **changes):
    policy = gradsweep.policies.OpenLoop(1, 3).double()
    found = gradsweep.analyze(env, policy, value=value, **QUICK | {"backend": "eager"} | changes)
    return found.loss.item(), *found.gradient.sel(estimator="pathwise").values


def hundredfold(observation):
    return 100 * observation[:, 0]


# The loss and its gradient, from the states 2, 3, 4, ... that two steps for each action reach.
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: playground("count"), (-27 - 700, -11 - 200, -7 - 200, -3 - 200)),
        (lambda: Task(episode_length=3), (-14 - 500, -7 - 200, -3 - 200, 0)),
        # A fall counts only in an action's last step, and outranks the time limit.
        (lambda: playground("count", fall=5, episode_length=4), (-14, -7, -3, 0)),
        (lambda: brax("count", fall=2, action_repeat=2, episode_length=2), (-305, -203, 0, 0)),
        (lambda: brax("count", episode_length=2), (-305, -102, -101, 0)),
    ],
)
def test_repeats_and_limits_are_those_of_the_training_wrapper(make, expected):
    assert analyze(make(), hundredfold) == pytest.approx(expected)


class Timed(Task):
    def reset(self, key):
        return super().reset(key).replace(info={"time_out": 0.0})

    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(info=state.info | {"time_out": state.done})


def test_a_tasks_own_time_out_is_valued():
    assert analyze(Timed(fall=2, action_repeat=1), hundredfold) == pytest.approx((-202, -101, 0, 0))


def test_a_repeat_must_be_a_count():
    with pytest.raises(ValueError, match="action_repeat must be a whole number of at least 1"):
        playground("count", action_repeat=0)


class Restarting(Counter):
    def __init__(self, random, keeps):
        self.random, self.keeps = random, keeps

    def reset(self, key):
        info = {"clock": 0, "truncation": False, "key": key, "home": jnp.ones(1)}
        return State(jnp.ones(1), 0.0, False, info | dict.fromkeys(self.keeps, jnp.ones(1)))

    def step(self, state, action):
        x, clock = state.obs + 1 + action, state.info["clock"] + 1
        key, draw = jax.random.split(state.info["key"])
        home, late = state.info["home"] + self.random * jax.random.normal(draw), clock == 3
        info = {"clock": clock % 3, "truncation": late, "key": key} | dict.fromkeys(self.keeps, x)
        return State(jnp.where(late, home, x), 0.0, late, state.info | info)


@pytest.mark.parametrize(("random", "backend"), [(0.0, "auto"), (1.0, "eager")])
def test_a_restart_is_found_whatever_its_keys_are_called(random, backend):
    with pytest.raises(ValueError, match="restarts itself when an episode times out"):
        analyze(Restarting(random, []), hundredfold, backend=backend)
    kept = Restarting(random, ["obs_before_reset"])
    assert analyze(kept, hundredfold, backend=backend) == pytest.approx((-400, -100, -100, -100))
