"""Time gradsweep on five robots beside JAX, and check that they agree.

    python -m benchmarks.speed.robots [--robots cheetah ant] [--float64]

gradsweep gives every trajectory's score and pathwise gradient, with their statistics. JAX gives
the pathwise ones alone. Each runs in its own process with an empty compiler cache, and then they
take turns. Times are CPU seconds on one pinned core, with the C compiler's included.
"""

import argparse
import os
import re
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from .peers import ENVIRONMENT, print_table, process, timed

HORIZON, SUBSTEPS, SIGMA, WIDTH = 32, 16, 0.3, 64
SIZES = (256, 64)
FASTEST_JAX = {
    "planar_hopper": (False, True),
    "cheetah": (False, True),
    "ant": (True, False),
    "walker": (True, False),
    "dog": (True, False),
}
"""Whether its backward pass computes each substep again, and whether XLA fuses operations."""
GRADIENTS = {
    "estimators": ["score", "pathwise"],
    "curvature": [],
    "step_search": False,
    "keep_gradients": True,
    "check": False,
}
# Contact amplifies rounding, so the typical trajectory counts.
AGREEMENT = {"float32": 1e-2, "float64": 1e-9}
TURNS = 3
SPEEDS = ["Robot", "Trajectories", "gradsweep", "JAX", "Times as fast", "First result"]
SPEEDS += ["JAX's first", "Differ by"]
COSTS = ["Robot", "Default analysis", "Times the gradients", "First result, 160 substeps"]
COSTS += ["C compiler", "C compiler, 160 substeps", "MB", "MB, 320 steps", "MB, 160 substeps"]
JOBS = {}
"""Those of this process, which has called each once."""


def problem(robot, dtype, substeps=SUBSTEPS):
    import torch

    from gradsweep import envs

    from .robots_dog import Dog
    from .robots_walker import Walker

    kinds = {"planar_hopper": envs.PlanarHopper, "cheetah": envs.Cheetah, "ant": envs.Ant}
    env = (kinds | {"walker": Walker, "dog": Dog})[robot](substeps=substeps)
    env = env.to(getattr(torch, dtype)) if isinstance(env, torch.nn.Module) else env
    seen = env.observe(env.init(1, torch.Generator())).shape[1]
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(*x) for x in ((seen, WIDTH), (WIDTH, WIDTH), (WIDTH, env.action_size))
    ]
    policy = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2])
    return env, policy.to(getattr(torch, dtype))


def with_gradsweep(robot, dtype, size, substeps=SUBSTEPS, horizon=HORIZON, settings=GRADIENTS):
    import gradsweep

    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    sizes = {"horizon": horizon, "trajectories": size}
    prepare = gradsweep.prepare  # Its import is no part of the first result.
    arguments, prepared = problem(robot, dtype, substeps), []

    def run():
        prepared[:] = prepared or [prepare(*arguments, sigma=SIGMA, squash=1, **sizes, **settings)]
        result = prepared[0]()
        if result.backend != "native" or result.backend_note.item():
            raise RuntimeError(f"{result.backend.item()} ran: {result.backend_note.item()}")
        return result.pathwise_gradients.values if settings else None

    return run


def with_jax(robot, dtype, size):
    import jax
    import torch

    from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream

    from . import robots_jax
    from .robots_dog import dog
    from .robots_walker import walker

    jax.config.update("jax_enable_x64", dtype == "float64")
    env, policy = problem(robot, dtype)
    # The starts and the noise that gradsweep draws.
    key = BatchKey(0, 0, Purpose.GRADIENT, size)
    state = env.init(size, torch.Generator().manual_seed(key.integer(Stream.START)))
    state = torch.cat([x.flatten(1) for x in jax.tree.leaves(state)], 1)
    tensors = *policy.parameters(), state, key.normal(Stream.ACTIONS, HORIZON, env.action_size)
    *weights, state, noise = (jax.numpy.asarray(x.detach().numpy(), dtype) for x in tensors)
    recomputes, fuses = FASTEST_JAX[robot]
    functions = (vars(robots_jax) | {"walker": walker, "dog": dog})[robot](env, recomputes)
    job = robots_jax.pathwise_gradients(functions, SIGMA, fuses)
    return lambda: np.asarray(job(weights, state, noise))


def first(name, make):
    """The seconds of the first call, those of the C compiler among them, and the gradients."""
    JOBS[name] = make()
    before = sum(os.times()[2:4])
    seconds, gradients = timed(JOBS[name], "cpu")
    return seconds, sum(os.times()[2:4]) - before, gradients


def warm(name):
    times = []
    while sum(times) < 0.3:
        times.append(timed(JOBS[name], "cpu")[0])
    return min(times)


def megabytes(name):
    """What a warm call adds to the process at its peak."""
    from gradsweep.tasks.core.memory import release_free_memory

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = peak()
    JOBS[name]()
    return peak() - before


def measure(robot, dtype):
    """Its rows of the first table, and its row of the second."""
    ours, speeds = partial(with_gradsweep, robot, dtype), []
    with process() as gradsweep, process() as jax:
        for size in SIZES:
            *cold, found = gradsweep(first, size, partial(ours, size))
            theirs, _, expected = jax(first, size, partial(with_jax, robot, dtype, size))
            errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
            if not (error := np.median(errors)) < AGREEMENT[dtype]:
                raise SystemExit(f"gradsweep and JAX differ by {error:.1e} on {robot}")
            times = np.min([[x(warm, size) for x in (gradsweep, jax)] for _ in range(TURNS)], 0)
            warms = f"{times[0]:.3f}", f"{times[1]:.3f}", f"{times[1] / times[0]:.1f}"
            colds = "", ""
            if size == SIZES[0]:  # A later size finds its kernels compiled.
                firsts, gradients, colds = cold, times[0], (f"{cold[0]:.1f}", f"{theirs:.1f}")
            speeds.append([robot, size, *warms, *colds, f"{error:.0e}"])
        gradsweep(first, "default", partial(ours, SIZES[0], settings={}))
        default = min(gradsweep(warm, "default") for _ in range(2))
        gradsweep(first, "long", partial(ours, SIZES[0], horizon=10 * HORIZON))
        memory = [gradsweep(megabytes, name) for name in (SIZES[0], "long")]
    with process() as gradsweep:
        *fine, _ = gradsweep(first, "fine", partial(ours, SIZES[0], substeps=10 * SUBSTEPS))
        memory.append(gradsweep(megabytes, "fine"))
    times = (f"{x:.1f}" for x in (default / gradients, fine[0], firsts[1], fine[1]))
    return speeds, [robot, f"{default:.2f}", *times, *(f"{x:.0f}" for x in memory)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--robots", nargs="+", choices=FASTEST_JAX, default=list(FASTEST_JAX))
    parser.add_argument("--float64", action="store_true", help="to check the agreement closely")
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT, JAX_PLATFORMS="cpu")
    os.environ["XLA_FLAGS"] = f"--xla_cpu_prefer_vector_width=512 {ENVIRONMENT['XLA_FLAGS']}"
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    found = [measure(x, "float64" if options.float64 else "float32") for x in options.robots]
    print_table(SPEEDS, [row for speeds, _ in found for row in speeds])
    print_table(COSTS, [costs for _, costs in found])


if __name__ == "__main__":
    main()
