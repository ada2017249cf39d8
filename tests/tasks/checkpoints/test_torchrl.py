"""Files of TorchRL's own actors and transforms."""

import math

import pytest
import torch
from saved_agents import assert_same, sampled, seeded, shaken
from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl.data import Bounded
from torchrl.envs import Compose, ObservationNorm, PendulumEnv, RewardScaling, VecNormV2
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, TanhNormal

import gradsweep
from gradsweep.envs import Pendulum

X = 2 * torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
BOUNDED = {"distribution": "tanh_normal", "bounds": (-0.5, 1.5)}
BY_STATE = {"std_mapping": "biased_softplus_1.0", "std_range": (1e-4, math.inf)}


def actor_of(network, bounded=True):
    return ProbabilisticActor(
        TensorDictModule(shaken(network), ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal if bounded else IndependentNormal,
        distribution_kwargs={"low": -0.5, "high": 1.5} if bounded else {},
    )


def by_state(**arguments):
    return nn.Sequential(MLP(3, 2, num_cells=[8, 4]), NormalParamExtractor(**arguments))


def flat():
    return nn.Sequential(nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 2), NormalParamExtractor("exp"))


def free():
    return nn.Sequential(MLP(3, 1, num_cells=[8]), AddStateIndependentNormalScale(1))


def normalizer(standard_normal=True):
    loc, scale = torch.tensor([0.5, -1.0, 0.0]), torch.tensor([2.0, 0.7, 1.3])
    return ObservationNorm(loc, scale, ["observation"], standard_normal=standard_normal)


def own_actions(actor, transform=None):
    data = TensorDict({"observation": X}, [len(X)])
    return seeded(actor.get_dist(data if transform is None else transform(data)).rsample)


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (by_state, {"activation": "tanh"} | BOUNDED | BY_STATE),
        (
            lambda: by_state(scale_mapping="biased_softplus_0.5", scale_lb=0.5),
            {"activation": "tanh", "std_mapping": "biased_softplus_0.5", "std_range": (0.5, 9)}
            | BOUNDED,
        ),
        (flat, BY_STATE | {"activation": "elu", "distribution": "normal", "std_mapping": "exp"}),
        (free, {"activation": "tanh"} | BOUNDED),
    ],
)
@pytest.mark.parametrize("standard_normal", [True, False])
def test_a_state_dict_gives_the_librarys_actions(network, options, standard_normal, tmp_path):
    actor, transform = actor_of(network(), "bounds" in options), normalizer(standard_normal)
    env = Compose(RewardScaling(0.0, 0.1), transform)
    saved = {"policy": actor.state_dict(), "env": env.state_dict(), "epoch": 4}
    torch.save(saved, tmp_path / "a.pt")
    agent = gradsweep.load_agent(tmp_path / "a.pt", **options)
    assert_same(sampled(agent.policy, X), own_actions(actor, transform))
    assert agent.epoch == 4


def test_a_pickled_or_live_actor_needs_no_description(tmp_path):
    actor, transform = actor_of(by_state()), normalizer()
    torch.save(actor, tmp_path / "actor.pt")
    torch.save(transform.state_dict(), tmp_path / "norm.pt")
    with pytest.raises(ValueError, match="unpickle"):
        gradsweep.load_agent(tmp_path / "actor.pt")
    loaded = gradsweep.load_agent(
        tmp_path / "actor.pt", normalizer=tmp_path / "norm.pt", unpickle=True
    )
    for policy in loaded.policy, gradsweep.Normalized(actor, transform):
        assert_same(seeded(policy(X).rsample), own_actions(actor, transform))


def test_a_state_dict_loads_into_the_users_own_actor(tmp_path):
    torch.save((actor := actor_of(by_state())).state_dict(), tmp_path / "a.pt")
    fresh = gradsweep.Normalized(actor_of(by_state()))
    policy = gradsweep.load_agent(tmp_path / "a.pt", fresh).policy
    assert_same(seeded(policy(X).rsample), own_actions(actor))


