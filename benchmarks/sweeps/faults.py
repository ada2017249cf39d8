"""Kill workers and coordinators at random while stores change, and compare with undisturbed runs.

    python -m benchmarks.sweeps.faults --kills 300

A study is a list of steps, such as a new axis, a higher limit or an edit with --recompute. After
each step the disturbed store must be identical to one that took the same steps in peace. A kill
waits until the run has changed the store, and then for a random time. After each, the store is
read: no cell may have failed, and every result must be the one from before the step or after it.

The kills are SIGKILL, of real processes. Those are forked from a server that has imported torch,
so a new one starts in a fraction of a second. The cluster outlives the coordinators, so the tasks
of a killed run go on beside the next one, unless the workers were killed with it.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import cycle
from multiprocessing import forkserver
from pathlib import Path

import dask
import numpy as np
import torch
import xarray
from tornado.ioloop import PeriodicCallback

import gradsweep
from gradsweep.envs import Pushing
from gradsweep.pipeline.cli import app
from gradsweep.pipeline.execution.cluster import local_cluster, replace_lost_workers

PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = [
    "gradsweep.pipeline.cli.app",
    "torch._dynamo",
    "zarr",
    "gradsweep.pipeline.execution.runner",
]
PRELOADED += ["gradsweep.pipeline.execution.worker.training", "gradsweep.pipeline.analysis.summary"]
ROUNDS_PER_STEP = 5
# A task whose worker dies three times in one run counts as having killed it.
WORKER_ROUNDS_PER_RUN = 2
COMPARED = ["loss", "variance", "curvature", "gradient"]

SEEDS = [0, 1, 2]
BASE = {"env": "pushing", "policy": "linear", "horizon": 8, "trajectories": 32, "block": 16}
BASE |= {"check": False, "backend": "eager", "sweep": {"seed": SEEDS}}
SIMULATOR = """
from gradsweep.envs import Pushing
def make():
    return Pushing(stiffness={})
"""
POLICY = """
import torch
def make(observation_size, action_size):
    return torch.nn.Linear(observation_size, action_size)
"""


@dataclass
class Step:
    keys: dict
    flag: str = ""
    # Files to write first. None deletes one, and a number makes a checkpoint with that seed.
    files: dict = field(default_factory=dict)
    # A file of the first cell, which is emptied in the disturbed store.
    damage: str = ""
    # A mistake, which the user never lets finish. The undisturbed store is spared it.
    abandoned: bool = False


def training(iterations, **keys):
    return {"train": {"iterations": iterations, "optimizer": "adam"}, **keys}


def edits(keys):
    keys = keys | {"sweep": {"env": ["a.py:make", "b.py:make"], "seed": SEEDS[:2]}}
    return [
        Step(keys, files={"a.py": SIMULATOR.format(10), "b.py": SIMULATOR.format(100)}),
        Step(keys, "--recompute", {"b.py": SIMULATOR.format("typo")}, abandoned=True),
        Step(keys, "--recompute", {"b.py": SIMULATOR.format(1000)}),
        Step(keys, "--accept-changes", {"a.py": SIMULATOR.format(30)}),
        Step(keys, "--recompute"),
    ]


SAVED = {"policy": "policy.py:make", "sweep": {"checkpoint": "*.pt", "seed": SEEDS[:2]}}
STUDIES = {
    "new_axis": [
        Step({"env": {"name": "pushing", "stiffness": 10}}),
        Step({"sweep": {"env.stiffness": [1000, 10], "seed": SEEDS}}),
        Step({"sweep": {"env.stiffness": [10], "seed": [3, 4]}}),
    ],
    "iterations": [
        Step(training(3)),
        Step(training(4000), abandoned=True),
        Step(training(3)),
        Step(training(5, drop=["gradient"])),
        Step(training(6), "--accept-changes"),
    ],
    "limit": [Step({}), *(Step({"max_trajectories": limit}) for limit in (96, 256, 96))],
    "edits": edits({}),
    "edited_training": edits(training(3)),
    "checkpoints": [
        Step(SAVED, files={"policy.py": POLICY, "best_1.pt": 1, "latest.pt": 2}),
        Step(SAVED, "--recompute", {"best_1.pt": None, "best_2.pt": 3, "latest.pt": 4}),
    ],
    "damage": [
        Step({}),
        *(Step({}, damage=f"cells/{name}/c.0") for name in ("gradient", "record")),
    ],
    "log": None,
}


def command(*arguments):
    sys.argv = ["gradsweep", *arguments]
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    app.main()


def started(function, *arguments):
    process = PROCESSES.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def starter(step, folder, client):
    """Make the step's edits, and give a function that starts its run on a store."""
    for name, content in step.files.items():
        if content is None:
            (folder / name).unlink()
        elif isinstance(content, str):
            (folder / name).write_text(content)
        else:
            torch.manual_seed(content)
            env = Pushing()
            size = env.observe(env.init(1, torch.Generator())).shape[1]
            torch.save(torch.nn.Linear(size, env.action_size).state_dict(), folder / name)
    (workflow := folder / "study.yaml").write_text(json.dumps(BASE | step.keys))
    options = ["--scheduler", client.scheduler.address, *filter(None, [step.flag])]
    return lambda store: started(command, "run", str(workflow), "--store", str(store), *options)


