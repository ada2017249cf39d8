"""Checkpoints that are folders, as Brax's are. `test_real_brax.py` loads real ones."""

import shutil

import pytest
from sweeps import SIM, line_study, save

from gradsweep.pipeline.errors import InputError, RunError
from gradsweep.pipeline.execution.worker.build import Builder
from gradsweep.pipeline.workflow.load import load_workflow

STEPS = ["run/0900", "run/1000"]
STUDY = {"env": "pendulum", "policy": "brax"}


@pytest.fixture(autouse=True)
def steps(tmp_path):
    for step in STEPS:
        (tmp_path / step / "d").mkdir(parents=True)
        (tmp_path / step / "ppo_network_config.json").write_text("{}")
        (tmp_path / step / "d/weights").write_text(step[-4:])


@pytest.mark.parametrize(
    ("keys", "paths"),
    [
        ({"checkpoint": "run"}, STEPS),
        ({"checkpoint": "run", "policy": None}, STEPS),
        ({"checkpoint": {"path": "run/*"}}, STEPS),
        ({"sweep": {"checkpoint": "run/*"}}, STEPS),
        ({"sweep": {"checkpoint.path": STEPS}}, STEPS),
        ({"sweep": {"policy.path": STEPS}}, STEPS),
        ({"checkpoint": "run/1000/"}, STEPS[1:]),
        ({"policy": {"name": "brax", "path": "run/0900"}}, STEPS[:1]),
        ({"checkpoint": "run/0900/d/weights"}, ["run/0900/d/weights"]),
    ],
)
def test_every_way_to_name_braxs_checkpoints_sends_them(keys, paths, tmp_path):
    workflow = load_workflow(save(tmp_path, STUDY | keys))
    for cell, path in zip(workflow.cells(), paths, strict=True):
        (file,) = cell.needs.files
        assert (file.path, cell.checkpoint) == (str(tmp_path / path), None)
        assert cell.factories["policy"].arguments == {"path": file}
        assert file.digest in workflow.folder.hashes.values()


def test_a_folders_hash_follows_its_contents_alone(tmp_path):
    def file(path):
        return load_workflow(save(tmp_path, STUDY | {"checkpoint": path})).cell(0).needs.files[0]

    shutil.copytree(tmp_path / "run/0900", tmp_path / "copy", copy_function=shutil.copy)
    before = file("run/0900")
    assert file("copy").digest == before.digest
    (tmp_path / "run/0900/d/weights").write_text("1")
    assert file("run/0900").digest != before.digest
    with pytest.raises(RunError, match="changed during the run"):
        before.read()


def test_a_loader_gets_the_folder_that_was_sent(tmp_path):
    load = "def load(policy, path): policy.w.data.fill_(float(open(path + '/d/weights').read()))"
    (tmp_path / "sim.py").write_text(f"{SIM}\n{load}")
    study = line_study(tmp_path, checkpoint={"path": "run/0900", "loader": "sim.py:load"})
    cell = load_workflow(study).cell(0)
    (tmp_path / "sent").write_bytes(cell.checkpoint.read())
    shutil.rmtree(tmp_path / "run")
    builder = Builder(cell, lambda file: str(tmp_path / "sent"))
    assert builder.components(builder.env()).policy.w.item() == 900


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs a `checkpoint`"),
        ({"checkpoint": "run/0900/d"}, "holds no checkpoint of Brax"),
        ({"checkpoint": "none"}, "there is no file"),
        ({"checkpoint": "run", "policy": {"name": "brax", "path": "run/0900"}}, "remove `path`"),
        ({"checkpoint": "run", "policy": "mlp"}, "leave `policy` out"),
    ],
)
def test_what_cannot_be_used_is_refused(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_workflow(save(tmp_path, STUDY | keys))
