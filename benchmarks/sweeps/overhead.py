"""What the pipeline costs for each cell, and what a second worker gains. It prints a table.

    python -m benchmarks.sweeps.overhead

Each cluster first runs a small sweep, so that importing torch and compiling are not counted. The
timed part is all of `gradsweep.run`, aggregation included. One worker and two must give identical
stores.
"""

import argparse
import tempfile
import time

import xarray

import gradsweep
from gradsweep.pipeline.execution.cluster import local_cluster

TINY = {"env": "lqr", "policy": "linear", "horizon": 1, "trajectories": 4, "check": False}
TINY |= {"estimators": ["pathwise"], "direction": "pathwise", "curvature": []}
CELL = {"env": "cartpole", "policy": "mlp", "horizon": 32, "trajectories": 256, "block": 256}


def measure(workers, studies, folder):
    """Each study's seconds and results."""
    found = []
    with local_cluster([None] * workers, "127.0.0.1:0") as client:
        for number, study in enumerate([CELL | {"sweep": {"seed": range(4)}}, *studies]):
            store, start = f"{folder}/{workers}/{number}", time.perf_counter()
            results = gradsweep.run(study | {"device": "cpu"}, store, client, progress=False)
            found.append((time.perf_counter() - start, results))
    return found[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", type=int, default=1000, help="cells that do next to nothing")
    parser.add_argument("--blocks", type=int, default=48, help="in each of the other sweeps")
    arguments = parser.parse_args()
    tiny, blocks = arguments.tiny, arguments.blocks
    studies = {
        f"{tiny:,} cells that do next to nothing": TINY | {"sweep": {"seed": range(tiny)}},
        f"{blocks} cart-pole cells of one block": CELL | {"sweep": {"seed": range(blocks)}},
        f"One cart-pole cell of {blocks} blocks": CELL | {"trajectories": blocks * 256},
    }
    with tempfile.TemporaryDirectory() as folder:
        one, two = (measure(workers, studies.values(), folder) for workers in (1, 2))
        print("| Sweep | One worker | Two workers | Gain |\n|---|--:|--:|--:|")
        for name, (slow, expected), (fast, found) in zip(studies, one, two, strict=True):
            assert (found.status == "done").all()
            xarray.testing.assert_identical(found, expected)
            print(f"| {name} | {slow:.1f} s | {fast:.1f} s | {slow / fast:.1f} times |")
    print(f"\nSo the pipeline costs at most {1e3 * one[0][0] / tiny:.0f} ms for a small cell.")


if __name__ == "__main__":
    main()
