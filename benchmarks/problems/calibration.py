"""The cases of the calibration benchmark. No method was developed on those with a star."""

from dataclasses import dataclass, field
from functools import partial

import torch

import gradsweep
from gradsweep import envs
from gradsweep.tasks.environments import observation_size

from .feedback import PROBLEMS, Problem
from .held_out import Drone
from .small_batches import Chain, Ledge, Paddle, Tentacle, Walker
from .small_batches_held_out import Beads, Pucks, Sprinter

TRAINING = {"iterations": 100, "trajectories": 32, "critic": {"passes": 4}, "analyze_every": 1000}


@dataclass(frozen=True)
class Case:
    env: object
    policy: torch.nn.Module
    settings: dict = field(default_factory=dict)
    value: torch.nn.Module | None = None
    continuous: bool = True
    """Whether pathwise is unbiased."""
    soft: object = None
    """The same simulator before its contact stiffens."""
    robot: bool = False


def toy(problem, falls=None, **facts):
    problem = problem.with_falls(falls) if falls else problem
    facts = {"continuous": not falls} | facts
    settings = {"horizon": problem.horizon, "sigma": problem.sigma}
    return Case(problem.env, problem.policy(), settings, **facts)


def robot(env, trained):
    """A trained one is analysed with its critic, once it has been running for a while."""
    torch.manual_seed(0)
    size, settings = observation_size(env), {"horizon": 32, "discount": 0.99, "squash": 1}
    policy, value = gradsweep.policies.MLP(size, env.action_size), None
    if trained:
        value = torch.nn.Sequential(gradsweep.policies.MLP(size, 1), torch.nn.Flatten(0))
        gradsweep.train(env, policy, value=value, check=False, **settings, **TRAINING)
        settings["warmup"] = 32
    return Case(env, policy, settings, value, isinstance(env, envs.Cheetah), robot=True)


CASES = {
    "smooth drone, 2 actions": partial(toy, Problem(Drone(), 24, width=64, depth=2)),
    "smooth chain, 8": partial(toy, Problem(Chain(), 16, width=16)),
    "walker, 3% fall, 6": partial(toy, Problem(Walker(6), 24, width=16), falls=0.03),
    "bonus pendulum, 1": partial(toy, PROBLEMS["bonus pendulum"].with_jump(2.0), continuous=False),
    "stiff paddle, 1": partial(toy, Problem(Paddle(), 48, width=16), soft=Paddle(300.0)),
    "stiff hopper, 1": partial(toy, PROBLEMS["stiff hopper"], soft=envs.Hopper(300.0)),
    "smooth tentacle, 16": partial(toy, Problem(Tentacle(), 12, width=32)),
    "ledge, 3% fall, 1": partial(toy, Problem(Ledge(), 16, width=32), falls=0.03),
    "smooth pucks, 16 *": partial(toy, Problem(Pucks(), 12, width=32)),
    "sprinter, 3% fall, 4": partial(toy, Problem(Sprinter(), 16, width=32), falls=0.03),
    "sprinter, 10% fall, 1 *": partial(toy, Problem(Sprinter(1), 16, width=32), falls=0.1),
    "firm beads, 8 *": partial(toy, Problem(Beads(300.0, 8), 16, width=32)),
    "stiff beads, 4 *": partial(toy, Problem(Beads(), 32, width=32), soft=Beads(30.0)),
}
CASES |= {
    f"{name}, {state} *": partial(robot, kind(), state == "trained")
    for name, kind in {
        "hopper": envs.PlanarHopper,
        "cheetah": envs.Cheetah,
        "ant": envs.Ant,
    }.items()
    for state in ("untrained", "trained")
}
