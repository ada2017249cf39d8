"""Kill workers and the coordinator at random during a sweep, and compare with an undisturbed run.

    python benchmarks/faults.py --kills 50

Each study is run in steps that grow its store, and must end as one undisturbed run of the last
step does. Each kill waits for the store to change a cell and then for a random time, so it lands
in the midst of the work. After a coordinator is killed, the same command is started again. Between
kills the store is read: a cell that says it is done must hold the undisturbed numbers, and none
may fail.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import xarray

import gradsweep

COORDINATOR_SHARE = 0.3
RECORDS = "cells/record/c.*"


def plain(seeds):
    study = {"env": "pushing", "policy": "linear", "horizon": 8, "check": False}
    sweep = {"env.stiffness": [10, 1000], "seed": seeds}
    return [study | {"trajectories": 64, "block": 16, "sweep": sweep}]


def new_axis(seeds):
    (study,) = plain(seeds)
    return [study | {"env": {"name": "pushing", "stiffness": 10}, "sweep": {"seed": seeds}}, study]


def longer_training(seeds):
    study = plain(seeds)[0] | {"trajectories": 16, "sweep": {"seed": seeds}}
    return [study | {"train": {"iterations": iterations}} for iterations in (3, 6)]


def higher_limit(seeds):
    study = plain(seeds)[0] | {"trajectories": 16, "sweep": {"seed": seeds}}
    return [study | {"max_trajectories": limit} for limit in (48, 256)]


STUDIES = {study.__name__: study for study in (plain, new_axis, longer_training, higher_limit)}


def start(workflow, store):
    main = "from gradsweep.pipeline.cli.app import main; main()"
    options = ["--store", store, "--workers", "2", "--dashboard", "127.0.0.1:0"]
    return psutil.Popen(
        [sys.executable, "-c", main, "run", workflow, *options],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def last_change(store):
    with suppress(FileNotFoundError):
        return max((path.stat().st_mtime_ns for path in Path(store).glob(RECORDS)), default=0)
    return -1  # A record was moved meanwhile.


def workers_of(coordinator):
    with suppress(psutil.Error):
        return [p for p in coordinator.children() if "spawn_main" in " ".join(p.cmdline())]
    return []


def check_so_far(store, expected):
    found = gradsweep.open_results(store)
    assert not (found.status == "failed").any(), set(found.error.values.flat)
    done = (found.status == "done").values
    if "stop_reason" in found:  # A higher limit lets these cells go on.
        done &= (found.stop_reason != "limit").values
    if not done.any():
        return
    # An axis that a later step adds has its old value first.
    same = expected.isel({dim: 0 for dim in expected.status.dims if dim not in found.dims})
    for name in ("loss", "variance", "curvature", "gradient"):
        wanted = same[name].sel({dim: found[dim] for dim in found[name].indexes}).values
        assert found[name].values[done].tobytes() == wanted[done].tobytes(), name


def disturb(workflow, store, expected, made, kills, rng):
    """Run to the end, and kill processes until `made` counts that many kills."""
    seen, coordinator = last_change(store), start(workflow, store)
    try:
        while made.total() < kills or not made["coordinators"]:
            while last_change(store) == seen and coordinator.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.2))
            if coordinator.poll() is not None:
                break
            workers = workers_of(coordinator)
            # Workers first and then the coordinator, so that a short run has both.
            if made and (not made["coordinators"] or rng.random() < COORDINATOR_SHARE):
                coordinator.kill()
                coordinator.wait()
                made["coordinators"] += 1
                coordinator = start(workflow, store)
            elif workers:
                with suppress(psutil.NoSuchProcess):
                    for worker in rng.sample(workers, rng.randint(1, len(workers))):
                        worker.kill()
                        made["workers"] += 1
            check_so_far(store, expected)
            seen = last_change(store)
        assert coordinator.wait() == 0
    finally:
        with suppress(psutil.NoSuchProcess):
            coordinator.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    arguments = parser.parse_args()
    rng, made, cells = random.Random(arguments.seed), Counter(), 0
    share = arguments.kills / len(arguments.studies)
    for number, name in enumerate(arguments.studies):
        steps = STUDIES[name](list(range(round(4 * share) + 6)))
        with tempfile.TemporaryDirectory() as folder:
            workflow, calm, rough = (f"{folder}/{name}" for name in ("study.yaml", "calm", "rough"))
            Path(workflow).write_text(json.dumps(steps[-1]))
            assert start(workflow, calm).wait() == 0
            expected = xarray.open_zarr(calm).load()
            for index, step in enumerate(steps, 1):
                Path(workflow).write_text(json.dumps(step))
                disturb(workflow, rough, expected, made, share * (number + index / len(steps)), rng)
            xarray.testing.assert_identical(xarray.open_zarr(rough).load(), expected)
            cells += expected.status.size
    assert made.total() >= arguments.kills, f"the sweeps ended after only {dict(made)} kills"
    print(
        f"Killed {made['workers']} workers and {made['coordinators']} coordinators. "
        f"All {cells} cells are identical to an undisturbed run's."
    )


if __name__ == "__main__":
    main()