def test_the_live_actor_and_the_rebuilt_one_have_the_same_gradients(tmp_path):
    actor = actor_of(by_state())
    torch.save(actor.state_dict(), tmp_path / "a.pt")
    rebuilt = gradsweep.load_agent(tmp_path / "a.pt", activation="tanh", **BOUNDED, **BY_STATE)
    live, loaded = (
        gradsweep.analyze(
            Pendulum(), policy, horizon=3, trajectories=8, keep_gradients=True, curvature=[]
        )
        for policy in (gradsweep.Normalized(actor), rebuilt.policy)
    )
    for name in "pathwise_gradients", "score_gradients":
        torch.testing.assert_close(live[name].values, loaded[name].values, rtol=1e-3, atol=1e-5)


def test_an_actor_that_reads_several_entries_gets_them_by_name():
    network = MLP(2, 1, num_cells=[4])  # It joins its arguments.
    actor = TensorDictModule(network, ["thdot", "th"], ["action"])
    output = gradsweep.Normalized(actor)({"th": X[:, :1], "thdot": X[:, 1:2], "other": X})
    torch.testing.assert_close(output, network(X[:, [1, 0]]))
    with pytest.raises(ValueError, match=r"reads \['thdot', 'th'\].*\['th', 'other'\]"):
        gradsweep.Normalized(actor)({"th": X[:, :1], "other": X})


def test_a_module_with_several_outputs_is_not_taken_for_its_last():
    with pytest.raises(ValueError, match=r"writes \['loc', 'scale'\], and it is not clear"):
        gradsweep.Normalized(TensorDictModule(by_state(), ["observation"], ["loc", "scale"]))(X)
    trunk = TensorDictModule(nn.Linear(3, 4), ["observation"], ["hidden"])
    head = TensorDictModule(nn.Linear(4, 1), ["hidden"], ["state_value"])
    critic = gradsweep.Normalized(TensorDictSequential(trunk, head))
    assert_same(critic(X), head.module(trunk.module(X)))


def running_statistics():
    env = PendulumEnv().append_transform(VecNormV2(["th"]))
    env.reset()
    return env.state_dict()


@pytest.mark.filterwarnings("ignore:Support of VecNormV2")
@pytest.mark.parametrize(
    ("beside", "options", "message"),
    [
        (dict, {}, "does not record activation, distribution, bounds, std_mapping, std_range"),
        (running_statistics, None, "holds a VecNorm"),
        (lambda: Compose(normalizer(), normalizer()).state_dict(), None, "not clear which"),
    ],
)
def test_what_is_not_known_is_not_guessed(beside, options, message, tmp_path):
    torch.save({"actor": actor_of(by_state()).state_dict(), "env": beside()}, tmp_path / "a.pt")
    options = {"activation": "tanh"} | BOUNDED | BY_STATE if options is None else options
    with pytest.raises(ValueError, match=message):
        gradsweep.load_agent(tmp_path / "a.pt", **options)


def test_statistics_under_other_names_are_refused(tmp_path):
    saved = {"actor": actor_of(by_state()).state_dict(), "env": normalizer().state_dict()}
    torch.save(saved | {"state_mean": X[0]}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="holds state_mean, which"):
        gradsweep.load_agent(tmp_path / "a.pt", activation="tanh", **BOUNDED, **BY_STATE)


def test_a_safe_actor_clamps_its_samples_to_its_spec():
    module = TensorDictModule(by_state(), ["observation"], ["loc", "scale"])
    options = {
        "spec": Bounded(-0.5, 0.25, (1,)),
        "safe": True,
        "default_interaction_type": "random",
    }
    actor = ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=IndependentNormal, **options
    )
    expected = seeded(actor, TensorDict({"observation": X}, [len(X)]))["action"]
    assert (expected.min(), expected.max()) == (-0.5, 0.25)
    assert_same(sampled(gradsweep.Normalized(actor), X), expected)


@pytest.mark.filterwarnings("ignore:Support of VecNormV2")
def test_a_saved_transform_may_stay_with_the_environment(tmp_path):
    actor = actor_of(by_state())
    beside = {"env": running_statistics(), "norm": normalizer().state_dict()}
    torch.save({"actor": actor.state_dict()} | beside, tmp_path / "a.pt")
    options = {"activation": "tanh", "normalizer": False} | BOUNDED | BY_STATE
    assert_same(sampled(gradsweep.load_agent(tmp_path, **options).policy, X), own_actions(actor))
