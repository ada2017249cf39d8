"""What `max_trajectories` saves on the quickstart, and whether its statistics hold.

python -m benchmarks.trust.stopping quickstart
python -m benchmarks.trust.stopping validity [--runs 1000]
"""

import argparse
import math
import warnings
from collections import Counter

import numpy as np
import torch
from torch import nn

import gradsweep
from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.load import load_workflow

LIMIT = 32768
SIGMA, MEAN = 0.5, 0.4


def quickstart():
    """A full run has all 32,768 trajectories. Its errors are restated for the same batch size."""
    used, separated, agreeing = [], 0, 0
    print("| Cell | Trajectories | Stopped | Recommended | Full run |\n|---|--:|---|---|---|")
    for cell in load_workflow("quickstart").cells():
        parts = build(cell)
        settings = dict(parts.settings) | {"curvature": [], "compile": False}
        analyzer = gradsweep.prepare(parts.env, parts.policy, **settings)
        grown, full = analyzer(max_trajectories=LIMIT), analyzer(trajectories=LIMIT)
        used.append(grown.trajectory_count.item())
        allowed = unbeaten(full, settings["trajectories"])
        if len(allowed) < full.sizes["estimator"]:
            separated += 1
            agreeing += grown.recommended.item() in allowed
        row = cell.label, used[-1], grown.stop_reason.item(), grown.recommended.item()
        print(
            "|", *(f"{x} |" for x in row), f"{full.recommended.item()} of {allowed} |", flush=True
        )
    print(f"Mean: {np.mean(used):.0f} trajectories, {np.mean(used) / LIMIT:.1%} of the limit.")
    print(f"Agrees in {agreeing} of the {separated} cells where the full run separates estimators.")


def unbeaten(result, size):
    """The estimators whose error no other's is clearly below, by a factor of 1.5."""
    scale = 1 / size - 1 / result.trajectory_count
    error = result.mse + result.variance * scale
    se = np.hypot(result.mse_se, result.variance_se * scale)
    least = np.maximum(error - 2 * se, result.variance * (1 - result.tail_share) / size)
    return result.estimator.values[least <= 1.5 * (error + 2 * se).min()].tolist()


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
        found["variance covered"] += bool(
            abs(pathwise.variance - variance) < 1.96 * pathwise.variance_se
        )
    print("Runs by their final size:", dict(sorted(looks.items())))
    for name, count in found.items():
        print(f"{name}: {count / runs:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["quickstart", "validity"])
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    quickstart() if options.study == "quickstart" else validity(options.runs)


if __name__ == "__main__":
    main()
