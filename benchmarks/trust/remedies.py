"""The cosine of each batch's `best_remedy` with the true gradient, where pathwise explodes.

    python -m benchmarks.trust.remedies [--batches 10] [--trajectories 512]

Each batch has its own policy. The truth is an unbiased estimate from a large independent batch.
"""

import argparse
import warnings

import numpy as np

from benchmarks.problems import HELD_OUT, PROBLEMS

NAMES = ["stiff hopper", "stiff rattle", "chaotic Lorenz"]


def cosines(problem, seed, n):
    policy = problem.policy(seed)
    truth, _ = problem.truth(policy, 2**14)
    result = problem.analyze(policy, trajectories=n, remedies=True, curvature=[], seed=seed)
    gradient = result.gradient.to_pandas()
    cosine = gradient @ truth / np.linalg.norm(gradient, axis=1) / np.linalg.norm(truth)
    return cosine[["pathwise", "score", "hybrid", result.best_remedy.item()]].to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--trajectories", type=int, default=512)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Problem | `pathwise` | `score` | `hybrid` | `best_remedy` | Its lowest tenth |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in NAMES:
        problem = (PROBLEMS | HELD_OUT)[name]
        found = np.array([cosines(problem, k, args.trajectories) for k in range(args.batches)])
        row = *np.median(found, 0), np.quantile(found[:, -1], 0.1)
        print(f"| {name} |", *(f"{x:.2f} |" for x in row), flush=True)


if __name__ == "__main__":
    main()
