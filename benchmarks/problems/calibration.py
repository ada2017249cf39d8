"""The cases of the calibration benchmark. No method was developed on those with a star."""

from dataclasses import dataclass, field
from functools import partial

import torch

import gradsweep
from gradsweep import envs
from gradsweep.tasks.environments import observation_size

from .feedback import PROBLEMS, Problem
from .held_out import Drone
from .small_batches import (
    Beads,
    Bowl,
    Chain,
    Fuse,
    Ledge,
    Paddle,
    SpeedTrap,
    Sprinter,
    Stair,
    Tentacle,
    Tightrope,
    Walker,
    Winch,
)
from .small_batches_held_out import (
    Boats,
    Crane,
    Darts,
    Doorway,
    Fishery,
    Gears,
    Glider,
    Hammers,
    Leashes,
    Oven,
    Parcel,
    Pinball,
    Pucks,
    Tray,
)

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


class Underway:
    """A robot that starts from where its policy has taken it in 32 steps, without a fall."""

    @torch.no_grad()
    def __init__(self, env, policy):
        self.observe, self.transition = env.observe, env.transition
        self.action_size, state = env.action_size, env.init(1024, torch.default_generator).float()
        for _ in range(32):
            mean = policy(env.observe(state))
            state, _, fell = env.transition(state, (mean + 0.3 * torch.randn_like(mean)).tanh())
            state = state[~fell]
        self.states = state

    def init(self, n, generator):
        return self.states[torch.randint(len(self.states), (n,), generator=generator)]


def robot(env, trained):
    """A trained one is analysed with its critic."""
    torch.manual_seed(0)
    size, settings = observation_size(env), {"horizon": 32, "discount": 0.99, "squash": 1}
    policy, value = gradsweep.policies.MLP(size, env.action_size), None
    continuous = isinstance(env, envs.Cheetah)
    if trained:
        value = torch.nn.Sequential(gradsweep.policies.MLP(size, 1), torch.nn.Flatten(0))
        gradsweep.train(env, policy, value=value, check=False, **settings, **TRAINING)
        env = Underway(env, policy)
    return Case(env, policy, settings, value, continuous, robot=True)


CASES = {
    "smooth drone, 2 actions": partial(toy, Problem(Drone(), 24, width=64, depth=2)),
    "smooth chain, 8": partial(toy, Problem(Chain(), 16, width=16)),
    "smooth tentacle, 16": partial(toy, Problem(Tentacle(), 12, width=32)),
    "smooth boats, 4 *": partial(toy, Problem(Boats(), 16, width=32)),
    "smooth oven, 12 *": partial(toy, Problem(Oven(), 12, width=32)),
    "smooth pucks, 16 *": partial(toy, Problem(Pucks(), 12, width=32)),
    "smooth fishery, 3 *": partial(toy, Problem(Fishery(), 16, width=32)),
    "walker, 3% fall, 6": partial(toy, Problem(Walker(6), 24, width=16), falls=0.03),
    "ledge, 3% fall, 1": partial(toy, Problem(Ledge(), 16, width=32), falls=0.03),
    "sprinter, 3% fall, 4": partial(toy, Problem(Sprinter(), 16, width=32), falls=0.03),
    "sprinter, 10% fall, 1": partial(toy, Problem(Sprinter(1), 16, width=32), falls=0.1),
    "tray, 2% fall, 8 *": partial(toy, Problem(Tray(), 12, width=32), falls=0.02),
    "tightrope, 5% fall, 2": partial(toy, Problem(Tightrope(), 16, width=32), falls=0.05),
    "glider, 20% fall, 3 *": partial(toy, Problem(Glider(), 16, width=32), falls=0.2),
    "crane, 6% fall, 3 *": partial(toy, Problem(Crane(), 20, width=32), falls=0.06),
    "winch, 8% slip, 5": partial(toy, Problem(Winch(), 12, width=32), falls=0.08),
    "fuse, 7% blow, 2": partial(toy, Problem(Fuse(), 12, width=32), falls=0.07),
    "parcel, 5% drop, 3 *": partial(toy, Problem(Parcel(), 16, width=32), falls=0.05),
    "doorway, 10% scrape, 6 *": partial(toy, Problem(Doorway(), 12, width=32), falls=0.1),
    "darts, 2 *": partial(toy, Problem(Darts(), 4, width=16), continuous=False),
    "speed trap, 4% fined, 2": partial(toy, Problem(SpeedTrap(), 12, width=32), falls=0.04),
    "stair, 1": partial(toy, Problem(Stair(), 1, sigma=1.0), continuous=False),
    "bonus pendulum, 1": partial(toy, PROBLEMS["bonus pendulum"].with_jump(2.0), continuous=False),
    "firm beads, 8": partial(toy, Problem(Beads(300.0, 8), 16, width=32)),
    "stiff paddle, 1": partial(toy, Problem(Paddle(), 48, width=16), soft=Paddle(300.0)),
    "stiff pogo, 1": partial(toy, PROBLEMS["stiff hopper"], soft=envs.Hopper(300.0)),
    "stiff beads, 4": partial(toy, Problem(Beads(), 32, width=32), soft=Beads(30.0)),
    "stiff bowl, 2": partial(toy, Problem(Bowl(), 32, width=32), soft=Bowl(30.0)),
    "stiff pinball, 2 *": partial(toy, Problem(Pinball(), 32, width=32), soft=Pinball(30.0)),
    "stiff gears, 3 *": partial(toy, Problem(Gears(), 32, width=32), soft=Gears(30.0)),
    "stiff hammers, 16 *": partial(toy, Problem(Hammers(), 32, width=32), soft=Hammers(100.0)),
    "stiff leashes, 6 *": partial(toy, Problem(Leashes(), 32, width=32), soft=Leashes(30.0)),
    "hopper, untrained *": partial(robot, envs.PlanarHopper(), False),
    "hopper, trained": partial(robot, envs.PlanarHopper(), True),
    "cheetah, untrained *": partial(robot, envs.Cheetah(), False),
    "cheetah, trained *": partial(robot, envs.Cheetah(), True),
    "ant, untrained *": partial(robot, envs.Ant(), False),
    "ant, trained *": partial(robot, envs.Ant(), True),
}
