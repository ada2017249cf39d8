"""Small sweeps, and a user's files for them."""

import json
import subprocess
import sys
import time
from pathlib import Path

import gradsweep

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
