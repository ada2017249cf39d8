"""mineral's layouts, written here. `test_real_mineral.py` confirms them with the library."""

import pytest
import torch
from mineral_runs import Run, affine, hidden, layers, linear, normalized, statistics, trunk
from saved_agents import assert_same, drawn, sampled
from simulators import RAW, Swings, assert_matches_loops, plain_loop
from torch import nn
from torch.nn import functional

import gradsweep
from gradsweep.envs import Pendulum
from gradsweep.policies import MineralActor
from gradsweep.tasks.checkpoints.files import checkpoints_in
from gradsweep.tasks.checkpoints.mineral_config import read_config
from gradsweep.tasks.checkpoints.saved import by_epoch

X = 3 * torch.randn(64, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("sapo", [False, True])
@pytest.mark.parametrize("encoders", [False, True])
def test_a_runs_folder_gives_its_actor_critic_and_settings(sapo, encoders, tmp_path):
    run = Run(tmp_path, sapo, encoders, actions=2)
    run.save("epochs9_steps1k_rewards1.00.pth", 9)
    saved = run.save("epochs10_steps1k_rewards0.00.pth", 10)
    before = torch.get_rng_state()
    agent = gradsweep.load_agent(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(sampled(agent.policy, X), drawn(*run.mean_and_std(saved, X)).tanh(), 1e-5)
    assert_same(agent.value(X), run.values(saved, X).mean(-1))
    assert (agent.settings, agent.epoch) == (
        {"horizon": 3, "discount": 0.9, "reward_scale": 0.5},
        10,
    )


def test_without_averaging_the_least_critic_counts(tmp_path):
    run = Run(tmp_path, sapo=True)
    run.training["actor_loss_avgcritics"] = False
    run.configure()
    saved = run.save("final.pth", 1)
    assert_same(gradsweep.load_agent(tmp_path).value(X), run.values(saved, X).amin(-1))


def test_sapos_gradients_equal_a_plain_loop_and_the_manuals_recipe(tmp_path):
    run = Run(tmp_path, sapo=True, inputs=4, actions=2)
    saved = run.fresh()
    saved["actor"] |= {
        "sigma.weight": torch.randn(2, 6) / 9,
        "sigma.bias": torch.tensor([-9, -1.0]),
    }
    run.save("final.pth", 1, saved)
    agent = gradsweep.load_agent(tmp_path)
    recipe = MineralActor(4, 2, hidden=[6], std="state", activation="silu", log_std_range=[-5, 2])
    recipe = gradsweep.load_agent(tmp_path / "ckpt/final.pth", recipe).policy.double()
    env, value = Swings(), agent.value.double()
    options = RAW | dict(agent.settings, value=value, trajectories=8, curvature=[], check=False)
    result = gradsweep.analyze(env, agent.policy.double(), **options)

    start, _, actions = env.episodes[0]
    loops = [
        plain_loop(
            recipe, start[i, None], [a[i, None] for a in actions], env.observe,
            env.transition_of(0), discount=0.9, reward_scale=0.5, squash=1, value=value,
        )
        for i in range(8)
    ]  # fmt: skip
    assert_matches_loops(result, loops, 1e-6)


def test_a_loaded_agent_can_be_recorded(tmp_path):
    Run(tmp_path, encoders=True).save("final.pth", 1)
    agent = gradsweep.load_agent(tmp_path)
    options = {"value": agent.value, "trajectories": 8, "curvature": [], "check": False}
    eager, recorded = (
        gradsweep.analyze(Pendulum(), agent.policy, backend=name, **agent.settings, **options)
        for name in ("eager", "recorded")
    )
    assert recorded.backend == "recorded"
    assert recorded.variance.values == pytest.approx(eager.variance.values, rel=1e-3)


class MultiEncoder(nn.Module):
    """mineral's gives a dict, and its networks read the entry "z"."""

    def __init__(self):
        super().__init__()
        self._mlp = nn.ModuleDict(
            {"mlp": nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.ELU())}
        )

    def forward(self, observation):
        code = self._mlp["mlp"](observation["obs"])
        return {"mlp": code, "z": code}


def test_a_users_policy_gets_the_actors_encoder_and_its_entry_z(tmp_path):
    run = Run(tmp_path, encoders=True)
    saved = run.save("final.pth", 1)
    policy = gradsweep.Normalized(MineralActor(6, 1, hidden=[6]), encoder=MultiEncoder())
    policy = gradsweep.load_agent(tmp_path / "ckpt/final.pth", policy).policy
    assert_same(policy(X)[0], run.mean_and_std(saved, X)[0])


def test_a_point_cloud_is_pooled_and_joined_with_the_flat_entries(tmp_path):
    run = Run(tmp_path, encoders=True)
    points = {"block_channels": [6], "global_feature_dim": 6, "pool": "avg", "act_type": "ELU"}
    run.network["encoder_kwargs"] = {"mlp_keys": "a|b", "pcd_keys": "^q$", "pcd": "DP3PointNet"}
    run.network["encoder_kwargs"] |= {"pcd_kwargs": points, "pcd_inputs_kwargs": {"pos_keys": "q"}}
    run.configure("BPTT")
    encoder = trunk("_pcd.mlp", 3) | trunk("_pcd.final_projection", 6)
    actor = trunk("actor_mlp.mlp", 9) | linear("mu", 6, 1) | {"sigma": torch.zeros(1)}
    torch.save({"encoder": encoder, "actor": actor, "obs_rms": None}, tmp_path / "ckpt/final.pth")

    cloud = torch.randn(64, 5, 3)
    pooled = hidden(encoder, "_pcd.mlp", cloud, functional.elu).mean(1)
    code = torch.cat([hidden(encoder, "_pcd.final_projection", pooled, nn.Identity()), X], -1)
    mean = affine(actor, "mu", hidden(actor, "actor_mlp.mlp", code, functional.elu))
    observation = {"q": cloud, "b": X[:, 1:], "unused": X, "a": X[:, :1]}
    assert_same(sampled(gradsweep.load_agent(tmp_path).policy, observation), drawn(mean, 1).tanh())


def test_ppo_clamps_its_observations_actions_and_values(tmp_path):
    run = Run(tmp_path)
    dist = {"dist_type": "dreamerv3_normal", "minstd": 0.1, "maxstd": 1.0}
    run.network["actor_critic_kwargs"] = {
        "mlp_kwargs": layers("ELU"), "fixed_sigma": False, "actor_dist_kwargs": dist,
    }  # fmt: skip
    run.configure("PPO")
    model = trunk("actor_mlp.mlp", 3) | trunk("value_mlp.mlp", 3) | linear("value", 6, 1)
    model |= linear("mu", 6, 2) | linear("sigma", 6, 2)
    returns = {"running_mean": torch.tensor([3.0]), "running_var": torch.tensor([4.0 - 1e-5])}
    saved = run.save("a.pth", 1, {"model": model, "obs_rms": statistics(3), "value_rms": returns})

    seen = normalized(saved, X).clamp(-5, 5)
    code = hidden(model, "actor_mlp.mlp", seen, functional.elu)
    std = 0.1 + 0.9 * (affine(model, "sigma", code) + 2).sigmoid()
    value = affine(model, "value", hidden(model, "value_mlp.mlp", seen, functional.elu))
    agent = gradsweep.load_agent(tmp_path)
    assert_same(sampled(agent.policy, X), drawn(affine(model, "mu", code).tanh(), std).clamp(-1, 1))
    assert_same(agent.value(X), 3 + 2 * value[:, 0].clamp(-5, 5), 1e-5)


@pytest.mark.parametrize(("mark", "epsilon"), [("value_rms", 1e-5), ("actor_target", 1e-4)])
def test_a_users_policy_gets_the_clamp_of_ppo_and_sac(mark, epsilon, tmp_path):
    rms, policy = statistics(3), nn.Linear(3, 2)
    saved = {"actor": policy.state_dict(), "obs_rms": rms, "mini_epoch": 0, mark: None}
    torch.save(saved, tmp_path / "a.pth")
    seen = (X - rms["obs.running_mean"]) / (rms["obs.running_var"] + epsilon).sqrt()
    loaded = gradsweep.load_agent(tmp_path / "a.pth", policy).policy
    assert_same(loaded(X), policy(seen.clamp(-5, 5).float()))


def history(folder):
    return [(p.name, e) for p, e in by_epoch(checkpoints_in(folder), gradsweep.load_agent)]


def test_checkpoints_are_in_the_order_of_training_and_copies_are_dropped(tmp_path):
    run = Run(tmp_path)
    run.save("best_rewards9.pth", 13)
    run.save("epochs5.pth", 5)
    last = run.save("epochs20.pth", 20)
    run.save("final.pth", 21, last)  # mineral counts once more before it stops.
    (tmp_path / "ckpt/latest.pth").symlink_to("epochs20.pth")
    assert history(tmp_path) == [
        ("epochs5.pth", 5),
        ("best_rewards9.pth", 13),
        ("epochs20.pth", 20),
    ]
    run.save("final.pth", 21)
    assert history(tmp_path)[-1] == ("final.pth", 20)


def test_bptt_records_no_epoch_but_its_normaliser_counts(tmp_path):
    run = Run(tmp_path)
    run.configure("BPTT")
    for name, epochs in ("epochs2_steps0k.pth", 2), ("best.pth", 1), ("final.pth", 3):
        saved = {"actor": run.fresh()["actor"], "obs_rms": statistics(3, 1e-4 + epochs * 4 * 16)}
        torch.save(saved | {"encoder": {}}, tmp_path / "ckpt" / name)
    assert history(tmp_path) == [("best.pth", 1), ("epochs2_steps0k.pth", 2), ("final.pth", 3)]


def test_the_configuration_names_a_rewarped_simulator(tmp_path):
    env = {"env_suite": "plasticinelab", "env_name": "RollingPin", "numEnvs": 4, "no_grad": True}
    Run(tmp_path).configure(task={"suite": "rewarped", "env": env | {"randomize": True}})
    assert read_config(tmp_path / "resolved_config.yaml").simulator() == {
        "name": "rewarped.envs.plasticinelab.rolling_pin:RollingPin",
        "randomize": True,
        "no_grad": False,
        "render": False,
    }
    config = tmp_path / "resolved_config.yaml"
    config.write_text(config.read_text().replace("randomize: true", "randomize: no"))
    assert read_config(config).simulator()["randomize"] is False


@pytest.mark.parametrize(
    ("algo", "change", "message"),
    [
        ("SAC", {}, "of a SAC run"),
        ("BPTT", {}, "checkpoint is of a SHAC run.*overwritten"),
        ("SHAC", {"actor": "MyActor"}, "agent.network.actor is 'MyActor'"),
        ("SHAC", {"actor_kwargs": {"mlp_kwargs": layers("ELU") | {"units": [7]}}}, r"\[7, 3\]"),
        ("SHAC", {"actor_kwargs": {"mlp_kwargs": {"units": [6]}}}, "holds actor_mlp.mlp.1.weight"),
        ("SHAC", {"actor_kwargs": {"mlp_kwargs": {"skip": True}}}, "mlp_kwargs.skip"),
        ("SHAC", {"actor_kwargs": {"mlp_kwargs": {"dropout": 0.1}}}, "dropout"),
        ("SHAC", {"critic_kwargs": {"n_critics": 2, "n_sample": 1}}, "at random"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(algo, change, message, tmp_path):
    run = Run(tmp_path)
    run.save("final.pth", 1)
    run.network |= change
    run.configure(algo)
    with pytest.raises(ValueError, match=rf"final.pth: .*{message}"):
        gradsweep.load_agent(tmp_path)


def test_a_checkpoint_that_has_left_its_run_needs_the_configuration(tmp_path):
    Run(tmp_path / "run").save("final.pth", 3)
    moved = (tmp_path / "run/ckpt/final.pth").rename(tmp_path / "final.pth")
    config = tmp_path / "run/resolved_config.yaml"
    with pytest.raises(ValueError, match="give its path as `config`"):
        gradsweep.load_agent(moved)
    with pytest.raises(ValueError, match="`activation` does not apply"):
        gradsweep.load_agent(moved, config=config, activation="elu")
    with pytest.raises(ValueError, match="holds no checkpoint"):
        gradsweep.load_agent(tmp_path / "run")
    assert gradsweep.load_agent(moved, config=config).epoch == 3
