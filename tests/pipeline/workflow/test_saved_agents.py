import pickle
import re
import shutil

import pytest
import torch
from mineral_runs import Run, linear
from rich.console import Console
from saved_agents import assert_same, sampled
from sb3_files import VecNormalize, write_zip
from sweeps import run, save

import gradsweep
from gradsweep.envs import Pendulum
from gradsweep.pipeline.analysis.summary import print_summary
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.load import load_workflow

SMALL = {"trajectories": 8, "curvature": [], "check": False, "backend": "eager"}
STUDY = SMALL | {"env": "pendulum", "checkpoint": "run"}
X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def trained(tmp_path):
    torch.manual_seed(0)
    trained = Run(tmp_path / "run", sapo=True, encoders=True)
    trained.save("best_rewards1.pth", 7)
    trained.save("epochs5.pth", 5)
    trained.save("final.pth", 10, trained.save("epochs10.pth", 10))
    return trained


def test_a_runs_folder_is_a_sweep_by_epoch_that_follows_the_training(trained, tmp_path, one_worker):
    study, store, folder = save(tmp_path, STUDY), tmp_path / "s.zarr", trained.folder / "ckpt"
    results = run(study, store, one_worker)
    assert results.epoch.values.tolist() == [5, 7, 10]
    for path in results.checkpoint.values:
        agent = gradsweep.load_agent(tmp_path / path)
        alone = gradsweep.analyze(
            Pendulum(), agent.policy, value=agent.value, **agent.settings, **SMALL
        )
        assert results.loss.sel(checkpoint=path).item() == pytest.approx(alone.loss.item())

    print_summary(results, console := Console(record=True))
    assert re.findall(r"^ *(epoch|5|7|10) ", console.export_text(), re.M) == [
        "epoch",
        "5",
        "7",
        "10",
    ]

    (folder / "best_rewards1.pth").unlink()
    trained.save("best_rewards2.pth", 12)
    grown = run(study, store, one_worker)
    assert grown.epoch.values.tolist() == [5, 7, 10, 12]
    assert grown.loss.values[:3].tolist() == results.loss.values.tolist()
    assert gradsweep.open_results(store).gradsweep.table().epoch.unique().tolist() == [5, 7, 10, 12]

    trained.save("best_rewards2.pth", 14)
    with pytest.warns(UserWarning, match="earlier version of your code or data"):
        assert run(study, store, one_worker, on_change="accept").epoch[-1] == 12
    assert run(study, store, one_worker, on_change="recompute").epoch[-1] == 14

    trained.network["actor_kwargs"]["dist_kwargs"] = {"dist_type": "squashed_normal"}
    trained.configure()
    with pytest.raises(InputError, match=r"run/resolved_config\.yaml"):
        run(study, store, one_worker)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"policy": "saved"},
        {"policy": "mineral"},
        {"checkpoint": "run/ckpt"},
        {"checkpoint": {"path": "run/ckpt/*.pth"}},
        {"checkpoint": None, "sweep": {"seed": [0], "checkpoint": "run"}},
        {"checkpoint": None, "sweep": {"checkpoint.path": ["run/ckpt/e*", "run/ckpt/best*"]}},
    ],
)
def test_every_way_to_name_a_run(keys, trained, tmp_path):
    workflow = load_workflow(save(tmp_path, STUDY | keys))
    names = ["epochs5.pth", "best_rewards1.pth", "epochs10.pth"]
    assert workflow.values("checkpoint") == [f"run/ckpt/{name}" for name in names]
    cell = workflow.cell(0)
    assert (cell.settings.horizon, cell.settings.discount, cell.settings.reward_scale) == (
        3,
        0.9,
        0.5,
    )
    assert {file.path.rpartition("/")[2] for file in cell.needs.files} == {
        "epochs5.pth",
        "resolved_config.yaml",
    }


def test_the_workflows_own_keys_overrule_the_runs(trained, tmp_path):
    keys = {"discount": 1, "value": None, "sweep": {"horizon": [2, 4]}, "dtype": "float64"}
    cell = build(load_workflow(save(tmp_path, STUDY | keys)).cell(1))
    assert (cell.settings.horizon, cell.settings.discount, cell.value) == (4, 1, None)
    assert sampled(cell.policy, X.double()).dtype == torch.float64


def test_the_run_names_its_simulator_and_the_workflow_can_change_its_arguments(trained, tmp_path):
    env = {"env_suite": "dflex", "env_name": "Ant", "randomize": True}
    trained.configure(task={"suite": "rewarped", "env": env})
    study = save(tmp_path, {"checkpoint": "run/ckpt/final.pth"})
    workflow = load_workflow(study, ["env.randomize=false"], remote=True)
    factory = workflow.cell(0).factories["env"]
    assert (factory.target, workflow.axes) == ("rewarped.envs.dflex.ant:Ant", [])
    assert factory.arguments == {"randomize": False, "no_grad": False, "render": False}


def test_each_checkpoint_of_stable_baselines3_gets_its_own_normaliser(tmp_path):
    weights = linear("action_net", 3, 1) | {"log_std": torch.zeros(1)}
    for steps in 900, 1000:
        write_zip(tmp_path / f"m_{steps}_steps.zip", weights, num_timesteps=steps)
        statistics = VecNormalize()
        statistics.obs_rms.mean += steps / 1000
        (tmp_path / f"m_vecnormalize_{steps}_steps.pkl").write_bytes(pickle.dumps(statistics))
    workflow = load_workflow(save(tmp_path, STUDY | {"checkpoint": "*.zip"}))
    assert list(workflow.epochs.values()) == [900, 1000]
    mean = build(workflow.cell(1)).policy(X).base_dist.loc
    expected = statistics.normalize_obs(X) @ weights["action_net.weight"].T
    assert_same(mean, expected + weights["action_net.bias"])


def test_the_policys_arguments_describe_a_checkpoint_of_rsl_rl(tmp_path):
    weights = linear("mlp.0", 3, 4) | linear("mlp.2", 4, 1) | {"std": torch.ones(1)}
    torch.save({"actor_state_dict": weights, "iter": 3, "infos": None}, tmp_path / "model")
    keys = {"checkpoint": "model", "policy": {"name": "saved", "activation": "relu"}}
    policy = build(load_workflow(save(tmp_path, STUDY | keys)).cell(0)).policy
    alone = gradsweep.load_agent(tmp_path / "model", activation="relu").policy
    assert_same(sampled(policy, X), sampled(alone, X))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"policy": {"name": "mineral", "hidden": [6]}}, "leave `policy` out"),
        ({"policy": {"name": "saved", "activaton": "elu"}}, "did you mean 'activation'"),
        ({"policy": {"name": "saved", "config": "none.yaml"}}, "none.yaml cannot be read"),
        ({"policy": "saved", "checkpoint": None}, "needs a `checkpoint`"),
        ({"checkpoint": "none.pth"}, "none.pth cannot be read"),
        ({"sweep": {"sigma": [0.1, 0.2]}}, "`sigma` would have no effect, since the actor in"),
        ({"checkpoint": "."}, "holds no checkpoint"),
        ({"checkpoint": "study.yaml"}, "not written by torch.save"),
        ({"sweep": {"checkpoint": ["run", "other"]}}, "horizon: .* different ones"),
    ],
)
def test_a_run_that_cannot_be_used_is_refused_before_any_work(keys, message, trained, tmp_path):
    shutil.copytree(trained.folder, tmp_path / "other")
    trained.training["horizon_len"] = 9
    trained.configure()
    with pytest.raises(InputError, match=message):
        load_workflow(save(tmp_path, STUDY | keys))
