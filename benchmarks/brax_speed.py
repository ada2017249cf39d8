"""A Brax robot and a Playground task against hand-written JAX: the same gradient, and its cost.

    python benchmarks/brax_speed.py [brax] [playground]

Each is the last cell of a shipped workflow. It needs `pip install brax playground`, and takes some
minutes to compile.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch

import gradsweep
from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.load import load_workflow
from gradsweep.tasks.adapters.jax.environment import reset_keys
from gradsweep.tasks.adapters.jax.runtime import configured
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream

REPEATS = 5


def by_hand(env, settings):
    """Each trajectory's pathwise gradient, as a JAX user would write it."""

    def loss(params, state, noise):
        def step(carry, noise):
            state, alive = carry
            x = state.obs
            for weight, bias in params[:-1]:
                x = jnp.tanh(weight @ x + bias)
            mean = params[-1][0] @ x + params[-1][1]
            state = env.step(state, jnp.tanh(mean + settings.sigma * noise))
            return (state, alive * (1 - state.done)), alive * state.reward

        return -jax.lax.scan(step, (state, jnp.ones_like(state.done)), noise)[1].sum()

    def gradient(params, key, noise):
        return jax.grad(loss)(params, env.reset(key), noise)

    return jax.jit(jax.vmap(gradient, (None, 0, 1)))


def seconds(job):
    start = time.process_time()
    job()
    return time.process_time() - start


def measure(name, *overrides):
    workflow = load_workflow(name, overrides)
    env, policy, _, settings = build(workflow.cell(len(workflow) - 1))
    weights = [p.detach().numpy() for p in policy.parameters()]
    key = BatchKey(settings.seed, 0, Purpose.GRADIENT, settings.trajectories)
    noise = key.normal(Stream.ACTIONS, settings.horizon, env.action_size).numpy()
    params = list(zip(weights[::2], weights[1::2], strict=True))
    arguments = params, reset_keys(key), noise.astype(weights[0].dtype)
    function = by_hand(env.env, settings)

    def theirs():
        with configured(env.x64):
            return jax.block_until_ready(function(*arguments))

    changes = {"estimators": ["score", "pathwise"], "curvature": []}
    ours = gradsweep.prepare(env, policy, **dict(settings) | changes)
    found = ours(check=False).gradient.sel(estimator="pathwise").values
    rows = np.concatenate([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(theirs())], 1)
    expected = rows[np.isfinite(rows).all(1)].mean(0)  # As gradsweep does, with a warning.
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    jobs = theirs, lambda: ours(check=False)
    hand, own = np.median([[seconds(job) for job in jobs] for _ in range(REPEATS)], 0)
    print(
        f"| {workflow.name} | {weights[0].dtype} | {error:.0e} | {hand:.2f} | {own:.2f} "
        f"| {own / hand:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Workflow | Type | Relative difference | By hand (CPU s) | gradsweep (CPU s) | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or ("brax", "playground"):
        for dtype in ("float32", "float64"):
            measure(name, f"dtype={dtype}")
