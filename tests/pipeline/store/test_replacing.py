"""A finished result is replaced only by a finished result."""

import re
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
import xarray
from mineral_runs import Run
from sweeps import SIM, all_but, gains, line_study, run, save, snapshot, stopped

import gradsweep
from gradsweep import pipeline
from gradsweep.pipeline.cli.status import status
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.execution import runner
from gradsweep.pipeline.store import history
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.keeper import Draft
from gradsweep.pipeline.store.lock import exclusive
from gradsweep.pipeline.store.records import WriteOptions
from gradsweep.tasks.spec.results import Result

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

DOUBLED, TYPO = (SIM.replace("-self.gain", text) for text in ("-2 * self.gain", "-self.gian"))


def training(iterations):
    return {
        "sigma": 1e-6,
        "train": {"iterations": iterations, "optimizer": {"name": "sgd", "lr": 1}},
    }


both_kinds = pytest.mark.parametrize("kind", [{}, training(2)], ids=["analysis", "training"])


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def sweep(tmp_path, store, one_worker):
    def sweep(on_change="refuse", store=store, **keys):
        study = line_study(tmp_path, **{"backend": "eager", "drop": all_but("gradient")} | keys)
        return run(study, store, one_worker, on_change=on_change).load()

    return sweep


def records(store):
    """A file that is written again, even with the same content, gets another inode."""
    return {path.name: path.stat().st_ino for path in store.glob("cells/record/c*")}


def test_only_the_keeper_changes_a_cells_chunks():
    def callers(pattern):
        files = Path(pipeline.__file__).parent.rglob("*.py")
        return {path.stem for path in files if re.search(pattern, path.read_text())}

    assert callers(r"store\.(put|copy|remove)\(") == {"keeper"}
    # These write only metadata, the root's arrays, and the files of the run in progress.
    assert callers(r"store\.(write|delete|fs)\b") == {"nodes", "root", "aggregate", "lock", "guard"}


def test_a_task_that_runs_twice_cannot_touch_the_result(store):
    with exclusive(opened := Store(store), "run"):
        first, late = Draft(opened, ()), Draft(opened, ())
        first.finish(Result({"loss": 1.0, "gradient": [[1.0]]}), WriteOptions())
        before = snapshot(store)
        late.finish(Result({"loss": 2.0, "gradient": [[2.0]]}), WriteOptions())
        late.fail("too late")
        assert snapshot(store) == before


@pytest.mark.parametrize(
    ("kind", "raised"), [({}, {"max_trajectories": 4096}), (training(2), training(4000))]
)
def test_interrupted_runs_with_a_higher_limit_lose_nothing(sweep, store, kind, raised):
    finished = sweep(**kind, sweep={"seed": [0, 1, 2]})
    for _ in range(2):
        with stopped("ctrl-c", 0):
            sweep(**raised, sweep={"seed": [0]})
        found = gradsweep.open_results(store)
        assert (found.status == "pending").all()
        xarray.testing.assert_equal(found[["loss", "gradient"]], finished[["loss", "gradient"]])
    with pytest.raises(InputError, match="horizon: was 1, is now 2"):
        sweep(**raised, horizon=2, sweep={"seed": [0]})
    before = records(store)
    xarray.testing.assert_identical(sweep(**kind, sweep={"seed": [0, 1, 2]}), finished)
    assert records(store) == before


def test_a_store_whose_only_record_is_lost_does_not_start_afresh(sweep, store):
    sweep(drop=all_but())
    (store / "cells/record/c").unlink()
    with pytest.raises(InputError, match="horizon: was 1, is now 2"):
        sweep(horizon=2, drop=all_but())


