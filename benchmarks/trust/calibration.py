"""How often the bias test raises an alarm, and how often 95% intervals cover the exact values.

python -m benchmarks.trust.calibration [--batches 300]
"""

import argparse
import warnings

import numpy as np
import torch

import gradsweep
from gradsweep.tasks import environments as envs
from gradsweep.tasks.policies import MLP

from .estimators import PROBLEMS, Problem

TRAJECTORIES = 256
Z = 1.96
SMOOTH = ["lqr", "pendulum", "lqr, feedback", "pendulum, feedback", "cartpole, feedback"]
SMOOTH += ["double pendulum, short", "pivot, far from the cliff"]


class Wide(Problem):
    """More parameters than trajectories."""

    def policy(self):
        torch.manual_seed(0)
        return MLP(5, 1, [32, 32])


def alarms(problem, batches, estimators):
    analyze = problem.prepare(trajectories=TRAJECTORIES, estimators=estimators)
    return np.mean([analyze(seed=k).bias_pvalue < 0.05 for k in range(batches)])


def coverage(batches):
    """On feedback `lqr`, along a fixed direction. The variances' truth is a large batch."""
    problem, names = PROBLEMS["lqr, feedback"], ["score", "pathwise"]
    env, policy = problem.env, problem.policy()
    shape = {"horizon": problem.horizon, "sigma": problem.sigma}
    gradient = env.exact_gradient(policy, **shape).numpy()
    direction = gradient / np.linalg.norm(gradient)
    curvature = env.exact_curvature(policy, direction, **shape)
    large = problem.analyze(trajectories=2**19, block=4096, seed=10**6, estimators=names)
    settings = {"trajectories": TRAJECTORIES, "estimators": names, "direction": direction}
    settings |= {"keep_gradients": True, "check": False}

    hits = {}
    for seed in range(batches):
        result = gradsweep.analyze(env, policy, seed=seed, **shape, **settings)
        errors = {
            "loss": (result.loss - env.exact_loss(policy, **shape)) / result.loss_se,
            "slope": (result.slope - gradient @ direction) / result.slope_se,
            "curvature": (result.curvature - curvature) / result.curvature_se,
        }
        by_method = (result.curvature_by_method - curvature) / result.curvature_se_by_method
        errors |= {f"curvature by {k}": x for k, x in by_method.to_series().items()}
        variance = (result.variance - large.variance) / result.variance_se
        errors |= {f"variance of {k}": x for k, x in variance.to_series().items()}
        for name in names:
            rows = result[f"{name}_gradients"].values
            se = rows.std(0, ddof=1) / TRAJECTORIES**0.5
            errors[f"entries of the {name} gradient"] = (rows.mean(0) - gradient) / se
        for name, error in errors.items():
            hits[name] = hits.get(name, 0) + np.mean(np.abs(np.asarray(error)) <= Z)
    return {name: count / batches for name, count in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=300)
    batches = parser.parse_args().batches
    warnings.simplefilter("ignore")

    problems = {name: PROBLEMS[name] for name in SMOOTH}
    problems["cartpole, 1,281 parameters"] = Wide(envs.CartPole(), 16, 0.3)
    problems |= {name: PROBLEMS[name] for name in ("heaviside", "heaviside, off centre")}
    print("| Problem | Alarms, with `score_cv` | With `score` alone |\n|---|--:|--:|")
    for name, problem in problems.items():
        choices = (["score", "pathwise", "score_cv"], ["score", "pathwise"])
        rates = " | ".join(f"{alarms(problem, batches, names):.1%}" for names in choices)
        print(f"| {name} | {rates} |", flush=True)
    print("\n| Quantity | Covered |\n|---|--:|")
    for name, rate in coverage(batches).items():
        print(f"| {name} | {rate:.1%} |")


if __name__ == "__main__":
    main()
