"""The three jitted loops over the horizon: values, their adjoint, and two forward derivatives.

The horizon, the weights, the noise and the backward rule are all inputs, so none of them costs a
compilation. Arrays are [step, trajectory, ...], and have room for more steps than are taken.
"""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...adapters.jax.bridge import pull_back, replaced
from ...adapters.jax.physics import BatchStep, Step
from ...adapters.jax.runtime import Array, Jitted, is_float, per_row
from ...core.backward import BackwardRule
from .policy import Arrays, Numbers, PolicyCode


class LoopInputs(NamedTuple):
    numbers: Numbers
    state: Arrays
    memory: Arrays
    noise: Array
    horizon: Array


class StepLog(NamedTuple):
    """What each step started from, and what it gave. An ended trajectory keeps its last state."""

    states: Arrays
    memories: Arrays
    alive: Array
    dist_params: Arrays
    samples: Array
    rewards: Array


class Ending(NamedTuple):
    observation: Arrays
    """What each trajectory's last step reached."""
    cut_short: Array
    """Whether the horizon or a time-out ended it, so that a terminal value is due."""


class Rule(NamedTuple):
    """A `BackwardRule` and the loss's own cotangents. What it leaves out is given as neutral."""

    costs: Array
    """[step] or [step, trajectory]: the cotangent of each reward."""
    terminal: Arrays
    """The cotangent of the floats in `Ending.observation`."""
    decay: Array
    clip: Array
    cuts: Array
    closing: Arrays
    detach_observation: Array
    mix: Arrays
    mixed_rows: Array
    """The trajectories that decide the mix's weights. With none, there is no mix."""

    @classmethod
    def of(
        cls, rule: BackwardRule, costs: Array, terminal: Arrays, closing: Arrays, mix: Arrays
    ) -> "Rule":
        number, (steps, rows) = costs.dtype.type, mix[0].shape[:2]
        return cls(
            costs,
            terminal,
            number(rule.decay),
            number(math.inf if rule.state_clip is None else rule.state_clip),
            np.array([rule.cuts(t) for t in range(steps)]),
            closing,
            np.bool_(rule.detach_observation),
            mix,
            np.arange(rows) < (len(rule.mix[0]) if rule.mix else 0),
        )


class Cotangents(NamedTuple):
    dist_params: Arrays
    states: Arrays
    """Of the state's floats."""
    alphas: Array


class JittedLoops:
    """`learned` says which of the distribution's parameters take a gradient."""

    def __init__(
        self, physics: Step | BatchStep, policy: PolicyCode, learned: tuple[bool, ...]
    ) -> None:
        self.physics, self.policy, self.learned = physics, policy, learned
        self.seen = physics.seen
        self.forward = Jitted(self._forward, "the rollout")
        self.backward = Jitted(self.adjoint, "the rollout's backward pass")
        self.jet = Jitted(self._jet, "the rollout's second derivative")

    def draw(self, numbers: Numbers, dist_params: Arrays, noise: Array) -> tuple[Array, Arrays]:
        """The sample, and the action as a list of one."""
        mean, std = (*dist_params, numbers.sigma)[:2]
        sample = mean + std * noise.reshape(mean.shape)
        return sample, self.policy.action(sample, *numbers.action)

    def _act(
        self, numbers: Numbers, state: Arrays, dist_params: Arrays, noise: Array
    ) -> tuple[Array, Arrays]:
        """The sample, and all that the physics makes of it."""
        sample, action = self.draw(numbers, dist_params, noise)
        return sample, self.physics.on_arrays(*state, *action)

    def _forward(self, inputs: LoopInputs) -> tuple[StepLog, Ending]:
        def step(carry: Any, noise: Array) -> tuple[Any, StepLog]:
            state, memory, alive, timed_out = carry
            seen = [state[k] for k in self.seen]
            dist_params, remembered = self.policy.decide(inputs.numbers.policy, seen, memory)
            sample, found = self._act(inputs.numbers, state, dist_params, noise)
            *reached, reward, terminated, truncated = found
            carry = (
                [_choose(alive, new, old) for new, old in zip(reached, state, strict=True)],
                list(remembered),
                alive & ~terminated & ~truncated,
                timed_out | (alive & truncated),
            )
            return carry, StepLog(state, memory, alive, dist_params, sample, _choose(alive, reward))

        alive = jnp.ones(inputs.noise.shape[1], bool)
        first = list(inputs.state), list(inputs.memory), alive, ~alive
        (state, _, alive, timed_out), history = _scan(step, first, inputs.noise, inputs.horizon)
        return history, Ending([state[k] for k in self.seen], alive | timed_out)

    def adjoint(self, inputs: LoopInputs, history: StepLog, rule: Rule) -> Cotangents:
        """Each step is computed again from its state, so a rollout keeps nothing else."""
        numbers, floats = inputs.numbers, list(map(is_float, inputs.state))
        observed = [sum(floats[:k]) for k in self.seen if floats[k]]
        last_step = history.alive.sum(0) - 1

        def onto_state(on_state: Arrays, on_observation: Arrays) -> list[Array]:
            total = list(on_state)
            for k, x in zip(observed, on_observation, strict=True):
                total[k] += x
            return total

        def step(carry: Any, here: Any) -> tuple[Any, Cotangents]:
            later, remembered = carry
            t, now, noise, cost, cut, closing, mix = here
            count, seen = len(now.states), [now.states[k] for k in self.seen]

            def simulator(*arrays: Array) -> Arrays:
                return self._act(numbers, arrays[:count], arrays[count:], noise)[1]

            def policy(*arrays: Array) -> Arrays:
                found = self.policy.decide(numbers.policy, arrays[: len(seen)], arrays[len(seen) :])
                return [*found[0], *found[1]]

            later = onto_state(later, [_choose(last_step == t, x) for x in rule.terminal])
            given = [*later, jnp.broadcast_to(cost, now.rewards.shape)]
            # An ended trajectory passes nothing back, not even a NaN.
            found = [
                _choose(now.alive, x) for x in _back(simulator, now.states, now.dist_params, given)
            ]
            pathwise = zip(found[len(later) :], mix, self.learned, strict=True)
            alphas, dist_params = zip(*(_mixed(*x, rule.mixed_rows) for x in pathwise), strict=True)

            through = _back(policy, seen, now.memories, [*dist_params, *remembered])
            passes = now.alive & ~rule.detach_observation
            state = onto_state(
                found[: len(later)], [_choose(passes, x) for x in through[: len(observed)]]
            )
            factor = jnp.where(
                jnp.isinf(rule.clip), rule.decay, jnp.minimum(rule.decay, rule.clip / _norm(state))
            )
            closed = onto_state([jnp.zeros_like(x) for x in state], closing)
            onward = [
                _choose(now.alive, jnp.where(cut, y, per_row(factor, x) * x))
                for x, y in zip(state, closed, strict=True)
            ]
            carry = onward, list(through[len(observed) :])
            return carry, Cotangents(dist_params, state, alphas[0])

        first = tuple([jnp.zeros_like(x) for x in group if is_float(x)] for group in inputs[1:3])
        steps = jnp.arange(len(inputs.noise))
        columns = steps, history, inputs.noise, rule.costs, rule.cuts, rule.closing, rule.mix
        found: Cotangents = _scan(step, first, columns, inputs.horizon, reverse=True)[1]
        return found

    def _jet(self, inputs: LoopInputs, direction: list[Array | None]) -> tuple[Any, ...]:
        """`_forward`'s results, then the first and the second derivative of (rewards, the floats
        of the last observation), along a direction in `Numbers.policy`."""
        moves = [x is not None for x in direction]
        here, tangent = (list(compress(x, moves)) for x in (inputs.numbers.policy, direction))

        def values(weights: Arrays) -> tuple[Any, Any]:
            numbers = inputs.numbers._replace(
                policy=replaced(inputs.numbers.policy, moves, weights)
            )
            history, ending = self._forward(inputs._replace(numbers=numbers))
            return (history.rewards, list(filter(is_float, ending.observation))), (history, ending)

        def slopes(weights: Arrays) -> tuple[Any, Any]:
            return jax.jvp(values, (weights,), (tangent,), has_aux=True)[1:]

        first, second, (history, ending) = jax.jvp(slopes, (here,), (tangent,), has_aux=True)
        return history, ending, first, second


