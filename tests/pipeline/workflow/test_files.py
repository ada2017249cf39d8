import hashlib
import sys

import pytest
from sweeps import SIM, TINY, line_study, save

from gradsweep.pipeline.errors import InputError, RunError
from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.files import File
from gradsweep.pipeline.workflow.load import load_workflow


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def built_gain(workflow, number=0):
    return build(workflow.cell(number)).env.gain


@pytest.mark.parametrize("name", ["robots/arm.py:make", "robots.arm:make"])
def test_imported_modules_travel_and_are_hashed(tmp_path, name):
    arm = "from sim import Line\nfrom .parts import joint\n"
    arm += "def make():\n    import tasks\n    return Line(joint.GAIN * tasks.FACTOR)"
    needed = {"robots/arm.py": arm, "robots/parts/joint.py": "GAIN = 3", "tasks.py": "FACTOR = 2"}
    needed |= {"sim.py": SIM, "robots/__init__.py": ""}
    write(tmp_path, needed | {"unused.py": ""})
    workflow = load_workflow(save(tmp_path, TINY | {"env": name}))
    digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in needed.items()}
    assert digests.items() <= workflow.folder.hashes.items()
    assert "unused.py" not in workflow.folder.hashes
    for name in needed:
        (tmp_path / name).unlink()
    assert built_gain(workflow) == 6


def test_two_files_of_one_name_stay_apart(tmp_path):
    for version in (1, 2):
        code = f"{SIM}\nimport physics\ndef make():\n    return Line(physics.GAIN)"
        write(tmp_path / f"v{version}", {"sim.py": code, "physics.py": f"GAIN = {version}"})
    sweep = {"env": ["v1/sim.py:make", "v2/sim.py:make"]}
    workflow = load_workflow(save(tmp_path, TINY | {"sweep": sweep}))
    assert [built_gain(workflow, number) for number in (0, 1, 0)] == [1, 2, 1]
    with pytest.raises(InputError, match="are both 'sim'; rename one"):
        load_workflow(
            save(tmp_path, TINY | {"env": "v1/sim.py:make", "policy": "v2/sim.py:Constant"})
        )


@pytest.mark.parametrize("name", ["random.py", "torch.py", "mon robot é.py", "sim.v2.py"])
def test_any_file_name_works_and_hides_no_library(tmp_path, name):
    write(tmp_path, {name: SIM})
    workflow = load_workflow(save(tmp_path, TINY | {"env": {"name": f"{name}:Line", "gain": 4}}))
    assert built_gain(workflow) == 4
    assert hasattr(sys.modules["random"], "seed")


def test_loading_leaves_the_callers_modules_alone(tmp_path, monkeypatch):
    load_workflow(TINY)
    monkeypatch.setitem(sys.modules, "sim", mine := object())
    load_workflow(line_study(tmp_path))
    assert sys.modules["sim"] is mine


def test_a_syntax_error_is_invalid_input(tmp_path):
    write(tmp_path, {"sim.py": "def make(:"})
    with pytest.raises(InputError, match=r"sim.py is not valid Python: .*line 1"):
        load_workflow(line_study(tmp_path))


def test_arguments_that_name_files(tmp_path):
    write(tmp_path, {"data/a.txt": "7", "tanh": "", "big.bin": "x"})
    absolute, log = str(tmp_path / "big.bin"), str(tmp_path / "log.txt")
    given = {"gain": ["data/a.txt", "tanh", "data/", absolute], "log": log}
    workflow = load_workflow(line_study(tmp_path, given))
    file = File(str(tmp_path / "data/a.txt"), hashlib.sha256(b"7").hexdigest())
    assert workflow.cell(0).needs.files == [file]
    assert built_gain(workflow) == [file.path, "tanh", str(tmp_path / "data"), absolute]
    hashes = workflow.folder.hashes
    assert (hashes["data/a.txt"], hashes[log]) == (file.digest, None)
    assert hashes[absolute] == hashlib.sha256(b"x").hexdigest()
    write(tmp_path, {"data/a.txt": "8"})
    with pytest.raises(RunError, match="changed during the run"):
        file.read()


@pytest.mark.parametrize(
    "keys", [{"sweep": {"checkpoint": "run/*.pt"}}, {"checkpoint": {"path": "run/*.pt"}}]
)
def test_checkpoints_come_in_natural_order(tmp_path, keys):
    names = ["run/step_2.pt", "run/step_10.pt", "run/step_100.pt"]
    write(tmp_path, {name: name for name in reversed(names)})
    (axis,) = load_workflow(line_study(tmp_path, **keys)).axes
    assert (axis.dimension, axis.values) == ("checkpoint", names)
