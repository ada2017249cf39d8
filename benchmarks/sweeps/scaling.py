"""Throughput of two local workers over one, on many cells and on one cell with many blocks.

    python -m benchmarks.sweeps.scaling

Each cluster first runs a small sweep, so that importing torch is not counted. The timed part is
all of `gradsweep.run`, aggregation included. The two stores must hold identical numbers.
"""

import tempfile
import time

import xarray

import gradsweep
from gradsweep.pipeline.execution.cluster import local_cluster

CELL = {"env": "cartpole", "policy": "mlp", "horizon": 32, "block": 256, "compile": False}
CASES = {
    "48 cells of 1 block": CELL | {"trajectories": 256, "sweep": {"seed": range(48)}},
    "1 cell of 48 blocks": CELL | {"trajectories": 48 * 256},
}
WARM_UP = CELL | {"trajectories": 256, "sweep": {"seed": range(6)}}


def measure(workers, folder):
    seconds, results = {}, {}
    with local_cluster([None] * workers, "127.0.0.1:0") as client:
        gradsweep.run(WARM_UP, f"{folder}/{workers}/warm", client, progress=False)
        for name, workflow in CASES.items():
            start = time.perf_counter()
            result = gradsweep.run(workflow, f"{folder}/{workers}/{name}", client, progress=False)
            seconds[name], results[name] = time.perf_counter() - start, result.load()
    return seconds, results


def main():
    with tempfile.TemporaryDirectory() as folder:
        (one, expected), (two, found) = measure(1, folder), measure(2, folder)
    print("case                  1 worker s  2 workers s  ratio")
    for name in CASES:
        assert (found[name].status == "done").all()
        xarray.testing.assert_identical(found[name], expected[name])
        print(f"{name:21} {one[name]:10.1f} {two[name]:12.1f} {one[name] / two[name]:6.2f}")


if __name__ == "__main__":
    main()
