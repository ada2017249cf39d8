"""Files that Stable-Baselines3 itself wrote. Run with 2.9.2."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from saved_agents import assert_same, sampled, seeded, shaken
from torch import nn

import gradsweep

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.callbacks import CheckpointCallback  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402


def pendulum():
    return gymnasium.make("Pendulum-v1")


def cartpole():
    return gymnasium.make("CartPole-v1")


def lopsided():
    """A dict observation whose keys are not sorted, and a box of actions that is off centre."""
    env = gymnasium.wrappers.RescaleAction(pendulum(), np.float32(-0.3), np.float32(1.7))
    space = Dict([("speed", Box(-8, 8, (1,))), ("angle", Box(-1, 1, (2,)))])
    return gymnasium.wrappers.TransformObservation(
        env, lambda x: {"speed": x[2:], "angle": x[:2]}, space
    )


def tensors(observation):
    if isinstance(observation, dict):
        return {key: torch.as_tensor(observation[key]) for key in sorted(observation)}
    return torch.as_tensor(observation)


ON_POLICY, OFF_POLICY = {"n_steps": 8}, {"buffer_size": 1000, "learning_starts": 1000}
WIDE = {"net_arch": {"pi": [16, 8, 8], "vf": [4]}, "activation_fn": nn.ELU}


@pytest.mark.parametrize(
    ("algorithm", "make", "normalize", "arguments"),
    [
        ("PPO", pendulum, None, ON_POLICY),
        ("PPO", pendulum, {"clip_obs": 1.5, "epsilon": 0.1}, ON_POLICY | {"policy_kwargs": WIDE}),
        ("PPO", cartpole, {}, ON_POLICY),
        ("A2C", lopsided, {"norm_obs_keys": ["speed"]}, {"policy_kwargs": {"net_arch": []}}),
        ("A2C", pendulum, {"norm_obs": False}, {}),
        ("SAC", lopsided, {}, OFF_POLICY | {"policy_kwargs": {"net_arch": [32, 32]}}),
        ("TD3", lopsided, None, OFF_POLICY | {"policy_kwargs": {"net_arch": [32]}}),
        ("DDPG", pendulum, {}, OFF_POLICY | {"policy_kwargs": {"net_arch": [32]}}),
    ],
)
def test_actions_equal_the_librarys_own(algorithm, make, normalize, arguments, tmp_path):
    env = DummyVecEnv([make] * 8)
    env = env if normalize is None else VecNormalize(env, **normalize)
    policy = "MultiInputPolicy" if make is lopsided else "MlpPolicy"
    model = getattr(sb3, algorithm)(policy, env, seed=0, **arguments)
    shaken(model.policy)
    model.learn(64, CheckpointCallback(4, tmp_path, save_vecnormalize=True))
    model.save(tmp_path / "model.zip")
    seen = raw = env.reset()
    options = {"normalizer": False} if algorithm == "TD3" else {}
    if normalize is not None:
        raw, options = env.get_original_obs(), {"normalizer": tmp_path / "stats.pkl"}
        env.save(tmp_path / "stats.pkl")
        # The on-policy algorithms refuse, and the others warn.
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises((ValueError, gradsweep.GradsweepWarning), match="VecNormalize"),
        ):
            gradsweep.load_agent(tmp_path / "model.zip")

    for agent in (
        gradsweep.load_agent(tmp_path / "model.zip", **options),
        gradsweep.load_agent(model),
    ):
        assert_same(sampled(agent.policy, tensors(raw)), seeded(model.predict, seen)[0])
    if normalize is not None:  # The callback's file of statistics is found by its name.
        assert gradsweep.load_agent(tmp_path / "rl_model_32_steps.zip").epoch == 32


@pytest.mark.parametrize(
    ("algorithm", "make", "arguments", "message"),
    [("PPO", pendulum, {"use_sde": True}, "use_sde"), ("DQN", cartpole, {}, "dqn.policies")],
)
def test_what_cannot_be_rebuilt_is_refused(algorithm, make, arguments, message):
    with pytest.raises(ValueError, match=message):
        gradsweep.load_agent(getattr(sb3, algorithm)("MlpPolicy", make(), **arguments))