def await_change(store, process, rng):
    """False if the process ended first. A run writes its manifest first, and before the root."""
    patterns = ["cells/record/c*", "cells/second/**/c.*"] + ["cells/zarr.json"] * (
        rng.random() < 0.3
    )

    def times():
        with suppress(FileNotFoundError):
            return {path.stat().st_mtime_ns for pattern in patterns for path in store.glob(pattern)}

    seen = times()
    while process.is_alive() and times() == seen:
        time.sleep(0.005)
    time.sleep(rng.expovariate(1 / 0.02))
    return process.is_alive()


def same(found, wanted):
    """For each cell, whether `found` holds all the numbers that `wanted` has."""
    dims = found.status.dims
    # An axis that the step adds has the cells' old value last.
    wanted = wanted.isel({dim: -1 for dim in wanted.status.dims if dim not in dims}, drop=True)
    result = (wanted.status == "done").reindex_like(found.status, fill_value=False)
    for name in (name for name in COMPARED if name in found and name in wanted):
        ours, theirs = xarray.align(found[name], wanted[name], join="outer")
        equal = (ours == theirs) | theirs.isnull()
        result = result & equal.all([dim for dim in equal.dims if dim not in dims])
    return result


def read_whole(store):
    """Tasks that are still running may replace a cell while it is read, and the reader says so."""
    while True:
        with warnings.catch_warnings(), suppress(gradsweep.GradsweepWarning):
            warnings.filterwarnings("error", "a run has replaced cells")
            return gradsweep.open_results(store).load()


def check_so_far(store, step, before, after):
    found = read_whole(store)
    if step.damage:
        found = found.isel(seed=slice(1, None))
    assert not (found.status == "failed").any(), set(found.error.values.flat)
    if "loss" not in found:
        assert before is None, "all results are gone"
        return
    must_read, reads = found.status == "done", same(found, after)
    if before is not None:
        for dim in set(found.status.dims) - set(before.status.dims):
            before = before.expand_dims({dim: found[dim].values[-1:]})
        must_read |= (before.status == "done").reindex_like(must_read, fill_value=False)
        reads = reads | same(found, before)
    assert (reads | ~must_read).all(), f"a result is lost or wrong in {step}"


def disturb(start, store, step, check, client, made, rng):
    coordinator, worker_rounds = start(store), 0
    try:
        for _ in range(ROUNDS_PER_STEP):
            if not await_change(store, coordinator, rng):
                break
            kinds = ["coordinator", "all", "ctrl-c", *["workers"] * 3]
            kind = rng.choice(kinds if worker_rounds < WORKER_ROUNDS_PER_RUN else kinds[:3])
            if kind == "ctrl-c":
                while coordinator.is_alive():  # One that has only just started may not listen yet.
                    os.kill(coordinator.pid, signal.SIGINT)
                    made["interrupts"] += 1
                    coordinator.join(30)
            elif kind != "workers":
                coordinator.kill()
                made["coordinators"] += 1
            if kind in ("workers", "all"):
                pids = [nanny.pid for nanny in client.cluster.workers.values() if nanny.pid]
                for pid in pids if kind == "all" else rng.sample(pids, min(len(pids), 1)):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                        made["workers"] += 1
                worker_rounds += 1
            if kind != "workers":
                coordinator.join()
            check()
            if kind != "workers":
                coordinator, worker_rounds = start(store), 0
        if step.abandoned:
            made["coordinators"] += coordinator.is_alive()
        else:
            finish(coordinator)
    finally:
        coordinator.kill()
        coordinator.join()


