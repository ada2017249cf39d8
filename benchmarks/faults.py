"""Kill workers and the coordinator at random during a sweep, and compare with an undisturbed run.

    python benchmarks/faults.py --kills 50

Each kill waits for the store to gain a cell and then for a random time, so it lands in the midst
of the work. After a coordinator is killed, the same command is started again. Between kills the
store is read: a cell that says it is done must hold the undisturbed numbers, and none may fail.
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


def start(workflow, store):
    main = "from gradsweep.pipeline.cli.app import main; main()"
    options = ["--store", store, "--workers", "2", "--dashboard", "127.0.0.1:0"]
    return psutil.Popen(
        [sys.executable, "-c", main, "run", workflow, *options],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def records(store):
    return len(list(Path(store, "cells", "record").glob("c.*")))


def workers_of(coordinator):
    with suppress(psutil.Error):
        return [p for p in coordinator.children() if "spawn_main" in " ".join(p.cmdline())]
    return []


def check_so_far(store, expected):
    found = gradsweep.open_results(store)
    assert not (found.status == "failed").any(), set(found.error.values.flat)
    done = (found.status == "done").values
    for name in ("loss", "variance", "curvature", "gradient") if done.any() else ():
        assert found[name].values[done].tobytes() == expected[name].values[done].tobytes(), name


def disturb(workflow, store, expected, kills, rng):
    """Run to the end under fire, and count the kills."""
    coordinator, made = start(workflow, store), Counter()
    try:
        while made.total() < kills or not made["coordinators"]:
            seen = records(store)
            while records(store) == seen and coordinator.poll() is None:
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
        assert coordinator.wait() == 0
    finally:
        with suppress(psutil.NoSuchProcess):
            coordinator.kill()
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = 3 * arguments.kills + 6
    with tempfile.TemporaryDirectory() as folder:
        workflow, calm, rough = (f"{folder}/{name}" for name in ("study.yaml", "calm", "rough"))
        sweep = {"env.stiffness": [10, 1000], "seed": list(range(seeds))}
        study = {"env": "pushing", "policy": "linear", "horizon": 8, "check": False}
        Path(workflow).write_text(
            json.dumps(study | {"trajectories": 64, "block": 16, "sweep": sweep})
        )
        assert start(workflow, calm).wait() == 0
        expected = xarray.open_zarr(calm).load()
        made = disturb(workflow, rough, expected, arguments.kills, random.Random(arguments.seed))
        assert made.total() >= arguments.kills, f"the sweep ended after only {dict(made)} kills"
        xarray.testing.assert_identical(xarray.open_zarr(rough).load(), expected)
    print(
        f"Killed {made['workers']} workers and {made['coordinators']} coordinators. "
        f"All {2 * seeds} cells are identical to an undisturbed run's."
    )


if __name__ == "__main__":
    main()
