"""The size of a training's store, and the memory of its processes as the iterations grow.

    python -m benchmarks.sweeps.training_store --iterations 40 400

The policy has two hidden layers of 300 units. A file with several hard links counts once.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

STUDY = {"env": "pendulum", "policy": {"name": "mlp", "hidden": [300, 300]}}
STUDY |= {"horizon": 4, "trajectories": 16}
MAIN = "from gradsweep.pipeline.cli.app import main; main()"


def peak_memory(workflow, store):
    """The largest resident memory of the coordinator and of its worker, in bytes."""
    options = ["--store", store, "--workers", "1", "--dashboard", "127.0.0.1:0"]
    command = [sys.executable, "-c", MAIN, "run", workflow, *options]
    run = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    coordinator = worker = 0
    while run.poll() is None:
        with suppress(psutil.Error):
            coordinator = max(coordinator, run.memory_info().rss)
            worker = max([worker, *(child.memory_info().rss for child in run.children())])
        time.sleep(0.1)
    assert run.wait() == 0
    return coordinator, worker


def size(store):
    files = [path.stat() for path in store.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, nargs="+", default=[40, 400])
    parser.add_argument("--drop", nargs="*", default=["gradient", "direction"])
    arguments = parser.parse_args()
    print("| Iterations | `drop` | Store | Coordinator | Worker |\n|--:|---|--:|--:|--:|")
    for iterations in arguments.iterations:
        with tempfile.TemporaryDirectory() as folder:
            workflow, store = Path(folder, "study.yaml"), Path(folder, "store")
            train = {"iterations": iterations, "optimizer": "adam"}
            workflow.write_text(json.dumps(STUDY | {"train": train, "drop": arguments.drop}))
            peaks = peak_memory(workflow, store)
            sizes = " | ".join(f"{count / 1e6:,.1f} MB" for count in (size(store), *peaks))
            print(f"| {iterations} | {', '.join(arguments.drop) or 'none'} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
