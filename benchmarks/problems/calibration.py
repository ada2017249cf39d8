"""The cases of the calibration benchmark. No method was changed for one that has a star."""

from dataclasses import dataclass, field
from functools import partial

import torch

import gradsweep
from gradsweep import envs
from gradsweep.tasks.environments import observation_size

from . import small_batches as seen
from . import small_batches_held_out as new
from .feedback import Problem
from .held_out import Drone

TRAINING = {"trajectories": 32, "critic": {"passes": 4}, "analyze_every": 1000}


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


def toy(env, horizon, width=32, sigma=0.3, depth=1, falls=None, **facts):
    problem = Problem(env, horizon, sigma, width, depth)
    problem = problem.with_falls(falls) if falls else problem
    facts = {"continuous": not falls} | facts
    return Case(problem.env, problem.policy(), {"horizon": horizon, "sigma": sigma}, **facts)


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


def robot(env, iterations=0, seed=0, horizon=32):
    """A trained one is analysed with its critic."""
    torch.manual_seed(seed)
    size, settings = observation_size(env), {"horizon": horizon, "discount": 0.99, "squash": 1}
    policy, value = gradsweep.policies.MLP(size, env.action_size), None
    continuous = isinstance(env, envs.Cheetah)
    if iterations:
        training = TRAINING | {"iterations": iterations, "seed": seed}
        value = torch.nn.Sequential(gradsweep.policies.MLP(size, 1), torch.nn.Flatten(0))
        gradsweep.train(env, policy, value=value, check=False, **settings, **training)
        env = Underway(env, policy)
    return Case(env, policy, settings, value, continuous, robot=True)


