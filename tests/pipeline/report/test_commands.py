"""`gradsweep summary` and `gradsweep report` on a real store."""

import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

import gradsweep
from gradsweep.pipeline.cli.app import app
from gradsweep.pipeline.errors import InputError

WITHOUT_TORCH = """
import sys
from gradsweep.pipeline.cli.app import app

for command in (["status"], ["summary", "--csv", "out/table.csv"], ["report"]):
    app([*command, sys.argv[1]], standalone_mode=False)
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory, one_worker):
    """A step function, on which pathwise has variance 0 and misses the whole gradient."""
    path = tmp_path_factory.mktemp("store") / "step.zarr"
    workflow = {"env": "heaviside", "policy": "open_loop", "horizon": 1, "trajectories": 256}
    gradsweep.run(workflow | {"sweep": {"seed": [0, 1]}}, path, one_worker, progress=False)
    return path


def test_a_step_function_is_reported_as_biased_without_importing_torch(store, tmp_path):
    command = [sys.executable, "-W", "error", "-c", WITHOUT_TORCH, store]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "Score has the lower error" in ran.stdout
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "The test finds pathwise biased, by about 100%" in page
    assert "env: heaviside" in page
    written = pd.read_csv(tmp_path / "out/table.csv")
    table = gradsweep.open_results(store).gradsweep.table()
    pd.testing.assert_series_equal(written["variance"], table["variance"], rtol=1e-15)
    assert written.query("estimator == 'pathwise'")["variance"].tolist() == [0, 0]


@pytest.mark.parametrize(("command", "option"), [("summary", "--csv"), ("report", "--output")])
def test_a_file_inside_the_store_is_refused(store, command, option):
    before = (store / "zarr.json").read_bytes()
    with pytest.raises(InputError, match="inside the store"):
        invoke(command, store, option, store / "zarr.json")
    assert (store / "zarr.json").read_bytes() == before


def test_a_file_that_cannot_be_written_is_named(store, tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*: Is a directory"):
        invoke("summary", store, "--csv", tmp_path)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
