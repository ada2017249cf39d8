"""Run the tests that need a GPU, and time gradsweep on the robots there beside JAX.

    python -m benchmarks.speed.gpu [--robots cheetah] [--contenders native JAX] [--no-tests]

It needs the `test` extra and JAX for CUDA, and ends within 8 minutes. The job is that of robots.py.
At first the tests run while each contender compiles in a process of its own, so first results are
rough. Then the contenders run alone, in turn. Times are wall seconds until the gradients are on
the host. Whatever is not ready in time is stopped and named.
"""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from . import robots
from .peers import ENVIRONMENT, timed

ROBOTS = ("planar_hopper", "cheetah", "ant")
# The first two settle the question, so they are timed first.
CONTENDERS = ("JAX", "native", "recorded", "inductor")
TESTS = ("tests/device/native", "tests/tasks/compiler/native", "tests/device/on_gpu")
SECONDS, SHARE_FOR_COMPILING = 450, 0.75
TEST_PROCESSES, COMPARED_ROWS = 6, 256
# Inductor's loops become CUDA graphs at their third call.
WARM_CALLS, WARM_SECONDS = 5, 4


def with_gradsweep(robot, backend, size):
    import gradsweep

    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    env, policy = robots.problem(robot, "float32")
    settings = {"horizon": robots.HORIZON, "sigma": robots.SIGMA, "squash": 1, "backend": backend}
    settings |= robots.GRADIENTS | {"trajectories": size, "block": size}
    analyze = gradsweep.prepare(env, policy.cuda(), **settings)

    def run():
        result = analyze()
        if result.backend != backend:
            raise RuntimeError(f"{result.backend.item()} ran: {result.backend_note.item()}")
        return result.pathwise_gradients.values

    return run


def first(robot, contender, size):
    """This and `warm` run in the contender's process."""
    global RUN
    if contender == "JAX":
        # Unfused, each operation would be a launch of its own.
        robots.FASTEST_JAX[robot] = robots.FASTEST_JAX[robot][0], True
        RUN = robots.with_jax(robot, "float32", size)
    else:
        RUN = with_gradsweep(robot, contender, size)
    seconds, gradients = timed(RUN, "cuda")
    return seconds, np.array(gradients[:COMPARED_ROWS])


def warm():
    times = []
    while len(times) < WARM_CALLS and sum(times) < WARM_SECONDS:
        times.append(timed(RUN, "cuda")[0])
    return min(times)


def outcome(job, deadline):
    """The job's result, or the reason why there is none."""
    try:
        return job.get(max(deadline - time.monotonic(), 0))
    except multiprocessing.TimeoutError:
        return "not ready in time"
    except Exception as error:
        return f"failed: {type(error).__name__}: {str(error).strip()}".splitlines()[0]


def start_tests():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"-n={TEST_PROCESSES}", *TESTS]
    environment = os.environ | {"GRADSWEEP_TEST_DEVICE": "cuda"}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)


def passed(tests, deadline):
    with suppress(subprocess.TimeoutExpired):
        return tests.wait(max(deadline - time.monotonic(), 0)) == 0
    print("\nThe tests did not end in time. So far:", flush=True)
    tests.send_signal(signal.SIGINT)  # pytest then reports what it has.
    with suppress(subprocess.TimeoutExpired):
        tests.wait(15)
    return False


def compare(pools, firsts, deadline):
    """Print a row for each, and say whether native ran and all agree with JAX."""
    print("\n| Robot | Contender | First | Warm | JAX over warm | Differ by |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    times, sound = {}, True
    for name, pool in pools.items():
        (robot, contender), found = name, firsts[name]
        seconds = found if isinstance(found, str) else outcome(pool.apply_async(warm), deadline)
        pool.terminate()
        if isinstance(seconds, str):
            print(f"| {robot} | {contender} | {seconds} | | | |", flush=True)
            sound &= contender not in CONTENDERS[:2]
            continue
        times[name], beside = seconds, " |"
        if contender != "JAX" and (robot, "JAX") in times:
            expected = firsts[robot, "JAX"][1]
            errors = np.linalg.norm(found[1] - expected, axis=1) / np.linalg.norm(expected, axis=1)
            beside = f"{times[robot, 'JAX'] / seconds:.2g} | {np.median(errors):.0e}"
            sound &= np.median(errors) < robots.AGREEMENT["float32"]
        print(f"| {robot} | {contender} | {found[0]:.0f} | {seconds:.3g} | {beside} |", flush=True)
    return sound


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--robots", nargs="+", choices=ROBOTS, default=ROBOTS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--trajectories", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    import torch

    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU, so nothing was tested or timed.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    os.environ.update(ENVIRONMENT, XLA_FLAGS="", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    ready = began + SHARE_FOR_COMPILING * options.seconds
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for variable in ("GRADSWEEP_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = cache
        if tests := not options.no_tests and start_tests():
            stack.callback(tests.kill)
        # JAX would otherwise move to the CPU, with only a warning.
        os.environ.setdefault("JAX_PLATFORMS", "cuda")
        pools, jobs, firsts = {}, {}, {}
        for contender in filter(options.contenders.__contains__, CONTENDERS):
            for name in [(robot, contender) for robot in options.robots]:
                pools[name] = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
                jobs[name] = pools[name].apply_async(first, (*name, options.trajectories))
        for name, job in jobs.items():
            firsts[name] = found = outcome(job, ready)
            if isinstance(found, str):
                pools[name].terminate()
            said = found if isinstance(found, str) else f"first result in {found[0]:.0f} s"
            print(f"\n{', '.join(name)}: {said}", flush=True)
        tested = not tests or passed(tests, ready)
        sound = compare(pools, firsts, began + options.seconds)
    if not (tested and sound):
        raise SystemExit("Not all tests passed." if not tested else "The comparison is not sound.")


if __name__ == "__main__":
    main()
