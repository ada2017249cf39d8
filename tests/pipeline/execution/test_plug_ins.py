"""A user's estimator and backend, named in a workflow, on workers that cannot read their files."""

import json

import numpy as np
import pytest
from sweeps import line_study

import gradsweep
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.execution.progress import Display
from gradsweep.pipeline.execution.runner import run_workflow
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.workflow.load import load_workflow

PLUG_INS = """
import gradsweep
from gradsweep.tasks.core.trees import tree_map

class Reversed(gradsweep.Estimator):
    name = "reversed(2.0), é"

    def cotangent(self, batch):
        return tree_map(lambda cotangent: -2 * cotangent, batch.pathwise)

class Picky(gradsweep.Backend):
    name = "picky"

    def __init__(self, problem):
        pass

    def rollout(self, start, rule):
        raise gradsweep.UnsupportedError("not today")
"""
MINE, NAME = "mine.py:Reversed", "reversed(2.0), é"


def run_without_the_file(folder, client, **keys):
    (folder / "mine.py").write_text(PLUG_INS, encoding="utf-8")
    workflow = load_workflow(line_study(folder, {"gain": 3}, **keys))
    (folder / "mine.py").unlink()
    run_workflow(workflow, Store(folder / "store"), client, Display(quiet=True))
    result = gradsweep.open_results(folder / "store")
    assert result.status == "done", result.error.item()
    assert "mine.py" in json.loads(result.attrs["hashes"])
    return result


def test_an_estimator_and_a_backend(tmp_path, two_workers):
    keys = {"estimators": ["pathwise", MINE], "direction": MINE, "backend": "mine.py:Picky"}
    result = run_without_the_file(tmp_path, two_workers, **keys, block=4)
    assert result.estimator.values.tolist() == ["pathwise", NAME]
    assert result.gradient.values.tolist() == [[3], [-6]]
    assert result.direction.values.tolist() == [-1]
    assert "not today" in result.backend_note.item()


def test_training_on_a_users_estimator(tmp_path, two_workers):
    train = {"iterations": 2, "estimator": MINE, "optimizer": {"name": "sgd", "lr": 1}}
    result = run_without_the_file(tmp_path, two_workers, train=train, sigma=1e-5)
    np.testing.assert_allclose(result.loss, [0, 18], atol=1e-3)


def test_a_wrong_name_is_found_before_the_run(tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_INS, encoding="utf-8")
    with pytest.raises(InputError, match=r"estimators\[1\]: .* did you mean 'Reversed'"):
        load_workflow(line_study(tmp_path, estimators=["score", "mine.py:Reverse"]))
