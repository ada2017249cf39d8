"""How long the commands that read a store take, start-up included.

    python -m benchmarks.sweeps.report

The store has 10,000 cells along five axes, which makes the longest report. Each cell holds a real
result for its stiffness, with every estimator and a loss profile, scaled at random.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.store.aggregate import aggregate
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.growth import planned_manifest
from gradsweep.pipeline.store.keeper import write_result
from gradsweep.pipeline.store.layout import initialize_store
from gradsweep.pipeline.store.lock import exclusive
from gradsweep.pipeline.workflow.load import load_workflow
from gradsweep.tasks.api.analysis import plan_analysis
from gradsweep.tasks.spec.results import VARIABLES, Result
from gradsweep.tasks.spec.stages import run_stages

STUDY = {"env": "hopper", "policy": "mlp", "trajectories": 256, "profile": 9, "compile": False}
SWEEP = {
    "env.stiffness": [30, 300, 3000, 10000, 30000],
    "horizon": [24, 32, 40, 48, 56],
    "sigma": [0.1, 0.2, 0.3, 0.4],
    "discount": [0.9, 0.95, 0.98, 0.99, 1.0],
    "reward_scale": [0.5, 1, 2, 4],
    "seed": range(5),
}


def real_result(stiffness):
    cell = load_workflow(STUDY | {"env": {"name": "hopper", "stiffness": stiffness}}).cell(0)
    env, policy, _, settings = build(cell)
    return run_stages(plan_analysis(env, policy, settings))


def scaled(result, scale):
    values = {
        name: scale * np.asarray(value) if VARIABLES[name].dtype is float else value
        for name, value in result.values.items()
    }
    return Result(values, result.labels)


def timed(note, *arguments, repeats=1):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(["gradsweep", *arguments], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    print(f"{np.median(seconds):5.2f} s  gradsweep {arguments[0]} {note}")


def main():
    results = [real_result(stiffness) for stiffness in SWEEP["env.stiffness"]]
    rng = np.random.default_rng(0)
    timed("(median of 5)", "--help", repeats=5)
    with tempfile.TemporaryDirectory() as folder:
        path, page = f"{folder}/store", Path(folder, "report.html")
        store = Store(path)
        with exclusive(store, "benchmark"):
            manifest = planned_manifest(store, load_workflow(STUDY | {"sweep": SWEEP}))
            initialize_store(store, manifest)
            for position in manifest.positions():
                write_result(store, position, scaled(results[position[0]], rng.uniform(0.5, 1)))
            timed("during the run", "report", path, "--output", page)
            aggregate(store, manifest)
        timed("after the run", "report", path, "--output", page)
        timed("", "summary", path)
        timed("--csv", "summary", path, "--csv", f"{folder}/table.csv")
        print(
            f"{np.prod(manifest.shape):,} cells; the page takes {page.stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
