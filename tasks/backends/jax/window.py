"""One window of a user's JAX loop: a jitted scan, and the backward pass that `analyze` has."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from ...adapters.jax.bridge import pull_back
from ...adapters.jax.physics import BatchStep
from ...adapters.jax.pytrees import PytreeSkeleton, split
from ...adapters.jax.runtime import (
    Array,
    Jitted,
    configured,
    is_float,
    jax_dtype,
    needs_x64,
    per_row,
    to_jax,
    to_torch,
)
from ...adapters.jax.tracing import Brought, Layout
from ...core.actor import Actor
from ...core.backward import Adjoint, BackwardRule
from ...core.step import HIDDEN_LAST_OBSERVATION
from ...core.trees import Tree, refilled
from .loops import JittedLoops, LoopInputs, Rule, StepLog
from .policy import Arrays, Numbers, Policy

on_host = partial(to_torch, device=torch.device("cpu"))


class Transitions(NamedTuple):
    """A window's steps, as arrays of [step, environment, ...]."""

    obs: Any
    action: Array
    reward: Array
    done: Array
    timed_out: Array
    next_obs: Any
    """Before any reset, where the step shows that."""
    next_value: Array
    """The critic's, and 0 where an episode ended in another way than by a time-out."""


class WindowLoops:
    """All that is compiled for one shape of state and parameters. `observation` is an example."""

    def __init__(
        self, step: Callable[..., Any], value: Any, actor: Actor, observation: Tree, layout: Layout
    ) -> None:
        self.value, self.actor, self.observation = value, actor, observation
        self.x64, self.settings = needs_x64(actor.dtype), actor.settings
        self.policy = policy = Policy(actor, observation, (), self.x64)
        action = jax.ShapeDtypeStruct((policy.rows, actor.width), jax_dtype(actor.dtype))
        self.physics = BatchStep(step, layout, action, self.x64)
        self.coupled: bool | None = None
        """Whether one row's loss depends on another's actions, once that is known."""
        self.shared = JittedLoops(self.physics, policy.code, tuple(policy.learned))
        self.forward = Jitted(self._forward, "the window", static_argnums=0)
        self.backward = Jitted(self._backward, "the window's backward pass")

    def _forward(
        self, critic: PytreeSkeleton, weights: Arrays, numbers: Numbers, first: Arrays, key: Array
    ) -> tuple[Any, ...]:
        physics, code = self.physics, self.policy.code

        def step(state: Arrays, noise: Array) -> tuple[Arrays, Any]:
            kept = physics.kept_of(state)
            dist_params, _ = code.decide(numbers.policy, [kept[k] for k in physics.seen], [])
            sample, (action,) = self.shared.draw(numbers, dist_params, noise)
            state, brought = physics.advance(state, action)
            alive = jnp.ones_like(brought.done)
            return state, (
                StepLog(kept, [], alive, dist_params, sample, brought.reward),
                action,
                brought,
            )

        shape = self.settings.horizon, physics.rows, self.actor.width
        noise = jax.random.normal(key, shape, numbers.sigma.dtype)
        last, (log, action, brought) = jax.lax.scan(step, first, noise)
        values, slopes = self._valued(critic.filled(weights), brought)
        seen = [log.states[k] for k in physics.seen]
        obs, reached = (jax.tree.unflatten(physics.layout.nest, x) for x in (seen, brought.reached))
        reward, done, timed_out, _ = brought
        steps = Transitions(obs, action, reward, done, timed_out, reached, values)
        return last, noise, log, slopes, steps

    def _valued(self, params: Any, brought: Brought) -> tuple[Array, Arrays]:
        """The values of what each step reached, and their derivatives in its floats."""
        reached, counts = brought.reached, ~brought.done | brought.timed_out

        def values(*arrays: Array) -> Arrays:
            if self.value is None:
                return [jnp.zeros(counts.shape)]
            batch = [x.reshape(counts.size, *x.shape[2:]) for x in arrays]
            found = self.value(params, jax.tree.unflatten(self.physics.layout.nest, batch))
            if jnp.size(found) != counts.size:
                raise ValueError(
                    f"value must give one number for each of {counts.size} observations, "
                    f"found {list(jnp.shape(found))}"
                )
            return [found.reshape(counts.shape)]

        slopes = pull_back(values, reached, list(map(is_float, reached)), [jnp.ones(counts.shape)])
        value, *slopes = (jnp.where(per_row(counts, x), x, 0) for x in (*values(*reached), *slopes))
        return value, slopes

    def _backward(
        self, inputs: LoopInputs, log: StepLog, slopes: Arrays, closes: Array, rule: Rule
    ) -> Any:
        def due(mask: Array, factor: Array) -> list[Array]:
            scaled = (self.settings.discount * per_row(factor, x) * x for x in slopes)
            return [jnp.where(per_row(mask, x), x, 0).astype(rule.decay.dtype) for x in scaled]

        scale = jnp.full(closes.shape, self.settings.reward_scale, rule.decay.dtype)
        log = log._replace(states=[*log.states, scale, *due(closes, jnp.ones_like(scale))])
        # At a cut, the value of what the step before reached takes the place of the rest.
        closing = [jnp.roll(x, 1, 0) for x in due(~closes, rule.costs)]
        rule = rule._replace(closing=closing, terminal=[jnp.zeros_like(x[0]) for x in closing])
        return self.shared.adjoint(inputs._replace(state=[x[0] for x in log.states]), log, rule)


class WindowRollout:
    """`transitions` and `state` are the user's arrays. The tensors are [step, row, ...]."""

    def __init__(self, loops: WindowLoops, state: Any, key: Array, value_params: Any) -> None:
        self.loops, physics, numbers = loops, loops.physics, loops.policy.numbers()
        critic, weights = split(value_params)
        with configured(loops.x64):
            last, noise, self._log, self._slopes, self.transitions = loops.forward(
                critic, list(weights.values()), numbers, physics.arrays_of(state), key
            )
        self.state = physics.layout.filled(last)
        if loops.value and physics.hides_last and on_host(self.transitions.timed_out).any():
            raise ValueError(
                f"{HIDDEN_LAST_OBSERVATION}, or pass as `step` the very method of Brax's or "
                "Playground's outermost wrapper"
            )
        self._inputs = LoopInputs(numbers, [], [], noise, np.int32(len(noise)))
        seen = map(on_host, jax.tree.leaves(self.transitions.obs))
        self.observations = loops.actor.adopt(refilled(loops.observation, seen))
        self.dist_params = tuple(map(on_host, self._log.dist_params))
        self.samples, self.noise = on_host(self._log.samples), on_host(noise)

    def vjp(self, rule: BackwardRule, alive: Tensor, weights: Tensor, closes: Tensor) -> Adjoint:
        """The arguments are as in `WindowSteps`, and [row, step]."""
        loops, number = self.loops, self.loops.physics.dtype

        def by_step(x: Tensor) -> Array:
            return to_jax(x.transpose(0, 1), loops.x64)

        mix = [by_step(x.to(loops.actor.dtype)) for x in rule.mix]
        mix = mix or [np.zeros(x.shape, x.dtype) for x in self._log.dist_params]
        given = Rule.of(rule, by_step(weights).astype(number), [], [], mix)
        log = self._log._replace(alive=by_step(alive))
        with configured(loops.x64):
            found = loops.backward(self._inputs, log, self._slopes, by_step(closes), given)
        cotangent = tuple(on_host(x).transpose(0, 1) for x in found.dist_params)
        return Adjoint(cotangent, on_host(found.alphas).double() if rule.mix else None)
