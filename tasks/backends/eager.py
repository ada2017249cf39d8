"""The user's own code under plain autograd. It is the reference for every other backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ..compiler.identity import identity
from ..compiler.jet_rules import jet_of
from ..compiler.jets import Taylor, moving
from ..compiler.precision_watch import PrecisionWatch
from ..core.actor import Decision
from ..core.autograd import without_autograd
from ..core.backend import Derivatives
from ..core.backward import Adjoint, BackwardRule
from ..core.custom_distributions import Reparameterized
from ..core.declining import refusals_as
from ..core.distributions import ActionDistribution, DistParams
from ..core.env_adapters import PureEnv, Wrapped
from ..core.precision import Precision, coarsest
from ..core.problem import Problem
from ..core.randomness import Stream, preserved_globals, seed_globals
from ..core.step import Carry, Plan, Start
from ..core.trajectories import Trajectories, costs_of, stack_steps
from ..core.trees import Tree, floats, tensors, with_floats
from ..spec.errors import UnsupportedError
from .gates import Gates
from .graph import Graph

Decide = Callable[[Tree, Tree, int], Decision]
"""Stands in for `Actor.forward`."""

GRADIENT_QUERIES = {"requires_grad", "grad_fn", "is_grad_enabled"}
SIMULATOR_METHODS = ("transition", "observe", "step", "_step", "forward")
_SCRIPTS = torch.jit.ScriptFunction, torch.jit.ScriptModule
LIBRARIES = ("gymnasium", "tensordict", "torchrl", "warp")
"""Their own code is not searched for those queries."""


@dataclass
class AutogradRollout:
    """A rollout with its graph. Each list has one entry a step."""

    start: Start
    problem: Problem
    distributions: list[ActionDistribution] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)
    samples: list[Tensor] = field(default_factory=list)
    graph: Graph = field(default_factory=Graph)

    @property
    def memories(self) -> list[Tree]:
        return self.graph.memories

    @property
    def dist_params(self) -> list[DistParams]:
        return self.graph.dist_params

    @property
    def rewards(self) -> list[Tensor]:
        return self.graph.rewards

    @property
    def alive(self) -> Tensor:
        return torch.stack([carry.alive for carry in self.carries]).T

    @property
    def cost_weights(self) -> Tensor:
        return self.problem.cost_weights[: len(self.start.noise)]

    @cached_property
    def costs(self) -> Tensor:
        with torch.enable_grad():
            return costs_of(stack_steps(self.rewards), self.alive, self.cost_weights)

    @property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    @torch.no_grad()
    def trajectories(self) -> Trajectories:
        steps = zip(
            self.distributions, self.dist_params, self.samples, self.start.noise, strict=True
        )
        own = isinstance(self.distributions[0].base, Reparameterized)
        return Trajectories(
            self.distributions[0],
            stack_steps([carry.observation for carry in self.carries]),
            stack_steps(self.dist_params),
            stack_steps(self.samples),
            self.start.noise.transpose(0, 1),
            self.alive,
            self.costs.detach(),
            stack_steps(self.memories),
            any(x.requires_grad for x in tensors(self.memories[0])),
            stack_steps([x.base.score(y, sample, e) for x, y, sample, e in steps]) if own else (),
        )

    def vjp(self, rule: BackwardRule) -> Adjoint:
        if self.distributions[0].base.no_pathwise:
            return Adjoint(None)
        return self.graph.vjp(rule, self.alive, self.cost_weights)


class _GatedEnv:
    """A pure environment whose states pass a gate before they are observed."""

    def __init__(self, env: Any, graph: Graph) -> None:
        self.env, self.graph = env, graph
        self.action_size, self.observe = env.action_size, env.observe

    def transition(self, state: Tree, action: Tensor) -> tuple[Any, ...]:
        state, *outcome = self.env.transition(state, action)
        return self.graph.state(state), *outcome

    def first(self, carry: Carry) -> Carry:
        """The observation keeps its value, in case observing draws random numbers."""
        state = self.graph.state(carry.state)
        pairs = zip(floats(carry.observation), floats(self.observe(state)), strict=True)
        seen = with_floats(carry.observation, [x + (y - y.detach()) for x, y in pairs])
        return Carry(state, seen, carry.alive)


class EagerBackend:
    name = "eager"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.changes_with_graph = False
        """Whether the quick checks have found that gradients change the simulator's values."""
        self.spare: AutogradRollout | None = None
        """A rollout made to verify a recording that was then refused. It serves as the result,
        because the user's code may keep count of its calls."""
        self._live: ref[Graph] | None = None
        """A stateful simulator's last graph, whose buffers the next rollout may overwrite."""

    def rollout(self, start: Start, rule: BackwardRule | None) -> AutogradRollout:
        spare, self.spare = self.spare, None
        gated = rule is not None and rule.acts_on_state
        if spare and spare.start is start:
            if not gated:
                return spare
            start = self.problem.start(start.key)
        if rule is not None:
            return self.run(start, gated=gated)
        with self.without_graph():
            rollout = self.run(start)
        rollout.graph.spent = True
        return rollout

    @property
    def why_no_graph(self) -> str:
        """Why the simulator must never be given a graph, or ""."""
        if self.changes_with_graph:
            return "the step's values change with gradients on"
        settings = self.problem.settings
        alone = settings.estimators == ("score",) and settings.direction != "pathwise"
        # With other estimators it is for the quick checks to say whether the values change.
        asked = sorted(self._names & GRADIENT_QUERIES) if alone else []
        reason = "the step reads {}, so it may change with gradients on, and score needs none"
        return reason.format(asked[0]) if asked else ""

    @cached_property
    def _names(self) -> frozenset[str]:
        """Those in the simulator's code."""
        problem = self.problem
        if not problem.differentiable or isinstance(problem.env, Wrapped):
            return frozenset()
        found = identity([problem.env], SIMULATOR_METHODS, LIBRARIES)
        scripts = "".join(
            str(getattr(x, "inlined_graph", "")) for x in found.held if isinstance(x, _SCRIPTS)
        )
        return found.names | {name for name in GRADIENT_QUERIES if name in scripts}

    def jet(self, start: Start, direction: Sequence[Tensor]) -> Derivatives:
        start, weights = self._unused(start), list(self.problem.actor.weights.values())
        jets = [(part, None) for part in direction]
        with moving(weights, jets), refusals_as(UnsupportedError), Taylor():
            rollout = self.run(start)
            return Derivatives.of_jet(*jet_of(rollout.loss), rollout)

    def precision(self, start: Start) -> tuple[Precision, AutogradRollout]:
        with self.without_graph():
            return self.watch(self._unused(start))

    def watch(self, start: Start) -> tuple[Precision, AutogradRollout]:
        """Run, and note the types in which that computes."""
        actor = self.problem.actor
        watch = PrecisionWatch(actor.weights.values())
        in_policy = set(watch.dtypes)

        def decide(observation: Tree, memory: Tree, rows: int) -> Decision:
            elsewhere, watch.dtypes = watch.dtypes, in_policy
            decision = actor.forward(observation, memory, rows)
            watch.dtypes = elsewhere
            return decision

        with watch:
            rollout = self.run(start, decide)
        return Precision(coarsest(*in_policy), coarsest(watch.dtype, *in_policy)), rollout

    def run(
        self,
        start: Start,
        decide: Decide | None = None,
        gated: bool = False,
        is_last: Callable[[int], bool] = lambda step: False,
    ) -> AutogradRollout:
        """Step through the horizon, with `decide` in the policy's place if it is given.

        A `gated` rollout allows every backward rule. `is_last` is asked before each step, and can
        cut the horizon short.
        """
        problem, actor = self.problem, self.problem.actor
        decide, seed = decide or actor.forward, start.key.integer(Stream.GLOBAL_STEPS)
        graph, stepper = self._new_graph(gated), problem.stepper
        rollout = AutogradRollout(start, problem, graph=graph)
        seed_globals(seed, actor.device)
        carry, memory = start.begin(actor)
        if gated and isinstance(problem.adapter, PureEnv):
            stepper, env = copy(stepper), _GatedEnv(problem.adapter.env, graph)
            stepper.adapter = PureEnv(env)
            with preserved_globals(actor.device):
                carry = env.first(carry)
        all_alive = carry.alive
        # Masks cost time until an episode ends, but looking for an end would stall a GPU.
        masked = actor.device.type != "cpu"

        for t, noise in enumerate(start.noise):
            if problem.stateful:
                # Else one trajectory's reset would shift the random numbers of all the others.
                seed_globals((seed + t + 1) % 2**32, actor.device)
            if is_last(t) and t + 1 < len(start.noise):
                start = rollout.start = replace(start, noise=start.noise[: t + 1])
            seen, memory = graph.policy_inputs(carry.observation, memory)
            distribution, dist_params, next_memory = decide(seen, memory, len(noise))
            rollout.distributions.append(distribution)
            rollout.carries.append(carry)
            rollout.dist_params.append(dist_params)
            valued = t + 1 == len(start.noise) and problem.value is not None
            plan = Plan(distribution, start.noisy, masked, valued)
            carry, sample, reward = stepper.advance(plan, carry, dist_params, noise)
            rollout.samples.append(sample)
            rollout.rewards.append(reward)
            memory, masked = next_memory, masked or carry.alive is not all_alive
            if t + 1 == len(start.noise):
                break
        return rollout

    def without_graph(self) -> AbstractContextManager[Any]:
        """Code that takes forces by `autograd.grad` needs gradients on, whatever else it asks."""
        off = self.why_no_graph and "is_grad_enabled" in self._names and "grad" not in self._names
        return without_autograd() if off else torch.no_grad()

    def _new_graph(self, gated: bool) -> Graph:
        if earlier := self._live and self._live():
            earlier.spent = True
        graph = Graph(Gates() if gated else None)
        self._live = ref(graph) if self.problem.stateful else None
        return graph

    def _unused(self, start: Start) -> Start:
        """A new start if the user's code has stepped from this one, and so may have changed it."""
        spare, self.spare = self.spare, None
        return self.problem.start(start.key) if spare else start
