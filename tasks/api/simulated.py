"""A simulator as the source of trajectories."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters.jax_placement import jax_off_the_gpu
from ..backends.bundles import bundle_size
from ..backends.simulator import Simulator
from ..core.backend import Backend, Rollout
from ..core.backward import PLAIN, Adjoint, BackwardRule
from ..core.distributions import Gaussian
from ..core.problem import Problem
from ..core.randomness import BatchKey, Purpose
from ..core.trajectories import Trajectories
from ..core.trees import Tree, tree_map
from ..diagnosis.advice import advice
from ..diagnosis.checks import quick_failures
from ..diagnosis.search import diagnosis_of
from ..estimators.batch import Batch
from ..estimators.critic import Critic, closed
from ..estimators.damped import ByRule
from ..jumps.search import is_engine, simulated_jumps, watched_jumps
from ..jumps.steps import watched_steps
from ..spec.capabilities import Capabilities
from ..spec.errors import UnsupportedError
from ..spec.findings import GRADIENTS_ON, Finding
from ..spec.results import Result
from ..stats.gradient_stats import GradientStats
from ..stats.jumps import Jump
from .source import Block, Passes, TrajectorySource

SLOW_TO_COMPILE = (
    "the second derivative of so large a JAX step takes many minutes to compile; to have it, "
    "list pathwise in `curvature`"
)


class SimulatedSource(TrajectorySource):
    """`failures` are those of the quick checks, if these have already run."""

    def __init__(
        self,
        problem: Problem,
        backends: Sequence[Backend],
        microbatches: int,
        failures: tuple[Finding, ...] | None,
    ) -> None:
        self.problem, self.backends, self.microbatches = problem, backends, microbatches
        self.actor, self.settings, self.blocks = problem.actor, problem.settings, problem.blocks
        self.advice = advice(self.settings, problem.value is not None)
        self._failures = failures
        self._arguments = problem.env, problem.policy, self.settings, problem.value

    def check(self) -> tuple[Finding, ...]:
        if self._failures is None:
            self._failures = quick_failures(*self._arguments) if self.settings.check else ()
        return self._failures

    def heed(self, failures: tuple[Finding, ...]) -> None:
        """With a graph such a simulator is another one, whose losses and score are wrong too."""
        if any(failure.check == GRADIENTS_ON for failure in failures):
            self.simulator().eager.changes_with_graph = True

    def bundle_size(self) -> int:
        return bundle_size(self.simulator())

    def block(self, index: int, passes: Passes) -> Block:
        """Each rollout of a stateful simulator costs so much that one must serve every purpose."""
        problem, simulator, only = self.problem, self.simulator(), passes.only
        served = only if problem.stateful and isinstance(only, ByRule) else None
        watching = problem.stateful and passes.find_jumps
        with watched_steps(problem) if watching else nullcontext() as steps:
            batch = _simulate(simulator, index, passes, served.rule if served else PLAIN)
        jumps = None if steps is None else watched_jumps(steps)
        lengths = batch.trajectories.alive.sum(1)
        misplaced = jax_off_the_gpu(self.actor.device, problem.env, problem.policy, problem.value)
        warnings = () if index else tuple(misplaced)
        rows = problem.rows(index, passes.blocks)
        return Block(batch, rows, lengths, lambda: simulator.usage, served, jumps, warnings)

    def find_jumps(self, stats: GradientStats) -> tuple[Jump, ...] | None:
        batches = stats.count // self.settings.trajectories
        # Counting crossings costs a rollout, so only a growing batch counts in later blocks.
        blocks = min(1 + 2 * (batches - 1).bit_length(), batches * self.blocks)
        with self.replaying() as simulator:
            if self.problem.stateful or is_engine(self.problem):
                return stats.jumps
            return simulated_jumps(simulator, blocks, stats.count)

    @contextmanager
    def replaying(self) -> Iterator[Simulator]:
        with self.actor.isolated():
            yield self.simulator()

    def diagnose(self) -> Result:
        return diagnosis_of(*self._arguments).result()

    def simulator(self) -> Simulator:
        return Simulator(self.problem, self.backends, self.microbatches)


def _simulate(simulator: Simulator, block: int, passes: Passes, first: BackwardRule) -> Batch:
    """A stateful simulator's backward pass can go to the rule `first`, in place of pathwise."""
    problem, keys = simulator.problem, simulator.keys(block, Purpose.GRADIENT, passes.blocks)
    count, no_graph = max(len(problem.rows(block, passes.blocks)), 2), simulator.eager.why_no_graph
    backward = passes.backward and problem.differentiable and not no_graph
    parts: list[Trajectories] = []
    adjoints: list[Adjoint] = []
    kept: Rollout | None = None
    # First, since a further rollout ends the use of a stateful simulator's graph.
    baseline = simulator.zero_noise_costs(keys, count)
    for key in keys:
        kept, adjoint = _first_pass(simulator, key, first if backward else None)
        parts.append(kept.trajectories())
        adjoints.append(adjoint)
        if len(keys) > 1 or not backward:  # Microbatches are there to save this memory.
            kept = None
    trajectories = Trajectories.join(parts)[:count]
    trajectories.require_positive_std()
    precision = torch.finfo(problem.actor.dtype).eps ** 0.5

    def vjp(rule: BackwardRule) -> Adjoint:
        nonlocal kept
        if not first.plain and not rule.mix and replace(rule, closing=()) == first:
            return _joined(adjoints, parts, trajectories)
        found = []
        for key, part in zip(keys, parts, strict=True):
            rollout, adjoint = simulator.vjp(key, rule.for_rows(key.rows), kept)
            if not rollout.costs.sum(1).allclose(part.loss, precision, 0, equal_nan=True):
                raise UnsupportedError("the simulator does not replay exactly")
            found.append(adjoint)
            kept = rollout if len(keys) == 1 else None
        return _joined(found, parts, trajectories)

    base = trajectories.distribution.base
    reason = base.no_pathwise or problem.adapter.why_not_differentiable(problem.actor) or no_graph
    unasked = problem.settings.curvature is None and not problem.settings.wants_hessian
    capabilities = Capabilities(
        gaussian=isinstance(base, Gaussian),
        hides_state=problem.stateful,
        not_differentiable=reason and f"score only: {reason}",
        connected=not backward or any(adjoint.cotangent for adjoint in adjoints),
        custom_backward=any(adjoint.custom_backward for adjoint in adjoints),
        no_double_backward=SLOW_TO_COMPILE if unasked and is_engine(problem) else "",
    )
    plain = backward and first.plain and not reason
    pathwise = _joined(adjoints, parts, trajectories).cotangent if plain else ()
    return Batch(
        trajectories,
        problem.settings,
        capabilities,
        pathwise or (),
        vjp,
        baseline,
        _critic(problem, trajectories),
        actor=problem.actor,
        blocks=passes.blocks,
    )


