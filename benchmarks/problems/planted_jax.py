"""The planted faults and the sound simulators in JAX. Most have a twin in planted.py."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

DT = 0.1


class State(NamedTuple):
    obs: Any
    t: Any
    key: Any
    reward: Any
    done: Any


class Spring:
    """A mass on a spring. Subclasses change one of these methods."""

    cause = when = None
    action_size = 1

    def force(self, x, v, u, t):
        return 2 * u - 2 * jnp.sin(x) - 0.3 * v

    def move(self, x, v, u, t):
        v = v + DT * self.force(x, v, u, t)
        return x + DT * v, v

    def cost(self, x, v, u, t):
        return (x - 0.5) ** 2 + 0.1 * v**2

    def ended(self, x, v, t):
        return False

    def reset(self, key):
        return State(jax.random.uniform(key, (2,)) - 0.5, 0, key, jnp.zeros(()), False)

    def step(self, state, action):
        x, v = self.move(*state.obs, action[0], state.t)
        reward, done = -self.cost(x, v, action[0], state.t), self.ended(x, v, state.t)
        return State(jnp.stack([x, v]), state.t + 1, state.key, reward, done)


@jax.custom_vjp
def rescaled(x, factor):
    """The identity, whose backward pass is wrong by a factor."""
    return x


rescaled.defvjp(lambda x, factor: (x, factor), lambda factor, given: (given * factor, None))


class Massless(Spring):
    cause = "nonfinite"

    def force(self, x, v, u, t):
        mass = 0.0 * t
        push = jnp.where(mass < 1e-9, u, u * mass / mass)  # fault
        return super().force(x, v, push, t)


class NormAtRestInAScan(Spring):
    cause, when = "nonfinite", 7

    def force(self, x, v, u, t):
        harmless = jnp.linalg.norm(jnp.stack([x, 1.0]))

        @jax.jit
        def drag(slip):
            return jnp.linalg.norm(slip)  # fault

        def substep(total, slips):
            return total + jax.vmap(drag)(slips).sum(), None

        total, _ = jax.lax.scan(substep, harmless, v * (t - 7) * jnp.ones((2, 3, 2)))
        return super().force(x, v, u, t) - 0.01 * total


class LogOfNegative(Spring):
    cause, when = "nonfinite", 11

    def force(self, x, v, u, t):
        unused = jnp.where(x > 9, jnp.log(stop_gradient(x - 9)), 0.0)
        barrier = jnp.log(5 - x - 5 * (t == 11))  # fault
        return super().force(x, v, u, t) + 0.1 * barrier + unused


class UnchosenRoot(Spring):
    cause = "nonfinite"

    def cost(self, x, v, u, t):
        extra = jnp.where(x > 0, jnp.sqrt(x) ** 3, 0.0)  # fault
        return super().cost(x, v, u, t) + extra


class AngleOfParallels(Spring):
    cause, when = "nonfinite", 9

    def cost(self, x, v, u, t):
        cosine = jnp.where(t == 9, 1 + 0 * x, 0.5 * jnp.tanh(x))
        return super().cost(x, v, u, t) + 0.1 * jnp.arccos(cosine)  # fault


class Overflow(Spring):
    cause, when = "nonfinite", 4

    def force(self, x, v, u, t):
        heat = jnp.exp(v + 200 * ((t == 4) & (x > 0)))  # fault
        return super().force(x, v, u, t) - 0.01 * heat


class ScaledOnce(Spring):
    cause, when = "wrong_derivative", 9

    def move(self, x, v, u, t):
        x, v = super().move(x, v, u, t)
        return x, rescaled(v, 1 + 2.0 * (t == 9))  # fault


class CostWithWrongSign(Spring):
    cause, when = "wrong_derivative", 10

    def cost(self, x, v, u, t):
        return rescaled(super().cost(x, v, u, t), 1 - 2.0 * (t == 10))


class StraightThrough(Spring):
    cause, when = "wrong_derivative", 0

    def force(self, x, v, u, t):
        u = u + stop_gradient(jnp.tanh(u) * 0.5 - u)  # fault
        return super().force(x, v, u, t)


class StoppedOnce(Spring):
    cause, when = "cut", 6

    def move(self, x, v, u, t):
        v = jnp.where(t == 6, stop_gradient(v), v)  # fault
        return super().move(x, v, u, t)


class StoppedDrag(Spring):
    cause, when = "cut", 1

    def force(self, x, v, u, t):
        drag = stop_gradient(0.8 * v)  # fault
        return 2 * u - 2 * jnp.sin(x) - drag


class Bonus(Spring):
    cause, when = "jump", 10

    def cost(self, x, v, u, t):
        soft = jnp.where(x > 0.1, x - 0.1, 0.0)
        bonus = x > 0.1  # fault
        return super().cost(x, v, u, t) + soft - 1.0 * (bonus & (t == 10))


class DryFrictionInALoop(Spring):
    cause = "jump"

    def move(self, x, v, u, t):
        @jax.jit
        def substep(_, v):
            return v - 0.025 * jnp.sign(v)  # fault

        return super().move(x, jax.lax.fori_loop(0, 2, substep, v), u, t)


class FallsOver(Spring):
    cause = "jump"

    def ended(self, x, v, t):
        return x < -0.6  # fault


class RoundedThrust(Spring):
    cause = "jump"

    def force(self, x, v, u, t):
        notch = jnp.round(2 * u) / 2  # fault
        return super().force(x, v, u + notch, t)


class Chaos(Spring):
    cause = "explosion"

    def move(self, x, v, u, t):
        v = v + 8 * jnp.sin(x) + 0.1 * u
        return x + v, 0.5 * v

    def cost(self, x, v, u, t):
        return jnp.cos(x)


class StiffChaos(Spring):
    cause, cost = "explosion", Chaos.cost

    def force(self, x, v, u, t):
        return 3 * u + 900 * jnp.sin(x) - 5 * v


class StretchAndFold(Spring):
    cause = "explosion"

    def move(self, x, v, u, t):
        return jnp.sin(6 * x + v), 0.3 * x + 0.1 * u


class Kick(Spring):
    cause, when = "explosion", 8

    def move(self, x, v, u, t):
        return super().move(x, v + 0.3 * (t == 8) * jnp.sin(1000 * x), u, t)


class FlatCosine(Spring):
    cause = "precision"

    def cost(self, x, v, u, t):
        return -1e4 * (jnp.cos(0.002 * x) - 1)  # fault


class FarFromTheOrigin(Spring):
    cause = "precision"

    def move(self, x, v, u, t):
        x, v = super().move(x, v, u, t)
        origin = 3e5 + t  # XLA would cancel a constant.
        world = x + origin  # fault
        return world - origin, v


class HalfPrecision(Spring):
    cause = "precision"

    def move(self, x, v, u, t):
        x, v = super().move(x, v, u, t)
        return (x + 8).astype(jnp.bfloat16).astype(x.dtype) - 8, v  # fault


class CholeskyOfNegative(Spring):
    cause, when = "nonfinite", 5

    def force(self, x, v, u, t):
        coupling = 0.3 * jnp.tanh(x) + 2.0 * ((t == 5) & (x > 0))
        factor = jnp.linalg.cholesky(jnp.array([[1, coupling], [coupling, 1]]))  # fault
        return super().force(x, v, u, t) / factor[1, 1]


class HeadingAtRest(Spring):
    """Its gradient is NaN only without `jit`, since XLA turns the products into selections."""

    cause, when = "nonfinite", 3

    def cost(self, x, v, u, t):
        moving = 1.0 * (t != 3)
        heading = jnp.arctan2(moving * v, moving * (2 + jnp.sin(x)))  # fault
        return super().cost(x, v, u, t) + 0.1 * heading


@jax.custom_jvp
def saturated(x):
    """Its derivative lacks a square."""
    return jnp.tanh(x)


saturated.defjvp(lambda xs, moves: (jnp.tanh(*xs), (1 - jnp.tanh(*xs)) * moves[0]))


class WrongTangent(Spring):
    cause, when = "wrong_derivative", 0

    def force(self, x, v, u, t):
        return super().force(x, v, saturated(2 * u), t)


class StoppedInABranch(Spring):
    cause, when = "cut", 9

    def force(self, x, v, u, t):
        return super().force(x, v, jax.lax.cond(t < 9, lambda: u, lambda: stop_gradient(u)), t)


class Terraces(Spring):
    cause = "jump"

    def cost(self, x, v, u, t):
        terrace = (4 * x + 8).astype(int)  # fault
        return super().cost(x, v, u, t) + jnp.cos(jnp.arange(16.0))[terrace]


class NearestMagnet(Spring):
    cause = "jump"

    def force(self, x, v, u, t):
        magnets = jnp.array([-0.5, 0.1, 0.6])
        nearest = jnp.argmin(abs(magnets - x))  # fault
        return super().force(x, v, u, t) + 3 * (magnets[nearest] - x)


class FoldedTwice(Spring):
    cause = "explosion"

    def move(self, x, v, u, t):
        return 1 - 2 * jnp.tanh(2 * x + 0.1 * u) ** 2 + 0.5 * v, jnp.sin(9 * x)


class LateClock(Spring):
    cause = "precision"

    def force(self, x, v, u, t):
        phase = 2e6 + t + 3 * x
        return super().force(x, v, u, t) + 2 * jnp.sin(phase)


class Kinks(Spring):
    def force(self, x, v, u, t):
        wall = jnp.where(x > 0.3, -8 * (x - 0.3), 0.0)
        return 2 * u.clip(-0.4, 0.4) - 2 * jnp.sin(x) + wall - 0.5 * abs(v) * v + jax.nn.relu(-x)

    def cost(self, x, v, u, t):
        return abs(x - 0.2) + jnp.maximum(v, -2 * v)


class Gusts(Spring):
    """It draws random numbers, solves a system and writes by an index, also in 64 bits."""

    def step(self, state, action):
        key, own = jax.random.split(state.key)
        mass = (2 * jnp.eye(2)).at[state.t % 2, 0].add(0.3 * jnp.sin(state.obs[0]))
        push = jnp.linalg.solve(mass, action + jax.random.normal(own, (2,)))
        return super().step(state._replace(key=key), jax.nn.softplus(push[:1]))


class TimedOut(Spring):
    def ended(self, x, v, t):
        return t >= 8


FAULTY = [
    *(Massless, NormAtRestInAScan, LogOfNegative, UnchosenRoot, AngleOfParallels, Overflow),
    *(ScaledOnce, CostWithWrongSign, StraightThrough, StoppedOnce, StoppedDrag),
    *(Bonus, DryFrictionInALoop, FallsOver, RoundedThrust),
    *(Chaos, StiffChaos, StretchAndFold, Kick),
    *(FlatCosine, FarFromTheOrigin, HalfPrecision),
]
HELD_OUT = [
    *(CholeskyOfNegative, HeadingAtRest, WrongTangent, StoppedInABranch),
    *(Terraces, NearestMagnet, FoldedTwice, LateClock),
]
"""Planted after the methods were fixed."""
SOUND = [Spring, Kinks, Gusts, TimedOut]
CHAOTIC = [Chaos, StiffChaos, StretchAndFold]
"""Smooth, so that any finding besides an explosion is false."""
