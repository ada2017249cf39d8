"""What the pipeline adds to each cell, and how much memory the coordinator needs.

    python -m benchmarks.sweeps.overhead 1000 10000

Each sweep of tiny cells runs in a new process on one local worker. The same cells are then built
and analysed in a plain loop. The overhead is the difference, so it holds Dask, the store and the
aggregation. The cost of starting up is measured with a sweep of two cells and left out.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import gradsweep

LOOP_CELLS = 1000


def workflow(cells):
    seeds = min(cells, 100)
    return {
        "env": "lqr",
        "policy": "linear",
        "horizon": 1,
        "trajectories": 4,
        "estimators": ["pathwise"],
        "direction": "pathwise",
        "curvature": ["pathwise"],
        "check": False,
        "sweep": {"sigma": [0.1 + k / 1000 for k in range(cells // seeds)], "seed": range(seeds)},
    }


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def sweep(cells):
    """Wall seconds, CPU seconds of all processes, and the coordinator's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = gradsweep.run(workflow(cells), f"{folder}/store", workers=1, progress=False)
        wall, cpu = time.perf_counter() - start, cpu_seconds()
        assert (result.status == "done").sum() == cells
    return wall, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def loop_seconds_per_cell(cells):
    import torch

    from gradsweep.pipeline.execution.worker.build import build
    from gradsweep.pipeline.workflow.load import load_workflow
    from gradsweep.tasks.api.analysis import plan_analysis
    from gradsweep.tasks.spec.stages import run_stages

    torch.set_num_threads(1)
    first, *rest = load_workflow(workflow(cells) | {"compile": False}).cells()
    env = build(first).env

    def analyse(cell):
        _, policy, _, settings = build(cell)
        run_stages(plan_analysis(env, policy, settings))

    analyse(first)
    start = time.perf_counter()
    for cell in rest:
        analyse(cell)
    return (time.perf_counter() - start) / len(rest)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cells", type=int, nargs="*", default=[1000, 10_000])
    sizes = parser.parse_args().cells
    loop = in_new_process(loop_seconds_per_cell, min(LOOP_CELLS, *sizes))
    start_wall, start_cpu, _ = in_new_process(sweep, 2)
    print(f"A cell in a plain loop: {1e3 * loop:.1f} ms. Starting up: {start_wall:.1f} s")
    print("  cells  wall s  overhead ms/cell  CPU overhead ms/cell  coordinator MB")
    for cells in sizes:
        wall, cpu, memory = in_new_process(sweep, cells)
        extra_wall = 1e3 * ((wall - start_wall) / cells - loop)
        extra_cpu = 1e3 * ((cpu - start_cpu) / cells - loop)
        print(f"{cells:7,} {wall:7.1f} {extra_wall:17.1f} {extra_cpu:21.1f} {memory:15.0f}")


if __name__ == "__main__":
    main()
