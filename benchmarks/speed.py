"""Time gradsweep beside Opacus, torch.func and JAX on one pinned core, and check that they agree.

    python benchmarks/speed.py [--cases small long wide] [--contenders JAX "gradsweep compiled"]

Each contender runs in its own process, with an empty compiler cache and the allocator settings
that gradsweep gives its workers. Times are CPU seconds; warm is the best of the later calls.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

CASES = {"small": (256, 32, 64), "long": (1024, 128, 64), "wide": (256, 64, 256)}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_MMAP_MAX_": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}
AGREEMENT = 1e-3


def cpu_seconds():
    """The compiler's child processes count too."""
    return time.process_time() + sum(os.times()[2:4])


def timed(run):
    start = cpu_seconds()
    outputs = run()
    return cpu_seconds() - start, outputs


def measure(case, contender, seconds):
    from speed_contenders import CONTENDERS, Case

    run = CONTENDERS[contender](Case(*CASES[case]))
    cold, outputs = timed(run)
    # Every 16th trajectory is enough to compare, and keeps the copy out of the peak.
    outputs = outputs and [np.array(np.atleast_1d(x)[::16], float) for x in outputs]
    warm = []
    while len(warm) < 2 or sum(warm) < seconds:
        warm.append(timed(run)[0])
    return cold, min(warm), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, outputs


def product_limit(case):
    """The time of 20 · trajectories · horizon · parameters operations at this core's best rate."""
    import torch

    square = torch.randn(1024, 1024)
    rate = 2 * 1024**3 / min(timed(lambda: square @ square)[0] for _ in range(10))
    trajectories, horizon, width = CASES[case]
    return 20 * trajectories * horizon * (width * width + 8 * width + 1) / rate


def alone(function, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()


def main():
    os.environ.update(ENVIRONMENT)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    from speed_contenders import CONTENDERS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seconds", type=float, default=3, help="least time in warm calls")
    options = parser.parse_args()

    print("| Case | Contender | Cold s | Warm s | Warm over product limit | Peak MB | Differs by |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for case in options.cases:
        limit, first = alone(product_limit, case), None
        for contender in options.contenders:
            cold, warm, peak, outputs = alone(measure, case, contender, options.seconds)
            first, shown = first or outputs, ""
            if outputs:
                pairs = zip(outputs, first, strict=True)
                error = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)
                if not error < AGREEMENT:
                    raise SystemExit(f"{contender} differs by {error:.1e} on {case}")
                shown = f"{error:.0e}"
            row = f"{cold:.2f} | {warm:.3f} | {warm / limit:.1f} | {peak:.0f} | {shown}"
            print(f"| {case} | {contender} | {row} |", flush=True)


if __name__ == "__main__":
    main()
