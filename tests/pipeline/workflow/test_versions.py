"""One store never holds results of two versions of the user's code or data."""

import importlib
import sys

import pytest
from sweeps import QUICK, SIM, gains, line_study, run, save

from gradsweep.pipeline.errors import InputError, RunError
from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow import imports
from gradsweep.pipeline.workflow.files import Requirements
from gradsweep.pipeline.workflow.load import load_workflow

MAKE = SIM + "\ndef make():\n    from {} import GAIN\n    return Line(GAIN)"
OPTIONAL = "\ntry:\n    import extra\nexcept ImportError:\n    pass"
STUDY = QUICK | {"horizon": 1, "env": "lab.envs.sim:make", "policy": "lab.envs.sim:Constant"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        if text is not None:
            (folder / name).write_text(text)


def write_package(folder):
    sim = MAKE.format("lab.physics")
    write(folder, {"lab/__init__.py": "", "lab/envs/sim.py": sim, "lab/physics.py": "GAIN = 2"})


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on `sys.path` with the user's package."""
    write_package(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield tmp_path / "site"
    imports.install(Requirements())
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def test_a_long_lived_worker_runs_the_edited_package(site, tmp_path, two_workers):
    two_workers.run(exec, f"import sys; sys.path.append({str(site)!r}); import lab.physics", {})
    study = save(tmp_path, STUDY)
    assert gains(run(study, tmp_path / "first", two_workers)) == 2
    write(site, {"lab/physics.py": "GAIN = 3"})
    with pytest.raises(InputError, match=r"lab\.physics: its contents changed"):
        run(study, tmp_path / "first", two_workers)
    assert gains(run(study, tmp_path / "second", two_workers)) == 3


def test_the_callers_stale_module_is_neither_used_nor_replaced(site, tmp_path):
    mine = importlib.import_module("lab.physics")
    write(site, {"lab/physics.py": "GAIN = 3"})
    write(tmp_path, {"sim.py": MAKE.format("lab.physics")})
    workflow = load_workflow(line_study(tmp_path, {"name": "sim.py:make"}))
    assert sys.modules["lab.physics"] is mine
    assert build(workflow.cell(0)).env.gain == 3


@pytest.mark.parametrize("name", ["lab/physics.py", "lab/table.csv"])
def test_an_edit_during_a_run_stops_it(site, tmp_path, name):
    write(site, {"lab/table.csv": "2"})
    workflow = load_workflow(save(tmp_path, STUDY | {"files": ["site/lab/*.csv"]}))
    write(site, {name: "GAIN = 3"})
    with pytest.raises(RunError, match="differs from the version that this run started with"):
        build(workflow.cell(0))


def test_a_package_can_read_its_own_data(site, tmp_path):
    physics = "from importlib.resources import files\nGAIN = files('lab').joinpath('g').read_text()"
    write(site, {"lab/physics.py": physics, "lab/g": "5"})
    assert build(load_workflow(save(tmp_path, STUDY)).cell(0)).env.gain == "5"


@pytest.mark.parametrize("present", [True, False])
def test_files_that_vanish_or_appear(tmp_path, one_worker, present):
    names = ["extra.py", "relative.txt", "absolute.txt", "meshes/arm.obj"]
    write(tmp_path, {"sim.py": SIM + OPTIONAL, "meshes/leg.obj": ""})
    write(tmp_path, dict.fromkeys(names, "1" if present else None))
    env = {"gate": ["relative.txt", str(tmp_path / "absolute.txt")]}
    study = line_study(tmp_path, env, files=["meshes"], sweep={"seed": [0]})
    run(study, tmp_path / "store", one_worker)
    write(tmp_path, dict.fromkeys(names, None if present else "1"))
    with pytest.raises(InputError) as caught:
        run(study, tmp_path / "store", one_worker, overrides=["sweep.seed=[0, 1]"])
    for name in names:
        assert f"{name}: was {'there' if present else 'not there'} in an" in str(caught.value)


def test_a_listed_file_must_exist(tmp_path):
    with pytest.raises(InputError, match=r"files: no file in .* matches 'robot\.xml'"):
        load_workflow(line_study(tmp_path, files="robot.xml"))


@pytest.mark.parametrize("name", ["lab.envs.sim:make", "../lab/envs/sim.py:make"])
def test_a_package_in_the_current_folder_travels(tmp_path, monkeypatch, name):
    write_package(tmp_path)
    (tmp_path / "configs").mkdir()
    save(tmp_path / "configs", STUDY | {"env": name})
    monkeypatch.chdir(tmp_path)
    cell = load_workflow("configs/study.yaml").cell(0)
    write(tmp_path, {"lab/physics.py": None})
    assert build(cell).env.gain == 2


@pytest.mark.parametrize("path", ["e.v2/sim.py", "e.v2/sim.v3.py", "code/sim.py", "a.b/c/sim.py"])
def test_relative_imports_in_a_folder_of_any_name(tmp_path, path):
    folder, top = path.rpartition("/")[0], path.partition("/")[0]
    files = {path: MAKE.format(".physics"), f"{folder}/physics.py": "GAIN = 4"}
    write(tmp_path, files | {f"{top}/__init__.py": ""})
    study = save(tmp_path, STUDY | {"env": f"{path}:make", "policy": "linear"})
    assert build(load_workflow(study).cell(0)).env.gain == 4
