"""Stable-Baselines3's layouts, written here. `test_real_sb3.py` confirms them with the library."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from mineral_runs import affine, linear
from saved_agents import assert_same, drawn, sampled
from sb3_files import VecNormalize, serialized, write_zip
from torch import nn

import gradsweep
from gradsweep.tasks.checkpoints.pickles import read_pickle

X = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
BEHIND_VECNORMALIZE = {"_last_original_obs": serialized(np.zeros(3))}


def on_policy(outputs=1):
    weights = linear("mlp_extractor.policy_net.0", 3, 5) | linear("action_net", 5, outputs)
    return weights | linear("mlp_extractor.value_net.0", 3, 4) | linear("value_net", 4, 1)


def head(weights, x, activation=torch.tanh):
    return affine(
        weights, "action_net", activation(affine(weights, "mlp_extractor.policy_net.0", x))
    )


def test_ppo_brings_its_std_activation_normaliser_and_clamp(tmp_path):
    weights, statistics = on_policy() | {"log_std": torch.tensor([-0.5])}, VecNormalize()
    path, arguments = tmp_path / "ppo_64_steps.zip", serialized({"activation_fn": nn.ReLU})
    write_zip(path, weights, policy_kwargs=arguments, **BEHIND_VECNORMALIZE)
    with pytest.raises(ValueError, match="trained behind VecNormalize"):
        gradsweep.load_agent(path)

    def expected(x):
        return drawn(head(weights, x, torch.relu), np.exp(-0.5)).clamp(-0.5, 1.5)

    assert_same(sampled(gradsweep.load_agent(path, normalizer=False).policy, X), expected(X))
    (tmp_path / "ppo_vecnormalize_64_steps.pkl").write_bytes(pickle.dumps(statistics))
    agent = gradsweep.load_agent(path)
    assert_same(sampled(agent.policy, X), expected(statistics.normalize_obs(X)))
    assert agent.epoch == 64
    rewards_only = gradsweep.load_agent(path, normalizer=VecNormalize(norm_obs=False))
    assert_same(sampled(rewards_only.policy, X), expected(X))


def test_discrete_actions_and_a_dict_observation_in_the_order_of_its_space(tmp_path):
    weights, space = on_policy(4), Dict([("b", Box(-1, 1, (2,))), ("a", Box(-1, 1, (1,)))])
    write_zip(tmp_path / "a.zip", weights, actions=Discrete(4), observations=space)
    output = gradsweep.load_agent(tmp_path / "a.zip").policy({"a": X[:, 2:], "b": X[:, :2]})
    assert_same(output.probs, head(weights, X).softmax(-1))


def test_sac_and_td3_squash_into_the_box(tmp_path):
    sac = (
        linear("actor.latent_pi.0", 3, 5) | linear("actor.mu", 5, 1) | linear("critic.qf0.0", 4, 1)
    )
    sac |= {name: 5 * x for name, x in linear("actor.log_std", 5, 1).items()}
    write_zip(tmp_path / "sac.zip", sac, "sac", **BEHIND_VECNORMALIZE)
    code = affine(sac, "actor.latent_pi.0", X).relu()
    sample = drawn(
        affine(sac, "actor.mu", code), affine(sac, "actor.log_std", code).clamp(-20, 2).exp()
    )
    with pytest.warns(gradsweep.GradsweepWarning, match="does not show whether"):
        policy = gradsweep.load_agent(tmp_path / "sac.zip").policy
    assert_same(sampled(policy, X), 0.5 + sample.tanh(), 1e-5)

    td3 = (
        linear("actor.mu.0", 3, 5) | linear("actor.mu.2", 5, 1) | linear("actor_target.mu.0", 3, 5)
    )
    write_zip(tmp_path / "td3.zip", td3, "td3")
    mean = affine(td3, "actor.mu.2", affine(td3, "actor.mu.0", X).relu())
    assert_same(gradsweep.load_agent(tmp_path / "td3.zip").policy(X), 0.5 + mean.tanh())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_sde": True}, "use_sde"),
        ({"module": "dqn"}, "dqn.policies"),
        ({"actions": MultiBinary(2)}, "actions are MultiBinary"),
        ({"observations": Box(0, 255, (3, 4, 4), np.uint8)}, "image"),
        ({"policy_kwargs": serialized({"activation_fn": VecNormalize})}, "activation_fn"),
        ({"policy_kwargs": serialized({"features_extractor_class": nn.Flatten})}, "extractor"),
        ({"policy_kwargs": serialized(b"\x80\x05junk")}, "damaged"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused(change, message, tmp_path):
    write_zip(tmp_path / "a.zip", on_policy() | {"log_std": torch.zeros(1)}, **change)
    with pytest.raises(ValueError, match=message):
        gradsweep.load_agent(tmp_path / "a.zip")


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickle_gives_its_arrays_and_runs_nothing(protocol, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    array = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    found = read_pickle(pickle.dumps({"a": array, "n": np.int64(3), "touch": Touch()}, protocol))
    assert (found["a"].tolist(), found["n"]) == (array.tolist(), 3)
    assert not (tmp_path / "ran").exists()
