"""`init`, `list` and `check`, as a new user meets them."""

import shlex
import sys
from pathlib import Path

import pytest
import torch

from gradsweep.pipeline.cli.app import main
from gradsweep.pipeline.workflow.load import shipped
from gradsweep.tasks.spec.catalog import ENVIRONMENTS, OPTIMIZERS, POLICIES

SMALL = "--set trajectories=16 --set sweep.horizon=[6]"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()

    def command(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    yield command
    torch.set_num_threads(threads)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_the_command_that_init_suggests_passes_in_any_folder(command):
    status, text = command("gradsweep init 'my $study é'")
    suggested = next(line for line in text.splitlines() if "gradsweep check" in line)
    assert status == 0
    status, text = command(f"{suggested} {SMALL}")
    assert status == 0
    assert "Cell 4 of 4: env.stiffness=3000, horizon=6, seed=1" in text
    assert "All 4 cells: about" in text
    assert (text.count("Cell "), text.count("FAILED")) == (2, 0)


def test_init_overwrites_nothing(command):
    Path("policy.py").write_text("mine")
    status, text = command("gradsweep init")
    assert (status, "policy.py would be overwritten" in text) == (2, True)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("policy.py", "mine")]
    assert command("gradsweep init policy.py")[0] == 2


def test_a_failed_check_exits_1_with_a_remedy(command):
    command("gradsweep init")
    edit("simulator.py", "position + 0.02 * velocity", "position + 0.02 * velocity.detach()")
    status, text = command(f"gradsweep check workflow.yaml {SMALL} --all")
    assert status == 1
    assert text.count("gradient           FAILED") == text.count("Remedy:") == 4
    assert text.endswith("4 checks failed.\n")


def test_a_factory_that_raises_is_a_failed_check_and_a_typo_is_invalid_input(command):
    command("gradsweep init")
    status, text = command("gradsweep check workflow.yaml --set env.stifness=1")
    assert (status, "did you mean 'stiffness'" in text) == (2, True)
    edit("simulator.py", "self.target = target", "self.target = 1 / 0")
    status, text = command("gradsweep check workflow.yaml")
    assert status == 1
    assert "ZeroDivisionError: division by zero (simulator.py, line 15)" in text


def test_list_shows_every_built_in_with_the_arguments_that_users_give(command):
    status, text = command("gradsweep list")
    assert status == 0
    for name in (*ENVIRONMENTS, *POLICIES, *OPTIMIZERS, *shipped()):
        assert f"\n  {name} " in text
    assert "stiffness=10  damping=0.99" in text
    assert "hidden=[64,64]  activation=tanh" in text
    assert "observation_size" not in text
