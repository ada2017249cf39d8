"""Random sequences of what users do. After each step, no finished result may have been lost.

The simulators' loss is gain * (w + noise) with next to no noise, so a model knows the right numbers
of every cell. A failure prints the steps that led to it. `-m slow` draws many more sequences.
"""

import json
import random
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import xarray
from sweeps import QUICK, SIM, all_but, run, save, snapshot, stopped

import gradsweep
from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.execution import runner
from gradsweep.pipeline.store import history

HARMS = (lambda content: b"", lambda content: content[: len(content) // 2], lambda content: None)
SIGMA, RATE = 1e-6, 0.25


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """A few iterations then fill several pages, and a training saves its state after each."""
    monkeypatch.setattr(history, "PAGE_ROWS", 2)
    monkeypatch.setattr(runner, "RunContext", partial(runner.RunContext, save_seconds=0))
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)


def damage(rng, store):
    """Harm one file, most often a cell's. Returns its path and what it held."""
    files = sorted(path for path in store.rglob("*") if path.is_file())
    chunks = [
        path for path in files if path.name.partition(".")[0] == "c" and "cells" in path.parts
    ]
    manifests = [path for path in files if path.parent in (store, store / "cells")]
    path = rng.choice(rng.choice([files, manifests, *[chunks] * 3]) or files)
    content = path.read_bytes()
    path.unlink()  # The root may share this file, and only one is to be harmed.
    if (harmed := rng.choice(HARMS)(content)) is not None:
        path.write_bytes(harmed)
    return path, content


@dataclass
class Finished:
    loss: np.ndarray
    count: float
    gradient: np.ndarray | None
    weight: float | None


class Study:
    """A user with two simulators, a trainer's checkpoints and one store."""

    def __init__(self, folder, client, rng, trains):
        self.folder, self.client, self.rng, self.trains = folder, client, rng, trains
        self.store, self.gains, self.weights = folder / "store", {}, {}
        self.listed = {"env": ["a.py:Line", "b.py:Line"]}
        self.limit, self.dropped, self.is_damaged = 3 if trains else None, False, False
        self.finished, self.hurt, self.flags = {}, set(), ["refuse"]
        # What each simulator and checkpoint has ever been. An accepted training mixes them.
        self.past = {"a.py:Line": set(), "b.py:Line": set()}
        for name, gain in zip(self.past, (1, 2), strict=True):
            self.write_code(name, gain)
        self.write_checkpoint("latest.pt")

    def write_code(self, name, gain):
        self.gains[name] = gain
        self.past[name].add(gain)
        code = SIM.replace("-self.gain", f"-{gain or 'typo'}")
        (self.folder / name.partition(":")[0]).write_text(code)

    def write_checkpoint(self, name):
        self.weights[name] = self.rng.uniform(5, 9)
        torch.save({"w": torch.tensor([self.weights[name]])}, self.folder / name)

    # What the user may do between two runs.

    def change_values(self):
        axis = self.rng.choice([key for key in self.listed if key != "checkpoint"])
        values = list(self.past) if axis == "env" else [0, 1]
        self.listed[axis] = self.rng.sample(values, self.rng.randint(1, 2))

    def change_axes(self):
        if self.listed.pop("seed", None) is None:
            self.listed["seed"] = [self.rng.randint(0, 1)]

    def change_limit(self):
        limits = [2, 3, 5] if self.trains else [None, 8, 16, 32]
        self.limit = self.rng.choice([limit for limit in limits if limit != self.limit])

    def change_drop(self):
        self.dropped = not self.dropped

    def edit_code(self):
        self.write_code(self.rng.choice(list(self.past)), self.rng.choice([1, 2, 3]))
        self.flags = ["refuse", "accept", "recompute", "recompute"]

    def break_code(self):
        self.write_code(self.rng.choice(list(self.past)), None)
        self.flags = ["accept", "recompute", "recompute"]

    def change_checkpoints(self):
        self.write_checkpoint("latest.pt")
        if self.weights.pop("best.pt", None):
            (self.folder / "best.pt").unlink()
        else:
            self.write_checkpoint("best.pt")
        self.listed["checkpoint"] = sorted(self.weights)
        self.flags = ["refuse", "accept", "recompute", "recompute"]

    def damage_a_file(self):
        if self.is_damaged:  # Two at once may take the manifest and its copy.
            return
        node = json.loads((self.store / "cells/zarr.json").read_text())
        axes = json.loads(node["attributes"]["manifest"])["axes"]
        path, _ = damage(self.rng, self.store)
        print("  harmed", path.relative_to(self.store))
        self.is_damaged, places = True, path.name.split(".")[1:]
        if path.name.startswith("c.") and len(places) >= len(axes):
            pairs = zip(axes, places, strict=False)
            point = {axis["key"]: axis["values"][int(place)] for axis, place in pairs}
            self.finished.pop(key_of(point), None)
            self.hurt.add(key_of(point))
        self.check()

    def run(self, ending="end"):
        flag, writes = self.rng.choice(self.flags), self.rng.choice([0, 1, 1, 2, 2, 3, 4, 6, 9, 14])
        print("  run", self.listed, self.limit, f"drop={self.dropped}", flag, ending, writes)
        before = snapshot(self.store)
        try:
            with stopped(ending, -1 if ending == "end" else writes) as cut_short:
                run(self.workflow(), self.store, self.client, on_change=flag)
        except InputError as refusal:
            print("  refused")
            lost_axis = "seed: was an axis" in str(refusal)
            needs_flag = flag == "refuse" and "--recompute" in str(refusal)
            assert lost_axis or needs_flag, "a workflow that the store can take is refused"
            before.pop(self.store / "cells/run/lock", None)
            assert before.items() <= snapshot(self.store).items()
            if lost_axis:
                self.listed["seed"] = [0]
            return
        found = self.check()
        if not cut_short:
            self.is_damaged = False
            self.check_complete(found, flag)

    def workflow(self):
        train = {"iterations": self.limit, "optimizer": {"name": "sgd", "lr": RATE}}
        limit = {"train": train} if self.trains else {"max_trajectories": self.limit}
        fixed = {"policy": "policy.py:Constant", "checkpoint": "latest.pt", "horizon": 1}
        (self.folder / "policy.py").write_text(SIM)
        drop = all_but() if self.dropped else all_but("gradient")
        keys = {"sigma": SIGMA, "backend": "eager", "drop": drop, "sweep": self.listed}
        base = {key: value for key, value in QUICK.items() if key != "env"}
        return save(self.folder, base | fixed | limit | keys)

    def cells(self):
        found = gradsweep.open_results(self.store)
        dims = found.status.dims
        for values in product(*(found[dim].values.tolist() for dim in dims)):
            point = dict(zip(dims, values, strict=True))
            yield point, found.sel(point)

    def check(self):
        """Each finished result still reads, or a finished and correct successor does."""
        cells = {}
        for point, cell in self.cells():
            cells[key := key_of(point)] = cell
            old = self.finished.get(key)
            if key in self.hurt or not (old or cell.status == "done"):
                continue
            assert "loss" in cell, f"{key} has lost its finished result"
            new = self.read(point, cell)
            continues = old is not None and is_start_of(old, new)
            if cell.status != "done" or (continues and len(new.loss) == len(old.loss)):
                assert continues, f"{key} has lost its finished result"
                assert new.weight == old.weight, f"{key} has lost its trained policy"
                continue
            self.check_numbers(key, new)
            self.finished[key] = new
        assert not self.finished.keys() - cells.keys(), "finished cells have left the store"
        return cells

    def read(self, point, cell):
        rows = np.isfinite(loss := np.ravel(cell.loss))
        gradient = np.ravel(cell.gradient.values)[rows] if "gradient" in cell else None
        if gradient is None and not json.loads(cell.attrs["workflow"])["drop"].count("gradient"):
            gradient = np.full(rows.sum(), np.nan)
        weight = None
        if self.trains and rows.any():
            weight = gradsweep.trained_policy(self.store, **point)["w"].item()
        return Finished(
            loss[rows], np.nanmax([0, *np.ravel(cell.trajectory_count)]), gradient, weight
        )

    def check_numbers(self, key, new):
        """Of a result that has just been finished. It is whole, and not a mix of two."""
        gain = self.gains[key[0]]
        if not self.trains:
            assert new.loss == pytest.approx([gain * self.weights[key[1]]], abs=1e-3)
            assert new.gradient is None or new.gradient.tolist() == [gain]
            return
        assert len(new.loss) == self.limit
        # From the trained weight, each iteration's gain is what explains its loss.
        weight = new.weight
        for row, loss in reversed(list(enumerate(new.loss))):
            gains = [
                g for g in self.past[key[0]] if g and abs(g * (weight + RATE * g) - loss) < 1e-3
            ]
            assert gains, f"{key} has a trained policy that does not follow from its losses"
            assert new.gradient is None or not abs(new.gradient[row] - gains[0]) > 0
            weight += RATE * gains[0]

    def check_complete(self, cells, flag):
        """After a run that was left to end."""
        for values in product(*self.listed.values()):
            key = key_of(dict(zip(self.listed, values, strict=True)))
            cell, gain = cells[key], self.gains[key[0]]
            if gain is None:
                continue
            assert cell.status == "done", f"{key} is {cell.status.item()}: {cell.error.item()}"
            if flag == "recompute":
                first = np.ravel(cell.loss)[0]
                assert first == pytest.approx(gain * self.weights[key[1]], abs=1e-3)
            if key in self.hurt:
                self.hurt.remove(key)
                point = next(point for point, _ in self.cells() if key_of(point) == key)
                self.finished[key] = self.read(point, cell)
        plain, ours = xarray.open_zarr(self.store), gradsweep.open_results(self.store)
        xarray.testing.assert_equal(plain, ours)


def key_of(point):
    return point["env"], point.get("checkpoint", "latest.pt"), point.get("seed", 0)


def is_start_of(old, new):
    """Whether `new` holds all the numbers of `old`, perhaps with more iterations after them."""
    rows = len(old.loss)
    if old.count != new.count or not np.array_equal(old.loss, new.loss[:rows]):
        return False
    if old.gradient is not None and new.gradient is not None:
        stored = np.isfinite(old.gradient)
        assert (old.gradient == new.gradient[:rows])[stored].all(), "gradients have been lost"
    return True


# A sequence that draws from a few actions reaches the states in which they clash much sooner.
ACTIONS = {
    "limits": ["change_limit", "change_limit", "change_values"],
    "code": ["edit_code", "break_code", "change_values"],
    "checkpoints": ["change_checkpoints", "change_limit"],
    "drop": ["change_drop", "change_limit"],
    "damage": ["damage_a_file", "change_limit", "change_axes"],
}
ACTIONS["all"] = sorted({action for actions in ACTIONS.values() for action in actions})
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trains", [False, True], ids=["analysis", "training"])
@pytest.mark.parametrize("theme", ACTIONS)
def test_a_sweep_never_loses_a_finished_result(tmp_path, one_worker, theme, trains, seed):
    rng = random.Random(f"{theme} {trains} {seed}")
    study = Study(tmp_path, one_worker, rng, trains)
    study.run()
    for _ in range(12 if seed else 5):
        for action in rng.choices(ACTIONS[theme], k=rng.randint(1, 2)):
            print(action)
            getattr(study, action)()
        study.run(rng.choice(["end", "ctrl-c", "kill"]))


def update(number):
    gradient = ("estimator", "parameter"), [[number + 0.5]]
    values = {"loss": float(number), "trajectory_count": 8, "gradient": gradient}
    return xarray.Dataset(values, {"estimator": ["pathwise"]})


@pytest.mark.parametrize("seed", range(8))
def test_a_log_never_loses_an_update(tmp_path, seed):
    rng, path, gradients = random.Random(seed), tmp_path / "log", []

    def check(lost_page=None):
        found = gradsweep.open_results(path)
        shown = "gradient" in found or not hidden
        for number, gradient in enumerate(gradients):
            if number // history.PAGE_ROWS != lost_page:
                assert found.loss[number] == number, "an update has been lost"
                assert not (gradient and shown) or found.gradient[number] == gradient
        return found

    def append(drop, updates, ending="end"):
        writes = rng.randint(0, 9) if ending == "kill" else -1
        with stopped("kill", writes) as killed, gradsweep.Log(path, drop=drop) as log:
            for _ in range(updates):
                log.append(update(len(gradients)))
                gradients.append(None if drop else len(gradients) + 0.5)
        return killed

    append([], 3)
    for _ in range(8):
        drop, ending = rng.choice([[], ["gradient"]]), rng.choice(["end", "end", "kill"])
        hidden = True
        if rng.random() < 0.4:
            append(drop, 0)  # So that the manifest and its copy are both sound.
            harmed, content = damage(rng, path)
            print("harmed", harmed.relative_to(path))
            is_page = "history" in harmed.parts and harmed.name.startswith("c.")
            check(lost_page=int(harmed.name[2:]) if is_page else None)
            before = snapshot(path)
            try:
                append(drop, 0)
            except InputError:
                assert is_page
                assert snapshot(path) == before
                harmed.write_bytes(content)
            check()
        print("append", drop, ending)
        hidden = bool(append(drop, rng.randint(0, 3), ending) or drop)
        assert check().sizes["iteration"] == len(gradients)