@pytest.mark.parametrize("lowered", [2, 3])
def test_a_limit_is_lowered_after_the_training_has_passed_it(sweep, store, monkeypatch, lowered):
    monkeypatch.setattr(runner, "RunContext", partial(runner.RunContext, save_seconds=0))
    sweep(**training(2))
    with stopped("ctrl-c", 25):
        sweep(**training(4000))
    assert gradsweep.open_results(store).sizes["iteration"] > 4
    assert gradsweep.trained_policy(store)["w"].item() == -2
    found = sweep(**training(lowered))
    assert found.status == "done"
    np.testing.assert_allclose(found.loss, -np.arange(lowered), atol=1e-3)
    assert gradsweep.trained_policy(store)["w"].item() == -lowered


def test_a_limit_is_lowered_after_the_batch_has_passed_it(sweep, store, tmp_path):
    keys = {"env": {"gain": 0}, "estimators": ["score", "pathwise"]}  # It can never be settled.
    sweep(**keys, max_trajectories=16)
    with stopped("kill", 9):
        sweep(**keys, max_trajectories=4096)
    whole = sweep(store=tmp_path / "whole", **keys, max_trajectories=24)
    xarray.testing.assert_identical(sweep(**keys, max_trajectories=24), whole)


@pytest.mark.parametrize("axis", ["checkpoint", "env.gate"])
def test_only_the_cell_of_an_overwritten_file_is_computed_again(sweep, store, tmp_path, axis):
    def write(name, weight):
        torch.save({"w": torch.tensor([weight])}, tmp_path / name)

    write("best_1.pt", 1.0)
    write("latest.pt", 2.0)
    first = sweep(sigma=1e-6, sweep={axis: ["best_1.pt", "latest.pt"]})
    before = records(store)
    write("latest.pt", 3.0)
    (tmp_path / "best_1.pt").unlink()
    with pytest.raises(InputError, match=r"latest\.pt: its contents changed\n.*--recompute"):
        sweep(sigma=1e-6, sweep={axis: ["latest.pt"]})
    found = sweep("recompute", sigma=1e-6, sweep={axis: ["latest.pt"]})
    assert [name for name in before if records(store)[name] != before[name]] == ["c.1"]
    assert ((found.status == "done").all(), "code_version" in found) == (True, False)
    assert found.loss[1] == first.loss[0]
    assert found.loss[0] == pytest.approx(3 * (axis == "checkpoint"), abs=1e-3)


def test_a_runs_config_belongs_to_its_own_checkpoints(tmp_path, store, one_worker):
    for name in ("a", "b"):
        Run(tmp_path / name).save("final.pth", 1)
    small = {"trajectories": 8, "horizon": 2, "curvature": [], "check": False, "drop": all_but()}
    study = save(tmp_path, small | {"env": "pendulum", "sweep": {"checkpoint": ["a", "b"]}})
    run(study, store, one_worker)
    (config,) = (tmp_path / "b").glob("*.yaml")
    config.write_text(config.read_text() + "\n")
    assert run(study, store, one_worker, on_change="accept").code_version.values.tolist() == [2, 1]


@both_kinds
def test_results_outlive_a_typo(sweep, store, tmp_path, capsys, kind):
    finished = sweep(**kind)
    (tmp_path / "sim.py").write_text(TYPO)
    with pytest.warns(UserWarning, match="1 of 1 cells failed"):
        found = sweep("recompute", **kind)
    assert (found.status == "done") & (found.code_version == 1).all()
    assert found.error.item().startswith("AttributeError")
    xarray.testing.assert_equal(found[["loss", "gradient"]], finished[["loss", "gradient"]])
    with pytest.raises(typer.Exit):
        status(str(store))
    assert "(its earlier result stays)" in capsys.readouterr().out
    (tmp_path / "sim.py").write_text(SIM)  # With the edit undone, no flag is needed.
    xarray.testing.assert_identical(sweep(**kind), finished)


