"""Small sweeps, and a user's files for them."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import gradsweep
from gradsweep.pipeline.errors import RunError
from gradsweep.pipeline.store.chunks import Store
from gradsweep.tasks.spec.results import VARIABLES

TINY = {"env": "lqr", "policy": "linear", "horizon": 3, "trajectories": 8, "check": False}
QUICK = TINY | {"estimators": ["pathwise"], "direction": "pathwise", "curvature": []}

# With the `Constant` policy and one step the loss is gain * (w + noise), so its gradient is `gain`.
SIM = """
import ctypes, os, re, time
import torch

class Line:
    action_size = 1

    def __init__(self, gain=1.0, fault=None, log=None, gate=None):
        self.gain, self.fault, self.log, self.gate = gain, fault, log, gate

    def init(self, n, generator):
        return torch.zeros(n, 1)

    def observe(self, state):
        return state

    def transition(self, state, action):
        if self.log:
            with open(self.log, "a") as file:
                print(self.gain, file=file)
        if self.fault == "raise" and not (self.gate and os.path.exists(self.gate)):
            raise ValueError("the robot fell over")
        if self.fault == "exit":
            raise SystemExit(3)
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "hang_in_c":
            ctypes.PyDLL(None).sleep(600)
        while self.fault == "hang" and not (self.gate and os.path.exists(self.gate)):
            time.sleep(0.05)
        return state, -self.gain * action[:, 0], torch.zeros(len(state), dtype=torch.bool)

class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return self.w.expand(len(obs), 1)
"""


def line_study(folder, env=None, **keys):
    """Write sim.py and a workflow that uses it, and return the workflow's path."""
    if not (folder / "sim.py").exists():
        (folder / "sim.py").write_text(SIM)
    parts = {"env": {"name": "sim.py:Line", **(env or {})}, "policy": "sim.py:Constant"}
    return save(folder, QUICK | {"horizon": 1} | parts | keys)


def save(folder, workflow):
    path = folder / "study.yaml"
    path.write_text(json.dumps(workflow))
    return path


def run(workflow, store, client, **options):
    return gradsweep.run(workflow, store, client, progress=False, **options)


@contextmanager
def stopped(how, writes):
    """Press "ctrl-c", or "kill" all that this process runs, once it has made so many writes.

    Only writes and deletions under `cells/` count, without the scratch files and declarations.
    Gives a list that holds True if that point was reached.
    """
    made, reached = count(), []

    def guarded(change):
        def call(store, key, *arguments, **keywords):
            counts = key == "cells/zarr.json" or (key.startswith("cells/") and "/c" in key)
            if counts and next(made) == writes:
                reached.append(True)
                if how == "ctrl-c":
                    os.kill(os.getpid(), signal.SIGINT)
            if reached and how == "kill":
                raise RunError("killed")
            return change(store, key, *arguments, **keywords)

        return call

    # A background job ignores Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.multiple(Store, write=guarded(Store.write), delete=guarded(Store.delete)):
            yield reached
    except (KeyboardInterrupt, RunError):
        if not reached:
            raise
    finally:
        signal.signal(signal.SIGINT, handler)


def all_but(*names):
    """A value for `drop`. With few variables, a run spends little time on building the root."""
    needed = ("loss", "trajectory_count", "stop_reason", "method_version", "code_version")
    return [name for name in VARIABLES if name not in (*needed, *names)]


def gains(dataset):
    return dataset.gradient.sel(estimator="pathwise").isel(parameter=0).values.tolist()


def simulated(log):
    """The gains of the cells that were simulated since the last call."""
    found = set(map(float, log.read_text().split()))
    log.write_text("")
    return found


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def command(*arguments):
    main = "from gradsweep.pipeline.cli.app import main; main()"
    return [sys.executable, "-c", main, *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
