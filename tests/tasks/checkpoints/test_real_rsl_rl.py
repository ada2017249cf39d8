"""Files that rsl_rl's own runner wrote. Run with 2.3.3, 3.1.3, 4.0.1, 5.0.1 and 6.1.0."""

from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from saved_agents import assert_same, sampled, seeded, shaken
from tensordict import TensorDict

import gradsweep

runners = pytest.importorskip("rsl_rl.runners")
MAJOR = int(version("rsl-rl-lib").partition(".")[0])
KEYS = ["speed", "angle"]


def observe():
    return {"angle": 1 + 2 * torch.randn(64, 3), "speed": 0.02 * torch.randn(64, 2)}


def as_given(observation):
    if MAJOR == 2:
        return torch.cat([observation[key] for key in KEYS], -1)
    return TensorDict(observation, [64])


def configuration(std_type, head):
    widths, by_state = [16, 8], head == "state"
    config = {"algorithm": {"class_name": "PPO"}, "num_steps_per_env": 4, "save_interval": 1}
    if MAJOR < 4:
        policy = {"class_name": "ActorCritic", "activation": "selu", "noise_std_type": std_type}
        policy |= {"actor_hidden_dims": widths, "state_dependent_std": by_state}
        groups = {"policy": KEYS, "critic": ["angle"]}
        return config | {"policy": policy, "empirical_normalization": True, "obs_groups": groups}
    model = {"class_name": "MLPModel", "hidden_dims": widths, "obs_normalization": True}
    noise = {"stochastic": True, "noise_std_type": std_type, "state_dependent_std": by_state}
    if MAJOR > 4:
        name = {"free": "", "state": "Heteroscedastic", "squashed": "Squashed"}[head]
        details = {"action_range": (-0.5, 1.0)} if head == "squashed" else {"std_type": std_type}
        noise = {"distribution_cfg": {"class_name": f"{name}GaussianDistribution"} | details}
    config["obs_groups"] = {"actor": KEYS, "critic": ["angle"]}
    return config | {"actor": model | noise | {"activation": "selu"}, "critic": model}


@pytest.mark.filterwarnings("ignore:The `empirical_normalization`")
@pytest.mark.parametrize(
    ("std_type", "head", "since", "options"),
    [
        ("scalar", "free", 2, {}),
        ("log", "free", 2, {}),
        ("scalar", "state", 3, {"std_mapping": "none"}),
        ("log", "state", 3, {"std_mapping": "exp"}),
        ("log", "squashed", 6, {}),
    ],
)
def test_actions_equal_the_librarys_own(std_type, head, since, options, tmp_path):
    if since > MAJOR:
        pytest.skip(f"since version {since}")
    torch.manual_seed(0)
    first = as_given(observe())
    env = SimpleNamespace(num_envs=64, num_actions=2, cfg={}, device="cpu")
    env.get_observations = lambda: (first, {"observations": {}}) if MAJOR == 2 else first
    runner = runners.OnPolicyRunner(env, configuration(std_type, head))
    actor = shaken(runner.alg.policy if MAJOR < 4 else runner.alg.actor, 0.02)
    (runner.obs_normalizer if MAJOR == 2 else actor.update_normalization)(first)
    runner.current_learning_iteration, runner.logger_type, runner.logger = 7, "", mock.Mock()
    runner.save(tmp_path / "model_7.pt")

    observation = observe()
    seen = as_given(observation)
    if MAJOR < 4:
        expected = seeded(actor.act, runner.obs_normalizer.eval()(seen) if MAJOR == 2 else seen)
    else:
        expected = seeded(actor, seen, stochastic_output=True)
    agent = gradsweep.load_agent(tmp_path, activation="selu", keys=KEYS, **options)
    assert_same(sampled(agent.policy, observation), expected)
    assert agent.epoch == 7


@pytest.mark.skipif(MAJOR < 6, reason="run with version 6")
@pytest.mark.parametrize("learn_std", [True, False])
def test_the_optimizers_state_shows_whether_the_std_was_trained(learn_std, tmp_path):
    seen, config = as_given(observe()), configuration("log", "free")
    config["actor"]["distribution_cfg"]["learn_std"] = learn_std
    env = SimpleNamespace(num_envs=64, num_actions=2, cfg={}, device="cpu")
    env.get_observations = lambda: seen
    runner = runners.OnPolicyRunner(env, config)
    actor, runner.logger = runner.alg.actor, mock.Mock()
    actor.get_output_log_prob(actor(seen, stochastic_output=True)).sum().backward()
    runner.alg.optimizer.step()
    runner.save(tmp_path / "model_0.pt")
    policy = gradsweep.load_agent(tmp_path, activation="selu", keys=KEYS).policy
    assert policy.actor.std.requires_grad is learn_std
