"""How often the 95% interval of the score variance covers the truth, where its tails are heavy.

python -m benchmarks.trust.variances [--batches 200]
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.problems import PROBLEMS, TRUTH_SEED, FullyObserved, Problem
from gradsweep import envs
from gradsweep.tasks.environments.base import uniform

Z = 1.96


@dataclass(frozen=True)
class Balance(FullyObserved):
    """An upright pendulum that earns 1 a step, until it leans by more than `limit`."""

    limit: float

    def init(self, n, generator):
        return 0.1 * uniform(n, 2, generator)

    def transition(self, state, action):
        angle, spin = state.unbind(-1)
        spin = spin + 0.1 * (action[:, 0] + 2 * angle.sin())
        angle = angle + 0.1 * spin
        return torch.stack([angle, spin], -1), 1 - angle**2, angle.abs() > self.limit


CASES = {
    "Most episodes end early": Problem(Balance(0.3), 16),
    "Few episodes end early": Problem(Balance(1.0), 16),
    "Friction": PROBLEMS["friction block"],
    "Stiff contact": PROBLEMS["stiff hopper"],
    "Smooth": Problem(envs.LQR(), 16),
}


def study(problem, n, truth, batches):
    analyze = problem.prepare(trajectories=n, estimators="score", curvature=[])
    results = [analyze(seed=k) for k in range(batches)]
    covered = np.array(
        [abs(x.variance - truth).item() <= Z * x.variance_se.item() for x in results]
    )
    flagged = np.array(["score variance" in x.warnings.item() for x in results])
    return covered.mean(), flagged.mean(), (covered | flagged).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=200)
    batches = parser.parse_args().batches
    warnings.simplefilter("ignore")
    print("| Problem | n | Covered | Has a warning | Either |\n|---|--:|--:|--:|--:|")
    for name, problem in CASES.items():
        large = {"trajectories": 2**18, "seed": TRUTH_SEED}
        truth = problem.analyze(**large, estimators="score", curvature=[]).variance.item()
        for n in (64, 256, 1024):
            shares = study(problem, n, truth, batches)
            print(f"| {name} | {n} |", *(f"{x:.0%} |" for x in shares), flush=True)


if __name__ == "__main__":
    main()