@pytest.mark.parametrize("edited", ["b.py", "aid.py"])
def test_the_cells_of_another_simulator_stay(sweep, store, tmp_path, edited):
    (tmp_path / "a.py").write_text(SIM)
    (tmp_path / "b.py").write_text(SIM + "import aid")
    (tmp_path / "aid.py").write_text("")
    axes = {"env": ["a.py:Line", "b.py:Line"]}
    sweep(sweep=axes)
    before = records(store)
    (tmp_path / edited).write_text(DOUBLED)
    found = sweep("recompute", sweep=axes)
    assert [name for name in before if records(store)[name] != before[name]] == ["c.1"]
    assert (gains(found), "code_version" in found) == ([1, 1 + (edited == "b.py")], False)
    (tmp_path / "sim.py").write_text(DOUBLED)  # The policy's file, which both use.
    assert sweep("accept", sweep=axes).code_version.values.tolist() == [1, 2]


@both_kinds
def test_a_kill_at_any_write_of_a_recompute_leaves_a_whole_cell(sweep, store, tmp_path, kind):
    old = sweep(**kind)[["loss", "gradient"]]
    (tmp_path / "sim.py").write_text(DOUBLED)
    whole, seen = sweep(store=tmp_path / "whole", **kind), set()
    for writes in count():
        copy = shutil.copytree(store, tmp_path / str(writes))
        with stopped("kill", writes):
            sweep("recompute", copy, **kind)
        found = gradsweep.open_results(copy).load()
        is_new = found.gradient.max().item() == 2
        assert found.status == "done"
        xarray.testing.assert_equal(found[list(old)], whole[list(old)] if is_new else old)
        if kind:
            assert gradsweep.trained_policy(copy)["w"].item() == (-4 if is_new else -2)
        seen.add(is_new)
        if is_new:
            break
    assert seen == {False, True}
    xarray.testing.assert_identical(sweep("recompute", copy, **kind), whole)
    assert len(list(copy.glob("cells/**/gradient/c.*" if kind else "cells/**/gradient/c"))) == 1


def test_results_that_were_opened_before_a_recompute_do_not_mix(sweep, store, tmp_path):
    sweep()
    opened = gradsweep.open_results(store)
    (tmp_path / "sim.py").write_text(DOUBLED)
    sweep("recompute")
    with pytest.warns(UserWarning, match="has replaced cells"):
        assert np.isnan(gains(opened))


@pytest.mark.parametrize("rows", [2, 64])
def test_a_later_drop_keeps_the_stored_gradients(sweep, monkeypatch, rows):
    monkeypatch.setattr(history, "PAGE_ROWS", rows)
    sweep(**training(3))
    assert "gradient" not in sweep(**training(5), drop=all_but())
    np.testing.assert_array_equal(gains(sweep("accept", **training(5))), [1, 1, 1, np.nan, np.nan])


def test_a_damaged_cell_that_is_not_listed_blocks_nothing(sweep, store):
    first = sweep(sweep={"env.gain": [1, 2]})
    content = (chunk := store / "cells/gradient/c.1").read_bytes()
    chunk.write_bytes(b"")
    found = sweep(sweep={"env.gain": [1]})
    assert found.status.values.tolist() == ["done", "pending"]
    xarray.testing.assert_equal(found.loss, first.loss)
    chunk.write_bytes(content)
    xarray.testing.assert_identical(sweep(sweep={"env.gain": [1]}), first)


def test_results_that_an_old_manifest_does_not_know_are_put_aside(sweep, store):
    sweep(sweep={"env.gain": [1]})
    backup = (store / "cells/zarr.json").read_bytes()
    sweep(sweep={"env.gain": [1, 2]})
    record = (store / "cells/record/c.1").read_bytes()
    (store / "cells/zarr.json").write_bytes(backup)
    with pytest.warns(UserWarning, match="Its files were moved to cells/run/aside-"):
        assert gains(sweep(sweep={"env.gain": [1, 3]})) == [1, 3]
    assert [path.read_bytes() for path in store.glob("cells/run/*/cells/record/*")] == [record]
