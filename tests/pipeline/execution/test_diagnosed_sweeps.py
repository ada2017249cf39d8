"""A diagnosis on its way through a workflow: the store, the summary, the report and the command."""

import numpy as np
import pytest
import torch
from sweeps import run, save
from typer.testing import CliRunner

import gradsweep
from gradsweep.pipeline.cli.app import app

SIM = """
import torch


class Slide:
    action_size = 1

    def __init__(self, guard=0.0):
        self.guard = guard

    def init(self, n, generator):
        return torch.rand(n, 1, generator=generator)

    def observe(self, state):
        return state

    def transition(self, state, action):
        state = state + 0.1 * action
        cost = (0 * state + self.guard).sqrt() + state.square()
        return state, -cost[:, 0], torch.zeros(len(state), dtype=torch.bool)
"""
LINE = "sim.py:19"


@pytest.fixture
def study(tmp_path):
    (tmp_path / "sim.py").write_text(SIM)
    keys = {"env": "sim.py:Slide", "policy": "linear", "horizon": 3, "trajectories": 32}
    return save(tmp_path, keys | {"diagnose": True, "sweep": {"env.guard": [1.0, 0.0]}})


def test_a_sweep_stores_each_cells_findings_and_the_report_shows_them(study, two_workers):
    store, page = study.with_suffix(".zarr"), study.with_suffix(".html")
    results = run(study, store, two_workers)
    assert results.root_cause.values.tolist() == ["none", "nonfinite"]
    assert results.finding_source.isel(finding=0).values.tolist() == ["", LINE]
    np.testing.assert_allclose(results.variance_share.sel(env_guard=1).sum(), 1)

    assert LINE in CliRunner().invoke(app, ["summary", str(store)]).output
    assert CliRunner().invoke(app, ["report", str(store), "--output", str(page)]).exit_code == 0
    assert f"a NaN or an infinity at {LINE}" in page.read_text("utf-8")


def test_the_command_prints_the_findings_and_fails_only_on_one(study):
    faulty = CliRunner().invoke(app, ["diagnose", str(study)])
    assert faulty.exit_code == 1
    assert f"1. nonfinite at {LINE}" in faulty.output
    sound = CliRunner().invoke(app, ["diagnose", str(study), "--set", "env.guard=1"])
    assert (sound.exit_code, "No fault found." in sound.output) == (0, True)


def test_the_warning_of_analyze_gives_a_call_that_finds_the_cause():
    names = {"gradsweep": gradsweep, "policy": torch.nn.Linear(1, 1)}
    exec(SIM, names)
    names["env"] = names["Slide"]()
    with pytest.warns(gradsweep.GradsweepWarning) as caught:
        gradsweep.analyze(names["env"], names["policy"], horizon=3, trajectories=32, seed=5)
    advice = next(str(x.message) for x in caught if "gradsweep.diagnose(" in str(x.message))
    call = advice[advice.index("gradsweep.diagnose(") : advice.rindex(")") + 1]
    assert "seed=5" in call
    assert eval(call, names).findings[0].cause == "nonfinite"
