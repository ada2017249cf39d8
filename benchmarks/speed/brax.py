"""A Brax robot and a Playground task against hand-written JAX: the same gradient, and its cost.

    python -m benchmarks.speed.brax [brax] [playground] [window] [first]

The first two are the last cells of shipped workflows. `window` times `JaxWindow`, and `first` a
first call of `analyze`, both on Brax's reacher. It needs `pip install brax playground`, and takes
some minutes to compile.
"""

import os
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import torch
from brax import envs
from jax.flatten_util import ravel_pytree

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


def network(params, x):
    for weight, bias in params[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def layers(*sizes):
    normal = np.random.default_rng(0).standard_normal
    return [(normal((a, b), "f") / a, np.zeros(b, "f")) for a, b in pairwise(sizes)]


def window(rows=64, horizon=32):
    env = envs.create("reacher", episode_length=1000, batch_size=rows, backend="spring")
    state = jax.jit(env.reset)(key := jax.random.PRNGKey(0))
    params, critic = (layers(state.obs.shape[1], 64, 64, x) for x in (env.action_size, 1))

    def loss(params, state, key):
        def step(state, noise):
            state = env.step(state, jnp.tanh(network(params, state.obs) + 0.3 * noise))
            return state, state.reward

        noise = jax.random.normal(key, (horizon, rows, env.action_size))
        state, rewards = jax.lax.scan(step, state, noise)
        return -(rewards.sum(0) + network(critic, state.obs)[:, 0]).mean()

    hand = jax.jit(jax.grad(loss))
    ours = gradsweep.JaxWindow(
        env.step, network, value=network, horizon=horizon, sigma=0.3, squash=1
    )
    jobs = {"by hand": lambda: jax.block_until_ready(hand(params, state, key))}
    for name in ("pathwise", "adaptive"):
        jobs[name] = partial(ours.grad, params, state, key, name, value_params=critic)
    print("first calls, CPU s:", {name: round(seconds(job), 1) for name, job in jobs.items()})
    found, expected = (ravel_pytree(x)[0] for x in (jobs["pathwise"]().grads, jobs["by hand"]()))
    print(f"relative difference: {np.linalg.norm(found - expected) / np.linalg.norm(expected):.0e}")
    times = np.median([[seconds(job) for job in jobs.values()] for _ in range(REPEATS)], 0)
    for name, warm in zip(jobs, times, strict=True):
        print(f"{name}: {warm:.3f} CPU s, ratio {warm / times[0]:.2f}", flush=True)


def first(rows=256, horizon=32):
    """Both start with an empty cache. By hand is `jax.grad` of the rollout and its forward pass."""
    env = envs.get_environment("reacher", backend="spring")
    params, keys = layers(11, 32, 32, 2), jax.random.split(jax.random.PRNGKey(0), rows)

    def loss(params, key):
        def step(state, noise):
            state = env.step(state, jnp.tanh(network(params, state.obs) + 0.3 * noise))
            return state, state.reward

        return -jax.lax.scan(step, env.reset(key), jax.random.normal(key, (horizon, 2)))[1].sum()

    def mean_loss(params):
        return jax.vmap(loss, (None, 0))(params, keys).mean()

    with tempfile.TemporaryDirectory() as os.environ["GRADSWEEP_CACHE"]:
        policy, settings = gradsweep.JaxPolicy(network, params), {"sigma": 0.3, "squash": 1}
        own = seconds(
            lambda: gradsweep.analyze(env, policy, horizon=horizon, trajectories=rows, **settings)
        )
    print(f"first call: {own:.0f} CPU s", flush=True)
    jax.clear_caches()
    hand = seconds(
        lambda: [jax.jit(f).lower(params).compile() for f in (mean_loss, jax.grad(mean_loss))]
    )
    print(f"compiling by hand: {hand:.0f} CPU s, ratio {own / hand:.2f}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ("brax", "playground", "window", "first"):
        if name in ("window", "first"):
            globals()[name]()
            continue
        print("| Workflow | Type | Relative difference | By hand, s | gradsweep, s | Ratio |")
        for dtype in ("float32", "float64"):
            measure(name, f"dtype={dtype}")
