import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from sweeps import SIM, line_study

from gradsweep.pipeline.cli import app as cli


@pytest.fixture
def gradsweep_command(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradsweep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return call


def imported_by(*arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    script += "from gradsweep.pipeline.cli.app import main; main()"
    ended = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    return set(ended.stdout.split())


def test_run_and_status_report_failed_cells(tmp_path, two_workers, gradsweep_command):
    study, store = line_study(tmp_path, sweep={"env.fault": [None]}), tmp_path / "store"
    options = ["--store", store, "--scheduler", two_workers.scheduler.address]
    code, out, _ = gradsweep_command("run", study, *options, "--set", "name=a [red]x[/red] y")
    assert (code, "pathwise" in out) == (0, True)
    assert gradsweep_command("status", store)[:2] == (
        0,
        "a [red]x[/red] y: 1 done, 0 pending, 0 failed of 1 cells\n",
    )

    code, _, err = gradsweep_command("run", study, *options, "--set", "sweep.env.fault=[raise]")
    assert (code, "Failed env.fault=raise: ValueError: the robot fell over" in err) == (1, True)
    code, out, _ = gradsweep_command("status", store)
    assert code == 1
    assert out.splitlines() == [
        "study: 1 done, 0 pending, 1 failed of 2 cells",
        "",
        "ValueError: the robot fell over",
        "  env.fault=raise",
    ]
    assert "Traceback" in gradsweep_command("status", store, "--verbose")[1]
    modules = imported_by("status", store)
    assert ("fsspec" in modules, "torch" in modules) == (True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "horizn=3"], "study.yaml: horizn: unknown key; did you mean 'horizon'?"),
        (["--set", "env.gian=3"], "did you mean 'gain'?"),
        (["--workers", "0"], "--workers"),
        (["--workers", "1", "--scheduler", "tcp://127.0.0.1:1"], "give it or --scheduler"),
        (["--dashboard", "nonsense"], "--dashboard needs HOST:PORT"),
        (["--dashboard", "127.0.0.1:99999"], "a port from 0 to 65535"),
        (["--dashboard", "[::1]:65536"], "a port from 0 to 65535"),
        (["--dashboard", "http://127.0.0.1:8787"], "--dashboard needs HOST:PORT"),
        (["--scheduler", "nonsense://127.0.0.1:1"], "no Dask scheduler answers"),
    ],
)
def test_invalid_input_exits_2_before_a_store_exists(tmp_path, gradsweep_command, options, message):
    code, _, err = gradsweep_command(
        "run", line_study(tmp_path), "--store", tmp_path / "s", *options
    )
    assert (code, message in err, "Traceback" in err) == (2, True, False), err
    assert not (tmp_path / "s").exists()


def test_status_of_no_store(tmp_path, gradsweep_command):
    code, _, err = gradsweep_command("status", tmp_path / "nothing")
    assert (code, err) == (2, f"error: there is no store at {tmp_path / 'nothing'}\n")


def test_help_and_refusals_by_size_import_nothing_heavy(tmp_path):
    assert not imported_by("--help") & {"torch", "numpy", "dask", "xarray", "pydantic"}
    modules = imported_by("run", line_study(tmp_path, horizon=10**12), "--store", tmp_path / "s")
    assert ("pydantic" in modules, modules & {"torch", "dask", "xarray"}) == (True, set())


def test_version(gradsweep_command):
    assert gradsweep_command("--version")[:2] == (0, f"gradsweep {version('gradsweep')}\n")


@pytest.mark.parametrize("escape", ["\x1b]0;title\x07\x1b[2J", "\x9b2J\r\u202e"], ids=ascii)
def test_terminal_escapes_stay_text(tmp_path, two_workers, gradsweep_command, escape):
    (tmp_path / "sim.py").write_text(SIM.replace('"the robot', f'{escape!a} "the robot'))
    axes = {"env.fault": [None, "raise"], "env.gate": [f"a{escape}b"]}
    study, store = line_study(tmp_path, name=f"my{escape}study", sweep=axes), tmp_path / "store"
    running = ["run", study, "--store", store, "--scheduler", two_workers.scheduler.address]
    commands = [running, ["status", store], ["status", store, "--verbose"], ["summary", store]]
    commands += [["check", study], [*running, "--set", f"env.gain={json.dumps(escape)}"]]
    for arguments in commands:
        printed = "".join(gradsweep_command(*arguments)[1:])
        assert "\ufffd" in printed, arguments
        assert printed.replace("\n", "").isprintable(), arguments
