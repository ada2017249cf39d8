"""A sweep of trainings with a critic, on real workers and stores."""

import numpy as np
import pytest
import torch
from sweeps import run, save

import gradsweep
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.workflow.load import load_workflow

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
TASK = {"env": "pendulum", "policy": {"name": "mlp", "hidden": [4]}, "horizon": 4}
TASK |= {"trajectories": 8, "discount": 0.9, "check": False}
TRAIN = {"critic": {"hidden": [4]}, "episode_length": 6, "schedule": 5, "analyze_every": 3}


def study(folder, iterations, **train):
    keys = {"train": TRAIN | {"iterations": iterations} | train}
    return save(folder, TASK | keys | {"sweep": {"train.reuse": [False, True]}})


def test_a_longer_run_goes_on_bit_for_bit_and_its_checkpoint_is_analysed(tmp_path, one_worker):
    whole = run(study(tmp_path, 5), tmp_path / "whole", one_worker)
    run(study(tmp_path, 2), tmp_path / "parts", one_worker)
    parts = run(study(tmp_path, 5), tmp_path / "parts", one_worker)
    for name in ("loss", "episode_return", "update_norm", "variance"):
        np.testing.assert_array_equal(parts[name], whole[name])
    assert (parts.episode_length[:, 1:] == 6).all()
    assert (parts.update_steps.max("iteration") > 1).values.tolist() == [False, True]
    gradsweep.write_report(parts, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "The highest final return" in page
    assert "Return of an episode" in page

    gradsweep.save_checkpoint(tmp_path / "parts", path := tmp_path / "agent.pt", train_reuse=True)
    keys = TASK | {"checkpoint": "agent.pt", "value": "saved", "curvature": []}
    found = run(save(tmp_path, keys), tmp_path / "analysis", one_worker)
    agent = gradsweep.load_agent(path, gradsweep.policies.MLP(3, 1, [4]))
    stored = gradsweep.trained_policy(tmp_path / "whole", train_reuse=True)
    torch.testing.assert_close(dict(agent.policy.state_dict()), stored, check_dtype=False)
    own = {"value": agent.value, "trajectories": 8, "curvature": [], **agent.settings}
    wanted = gradsweep.analyze(gradsweep.envs.Pendulum(), agent.policy, **own)
    assert found.loss == pytest.approx(wanted.loss.item(), rel=1e-5)


def test_a_checkpoint_brings_the_settings_of_its_training(tmp_path):
    own = {"horizon": 3, "discount": 0.9, "squash": 2, "sigma": 0.1}
    env, policy = gradsweep.envs.Pendulum(), gradsweep.policies.MLP(3, 1, [4])
    short = {"iterations": 1, "trajectories": 8, "check": False, "save": tmp_path / "agent.pt"}
    gradsweep.train(env, policy, critic=True, **short, **own)
    keys = {"env": "pendulum", "policy": TASK["policy"], "value": "saved", "horizon": 7}
    for checkpoint in ("agent.pt", "*.pt"):
        found = load_workflow(save(tmp_path, keys | {"checkpoint": checkpoint})).cell(0).settings
        assert {key: getattr(found, key) for key in own} == own | {"horizon": 7}
    torch.save(policy.state_dict(), tmp_path / "other.pt")
    with pytest.raises(InputError, match=r"discount: agent\.pt and other\.pt were trained with"):
        load_workflow(save(tmp_path, keys | {"checkpoint": "*.pt"}))


def test_a_key_of_the_default_critic_can_be_swept(tmp_path):
    keys = TASK | {"train": {"critic": True}, "sweep": {"train.critic.lr": [0.1, 0.2]}}
    assert load_workflow(save(tmp_path, keys)).cell(1).train.critic.lr == 0.2


def test_a_misspelt_estimator_is_refused_before_any_cell_runs(tmp_path):
    with pytest.raises(InputError, match=r"'adaptiv' is not an estimator.*adaptive"):
        load_workflow(study(tmp_path, 1, estimator="adaptiv"))


def test_a_misspelt_key_of_the_critic_is_named(tmp_path):
    with pytest.raises(InputError, match=r"train\.critic\.hiden: unknown key.*hidden"):
        gradsweep.run(study(tmp_path, 1, critic={"hiden": [4]}), tmp_path / "store")