def _scan(
    step: Callable[[Any, Any], Any], first: Any, columns: Any, count: Array, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan` over the first `count` entries of the columns. Later results are 0."""
    step, room = jax.jit(step), len(jax.tree.leaves(columns)[0])
    like = jax.eval_shape(step, first, jax.tree.map(lambda x: x[0], columns))[1]

    def body(k: Array, state: Any) -> Any:
        t = count - 1 - k if reverse else k
        carry, found = step(state[0], jax.tree.map(lambda x: x[t], columns))
        return carry, jax.tree.map(lambda whole, x: whole.at[t].set(x), state[1], found)

    empty = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), like)
    result: tuple[Any, Any] = jax.lax.fori_loop(0, count, body, (first, empty))
    return result


def _back(function: Callable[..., Arrays], some: Arrays, more: Arrays, given: Arrays) -> Arrays:
    arguments = [*some, *more]
    return pull_back(function, arguments, list(map(is_float, arguments)), given)


def _choose(mask: Array, chosen: Array, other: Array = 0) -> Array:
    return jnp.where(per_row(mask, chosen), chosen, other)


def _unit(x: Array, axis: int | None) -> Array:
    """A divisor that keeps the squares of an exploding gradient within float32."""
    largest = jnp.abs(x).max(axis, keepdims=True, initial=0)
    return jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)


def _norm(arrays: Arrays) -> Array:
    rows = jnp.concatenate([x.reshape(len(x), x.size // len(x)) for x in arrays], 1)
    unit = _unit(rows, 1)
    return unit[:, 0] * jnp.linalg.norm(rows / unit, axis=1)


def _mixed(pathwise: Array, other: Array, learned: bool, rows: Array) -> tuple[Array, Array]:
    """The weight on pathwise and the mix, as `StepMixer` has them."""
    if not learned:
        return jnp.ones((), pathwise.dtype), jnp.zeros_like(pathwise)
    pair = jnp.stack([_choose(rows, x).reshape(len(x), -1) for x in (other, pathwise)])
    pair = jnp.where(jnp.isfinite(pair), pair, 0)
    pair /= _unit(pair, None)
    centred = (pair - pair.sum(1, keepdims=True) / rows.sum().astype(pair.dtype)) * rows[:, None]
    variances = jnp.square(centred).sum((1, 2))
    alpha = jnp.nan_to_num(variances[0] / variances.sum())
    finite = jnp.where(jnp.isfinite(pathwise), pathwise, other)
    return alpha, jnp.where(rows.any(), alpha * finite + (1 - alpha) * other, pathwise)
