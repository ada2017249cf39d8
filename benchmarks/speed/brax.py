"""A Brax robot and a Playground task against hand-written JAX: the same gradient, and its cost.

    python -m benchmarks.speed.brax [brax] [playground] [window] [first]

The first two are the last cells of shipped workflows. `window` times `JaxWindow`, and `first` a
first call of `analyze`, both on Brax's reacher. It needs `pip install brax playground`, and takes
some minutes to compile. A second run of `window` finds its compilations in the cache.
"""

import os
import sys
import tempfile
import time
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import torch
from brax import envs
from flax import linen as nn
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.flatten_util import ravel_pytree

import gradsweep
from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.load import load_workflow
from gradsweep.tasks.adapters.jax.environment import reset_keys
from gradsweep.tasks.adapters.jax.runtime import configured
from gradsweep.tasks.core.machine import cache_folder
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream

REPEATS, WINDOWS = 5, 9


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


def perceptron(outputs, activation):
    hidden = [layer for _ in range(2) for layer in (nn.Dense(64), activation)]
    return nn.Sequential([*hidden, nn.Dense(outputs)])


def keep_compilations_in(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    reset_cache()


def window(rows=64, horizon=32, discount=0.9):
    """The manual's loop. Only warm calls are timed, so both sides may load their compilations."""
    keep_compilations_in(str(cache_folder() / "jax"))
    env = envs.create("reacher", episode_length=64, batch_size=rows, backend="spring")
    actor, critic = perceptron(env.action_size, nn.tanh), perceptron(1, nn.elu)
    state = jax.jit(env.reset)(key := jax.random.PRNGKey(0))
    params, value_params = actor.init(key, state.obs), critic.init(key, state.obs)

    def loss(params, state, key):
        """It values only the last step, so it is the window's loss where no episode ends."""

        def step(state, noise):
            state = env.step(state, jnp.tanh(actor.apply(params, state.obs) + 0.1 * noise))
            return state, state.reward

        noise = jax.random.normal(key, (horizon, rows, env.action_size))
        state, rewards = jax.lax.scan(step, state, noise)
        value = discount**horizon * critic.apply(value_params, state.obs)[:, 0]
        return -(discount ** jnp.arange(horizon) @ rewards + value).mean()

    hand, settings = jax.jit(jax.grad(loss)), {"discount": discount, "sigma": 0.1, "squash": 1}
    ours = gradsweep.JaxWindow(
        env.step, actor.apply, value=critic.apply, horizon=horizon, **settings
    )

    def grad(estimator, state, key):
        return ours.grad(params, state, key, estimator, value_params=value_params)

    jobs = {
        "By hand": lambda *given: jax.block_until_ready(hand(params, *given)),
        "`adaptive`, with its variances": partial(grad, "adaptive"),
        "`pathwise`, with the analysis of four estimators": partial(grad, "pathwise"),
    }
    expected, _, out = (job(state, key) for job in jobs.values())
    found, expected = (ravel_pytree(x)[0] for x in (out.grads, expected))
    difference = np.linalg.norm(found - expected) / np.linalg.norm(expected)

    keys, events, times = list(jax.random.split(key, WINDOWS)), [], []
    jax.monitoring.register_event_duration_secs_listener(lambda x, *_, **__: events.append(x))
    for key in keys:
        times.append([seconds(partial(job, out.state, key)) for job in jobs.values()])
        out = grad("adaptive", out.state, key)
    print("| | CPU seconds | Ratio |\n|---|--:|--:|")
    for name, warm in zip(jobs, medians := np.median(times, 0), strict=True):
        print(f"| {name} | {warm:.3f} | {warm / medians[0]:.2f} |")
    compiled = sum("backend_compile" in event for event in events)
    print(
        f"\nThe pathwise gradients differed by a relative {difference:.0e}, and {WINDOWS} further "
        f"windows caused {compiled} compilations.\n",
        flush=True,
    )


def first(rows=256, horizon=32):
    """Both start with an empty cache. By hand is `jax.grad` of the rollout and its forward pass."""
    keep_compilations_in(None)
    env, key = envs.get_environment("reacher", backend="spring"), jax.random.PRNGKey(0)
    actor, keys = perceptron(2, nn.tanh), jax.random.split(key, rows)
    params = actor.init(key, jnp.zeros(11))

    def loss(params, key):
        def step(state, noise):
            state = env.step(state, jnp.tanh(actor.apply(params, state.obs) + 0.3 * noise))
            return state, state.reward

        return -jax.lax.scan(step, env.reset(key), jax.random.normal(key, (horizon, 2)))[1].sum()

    def mean_loss(params):
        return jax.vmap(loss, (None, 0))(params, keys).mean()

    settings = {"horizon": horizon, "trajectories": rows, "sigma": 0.3, "squash": 1}
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, GRADSWEEP_CACHE=empty):
        policy = gradsweep.JaxPolicy(actor.apply, params)
        own = seconds(lambda: gradsweep.analyze(env, policy, **settings))
    jax.clear_caches()
    hand = seconds(
        lambda: [jax.jit(f).lower(params).compile() for f in (mean_loss, jax.grad(mean_loss))]
    )
    print(
        f"A first `analyze` took {own:.0f} CPU seconds, {own / hand:.2f} times the {hand:.0f} of "
        "compiling `jax.grad` of the rollout and its forward pass.\n",
        flush=True,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ("brax", "playground", "window", "first"):
        if name in ("window", "first"):
            globals()[name]()
            continue
        print("| Workflow | Type | Relative difference | By hand, s | gradsweep, s | Ratio |")
        for dtype in ("float32", "float64"):
            measure(name, f"dtype={dtype}")
