"""rsl_rl's layouts, written here. `test_real_rsl_rl.py` confirms them with the library."""

import pytest
import torch
from mineral_runs import affine, linear
from saved_agents import assert_same, drawn, sampled

import gradsweep
from gradsweep.envs import Pendulum

X = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
MEAN, STD = torch.tensor([[0.5, -1.0, 0.0]]), torch.tensor([[2.0, 0.05, 1.0]])
STATISTICS = {"_mean": MEAN, "_var": STD**2, "_std": STD, "count": torch.tensor(9)}
NOISE = torch.tensor([0.4])
TRAINED = {0: {"step": torch.tensor(3.0), "exp_avg": NOISE}}
FIXED = {1: {"step": torch.tensor(3.0), "exp_avg": torch.ones(5, 3)}}


def write(path, version, extra, outputs=1, state=TRAINED, **beside):
    """Returns the network's output for `X`."""
    name, normalizer = (
        ("mlp", "obs_normalizer") if version > 3 else ("actor", "actor_obs_normalizer")
    )
    weights = linear(f"{name}.0", 3, 5) | linear(f"{name}.2", 5, outputs) | extra
    saved = {"iter": 50, "infos": None, "optimizer_state_dict": {"state": state}} | beside
    if version == 2:
        saved["obs_norm_state_dict"] = STATISTICS
    else:
        weights |= {f"{normalizer}.{key}": value for key, value in STATISTICS.items()}
    if version > 3:
        saved |= {"actor_state_dict": weights, "critic_state_dict": linear("mlp.0", 9, 1)}
    else:
        saved["model_state_dict"] = weights | linear("critic.0", 9, 1)
    torch.save(saved, path)
    return affine(
        weights, f"{name}.2", affine(weights, f"{name}.0", (X - MEAN) / (STD + 0.01)).tanh()
    )


@pytest.mark.parametrize(
    ("version", "std"),
    [
        (2, {"std": NOISE}),
        (3, {"log_std": NOISE.log()}),
        (4, {"std": NOISE}),
        (6, {"distribution.std_param": NOISE}),
        (6, {"distribution.log_std_param": NOISE.log()}),
    ],
)
def test_each_version_brings_its_std_and_its_normaliser(version, std, tmp_path):
    mean = write(tmp_path / "model_50.pt", version, std)
    agent = gradsweep.load_agent(tmp_path, activation="tanh")
    assert_same(sampled(agent.policy, X), drawn(mean, NOISE))
    assert agent.epoch == 50


def test_a_std_from_the_network_and_a_clamp_are_given_by_the_user(tmp_path):
    mean, log_std = write(tmp_path / "a.pt", 6, {}, outputs=4).chunk(2, -1)
    options = {
        "activation": "tanh",
        "std_mapping": "exp",
        "bounds": ([-1, 0], 0.5),
        "keys": ["b", "a"],
    }
    policy = gradsweep.load_agent(tmp_path / "a.pt", **options).policy
    observation = {"a": X[:, 2:], "b": X[:, :2], "critic": X}
    assert_same(
        sampled(policy, observation),
        drawn(mean, log_std.exp()).clamp(max=0.5).maximum(torch.tensor([-1, 0])),
    )


def test_a_squashed_actor_brings_its_range(tmp_path):
    box = {
        "distribution.range_scale": torch.tensor(2.0),
        "distribution.range_offset": torch.tensor(1.0),
    }
    mean, raw = write(tmp_path / "a.pt", 6, box, outputs=2).chunk(2, -1)
    std = (-5 + 7 * (1 + raw.tanh()) / 2).exp()
    policy = gradsweep.load_agent(tmp_path / "a.pt", activation="tanh").policy
    assert_same(sampled(policy, X), 1 + 2 * drawn(mean, std).tanh(), 1e-5)


