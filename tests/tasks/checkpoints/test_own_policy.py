import io
from pathlib import Path

import pytest
import torch
from foreign_actors import DiffRLStatistics, DiffRLStyleActor, MineralStatistics, MineralStyleActor
from torch import nn

import gradsweep
from gradsweep import Normalized
from gradsweep.policies import MLP

X = torch.linspace(-2, 3, 12).reshape(4, 3)
MEAN, STD = torch.tensor([0.5, -1.0, 2.0]), torch.tensor([2.0, 0.5, 1.0])
FROM_TRAINING = {
    "optimizer_state_dict": {"state": {0: {"exp_avg": X}}, "param_groups": [{"betas": (0.9, 0.9)}]},
    "scaler": {"scale": 65536.0, "growth_factor": 2.0},
    "config": {"hidden": [4], "action_std": 0.5, "mass_range": [0.5, 2.0]},
    "qf1": {"weight": X},
    "critic_obs_mean": MEAN,
    "log_alpha": torch.zeros(1),
    "mean_reward": torch.tensor(3.0),
    "losses": [0.5, 0.2],
    "torch_state": torch.get_rng_state(),
    "gamma": 0.99,
}


def saved(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(policy, content, **options):
    Path("checkpoint.pt").write_bytes(content)
    return gradsweep.load_agent("checkpoint.pt", policy, **options).policy


@pytest.mark.parametrize(
    "layout",
    [
        lambda weights: weights,
        lambda weights: {"iteration": 3, "policy": weights, "optimizer": {"state": {}}},
        lambda weights: {"model_state_dict": weights, "grad_norm": {"max": 1.0}},
        lambda weights: {"actor": weights, "obs_rms": None, "ret_rms": {"mean": X}, "encoder": {}},
        lambda weights: {f"module.{name}": value for name, value in weights.items()},
        lambda weights: {f"_orig_mod.module.{name}": value for name, value in weights.items()},
        lambda weights: {"actor": {f"module._orig_mod.module.{k}": x for k, x in weights.items()}},
        lambda weights: {k.replace("s.", "s.module._orig_mod."): x for k, x in weights.items()},
        lambda weights: {"model": weights} | FROM_TRAINING,
        lambda weights: {f"_orig_mod.{name}": value.double() for name, value in weights.items()},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_common_layouts_load(layout, zipped):
    trained = MLP(3, 2, [4])
    content = saved(layout(trained.state_dict()), _use_new_zipfile_serialization=zipped)
    assert torch.equal(loaded(MLP(3, 2, [4]), content)(X), trained(X))


def test_minerals_layout_brings_its_normaliser_and_encoder():
    actor, rms = MineralStyleActor(5, 2), nn.ModuleDict({"obs": MineralStatistics(3)})
    encoder = nn.ModuleDict({"obs": nn.Linear(3, 5)})
    parts = {"actor": actor, "obs_rms": rms, "encoder": encoder}
    content = saved({name: part.state_dict() for name, part in parts.items()})

    fresh = Normalized(MineralStyleActor(5, 2), encoder={"obs": nn.Linear(3, 5)})
    expected = actor(encoder["obs"](rms["obs"].normalize(X)))[0]
    torch.testing.assert_close(loaded(fresh, content)(X)[0], expected)
    with pytest.raises(ValueError, match="policy has no encoder"):
        loaded(MineralStyleActor(5, 2), content)


def test_a_second_checkpoint_replaces_the_first_ones_normaliser():
    policy = MineralStyleActor(3, 2)
    for _ in range(2):
        actor, rms = MineralStyleActor(3, 2), nn.ModuleDict({"obs": MineralStatistics(3)})
        content = saved({"actor": actor.state_dict(), "obs_rms": rms.state_dict()})
        policy = loaded(policy, content)
        torch.testing.assert_close(policy(X)[0], actor(rms["obs"].normalize(X))[0])


def test_a_normalized_policy_reloads_its_own_state():
    trained, fresh = (Normalized(MLP(3, 2, [4]), MineralStatistics(3)) for _ in range(2))
    assert torch.equal(loaded(fresh, saved({"policy": trained.state_dict()}))(X), trained(X))


@pytest.mark.parametrize("algorithm", ["bptt", "shac"])
def test_diffrls_pickles_load_only_on_request(algorithm):
    actor, rms, critic = DiffRLStyleActor(3, 2), DiffRLStatistics(3), nn.Linear(3, 1)
    shac = [actor, critic, critic, rms, DiffRLStatistics(1)]
    content = saved(shac if algorithm == "shac" else [actor, rms])
    with pytest.raises(ValueError, match=r"DiffRLStyleActor.*unpickle"):
        loaded(MLP(3, 2), content)
    mean, _ = loaded(MLP(3, 2).double(), content, unpickle=True)(X.double())
    torch.testing.assert_close(mean.float(), actor.mu_net(rms.normalize(X)))


def test_a_pickle_is_not_run_by_default(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match="unpickle"):
        loaded(MLP(3, 2), saved({"actor": Touch()}))
    assert not (tmp_path / "ran").exists()


WEIGHTS = MLP(3, 2, [4]).state_dict()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(MLP(3, 2, [5]).state_dict()), r"layers.0.weight is \[5, 3\] there and \[4, 3\]"),
        (saved({"layers.0.weight": WEIGHTS["layers.0.weight"]}), "it lacks layers.0.bias"),
        (saved({**WEIGHTS, "log_std": X}), "the policy has no log_std"),
        (saved({"weights": WEIGHTS}), r"\['weights'\].*loader"),
        (saved({"model": WEIGHTS, "running_mean_std": {"mean": X}}), "looks like .* normaliser"),
        (saved({"actor": WEIGHTS, "state_mean": MEAN}), "holds state_mean"),
        (saved({"actor": WEIGHTS, "m": MEAN, "s": STD.tolist()}), r"ignore: \[m, s\]"),
        (saved({"actor": WEIGHTS, "ema_mean": MEAN}), "holds ema_mean"),
        (saved({"actor": WEIGHTS, "normalizer": {"mean": {"value": MEAN}}}), "holds normalizer"),
        (saved({"actor": WEIGHTS, "state_history_rms": {"mean": MEAN}}), "holds state_history"),
        (saved({"actor": WEIGHTS, "log_std": -0.5}), "holds log_std"),
        (saved({"actor": WEIGHTS, "actionScale": 2}), "holds actionScale"),
        (saved({"actor": WEIGHTS, "extra": [{"shift": MEAN}]}), r"holds extra\.0\.shift"),
        (saved({"actor": WEIGHTS, "cfg": {"obs_mean": [1, 2, 3]}}), r"holds cfg\.obs_mean"),
        (saved({"actor": WEIGHTS, "backbone": WEIGHTS}), r"holds backbone\.layers"),
        (saved({"actor": WEIGHTS, "obs_mean": MEAN, "obs_std": 0 * STD}), "must be positive"),
        (saved({"actor": WEIGHTS, "obs_rms": {"mean": X, "var": X, "gain": 2}}), "holds 'gain'"),
        (saved(X), "found Tensor"),
        (saved(WEIGHTS)[:500], "cut short"),
        (b"", "cut short"),
        (b"version 1\noid sha256:0\n", "not written by torch.save"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_that_does_not_fit_says_why_and_changes_nothing(content, message):
    policy = MLP(3, 2, [4])
    before = policy(X)
    with pytest.raises(ValueError, match=message):
        loaded(policy, content)
    assert torch.equal(policy(X), before)


def test_new_statistics_keep_the_constants_of_the_policys_normaliser():
    first, rms = MineralStatistics(3).state_dict(), MineralStatistics(3)
    constants = {"eps": 0.5, "with_clamp": True, "clamp_range": (-1, 0.5)}
    network = nn.Linear(3, 2)
    content = saved({"actor": network.state_dict(), "obs_rms": rms.state_dict()})
    policy = loaded(Normalized(network, first | constants), content)
    seen = (X - rms.running_mean) / (rms.running_var + 0.5).sqrt()
    torch.testing.assert_close(policy(X), network(seen.clamp(-1, 0.5).float()))


@pytest.mark.parametrize(
    ("beside", "clip"),
    [
        ({"state_mean": MEAN, "state_std": STD}, None),
        ({"obs_mean": MEAN.tolist(), "obs_var": (STD**2).tolist()}, None),
        ({"obs_rms": {"mean": MEAN.tolist(), "var": (STD**2).tolist(), "count": 9}}, None),
        ({"obs_rms": {"obs.running_mean": MEAN.tolist(), "obs.running_var": [4, 0.25, 1]}}, None),
        ({"obs_rms": {"mean": MEAN, "std": STD, "clip": 1.5}}, 1.5),
    ],
)
def test_statistics_beside_the_weights_are_used(beside, clip):
    trained, seen = MLP(3, 2, [4]), (X - MEAN) / STD
    policy = loaded(MLP(3, 2, [4]), saved({"actor": trained.state_dict()} | beside))
    expected = trained(seen.clamp(-clip, clip) if clip else seen)
    torch.testing.assert_close(policy(X), expected, rtol=0, atol=1e-4)


def test_statistics_that_the_policy_holds_itself_are_not_applied_twice():
    def scaling(mean, std):
        layer = nn.Linear(3, 2)
        layer.register_buffer("centre", mean.clone())
        layer.register_buffer("spread", std.clone())
        layer.register_forward_pre_hook(lambda m, x: (x[0] - m.centre) / m.spread)
        return layer

    trained = scaling(MEAN, STD)
    content = saved({"actor": trained.state_dict(), "state_mean": MEAN, "state_std": STD})
    assert torch.equal(loaded(scaling(0 * MEAN, STD), content)(X), trained(X))


@pytest.mark.parametrize("layout", [lambda weights: weights, lambda weights: {"actor": weights}])
def test_an_entry_can_be_set_aside(layout):
    trained = MLP(3, 2, [4])
    content = saved(layout(trained.state_dict()) | {"goal": MEAN})
    assert torch.equal(loaded(MLP(3, 2, [4]), content, ignore=["goal"])(X), trained(X))


def test_plain_weights_load_into_a_wrapped_policy():
    trained, fresh = MLP(3, 2, [4]), MLP(3, 2, [4])
    wrapped = loaded(nn.DataParallel(fresh), saved(trained.state_dict()))
    assert torch.equal(wrapped.module(X), trained(X))
    assert not torch.equal(fresh(X), trained(X))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_is_named_and_loads_on_request(traced, tmp_path):
    trained, path = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), tmp_path / "a.pt"
    (torch.jit.trace(trained, X) if traced else torch.jit.script(trained)).save(path)
    with pytest.raises(ValueError, match=r"TorchScript.*unpickle: true"):
        loaded(MLP(3, 1), path.read_bytes())
    behind = Normalized(MLP(3, 1), {"mean": MEAN, "std": STD})
    behind = loaded(behind, path.read_bytes(), unpickle=True)
    torch.testing.assert_close(behind(X), trained((X - MEAN) / STD))

    settings = {"horizon": 2, "trajectories": 4, "curvature": [], "backend": "eager"}
    ours, theirs = (
        gradsweep.analyze(gradsweep.envs.Pendulum(), policy, **settings).gradient.values
        for policy in (gradsweep.load_agent(path, unpickle=True).policy, trained)
    )
    assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def test_a_weight_that_equals_a_statistic_is_no_copy_of_it():
    two = torch.tensor([2.0])
    content = saved({"actor": {"weight": two[None], "bias": two}, "obs_mean": two, "obs_std": two})
    assert loaded(nn.Linear(1, 1), content)(torch.tensor([[8.0]])).item() == 8
