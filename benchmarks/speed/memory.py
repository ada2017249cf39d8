"""How the default analysis grows in memory and time, each size in a fresh process on one core.

python -m benchmarks.speed.memory
"""

import os
import resource
import warnings

from .peers import ENVIRONMENT, print_table, process, timed

# Trajectories, horizon, width and settings. The last policy has a million parameters.
SIZES = [
    (1024, 32, 64, {}),
    (10240, 32, 64, {}),
    (1024, 320, 64, {}),
    (1024, 32, 1000, {"estimators": ["score", "pathwise"], "curvature": []}),
    (256, 32, 1000, {}),
]


def measure(trajectories, horizon, width, settings):
    import gradsweep

    from .contenders import CartPole, Case

    warnings.simplefilter("ignore")
    env, policy = CartPole(), Case(trajectories, horizon, width).policy()
    gradsweep.analyze(env, policy, horizon=4, trajectories=4, **settings)
    shape = {"horizon": horizon, "trajectories": trajectories}
    seconds, result = timed(lambda: gradsweep.analyze(env, policy, **shape, **settings), "cpu")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return result.parameter_count.item(), seconds, peak


def main():
    os.environ.update(ENVIRONMENT)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows = []
    for size in SIZES:
        with process() as call:
            parameters, seconds, peak = call(measure, *size)
        kind = "score and pathwise" if size[3] else "default"
        rows.append(
            [f"{parameters:,}", f"{size[0]:,}", size[1], kind, f"{seconds:.1f}", f"{peak:.0f}"]
        )
    print_table(["Parameters", "Trajectories", "Horizon", "Analysis", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
