import numpy as np
import pytest
import torch

import gradsweep
from gradsweep.policies import MLP, CategoricalMLP, Linear
from gradsweep.tasks.adapters.gymnasium_env import GymnasiumEnv, make
from gradsweep.tasks.environments import action_size, observation_size

gymnasium = pytest.importorskip("gymnasium")
from gymnasium import spaces  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
MODES = ["NextStep", "SameStep", "Disabled"]


class Counter(gymnasium.Env):
    """Pays its action and times out after three steps."""

    action_space = spaces.Box(-np.inf, np.inf, (1,))
    observation_space = spaces.Box(0, 9, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count = self.count + 1
        return self.count, float(action[0]), False, bool(self.count[0] == 3), {}


def vector(kind, mode, n=4):
    return gymnasium.vector.SyncVectorEnv([kind] * n, autoreset_mode=mode)


def constant(action):
    policy = Linear(1, 1)
    policy.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([action])})
    return policy


def test_score_is_right_and_the_result_says_that_nothing_else_applies():
    result = gradsweep.analyze(vector(Counter, "NextStep", 64), constant(0.0), horizon=5, sigma=1)
    score = result.sel(estimator="score")
    error = 4 * np.sqrt(score.variance.item() / 1024)
    assert score.gradient.values == pytest.approx([-(0 + 1 + 2), -3], abs=error)
    assert result.recommended == "score"
    assert "differentiable" in result.verdict.item()
    assert result.checks == ""


@pytest.mark.parametrize("mode", MODES)
def test_every_reset_mode_shows_the_value_function_the_last_observation(mode):
    settings = {"horizon": 8, "trajectories": 4, "sigma": 1e-6, "discount": 0.5, "curvature": []}
    result = gradsweep.analyze(
        vector(Counter, mode), constant(1.0), value=lambda x: 8 * x, **settings
    )
    assert result.loss == pytest.approx(-(1.75 + 0.125 * 8 * 3), abs=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_warm_up_never_starts_on_a_step_that_only_resets(mode):
    settings = {"horizon": 8, "trajectories": 4, "sigma": 1e-6, "warmup": 3, "curvature": []}
    if mode == "NextStep":
        with pytest.raises(ValueError, match="SameStep"):
            gradsweep.analyze(vector(Counter, mode), constant(1.0), **settings)
    else:
        result = gradsweep.analyze(vector(Counter, mode), constant(1.0), **settings)
        assert result.loss == pytest.approx(-3, abs=1e-4)


def test_structured_observations_masks_and_offset_actions():
    class Board(gymnasium.Env):
        action_space = spaces.Discrete(3, start=10)
        observation_space = spaces.Dict(
            cell=spaces.Discrete(4), image=spaces.Box(0, 255, (2, 2), np.uint8)
        )

        def reset(self, seed=None, options=None):
            observation = {"cell": 2, "image": np.ones((2, 2), np.uint8)}
            return observation, {"action_mask": np.array([0, 1, 0], np.int8)}

        def step(self, action):
            return self.reset()[0], float(action), True, False, self.reset()[1]

    env = vector(Board, "SameStep")
    assert observation_size(env) == {"cell": 4, "image": 4, "mask": 3}
    assert GymnasiumEnv(env).reset()["cell"][0].tolist() == [0, 0, 1, 0]
    policy = CategoricalMLP(observation_size(env), action_size(env), [3])
    assert gradsweep.analyze(env, policy, horizon=2, trajectories=8).loss == -11


@pytest.mark.parametrize(("name", "kind"), [("CartPole-v1", CategoricalMLP), ("Pendulum-v1", MLP)])
def test_registered_environments_repeat_and_pass_their_checks(name, kind):
    env = make(name, 4)
    policy = kind(observation_size(env), action_size(env), [3])
    first, second = (gradsweep.analyze(env, policy, horizon=12, trajectories=8) for _ in range(2))
    assert first.identical(second)
    assert gradsweep.check(env, policy, horizon=12, trajectories=8).passed


def test_near_seeds_share_no_episode():
    env = make("CartPole-v1", 4)
    assert len(torch.cat([env.reset(seed=0), env.reset(seed=1)]).unique(dim=0)) == 8


def test_a_single_environment_is_refused_with_a_way_out():
    with pytest.raises(TypeError, match="make_vec"):
        gradsweep.analyze(Counter(), constant(0.0))


def test_the_hint_on_warmup_works_on_cartpole():
    policy, settings = CategoricalMLP(4, 2, []), {"horizon": 2, "trajectories": 4, "warmup": 2}
    with pytest.raises(ValueError, match="make it with") as refusal:
        gradsweep.analyze(gymnasium.make_vec("CartPole-v1", 4), policy, **settings)
    hint = str(refusal.value).partition("make it with ")[2]
    env = eval(hint, {"gymnasium": gymnasium, "id": "CartPole-v1", "num_envs": 4})
    assert gradsweep.analyze(env, policy, **settings).loss == -2


def test_each_environment_keeps_its_own_autoreset_mode():
    late, at_once = (
        gymnasium.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": mode})
        for mode in ("NextStep", "SameStep")
    )
    wrapped = gymnasium.vector.VectorWrapper(late)
    found = [GymnasiumEnv(env).resets_late for env in (late, wrapped, at_once)]
    assert found == [True, True, False]


def test_actions_are_clipped_to_their_box():
    class HalfOpen(Counter):
        action_space = spaces.Box(np.float32([0]), np.float32([np.inf]))

    env, settings = vector(HalfOpen, "SameStep", 64), {"horizon": 1, "sigma": 1, "curvature": []}
    result = gradsweep.analyze(env, constant(0.0), **settings)
    assert result.loss == pytest.approx(-((2 * np.pi) ** -0.5), abs=0.06)  # The mean of max(a, 0)
    assert result.gradient.sel(estimator="score")[1] == pytest.approx(-0.5, abs=0.1)


@pytest.mark.parametrize(("clip_actions", "reward"), [(True, -0.1), (False, -0.9)])
def test_mountain_car_charges_for_the_clipped_action(clip_actions, reward):
    env = make("MountainCarContinuous-v0", 2, clip_actions)
    env.reset(seed=0)
    assert env.step(torch.tensor([[3.0], [-3.0]]))[1].tolist() == pytest.approx([reward] * 2)
