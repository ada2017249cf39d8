"""How often a verdict's "at most" is exceeded, near jumps and away from them.

    python -m benchmarks.trust.verdicts [--batches 400]

A verdict misses if its estimator's true mean squared error is above the bound that it states. The
true error is the mean over all batches, against the gradient of a large independent batch.
"""

import argparse
import re
import warnings
from dataclasses import dataclass

import numpy as np
import torch

import gradsweep
from benchmarks.problems import PROBLEMS, FullyObserved, Problem
from gradsweep.tasks.environments.base import endless, uniform


@dataclass(frozen=True)
class Wall(FullyObserved):
    """A point mass that pays `jump` at each step past the wall."""

    wall: float
    jump: float = 30.0

    def init(self, n, generator):
        return 0.2 * uniform(n, 2, generator)

    def transition(self, state, action):
        position, velocity = state.unbind(-1)
        velocity = velocity + 0.1 * action[:, 0]
        position = position + 0.1 * velocity
        cost = position**2 + self.jump * (position > self.wall)
        return endless(torch.stack([position, velocity], -1), cost)


def wall_that_few_cross(share):
    low, high = -2.0, 2.0
    for _ in range(12):
        problem = Problem(Wall((low + high) / 2, jump=1e3), 16)
        result = problem.analyze(
            trajectories=4096, estimators="score", curvature=[], keep_gradients=True
        )
        crossing = (result.trajectory_loss > 500).mean() > share
        low, high = (problem.env.wall, high) if crossing else (low, problem.env.wall)
    return problem.with_jump(30.0)


def study(name, problem, n, batches):
    truth, _ = problem.truth()
    analyze = problem.prepare(trajectories=n, curvature=[], check=True)
    results = [analyze(seed=k) for k in range(batches)]
    errors = sum(((x.gradient - truth) ** 2).sum("parameter") for x in results) / batches
    named = bounded = missed = 0
    for result in results:
        verdict = result.verdict.item()
        named += "jump" in verdict
        if bound := re.search(r"at most (\S+)\)", verdict):
            bounded += 1
            missed += errors.sel(estimator=result.recommended.item()).item() > float(bound[1])
    shares = np.array([named, bounded, missed]) / batches
    print(f"| {name} | {n} |", *(f"{x:.0%} |" for x in shares), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=400)
    batches = parser.parse_args().batches
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    print("| Problem | n | Names a jump | States a bound | Exceeds it |\n|---|--:|--:|--:|--:|")
    study("A wall that 2% cross", wall_that_few_cross(0.02), 64, batches)
    study("A pendulum with a bonus of 2", PROBLEMS["bonus pendulum"].with_jump(2.0), 256, batches)
    study("A block with friction", PROBLEMS["friction block"], 256, batches)
    study("A smooth pendulum", PROBLEMS["smooth pendulum"], 256, batches)


if __name__ == "__main__":
    main()