def test_a_clamp_in_the_policy_equals_one_in_the_simulator(tmp_path):
    class Clamping(Pendulum):
        def transition(self, state, action):
            return super().transition(state, action.clamp(-0.3, 0.2))

    write(tmp_path / "a.pt", 6, {"distribution.std_param": NOISE})
    inside, outside = (
        gradsweep.analyze(
            env,
            gradsweep.load_agent(
                tmp_path / "a.pt", activation="tanh", bounds=bounds
            ).policy.double(),
            horizon=4,
            trajectories=32,
            keep_gradients=True,
            backend="recorded",
        )
        for env, bounds in [(Pendulum(), (-0.3, 0.2)), (Clamping(), None)]
    )
    assert inside.backend == outside.backend == "recorded"
    assert inside.pathwise_gradients.values[:, 0].any()  # The std's
    for name in "pathwise_gradients", "score_gradients":
        torch.testing.assert_close(inside[name].values, outside[name].values, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"std": NOISE}, {}, "does not record the activation"),
        ({"std": NOISE}, {"activation": "elo"}, "did you mean 'elu'"),
        ({}, {"activation": "elu"}, "no std of its own"),
        ({}, {"activation": "elu", "std_mapping": "exp", "learn_std": False}, "for a free std"),
        ({"std": NOISE}, {"activation": "elu", "std_mapping": "exp"}, "std_mapping is none"),
        ({"std": NOISE}, {"activation": "elu", "bounds": 3}, "bounds: "),
        ({"std": NOISE, "rnn.rnn.weight_ih_l0": X}, {"activation": "elu"}, "holds rnn.rnn.weight"),
    ],
)
def test_what_is_not_known_is_not_guessed(extra, options, message, tmp_path):
    write(tmp_path / "a.pt", 4, extra)
    with pytest.raises(ValueError, match=message):
        gradsweep.load_agent(tmp_path / "a.pt", **options)


def test_the_entries_of_a_dict_observation_are_not_guessed(tmp_path):
    write(tmp_path / "a.pt", 4, {"std": NOISE})
    with pytest.raises(ValueError, match="give `keys`"):
        gradsweep.load_agent(tmp_path, activation="elu").policy({"a": X[:, :1], "b": X[:, 1:]})


@pytest.mark.parametrize(
    ("name", "state", "given", "learns"),
    [
        ("distribution.std_param", TRAINED, None, True),
        ("distribution.std_param", FIXED, None, False),
        ("distribution.log_std_param", {0: FIXED[1]}, None, False),
        ("distribution.log_std_param", {}, False, False),
        ("distribution.std_param", FIXED, True, True),
        ("std", {}, None, True),
    ],
)
def test_a_std_that_training_held_fixed_takes_no_gradient(name, state, given, learns, tmp_path):
    write(tmp_path / "a.pt", 6, {name: NOISE}, state=state)
    policy = gradsweep.load_agent(tmp_path, activation="tanh", learn_std=given).policy
    settings = {"horizon": 2, "trajectories": 4, "curvature": [], "check": False}
    result = gradsweep.analyze(Pendulum(), policy, backend="eager", **settings)
    assert result.gradient.shape[-1] == (3 * 5 + 5) + (5 + 1) + learns


def test_without_an_optimizers_state_only_an_uneven_std_shows_that_it_was_trained(tmp_path):
    write(tmp_path / "a.pt", 6, {"distribution.std_param": torch.ones(2)}, 2, state={})
    with pytest.raises(ValueError, match="Give `learn_std`"):
        gradsweep.load_agent(tmp_path, activation="tanh")
    write(tmp_path / "a.pt", 6, {"distribution.std_param": torch.tensor([1, 0.9])}, 2, state={})
    assert gradsweep.load_agent(tmp_path, activation="tanh").policy.actor.std.requires_grad


def test_a_tensor_beside_the_actor_is_refused_until_it_is_set_aside(tmp_path):
    mean = write(tmp_path / "a.pt", 4, {"std": NOISE}, infos={"action_gain": NOISE})
    with pytest.raises(ValueError, match=r"infos\.action_gain.*ignore: \[infos\]"):
        gradsweep.load_agent(tmp_path, activation="tanh")
    policy = gradsweep.load_agent(tmp_path, activation="tanh", ignore="infos").policy
    assert_same(sampled(policy, X), drawn(mean, NOISE))


def test_a_compiled_actor_loads(tmp_path):
    mean = write(tmp_path / "a.pt", 4, {"std": NOISE})
    saved = torch.load(tmp_path / "a.pt")
    saved["actor_state_dict"] = {f"_orig_mod.{k}": x for k, x in saved["actor_state_dict"].items()}
    torch.save(saved, tmp_path / "a.pt")
    policy = gradsweep.load_agent(tmp_path, activation="tanh").policy
    assert_same(sampled(policy, X), drawn(mean, NOISE))
