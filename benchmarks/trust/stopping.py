"""Whether the statistics of a batch that grows to `max_trajectories` hold.

python -m benchmarks.trust.stopping [--runs 400]
"""

import argparse
import math
import warnings
from collections import Counter

import numpy as np
import torch
from torch import nn

import gradsweep

SIGMA, MEAN = 0.5, 0.4


class Waves:
    """One step, with the loss sum(sin(k a)) over 4 actions, whose moments have closed forms."""

    action_size = 4

    def __init__(self, frequency):
        self.frequency = frequency

    def init(self, n, generator):
        return torch.zeros(n, 1)

    def observe(self, state):
        return state

    def transition(self, state, action):
        return state, -(self.frequency * action).sin().sum(1), torch.zeros(len(state), dtype=bool)

    def truth(self):
        k = self.frequency
        damping = math.exp(-((k * SIGMA) ** 2) / 2)
        slope = k * math.cos(k * MEAN) * damping
        square = k**2 * (1 + math.cos(2 * k * MEAN) * damping**4) / 2
        return 4 * math.sin(k * MEAN) * damping, 4 * (square - slope**2)


def validity(runs):
    """Pathwise is unbiased here. As the frequency rises it goes from winning to losing."""
    policy = nn.Linear(1, 4).double()
    nn.init.constant_(policy.bias, MEAN)
    settings = {"horizon": 1, "sigma": SIGMA, "trajectories": 64, "max_trajectories": 2048}
    settings |= {"estimators": ["score", "pathwise"], "curvature": [], "check": False}
    envs = [Waves(frequency) for frequency in (1.0, 2.5, 4.0, 5.0)]
    analyzers = [gradsweep.prepare(env, policy, **settings) for env in envs]
    found, looks = Counter(), Counter()
    for seed in range(runs):
        result, (loss, variance) = analyzers[seed % 4](seed=seed), envs[seed % 4].truth()
        pathwise = result.sel(estimator="pathwise")
        looks[result.trajectory_count.item()] += 1
        found["false alarms at level 0.05"] += result.bias_pvalue.item() < 0.05
        found["loss covered"] += bool(abs(result.loss - loss) < 1.96 * result.loss_se)
        found["variance bounded"] += bool(pathwise.variance_high < np.inf)
        found["variance missed"] += bool(
            pathwise.variance_low > variance or pathwise.variance_high < variance
        )
    print("Runs by their final size:", dict(sorted(looks.items())))
    for name, count in found.items():
        print(f"{name}: {count / runs:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=400)
    options = parser.parse_args()
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    validity(options.runs)


if __name__ == "__main__":
    main()
