"""Other rules for how far an update of the default training goes, at the same simulator steps.

The product takes up to ten steps under a KL penalty, and stops once the KL divergence is large.

    unlimited    ten steps, with neither the penalty nor the stop
    narrow       the std is not widened while the mean moves
    curvature    no stop; the curvature along the last update corrects the rate

`python -m benchmarks.training.update_length FOLDER` adds the final returns to FOLDER/lengths.json.
"""

import argparse
import json
import math
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.utils import parameters_to_vector

from gradsweep import envs
from gradsweep.tasks.actors import MineralActor
from gradsweep.tasks.api.training import Training
from gradsweep.tasks.core.randomness import iteration_seed
from gradsweep.tasks.optimizers import reuse
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.train_settings import TrainSettings

ROBOTS = {"cheetah": envs.Cheetah, "planar_hopper": envs.PlanarHopper, "ant": envs.Ant}
RULES = {
    "curvature": {"FURTHEST_KL": math.inf},
    "narrow": {"WIDENING": 0.0},
    "unlimited": {"FURTHEST_KL": math.inf, "PENALTY": 0.0},
}
MEASURE_EVERY = 10


def new_training(robot, seed, updates, horizon=16, **train):
    """As a cell of the workflow `shac`."""
    torch.manual_seed(seed)
    env = ROBOTS[robot]()
    seen = env.observe(env.init(1, torch.Generator()))
    policy = MineralActor(seen.shape[1], env.action_size, [64, 64])
    own = {"horizon": horizon, "trajectories": 64, "discount": 0.99, "squash": 1, "check": False}
    train = {
        "iterations": updates,
        "schedule": updates,
        "analyze_every": 200,
        "critic": True,
    } | train
    return Training(env, policy, Settings(seed=seed, **own), TrainSettings(**train))


def best_length(training, update):
    """In units of the last `update`, from a parabola through three rollouts on the same noise.

    That noise is the next window's, so the update has not seen it, and the middle rollout is the
    one that training makes anyway. The result lies between 1/2 and 2.
    """
    learner, losses = training.learner, []
    seed = iteration_seed(training.settings.seed, training.iteration)
    for sign in (-1, 0, 1):
        with learner.runner.actor.shifted(sign * update):
            losses.append(learner.simulate(seed).history.costs.sum(1).mean().item())
    slope, curvature = (losses[2] - losses[0]) / 2, losses[0] - 2 * losses[1] + losses[2]
    further = -slope / curvature if curvature > 0 else math.copysign(1, -slope)
    return min(max(1 + further, 0.5), 2)


def final_return(robot, rule, seed, rollouts=400):
    measures = rule == "curvature"
    updates = math.ceil(rollouts / (1 + 2 * measures / MEASURE_EVERY))
    training = new_training(robot, seed, updates)
    with patch.multiple(reuse, **RULES[rule]):
        while not training.finished:
            before = parameters_to_vector(training.parameters).detach()
            result = training.step()
            if measures and training.iteration % MEASURE_EVERY == 0:
                update = parameters_to_vector(training.parameters).detach() - before
                # Only half of the way, since one measurement is noisy.
                factor = math.sqrt(best_length(training, update))
                training.optimizer.param_groups[0]["initial_lr"] *= factor
    return result.values["episode_return"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--robots", nargs="+", choices=ROBOTS, default=list(ROBOTS)[:2])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    path = arguments.folder / "lengths.json"
    found = json.loads(path.read_text()) if path.exists() else {}
    for rule, seed, robot in product(RULES, range(arguments.seeds), arguments.robots):
        if len(returns := found.setdefault(robot, {}).setdefault(rule, [])) == seed:
            returns.append(final_return(robot, rule, seed))
            path.write_text(json.dumps(found))
            print(robot, rule, seed, round(returns[-1]), flush=True)
