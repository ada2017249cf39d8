"""How well training ends on toys: python -m benchmarks.training.optimizers TABLE

    optimizers   AutoAdam beside Adam, and with measured curvature
    scales       AutoAdam with the parameters or the rewards scaled

Every run gets the same number of simulator steps, the optimizer's own rollouts included, and is
scored by its final policy on one large batch that training never saw. Nothing is timed.
"""

import argparse
import math
import warnings

import numpy as np
import pandas as pd
import torch

import gradsweep
from benchmarks.problems import HELD_OUT, PROBLEMS, Problem
from gradsweep import envs
from gradsweep.tasks.api.training import NoGradientError, Training
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.train_settings import TrainSettings

SEEDS = range(100, 105)
TRAJECTORIES = 64
# In batches: one is what an iteration without curvature simulates.
BUDGET = 100
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0)
OURS = {
    "AutoAdam": "auto_adam",
    "CurvatureSGD": "curvature_sgd",
}
CLASSIC = {
    "lqr": Problem(envs.LQR(), 32, width=32),
    "cartpole": Problem(envs.CartPole(), 32, width=32),
}
EVERY = CLASSIC | PROBLEMS | HELD_OUT


class Scaled(torch.nn.Module):
    """The same policy, from parameters that are `scale` times as large."""

    def __init__(self, policy, scale):
        super().__init__()
        self.scale, self.policy = scale, policy
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter.mul_(scale)

    def forward(self, observation):
        weights = {name: p / self.scale for name, p in self.policy.named_parameters()}
        return torch.func.functional_call(self.policy, weights, observation)


def evaluate(problem, policy):
    """A policy that overflows on any trajectory scores inf, not the mean of the others."""
    result = problem.analyze(policy, trajectories=2048, estimators="score", **plain())
    return math.inf if result.nonfinite[0] else result.loss.item()


def plain(optimizer=None):
    """Settings that measure nothing which the optimizer does not use."""
    return {"step_search": False, "curvature": None if optimizer == "curvature_sgd" else []}


def gain(problem, seed, optimizer="auto_adam", estimator="hybrid", scale=1, **settings):
    """The fall in the loss."""
    policy = problem.policy(seed) if scale == 1 else Scaled(problem.policy(seed), scale)
    start = evaluate(problem, policy)
    settings |= {"horizon": problem.horizon, "sigma": problem.sigma, "check": False, "seed": seed}
    analysis = Settings(**settings, **plain(optimizer), trajectories=TRAJECTORIES)
    rule = TrainSettings(optimizer=optimizer, estimator=estimator)
    training = Training(problem.env, policy, analysis, rule)
    left = BUDGET * TRAJECTORIES * problem.horizon
    try:
        while left > 0:
            saved = training.state()
            left -= training.step().values["simulator_steps"]
    except NoGradientError:
        return -math.inf
    if left < 0:  # The last iteration was over budget, so it does not count.
        training.restore(saved)
    return start - evaluate(problem, policy)


def mean_gain(problem, **choices):
    return np.mean([gain(problem, seed, **choices) for seed in SEEDS])


def optimizers(problem):
    """Adam's best rate is chosen on the very seeds that are reported."""
    adam = {f"Adam {lr:g}": {"name": "adam", "lr": lr} for lr in RATES}
    gains = {name: mean_gain(problem, optimizer=rule) for name, rule in (OURS | adam).items()}
    best = max(gains[name] for name in adam)
    return {"gain of the best Adam": best} | {name: value / best for name, value in gains.items()}


def scales(problem):
    unscaled = mean_gain(problem)
    return {
        f"{what} x {factor:g}": mean_gain(problem, **{key: factor}) / unscaled
        for what, key in {"parameters": "scale", "rewards": "reward_scale"}.items()
        for factor in (1e-3, 1e3)
    }


TABLES = {
    "optimizers": (optimizers, list(EVERY)),
    "scales": (scales, ["lqr", "stiff hopper", "smooth drone"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("problems", nargs="*")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    measure, names = TABLES[arguments.table]
    rows = {}
    for name in arguments.problems or names:
        rows[name] = measure(EVERY[name])
        print(name, {key: round(float(value), 4) for key, value in rows[name].items()}, flush=True)
    table = pd.DataFrame(rows).T
    if arguments.table == "optimizers":
        table.loc["mean"] = table.iloc[:, 1:].mean()
    print(table.to_string(float_format="{:.3f}".format))
