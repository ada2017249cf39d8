"""The default `analyze` of three simulators with contact, beside `backend="eager"`.

    python -m benchmarks.speed.contact

Each run has its own process, with an empty compiler cache, on one pinned core. Times are CPU
seconds, the compiler's included. Warm is the best of the later calls.
"""

import os
import warnings

from .peers import ENVIRONMENT, process, timed

SHAPE = {"trajectories": 8192, "horizon": 40}


def measure(name, backend, repeats):
    import gradsweep

    from .simulators import SIMULATORS, perceptron

    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    env = SIMULATORS[name]()
    policy, analyze = perceptron(env), gradsweep.analyze
    runs = [
        timed(lambda: analyze(env, policy, backend=backend, **SHAPE), "cpu") for _ in range(repeats)
    ]
    compiler = sum(os.times()[2:4])
    return runs[0][0], min(seconds for seconds, _ in runs), compiler, runs[-1][1].backend.item()


def main():
    from .simulators import SIMULATORS

    os.environ.update(ENVIRONMENT)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Simulator | Backend | Cold s | Compiler s | Warm s | Eager s | Eager over warm |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in SIMULATORS:
        with process() as call:
            cold, warm, compiler, backend = call(measure, name, "auto", 4)
        with process() as call:
            eager = call(measure, name, "eager", 2)[1]
        times = " | ".join(f"{x:.2f}" for x in (cold, compiler, warm, eager))
        print(f"| {name} | {backend} | {times} | {eager / warm:.1f} |", flush=True)


if __name__ == "__main__":
    main()
