"""How long a large store takes to load into pandas.

    python -m benchmarks.sweeps.large_store --cells 100000

One real result, with every estimator, is written for each cell, with its numbers scaled at random
so that they do not compress. The store is then aggregated as after a run, and read in a new
process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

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

READ = """
import sys, time
start = time.perf_counter()
import zarr
from gradsweep import open_results
imported = time.perf_counter()
table = open_results(sys.argv[1]).gradsweep.table()
end = time.perf_counter()
print(f"Imports: {imported - start:.2f} s. Table of shape {table.shape}: {end - imported:.2f} s")
"""


def fill(path, cells):
    sweep = {"sigma": np.linspace(0.1, 1, cells // 100), "seed": range(100)}
    study = {"env": "lqr", "policy": "linear", "horizon": 4, "trajectories": 64, "compile": False}
    workflow, store = load_workflow(study | {"sweep": sweep}), Store(path)
    env, policy, _, settings = build(workflow.cell(0))
    result, rng = run_stages(plan_analysis(env, policy, settings)), np.random.default_rng(0)
    floats = {k: np.asarray(v) for k, v in result.values.items() if VARIABLES[k].dtype is float}
    with exclusive(store, "benchmark"):
        manifest = planned_manifest(store, workflow)
        initialize_store(store, manifest)
        for position in manifest.positions():
            scale = rng.uniform(0.5, 1)
            values = {**result.values, **{name: scale * value for name, value in floats.items()}}
            write_result(store, position, Result(values, result.labels))
        start = time.perf_counter()
        aggregate(store, manifest)
        print(f"Aggregating {cells:,} cells: {time.perf_counter() - start:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--store", help="keep the store here, or read the one that is here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.store or f"{folder}/store"
        if not os.path.exists(path):
            fill(path, arguments.cells)
        subprocess.run([sys.executable, "-c", READ, path], check=True)


if __name__ == "__main__":
    main()
