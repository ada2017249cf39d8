"""Rank the estimators by their true mean squared error. The calibration benchmark has `hybrid`.

    python -m benchmarks.trust.estimators [--batches 100] [--sizes 64 1024] [--only NAME ...]

The truth is a closed form where there is one. Elsewhere it is a large independent batch: of
pathwise if the loss is continuous and pathwise is the quieter, and else of `score_cv`. Each entry
is an estimator's error over that of the better of score and pathwise.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm

import gradsweep
from gradsweep.tasks import environments as envs
from gradsweep.tasks.policies import MLP, Linear, OpenLoop
from gradsweep.tasks.spec.settings import ESTIMATORS

TRUTH_STEPS = 2**23
TRUTH_SEED = 10**6


@dataclass(frozen=True)
class Problem:
    env: object
    horizon: int
    sigma: float
    action: float | None = None
    """The open-loop action, or None for a feedback policy."""
    exact: Callable | None = None
    continuous: bool = True

    def policy(self):
        torch.manual_seed(0)
        sizes = envs.observation_size(self.env), self.env.action_size
        if self.action is not None:
            return OpenLoop(sizes[1], self.horizon, self.action).double()
        return (Linear(*sizes) if self.exact else MLP(*sizes, [8])).double()

    def prepare(self, **settings):
        shape = {"horizon": self.horizon, "sigma": self.sigma, "curvature": [], "check": False}
        return gradsweep.prepare(self.env, self.policy(), **shape | settings)

    def analyze(self, **settings):
        return self.prepare(**settings)()

    def truth(self):
        """The gradient, and the mean squared error that it still has."""
        if self.exact:
            return np.asarray(self.exact(self)), 0.0
        n = min(TRUTH_STEPS // self.horizon, 2**19)
        names = ["score_cv", "pathwise"] if self.continuous else ["score_cv"]
        result = self.analyze(trajectories=n, block=4096, seed=TRUTH_SEED, estimators=names)
        best = result.isel(estimator=int(np.argmin(result.variance.values)))
        return best.gradient.values, best.variance.item() / n


def lqr(problem):
    return problem.env.exact_gradient(
        problem.policy(), horizon=problem.horizon, sigma=problem.sigma
    )


def ramp(problem):
    width, law = problem.env.width, norm(problem.action, problem.sigma)
    return [(law.cdf(width / 2) - law.cdf(-width / 2)) / width if width else law.pdf(0)]


PROBLEMS = {
    "heaviside": Problem(envs.Heaviside(), 1, 0.2, 0.0, ramp),
    "heaviside, off centre": Problem(envs.Heaviside(), 1, 0.2, 0.3, ramp),
    "ramp of width 0.01": Problem(envs.Heaviside(0.01), 1, 0.2, 0.0, ramp),
    "ramp of width 1": Problem(envs.Heaviside(1.0), 1, 0.2, 0.0, ramp),
    "ball, in the open": Problem(envs.BallWall(), 1, 0.1, 1.0, continuous=False),
    "ball, at the wall": Problem(envs.BallWall(), 1, 0.1, 0.65, continuous=False),
    "pivot, far from the cliff": Problem(envs.Pivot(), 1, 0.02, 0.4, continuous=False),
    "pivot, at the cliff": Problem(envs.Pivot(), 1, 0.02, 0.76, continuous=False),
    "lqr": Problem(envs.LQR(), 16, 0.3, 0.0, lqr),
    "pendulum": Problem(envs.Pendulum(), 16, 0.3, 0.0),
    "pushing, soft": Problem(envs.Pushing(10.0), 30, 0.3, 0.1),
    "pushing, stiff": Problem(envs.Pushing(1e5, 0.6), 30, 0.3, 0.1),
    "double pendulum, short": Problem(envs.DoublePendulum(), 16, 0.3, 0.0),
    "double pendulum, chaotic": Problem(envs.DoublePendulum(timestep=0.08), 96, 1.0, 0.0),
    "cartpole": Problem(envs.CartPole(), 24, 0.1, 0.1),
    "hopper": Problem(envs.Hopper(3000.0), 24, 0.3, 0.0),
    "lqr, feedback": Problem(envs.LQR(), 16, 0.3, exact=lqr),
    "pendulum, feedback": Problem(envs.Pendulum(), 16, 0.3),
    "cartpole, feedback": Problem(envs.CartPole(), 16, 0.3),
    "hopper, soft, feedback": Problem(envs.Hopper(300.0), 24, 0.3),
    "hopper, stiff, feedback": Problem(envs.Hopper(1e5), 24, 0.3),
    "pushing, stiff, feedback": Problem(envs.Pushing(1e5, 0.6), 30, 0.3),
    "ball, at the wall, feedback": Problem(envs.BallWall(), 1, 0.3, continuous=False),
    "double pendulum, feedback": Problem(envs.DoublePendulum(), 24, 0.3),
    "heaviside, feedback": Problem(envs.Heaviside(), 1, 0.3, continuous=False),
}


def errors(problem, truth, n, batches):
    """Each estimator's true mean squared error."""
    analyze = problem.prepare(trajectories=n)
    # The authors of aobg subtract a rollout without noise.
    aobg = problem.prepare(trajectories=n, estimators="aobg", baseline="zero_noise")
    results = [
        aobg(seed=seed)[["gradient"]].combine_first(analyze(seed=seed)[["gradient"]])
        for seed in range(batches)
    ]
    true = sum(np.square(result.gradient - truth).sum("parameter") for result in results)
    return (true / batches).to_series()


def markdown(table):
    lines = [["Problem", "n", *table.columns], ["---"] + ["--:"] * (table.shape[1] + 1)]
    for (name, n), row in table.iterrows():
        lines.append(
            [name, str(n), *("" if np.isnan(x) else f"{float(f'{x:.2g}'):g}" for x in row)]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    ratios, doubt = {}, 0.0
    for name in options.only:
        truth, truth_error = PROBLEMS[name].truth()
        for n in options.sizes:
            true = errors(PROBLEMS[name], truth, n, options.batches)
            plain = true[["score", "pathwise"]].min()
            ratios[name, n] = true / plain
            doubt = max(doubt, truth_error / plain)

    table = pd.DataFrame(ratios).T.reindex(columns=[x for x in ESTIMATORS if x != "hybrid"])
    feedback = np.array([PROBLEMS[name].action is None for name, _ in table.index])
    for kind, rows in (("open-loop", ~feedback), ("feedback", feedback)):
        worst = table[rows].max().to_frame((f"**worst, {kind}**", "")).T
        print(markdown(pd.concat([table[rows], worst])), end="\n\n")
    print(f"The truth's own error is at most {doubt:.1%} of the better plain estimator's.")


if __name__ == "__main__":
    main()