CASES = {
    "smooth drone, 2 actions": partial(toy, Drone(), 24, 64, depth=2),
    "smooth chain, 8": partial(toy, seen.Chain(), 16, 16),
    "smooth tentacle, 16": partial(toy, seen.Tentacle(), 12),
    "smooth barges, 1": partial(toy, seen.Barges(), 8, 16),
    "smooth weights, 3": partial(toy, seen.Weights(), 24, sigma=0.1),
    "smooth tanks, 1": partial(toy, seen.Tanks(), 24),
    "smooth glucose, 1 *": partial(toy, new.Glucose(), 24),
    "smooth racer, 2 *": partial(toy, new.Racer(), 24),
    "smooth satellite, 3 *": partial(toy, new.Satellite(), 16),
    "smooth convoy, 5 *": partial(toy, new.Convoy(), 16),
    "smooth reacher, 7 *": partial(toy, new.Reacher(), 16, sigma=0.1),
    "smooth shops, 10 *": partial(toy, new.Shops(), 12),
    "smooth grid, 16 *": partial(toy, new.Grid(), 16),
    "walker, 3% fall, 6": partial(toy, seen.Walker(6), 24, 16, falls=0.03),
    "ledge, 3% fall, 1": partial(toy, seen.Ledge(), 16, falls=0.03),
    "sprinter, 3% fall, 4": partial(toy, seen.Sprinter(), 16, falls=0.03),
    "sprinter, 10% fall, 1": partial(toy, seen.Sprinter(1), 16, falls=0.1),
    "glider, 20% fall, 3": partial(toy, seen.Glider(), 16, falls=0.2),
    "broom, 97% fall, 4": partial(toy, seen.Broom(), 16, 16, falls=0.97),
    "bicycle, 2% fall, 2 *": partial(toy, new.Bicycle(), 20, falls=0.02),
    "centipede, 3% trip, 14 *": partial(toy, new.Centipede(), 12, falls=0.03),
    "rowers, 4% finish, 16 *": partial(toy, new.Rowers(), 12, falls=0.04),
    "stack, 5% fall, 12": partial(toy, seen.Stack(), 12, falls=0.05),
    "kettle, 7% boil, 1 *": partial(toy, new.Kettle(), 12, falls=0.07),
    "climber, 10% fall, 5 *": partial(toy, new.Climber(), 12, falls=0.1),
    "lander, 15% crash, 3 *": partial(toy, new.Lander(), 16, falls=0.15),
    "kite, 30% dive, 2 *": partial(toy, new.Kite(), 16, falls=0.3),
    "skier, 40% fall, 1": partial(toy, seen.Skier(), 16, falls=0.4),
    "stilts, 90% fall, 6 *": partial(toy, new.Stilts(), 16, falls=0.9),
    "fuse, 7% blow, 2": partial(toy, seen.Fuse(), 12, falls=0.07),
    "parcel, 5% drop, 3": partial(toy, seen.Parcel(), 16, falls=0.05),
    "speed trap, 4% fined, 2": partial(toy, seen.SpeedTrap(), 12, falls=0.04),
    "prospector, 6% find, 2": partial(toy, seen.Prospector(), 32, 16, continuous=False),
    "stair, 1": partial(toy, seen.Stair(), 1, 8, sigma=1.0, continuous=False),
    "tug, 6% snap, 4 *": partial(toy, new.Tug(), 12, falls=0.06),
    "ratchet, 3 *": partial(toy, new.Ratchet(), 12, continuous=False),
    "thermostat, 1": partial(toy, seen.Thermostat(), 16, continuous=False),
    "stiff paddle, 1": partial(toy, seen.Paddle(), 48, 16, soft=seen.Paddle(300.0)),
    "stiff bowl, 2": partial(toy, seen.Bowl(), 32, soft=seen.Bowl(30.0)),
    "stiff pinball, 2": partial(toy, seen.Pinball(), 32, soft=seen.Pinball(30.0)),
    "stiff trampoline, 1": partial(toy, seen.Trampoline(), 48, soft=seen.Trampoline(60.0)),
    "stiff pincers, 2 *": partial(toy, new.Pincers(), 32, soft=new.Pincers(40.0)),
    "stiff curling, 4 *": partial(toy, new.Curling(), 32, soft=new.Curling(3.0)),
    "stiff wagons, 6 *": partial(toy, new.Wagons(), 32, soft=new.Wagons(30.0)),
    "stiff whip, 8 *": partial(toy, new.Whip(), 32, soft=new.Whip(30.0)),
    "stiff crowd, 16 *": partial(toy, new.Crowd(), 32, soft=new.Crowd(20.0)),
    "hopper, untrained": partial(robot, envs.PlanarHopper()),
    "hopper, 100 updates": partial(robot, envs.PlanarHopper(), 100),
    "cheetah, untrained": partial(robot, envs.Cheetah()),
    "cheetah, 100 updates": partial(robot, envs.Cheetah(), 100),
    "ant, untrained": partial(robot, envs.Ant()),
    "ant, 100 updates": partial(robot, envs.Ant(), 100),
    "hopper, 10 updates *": partial(robot, envs.PlanarHopper(), 10, seed=11, horizon=16),
    "hopper, 30 updates *": partial(robot, envs.PlanarHopper(), 30, seed=21, horizon=8),
    "hopper, 60 updates *": partial(robot, envs.PlanarHopper(), 60, seed=17),
    "hopper, 150 updates *": partial(robot, envs.PlanarHopper(), 150, seed=12, horizon=16),
    "cheetah, 10 updates *": partial(robot, envs.Cheetah(), 10, seed=13, horizon=16),
    "cheetah, 30 updates *": partial(robot, envs.Cheetah(), 30, seed=22, horizon=8),
    "cheetah, 60 updates": partial(robot, envs.Cheetah(), 60, seed=18, horizon=16),
    "cheetah, 80 updates *": partial(robot, envs.Cheetah(), 80, seed=23, horizon=24),
    "cheetah, 150 updates *": partial(robot, envs.Cheetah(), 150, seed=24, horizon=16),
    "cheetah, 200 updates": partial(robot, envs.Cheetah(), 200, seed=14),
    "ant, 10 updates *": partial(robot, envs.Ant(), 10, seed=15, horizon=16),
    "ant, 60 updates *": partial(robot, envs.Ant(), 60, seed=19),
    "ant, 30 updates": partial(robot, envs.Ant(), 30, seed=20, horizon=8),
    "ant, 200 updates *": partial(robot, envs.Ant(), 200, seed=16, horizon=16),
}