def _first_pass(
    simulator: Simulator, key: BatchKey, rule: BackwardRule | None
) -> tuple[Rollout, Adjoint]:
    if rule is None:
        return simulator.rollout(key), Adjoint(None)
    if rule.plain:
        return simulator.vjp(key, rule)
    rollout = simulator.rollout(key, rule=rule)
    critic = _critic(simulator.problem, rollout.trajectories())
    return simulator.vjp(key, closed(rule, critic), rollout)


def _critic(problem: Problem, trajectories: Trajectories) -> Critic | None:
    def value(observation: Tree) -> Tensor:
        assert problem.value is not None
        with problem.actor.snapshots.watching(problem.value), problem.stepper.held:
            return problem.value(observation)

    return None if problem.value is None else Critic(value, trajectories, problem.cost_weights)


def _joined(adjoints: list[Adjoint], parts: list[Trajectories], whole: Trajectories) -> Adjoint:
    """A stateful simulator may run more trajectories than count, and those are dropped."""
    pairs = zip(adjoints, parts, strict=True)
    found = [x.cotangent or tuple(map(torch.zeros_like, part.dist_params)) for x, part in pairs]
    cotangent = tuple(torch.cat(column)[: len(whole)] for column in zip(*found, strict=True))
    alphas = [x.alphas for x in adjoints if x.alphas is not None]
    mean_alphas = torch.stack(alphas).mean(0) if alphas else None
    states = tree_map(lambda *xs: torch.cat(xs)[: len(whole)], *(x.states for x in adjoints))
    return Adjoint(whole.masked(cotangent), mean_alphas, adjoints[0].custom_backward, states)
