"""The default training against SHAC and other rivals. Each run is a cell of the workflow `shac`.

    python -m benchmarks.training.shac FOLDER [STAGE ...] [--robots cheetah planar_hopper ant]

It goes on where the stores in FOLDER end. `python -m benchmarks.training.shac_report FOLDER` prints
the tables and draws docs/shac.png.
"""

import argparse
import json
import time
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import numpy as np
from distributed import Client

import gradsweep
from benchmarks.training.update_length import new_training

STIFF = {"cheetah": 1e6, "planar_hopper": 1e6, "ant": 4e5}
SEEDS, FEW_SEEDS = 6, 2
STEPS_IN_A_ROW, LONG = 6400, 64_000
HORIZONS, RATES = (16, 32), (0.002, 0.004, 0.008)
PUBLISHED_ACTOR = {"policy.hidden": [128, 64, 32]}
PUBLISHED_CRITIC = {"train.critic": {"passes": 16, "rescale": False}}


@dataclass(frozen=True)
class Method:
    name: str
    estimator: str
    reuse: bool = False
    horizon: int = 16
    rate: float = 0.002
    steps_in_a_row: int = STEPS_IN_A_ROW
    more: dict = field(default_factory=dict)

    @property
    def updates(self):
        return self.steps_in_a_row // self.horizon

    @property
    def train(self):
        own = {"estimator": self.estimator, "reuse": self.reuse, "optimizer": {"lr": self.rate}}
        return own | {"critic": self.more.get("train.critic", True)}

    @property
    def overrides(self):
        return self.more | {
            "sweep.train.estimator": [self.estimator],
            "sweep.train.reuse": [self.reuse],
            "horizon": self.horizon,
            "train.optimizer.lr": self.rate,
            "train.iterations": self.updates,
            "train.schedule": self.updates,
        }


@dataclass(frozen=True)
class Runs:
    """One method on one ground, which has a store of its own."""

    folder: Path
    robot: str
    method: Method
    stiff: bool = False
    seeds: int = SEEDS

    @property
    def store(self):
        return self.folder / (self.robot + "_stiff" * self.stiff) / f"{self.method.name}.zarr"

    def train(self, client):
        env = {"name": self.robot, "stiffness": STIFF[self.robot]} if self.stiff else self.robot
        given = self.method.overrides | {"sweep.env": [env], "sweep.seed": [*range(self.seeds)]}
        overrides = [f"{key}={json.dumps(x)}" for key, x in given.items()]
        self.store.parent.mkdir(parents=True, exist_ok=True)
        gradsweep.run("shac", self.store, client, overrides=overrides, progress=False)
        print(self.robot, "stiff" * self.stiff, self.method.name, self.final().round(), flush=True)

    def results(self):
        found = gradsweep.open_results(self.store).squeeze(
            ["env", "train_estimator", "train_reuse"]
        )
        return found.sel(seed=found.seed < self.seeds)

    def final(self):
        return self.results().episode_return.isel(iteration=-1).values


DEFAULT = Method("default", "adaptive", reuse=True)
RIVALS = Method("gae", "gae(0.95)"), Method("ivw_h", "ivw_h")
PARTS = Method("adaptive_alone", "adaptive"), Method("reuse_alone", "pathwise", reuse=True)
GRID = [Method(f"shac_{h}_{x}", "pathwise", False, h, x) for h, x in product(HORIZONS, RATES)]
AS_PUBLISHED = [replace(x, name=f"plain_{x.name}", more=PUBLISHED_CRITIC) for x in GRID]


def tuning(folder, robot, grid=GRID):
    return [Runs(folder, robot, method, seeds=FEW_SEEDS) for method in grid]


def best_shac(folder, robot, grid=GRID):
    """A run that diverged ranks its setting last."""
    tried = tuning(folder, robot, grid)
    return max(tried, key=lambda x: np.nan_to_num(x.final().mean(), nan=-1e9)).method


def default(folder, robot):
    return [Runs(folder, robot, DEFAULT)]


def shac(folder, robot):
    """With the default's critic."""
    return [Runs(folder, robot, best_shac(folder, robot))]


def plain_tuning(folder, robot):
    return tuning(folder, robot, AS_PUBLISHED)


def plain_shac(folder, robot):
    """With its published critic."""
    return [Runs(folder, robot, best_shac(folder, robot, AS_PUBLISHED))]


def stiff(folder, robot):
    return [Runs(folder, robot, method, stiff=True) for method in (DEFAULT, *RIVALS)]


def equal_time(folder, robot):
    """SHAC with the default's critic, for as many steps as fit in the default's CPU time."""
    method, path = best_shac(folder, robot), folder / f"{robot}_seconds.json"
    if not path.exists():
        methods = [DEFAULT, method, best_shac(folder, robot, AS_PUBLISHED)]
        path.write_text(json.dumps(seconds_of_a_run(robot, methods)))
    ours, theirs, _ = json.loads(path.read_text())
    longer = replace(
        method, name="equal_time", steps_in_a_row=round(STEPS_IN_A_ROW * ours / theirs)
    )
    return [Runs(folder, robot, longer if ours > theirs else method)]


def seconds_of_a_run(robot, methods):
    """Whole runs take turns in one process, so that a busy machine slows them alike.

    The first update is left out, since it compiles.
    """
    trainings = [new_training(robot, 0, x.updates, x.horizon, **x.train) for x in methods]
    seconds = [0.0] * len(methods)
    for update, k in product(range(max(x.updates for x in methods)), range(len(methods))):
        if not trainings[k].finished:
            start = time.thread_time()
            trainings[k].step()
            seconds[k] += (time.thread_time() - start) * (update > 0)
    return seconds


def ablation(folder, robot):
    return [Runs(folder, robot, method, seeds=FEW_SEEDS) for method in PARTS]


def stiff_shac(folder, robot):
    return [replace(x, stiff=True, seeds=FEW_SEEDS) for x in plain_shac(folder, robot)]


def stiff_reuse(folder, robot):
    return [Runs(folder, robot, PARTS[1], stiff=True, seeds=FEW_SEEDS)]


def long_default(folder, robot):
    method = replace(DEFAULT, name="long_default", steps_in_a_row=LONG, more=PUBLISHED_ACTOR)
    return [Runs(folder, robot, method, seeds=1)] * (robot == "ant")


def long_shac(folder, robot):
    """With all of its published settings."""
    more = PUBLISHED_ACTOR | PUBLISHED_CRITIC
    method = Method("long_shac", "pathwise", horizon=32, steps_in_a_row=LONG, more=more)
    return [Runs(folder, robot, method, seeds=1)] * (robot == "ant")


EXTRAS = equal_time, ablation, stiff_shac, stiff_reuse, long_default, long_shac
STAGES = {x.__name__: x for x in (default, tuning, shac, plain_tuning, plain_shac, stiff, *EXTRAS)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=", ".join(STAGES))
    parser.add_argument("--robots", nargs="+", choices=STIFF, default=list(STIFF))
    arguments = parser.parse_args()
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=":0") as one:
        for stage, robot in product(arguments.stages, arguments.robots):
            for runs in STAGES[stage](arguments.folder, robot):
                runs.train(one)
