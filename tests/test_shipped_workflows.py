"""Every shipped workflow runs, at a reduced size, and its store makes a report."""

import json
from numbers import Real

import pytest

import gradsweep
from gradsweep.pipeline.analysis.summary import print_summary
from gradsweep.pipeline.execution.cluster import local_cluster
from gradsweep.pipeline.workflow.load import load_workflow, shipped

SMALL = {"trajectories": 32, "block": 16, "seed": 0, "compile": False}
SIMULATORS = {"brax": "brax", "playground": "mujoco_playground"}


@pytest.fixture(scope="module")
def client():
    with local_cluster([None], "127.0.0.1:0") as client:
        yield client


def reduced(workflow):
    """Overrides that keep the two ends of each numeric axis and every value of the others."""
    changes = {
        f"sweep.{axis.key}": [axis.values[0], axis.values[-1]]
        for axis in workflow.axes
        if len(axis.values) > 2 and isinstance(axis.values[0], Real)
    }
    changes |= SMALL | {"horizon": min(8, *workflow.values("horizon"))}
    if workflow.name == load_workflow("robot").name:  # So short a step needs no compiling.
        changes |= {"env.substeps": 1, "env.timestep": 0.001}
    if train := workflow.cell(0).train:
        changes["train.iterations"] = 2
        if train.critic:  # Each robot would be compiled again at this size.
            changes |= {"sweep.env": ["hopper"], "train.analyze_every": 1}
    return [f"{key}={json.dumps(value)}" for key, value in changes.items()]


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", shipped())
def test_it_runs_and_reports(name, client, tmp_path, capsys):
    if name in SIMULATORS:
        pytest.importorskip(SIMULATORS[name])
    overrides = reduced(load_workflow(name))
    results = gradsweep.run(name, tmp_path / "store", client, overrides=overrides, progress=False)
    assert set(results["error"].values.flat) == {""}
    assert set(results["status"].values.flat) == {"done"}
    assert (abs(results["loss"]) < float("inf")).all()
    assert (results["variance"] >= 0).any("estimator").all()

    print_summary(results)
    assert results.attrs["name"] in " ".join(capsys.readouterr().out.split())
    gradsweep.write_report(results, tmp_path / "report.html")
    assert "Which estimator should I use?" in (tmp_path / "report.html").read_text("utf-8")
