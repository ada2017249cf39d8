"""Rollouts of a JAX environment and its policy in one jitted loop."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch import Tensor

from ...adapters.jax.environment import JaxAdapter
from ...adapters.jax.physics import Step
from ...adapters.jax.runtime import Array, configured, is_float, jax_dtype, padded, to_jax, to_torch
from ...core.backend import Derivatives
from ...core.backward import Adjoint, BackwardRule
from ...core.declining import Attempt
from ...core.precision import Precision, coarsest
from ...core.problem import Problem
from ...core.step import Start
from ...core.trajectories import Trajectories, costs_of
from ...core.trees import Tree, floats, refilled, tensors, tree_map, with_floats
from ...spec.errors import UnsupportedError
from .loops import Ending, JittedLoops, LoopInputs, Rule, StepLog
from .policy import Policy, PolicyCode
from .terminal import TerminalValue
from .verify import verify

LOOPS = LRUCache[Hashable, JittedLoops](16)
# Horizons up to this share one compilation, and longer ones up to each power of two.
LEAST_ROOM = 64


@cached(LOOPS)
def _loops_of(physics: Step, code: PolicyCode, learned: tuple[bool, ...]) -> JittedLoops:
    return JittedLoops(physics, code, learned)


class JaxBackend:
    name = "jax"

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.adapter, JaxAdapter)
        longest = max(problem.settings.horizon, LEAST_ROOM)
        self.room: int = 2 ** math.ceil(math.log2(longest))
        self.problem, self.adapter = problem, problem.adapter
        self._policies: dict[int, Policy] = {}
        self._verified: set[Policy] = set()
        self._failure = ""

    def rollout(self, start: Start, rule: BackwardRule | None) -> "JaxRollout":
        batch = self._batch(start)
        with configured(batch.physics.x64):
            history, ending = batch.loops.forward(batch.inputs)
        return self._checked(JaxRollout(batch, history, ending))

    def jet(self, start: Start, direction: Sequence[Tensor]) -> Derivatives:
        batch = self._batch(start)
        if batch.learned_memory:
            raise UnsupportedError("the policy's first memory is learned")
        if batch.custom_backward:
            raise UnsupportedError("a custom_vjp has no forward derivative")
        with configured(batch.physics.x64):
            history, ending, *orders = batch.loops.jet(
                batch.inputs, batch.policy.tangent(direction)
            )
        rollout = self._checked(JaxRollout(batch, history, ending))
        values: Sequence[Tensor | None] = (None, None)
        if rollout.terminal:
            values = rollout.terminal.jet(*([*map(batch.by_row, x[1])] for x in orders))
        slope, curvature = (
            rollout.costs_of(x[0], value).sum(1) for x, value in zip(orders, values, strict=True)
        )
        return Derivatives(slope, curvature, rollout)

    def precision(self, start: Start) -> tuple[Precision, None]:
        batch = self._batch(start)
        dtypes = [self.problem.actor.dtype, batch.policy.dtype, batch.physics.precision]
        if self.problem.value is not None:
            due = torch.ones(start.key.count, dtype=torch.bool, device=self.problem.actor.device)
            dtypes.append(TerminalValue(self.problem, start.observation, due).dtype)
        return Precision(coarsest(*dtypes[:2]), coarsest(*dtypes)), None

    def _batch(self, start: Start) -> "JaxBatch":
        if self._failure:
            raise UnsupportedError(self._failure)
        problem, key = self.problem, start.key
        physics, (_, memory) = self.adapter.physics(problem.actor), start.begin(problem.actor)
        # A short block is filled up, since a new shape takes far longer to compile than to run.
        microbatches = round(key.size / key.count)
        rows = max(math.ceil(problem.key(0, key.purpose).size / microbatches), key.count)
        if rows not in self._policies:
            seen, kept = tree_map(lambda x: padded(x.detach(), rows), (start.observation, memory))
            with Attempt() as attempt, torch.enable_grad():
                self._policies[rows] = Policy(problem.actor, seen, kept, physics.x64)
            self._decline_from_now(attempt)
        return JaxBatch(problem, start, memory, physics, self._policies[rows], self.room)

    def _checked(self, rollout: "JaxRollout") -> "JaxRollout":
        policy = rollout.batch.policy
        if not policy.in_jax and policy not in self._verified:
            with Attempt() as attempt:
                verify(policy, rollout.trajectories())
            self._decline_from_now(attempt)
            self._verified.add(policy)
        return rollout

    def _decline_from_now(self, attempt: Attempt) -> None:
        self._failure = attempt.failure
        if self._failure:
            raise UnsupportedError(self._failure)


class JaxBatch:
    """A start as the loops take it, and the way between their arrays and its tensors."""

    def __init__(
        self, problem: Problem, start: Start, memory: Tree, physics: Step, policy: Policy, room: int
    ) -> None:
        self.problem, self.start, self.physics, self.policy = problem, start, physics, policy
        self.memory, self.learned_memory = memory, any(x.requires_grad for x in tensors(memory))
        self.custom_backward = physics.custom_backward or policy.custom_backward
        self.loops = _loops_of(physics, policy.code, tuple(policy.learned))
        self.room, (self.horizon, self.count) = room, start.noise.shape[:2]
        self.inputs = LoopInputs(
            policy.numbers(),
            [self.rows_in(start.state[name]) for name in physics.names],
            [self.rows_in(x) for x in tensors(memory)],
            self.steps_in(start.noise.transpose(0, 1)),
            np.int32(self.horizon),
        )

    def rows_in(self, x: Tensor) -> Array:
        return to_jax(padded(x.detach(), self.policy.rows), self.physics.x64)

    def steps_in(self, x: Tensor) -> Array:
        """From [trajectory, step, ...], filled up with zeros."""
        whole = x.new_zeros(self.room, self.policy.rows, *x.shape[2:])
        whole[: self.horizon, : len(x)] = x.detach().transpose(0, 1)
        return to_jax(whole, self.physics.x64)

    def by_row(self, x: Array) -> Tensor:
        return to_torch(x, self.problem.actor.device)[: self.count]

    def by_step(self, x: Array) -> Tensor:
        """As [trajectory, step, ...]."""
        return to_torch(x, self.problem.actor.device)[: self.horizon, : self.count].transpose(0, 1)


class JaxRollout:
    def __init__(self, batch: JaxBatch, history: StepLog, ending: Ending) -> None:
        self.batch, self.problem, self.history, self.ending = batch, batch.problem, history, ending
        self.alive = batch.by_step(history.alive)
        self.weights = self.problem.cost_weights[: batch.horizon]
        self.terminal: TerminalValue | None = None
        if self.problem.value is not None:
            reached = refilled(batch.start.observation, map(batch.by_row, ending.observation))
            self.terminal = TerminalValue(self.problem, reached, batch.by_row(ending.cut_short))

    @cached_property
    def costs(self) -> Tensor:
        last = self.terminal.reward.detach() if self.terminal else None
        return self.costs_of(self.history.rewards, last)

    def costs_of(self, rewards: Array, terminal: Tensor | None) -> Tensor:
        scaled = self.problem.settings.reward_scale * self.batch.by_step(rewards)
        if terminal is not None:
            scaled = scaled.scatter_add(1, self._last_step[:, None], terminal[:, None].to(scaled))
        return costs_of(scaled, self.alive, self.weights)

    def trajectories(self) -> Trajectories:
        batch, history = self.batch, self.history
        seen = (batch.by_step(history.states[k]) for k in batch.loops.seen)
        pairs = zip(history.memories, tensors(batch.memory), strict=True)
        return Trajectories(
            batch.policy.distribution,
            refilled(batch.start.observation, seen),
            tuple(map(batch.by_step, history.dist_params)),
            batch.by_step(history.samples),
            batch.start.noise.transpose(0, 1),
            self.alive,
            self.costs,
            refilled(batch.memory, (batch.by_step(x).to(like.dtype) for x, like in pairs)),
            batch.learned_memory,
        )

    def vjp(self, rule: BackwardRule) -> Adjoint:
        batch, given = self.batch, self._as_arrays(rule)
        with configured(batch.physics.x64):
            found = batch.loops.backward(batch.inputs, self.history, given)
        alphas = to_torch(found.alphas, self.alive.device)[: batch.horizon, None].double()
        states = ()
        if rule.record_norms:
            zeros = tree_map(
                lambda x: x.new_zeros(*self.alive.shape, *x.shape[1:]), batch.start.state
            )
            states = with_floats(zeros, map(batch.by_step, found.states))
        return Adjoint(
            tuple(map(batch.by_step, found.dist_params)),
            alphas if rule.mix else None,
            batch.custom_backward or bool(self.terminal and self.terminal.custom_backward),
            states,
        )

    @property
    def _last_step(self) -> Tensor:
        return self.alive.sum(1) - 1

    def _as_arrays(self, rule: BackwardRule) -> Rule:
        batch, weights = self.batch, self.weights
        number, seen = jax_dtype(self.problem.actor.dtype), floats(batch.start.observation)
        costs = np.zeros(batch.room, number)
        costs[: batch.horizon] = self.problem.settings.reward_scale * weights.cpu().numpy()
        terminal = list(map(torch.zeros_like, seen))
        if self.terminal:
            terminal = self.terminal.cotangent(weights[self._last_step])

        def given_or_zeros(parts: Sequence[Tensor], likes: Sequence[Array]) -> list[Array]:
            none = [self.alive.new_zeros(0, batch.horizon, *x.shape[2:]) for x in likes]
            return [batch.steps_in(x.to(self.problem.actor.dtype)) for x in parts or none]

        observations = [self.history.states[k] for k in batch.loops.seen]
        closing = given_or_zeros(floats(rule.closing), list(filter(is_float, observations)))
        mix = given_or_zeros(rule.mix, self.history.dist_params)
        return Rule.of(rule, costs, [batch.rows_in(x) for x in terminal], closing, mix)
