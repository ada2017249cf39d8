"""Time gradsweep beside JAX, or Opacus and torch.func if asked, and check that they agree.

    python -m benchmarks.speed.peers [--device cuda] [--cases small long] [--contenders JAX Opacus]

Each contender runs in its own process, with an empty compiler cache and the allocator settings
that gradsweep gives its workers. Times are CPU seconds on one pinned core, or wall seconds with a
GPU, until the results are on the host. After its cold call, each takes turns with the others, so
that a slow spell of the machine meets them all. Warm is the best of those calls.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np

CASES = {"small": (256, 32, 64), "long": (1024, 128, 64), "wide": (256, 64, 256)}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_MMAP_MAX_": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
    # On a GPU, JAX would round its products to 10 bits. torch does not.
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
}
AGREEMENT = 1e-3
TURN_SECONDS = 0.4
PUBLISHED = ["prepare", "analyze", "recorded", "JAX", "JAX, contracted", "default analysis"]
RATIOS = [("prepare", "JAX"), ("analyze", "JAX"), ("prepare", "JAX, contracted")]


def clock(device):
    """The compiler's child processes count too."""
    return time.process_time() + sum(os.times()[2:4]) if device == "cpu" else time.perf_counter()


def timed(run, device):
    start = clock(device)
    outputs = run()
    return clock(device) - start, outputs


def first_call(case, contender, device):
    """This and `turn` run in the contender's process."""
    from .contenders import CONTENDERS, Case

    global RUN
    RUN = CONTENDERS[contender](Case(*CASES[case], device))
    cold, outputs = timed(RUN, device)
    # Every 16th trajectory is enough to compare, and keeps the copy out of the peak.
    return cold, outputs and [np.array(np.atleast_1d(x)[::16], float) for x in outputs]


def turn(device):
    warm = []
    while sum(warm) < TURN_SECONDS:
        warm.append(timed(RUN, device)[0])
    return min(warm), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@contextmanager
def process():
    """Gives a function that calls others in a new process."""
    with tempfile.TemporaryDirectory() as cache:
        for variable in ("GRADSWEEP_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(int).result()
            yield lambda *call: pool.submit(*call).result()


def difference(outputs, reference):
    pairs = zip(outputs, reference, strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def race(case, contenders, device, turns):
    """Each contender's warm seconds, cold seconds, peak MB, and difference from the first."""
    with ExitStack() as stack:
        calls = {name: stack.enter_context(process()) for name in contenders}
        firsts = {name: call(first_call, case, name, device) for name, call in calls.items()}
        rounds = [{name: call(turn, device) for name, call in calls.items()} for _ in range(turns)]
    reference = next((outputs for _, outputs in firsts.values() if outputs), None)
    found = {}
    for name, (cold, outputs) in firsts.items():
        error = difference(outputs, reference) if outputs else 0
        if not error < AGREEMENT:
            raise SystemExit(f"{name} differs by {error:.1e} on {case}")
        found[name] = min(each[name][0] for each in rounds), cold, rounds[-1][name][1], error
    return found


def print_table(header, rows):
    """In Markdown, with all columns but the first aligned as numbers."""
    for row in header, ["---", *["--:"] * (len(header) - 1)], *rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def main():
    os.environ.update(ENVIRONMENT)
    from .contenders import CONTENDERS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=PUBLISHED)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    device = options.device
    if device == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    cases, names = options.cases, options.contenders
    races = [race(case, names, device, options.turns) for case in cases]
    found = {name: np.array([x[name] for x in races]).T for name in names}
    times = [f"{kind}: {case}" for kind in ("Warm", "Cold") for case in cases]
    print_table(
        ["Contender", *times, "Largest peak, MB"],
        [
            [name, *(f"{x:.3g}" for x in warm), *(f"{x:.1f}" for x in cold), f"{peak.max():.0f}"]
            for name, (warm, cold, peak, _) in found.items()
        ],
    )
    print_table(
        ["Speed, warm", *cases],
        [
            [f"{ours} over {peer}", *(f"{x:.2f}" for x in found[peer][0] / found[ours][0])]
            for ours, peer in RATIOS
            if found.keys() >= {ours, peer}
        ],
    )
    print(f"They agree to {max(x[3].max() for x in found.values()):.0e}.")


if __name__ == "__main__":
    main()