def finish(process):
    process.join()
    assert process.exitcode == 0, f"a run ended with the status {process.exitcode}"


def undisturbed(steps, client):
    """The store after each step."""
    stores = []
    with tempfile.TemporaryDirectory() as folder:
        for step in steps:
            start = starter(step, Path(folder), client)
            if not step.abandoned:
                finish(start(store := Path(folder, "store")))
            stores.append(xarray.open_zarr(store).load())
    return stores


def disturbed(steps, expected, client, made, rng):
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        for step, before, after in zip(steps, [None, *expected], expected, strict=False):
            start = starter(step, Path(folder), client)
            if step.damage:
                (store / step.damage).write_bytes(b"")
            check = partial(check_so_far, store, step, before, after)
            disturb(start, store, step, check, client, made, rng)
            if not step.abandoned:
                found = xarray.open_zarr(store).load()
                xarray.testing.assert_identical(unnumbered(found), unnumbered(after))
                made["cells"] += after.status.size


def unnumbered(results):
    """An abandoned edit takes a number too, so only compare which cells have the latest code."""
    if "code_version" not in results:
        return results
    latest = len(json.loads(results.code_version.attrs["earlier"])) + 1
    return results.assign(code_version=(results.code_version == latest).drop_attrs())


def append_to_log(path, first, stop, appended):
    with gradsweep.Log(path, drop=[]) as log:
        for number in range(first, stop):
            values = {"loss": number, "gradient": (("estimator", "parameter"), [[number, -number]])}
            log.append(xarray.Dataset(values, {"estimator": ["pathwise"]}))
            appended.value = number + 1


def disturbed_log(made, rng, updates=200):
    with tempfile.TemporaryDirectory() as folder:
        path, appended, stored = Path(folder, "log"), PROCESSES.RawValue("i", 0), 0
        for _ in range(ROUNDS_PER_STEP):
            writer = started(append_to_log, path, stored, updates, appended)
            made["coordinators"] += await_change(path, writer, rng)
            writer.kill()
            writer.join()
            losses = np.ravel(gradsweep.open_results(path).get("loss", [])).tolist()
            stored = len(losses)
            assert losses == list(range(stored))
            assert stored >= appended.value, "an update is lost"
        finish(started(append_to_log, path, stored, updates, appended))
        gradients = xarray.open_zarr(path).gradient.squeeze("estimator")
        np.testing.assert_array_equal(gradients, np.outer(range(updates), [1, -1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--kills", type=int, default=50, help="stop after the study that reaches it"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    arguments = parser.parse_args()
    rng, made, expected, began = random.Random(arguments.seed), Counter(), {}, time.monotonic()
    PROCESSES.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()
    forked = dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    with forked, local_cluster([None, None], "127.0.0.1:0") as client:
        replacing = PeriodicCallback(lambda: replace_lost_workers(client), 1000)
        client.loop.add_callback(replacing.start)
        for name in cycle(arguments.studies):
            if steps := STUDIES[name]:
                expected[name] = expected.get(name) or undisturbed(steps, client)
                disturbed(steps, expected[name], client, made, rng)
            else:
                disturbed_log(made, rng)
            kills = made["workers"] + made["coordinators"]
            print(f"{name}: {kills} kills after {time.monotonic() - began:.0f} s", flush=True)
            if kills >= arguments.kills:
                break
        client.loop.add_callback(replacing.stop)
    print(
        f"Killed {made['workers']} workers and {made['coordinators']} coordinators, and pressed "
        f"Ctrl-C {made['interrupts']} times. After each step the store was identical to an "
        f"undisturbed run's ({made['cells']} cells in all)."
    )


if __name__ == "__main__":
    # Forked processes find these functions by the module's name, and do not know `__main__`.
    import_module(__spec__.name).main()
