"""The figures of Suh et al. 2022, measured with `gradsweep.analyze`. About 90 s on one core.

python -m benchmarks.trust.published [pushing] [ball] [pivot]
"""

import sys
import warnings

import numpy as np
import torch
from scipy.integrate import quad
from scipy.optimize import minimize_scalar
from scipy.stats import norm

import gradsweep
from gradsweep.tasks.environments import BallWall, Pivot, Pushing
from gradsweep.tasks.policies import OpenLoop

AS_PUBLISHED = {"baseline": "zero_noise", "reward_to_go": False, "curvature": [], "check": False}


def pushing(batches=200):
    env, policy = Pushing(stiffness=1e5, damping=0.6), OpenLoop(1, 30, 0.1).double()
    settings = {"horizon": 30, "sigma": 0.3, "trajectories": 1000, "block": 1000, **AS_PUBLISHED}
    published = {"score": 1573, "pathwise": 2.75e7}
    variances = np.array(
        [
            gradsweep.analyze(
                env, policy, seed=seed, estimators=list(published), **settings
            ).variance
            for seed in range(batches)
        ]
    )
    for (name, figure), ours in zip(published.items(), variances.T, strict=True):
        low, median, high = np.quantile(ours, [0.05, 0.5, 0.95])
        print(
            f"pushing {name} variance: published {figure:.4g}; median {median:.4g}, 5% to 95% of "
            f"batches {low:.4g} to {high:.4g}; {np.mean(ours < figure):.0%} lie below the published"
        )


def descend(env, estimator, sigma, steps, rate, trajectories=1000):
    """Where gradient descent from 0.1 ends."""
    policy = OpenLoop(1, 1, 0.1).double()
    settings = {"horizon": 1, "sigma": sigma, "trajectories": trajectories, "block": trajectories}
    for step in range(steps):
        result = gradsweep.analyze(
            env, policy, seed=step, estimators=[estimator], **settings, **AS_PUBLISHED
        )
        with torch.no_grad():
            policy.actions -= rate * result.gradient.item()
    return policy.actions.item()


def smoothed_optimum(env, sigma, bounds):
    """By quadrature, with no help from `analyze`."""

    def loss(mean):
        def weighted(action):
            return env.loss(torch.tensor(action, dtype=torch.float64)).item() * norm.pdf(
                action, mean, sigma
            )

        return quad(weighted, mean - 7 * sigma, mean + 7 * sigma, limit=200, epsabs=1e-11)[0]

    return minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-4}).x


def end_points(name, env, sigma, steps, rate, published):
    for estimator in ("pathwise", "score", "hybrid"):
        end = descend(env, estimator, sigma, steps, rate)
        print(f"{name} {estimator} ends at {end:.3f}; published {published.get(estimator, '-')}")
    optimum = smoothed_optimum(env, sigma, (0.6, 1.0 if name == "ball" else 0.78))
    print(f"{name} smoothed optimum {optimum:.3f}; published {published.get('optimum', '-')}")


def ball():
    end_points("ball", BallWall(), 0.1, 1000, 0.1, {"pathwise": 0.495, "optimum": 0.861})


def pivot():
    end_points("pivot", Pivot(), 0.02, 500, 0.01, {"pathwise": 0.843, "score": 0.74})


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    problems = {"pushing": pushing, "ball": ball, "pivot": pivot}
    for name in sys.argv[1:] or problems:
        problems[name]()
