"""The error of `hybrid` over that of the better of score and pathwise, as a jump grows.

    python -m benchmarks.trust.hybrid [--batches 100] [--sizes 64 256 512] [--scan]

Each problem's jump is scanned in factors of 2, from where pathwise wins by far to where score does.
Errors are true mean squared errors, against the gradient of a large independent batch.
"""

import argparse
import warnings

import numpy as np

from benchmarks.problems import PROBLEMS, Parking, Problem

from .verdicts import Wall

NAMES = ["score", "pathwise", "hybrid"]
SCANS = {
    "friction block": (PROBLEMS["friction block"], 2.0 ** np.arange(-8, 2)),
    "bonus pendulum": (PROBLEMS["bonus pendulum"], 2.0 ** np.arange(-4, 6)),
    "bonus parking *": (Problem(Parking(), 20), 2.0 ** np.arange(-8, 2)),
    "point mass at a wall *": (Problem(Wall(0.2), 16), 2.0 ** np.arange(-8, 2)),
}


def errors(problem, truth, n, batches):
    analyze = problem.prepare(trajectories=n, estimators=NAMES, curvature=[])
    gradients = [analyze(seed=k).gradient for k in range(batches)]
    return np.square(np.array(gradients) - truth).sum(2).mean(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 256, 512])
    parser.add_argument("--scan", action="store_true", help="also print the ratio at every size")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Problem | n | Jumps | Peak | At a jump of | Median |\n|---|--:|---|--:|--:|--:|")
    for name, (problem, jumps) in SCANS.items():
        problems = [problem.with_jump(float(size)) for size in jumps]
        truths = [x.truth(trajectories=2**18)[0] for x in problems]
        for n in args.sizes:
            found = [errors(*pair, n, args.batches) for pair in zip(problems, truths, strict=True)]
            score, pathwise, hybrid = np.transpose(found)
            ratios = hybrid / np.minimum(score, pathwise)
            print(
                f"| {name} | {n} | {jumps[0]:.2g} to {jumps[-1]:.2g} | {ratios.max():.2f} | "
                f"{jumps[ratios.argmax()]:.2g} | {np.median(ratios):.2f} |",
                *[ratios.round(2), (pathwise / score).round(2)] * args.scan,
                flush=True,
            )


if __name__ == "__main__":
    main()
