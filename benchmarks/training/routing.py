"""How short and how often valid the tours are after training, over 5 seeds. Nothing is timed.

    python -m benchmarks.training.routing [TSPLIB_FILE ...]

Optima come from an exact integer program. Files can be had from TSPLIB95, Heidelberg University.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import gradsweep
from gradsweep.tasks.routing import EdgeScores, Routing

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from tsplib_files import shortest_tour

SEEDS = range(100, 105)
TRAINING = {"iterations": 150, "trajectories": 64, "optimizer": {"name": "adam", "lr": 0.2}}
SPARSE = [
    {"cities": 20, "degree": 3, "instances": 2},
    {"cities": 20, "degree": 4, "instances": 2},
    {"cities": 20, "degree": 4, "instances": 2, "penalty": 0},
    {"cities": 50, "degree": 4},
    {"cities": 50, "degree": 4, "penalty": 0},
]


def ends(env, seed):
    """The first and last iterations, and each instance's greedy tour over its optimum, less 1."""
    torch.manual_seed(seed)
    policy = EdgeScores(env.observation_size, env.action_size)
    history = gradsweep.train(env, policy, seed=seed, **TRAINING).isel(iteration=[0, -1])
    optimum = np.array([shortest_tour(distance) for distance in env.graphs.distance.numpy()])
    # An invalid tour is all NaN; as city 0 repeated it has infinite length.
    tours = torch.tensor(history.greedy_tour.fillna(0).values).long()
    return history, env.graphs.length(tours).numpy() / optimum - 1, optimum.mean()


def tsplib(path):
    histories, gaps, optima = zip(*(ends(Routing(path), seed) for seed in SEEDS), strict=True)
    sampled = np.median([history.tour_length for history in histories], 0) / optima[0] - 1
    greedy = np.median(gaps, 0)[:, 0]
    print(
        f"| {path.stem} | {optima[0]:g} | {sampled[0]:.1%} → {sampled[1]:.1%} | "
        f"{greedy[0]:.1%} → {greedy[1]:.1%} | {np.max(gaps, 0)[1, 0]:.1%} |",
        flush=True,
    )


def sparse(arguments):
    runs = [ends(Routing(**arguments, instance_seed=seed), seed) for seed in SEEDS]
    valid = np.array([history.valid_fraction for history, _, _ in runs])
    gaps = np.concatenate([gaps[1] for _, gaps, _ in runs])
    solved = gaps[np.isfinite(gaps)]
    print(
        f"| {arguments['cities']} | {arguments['degree']} | {arguments.get('penalty', 1)} | "
        f"{valid[:, 0].mean():.0%} → {valid[:, 1].mean():.0%} | {valid[:, 1].min():.0%} | "
        f"{len(solved)} of {len(gaps)} | {f'{solved.mean():.1%}' if len(solved) else '-'} |",
        flush=True,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    if paths := [Path(argument) for argument in sys.argv[1:]]:
        print(
            "| instance | optimum | sampled tours | greedy tour | worst seed |\n" + "|---" * 5 + "|"
        )
        for path in paths:
            tsplib(path)
    else:
        print("| cities | degree | penalty | valid | worst seed | greedy valid | above optimum |")
        print("|---" * 7 + "|")
        for arguments in SPARSE:
            sparse(arguments)
