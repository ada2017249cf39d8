"""Runs one batch again and again, with its inputs moved and its signals kept."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.eager import EagerBackend
from ..core.actor import Decision
from ..core.distributions import ActionDistribution, DistParams
from ..core.problem import Problem
from ..core.randomness import BatchKey, Purpose, Stream
from ..core.step import Carry, Plan
from ..core.torch_private import outside_function_modes, without_dynamo
from ..core.trees import Tree, choose, tensors, tree_map
from .signals import Entry, Handover, differs, finite, flat, named_entries, numbers, spread

Steer = Callable[[int, Handover], Handover]
"""Changes what a step starts from."""
Context = AbstractContextManager[Any]


class Trial(NamedTuple):
    """One rollout. Tensors are [step, trajectory, ...], in float64 and on the host."""

    before: Handover
    after: Handover
    decisions: Tensor
    """The policy's outputs."""
    samples: Tensor
    costs: Tensor
    alive: Tensor
    goes_on: Tensor
    """Whether the episode is still alive after the step."""
    attached: Sequence[Tensor]
    """The three parts of `outputs`, on the device and with their graph."""
    taken: list[tuple[DistParams, Tensor]]
    """Each step's own outputs and sample, in which to take derivatives."""
    trees: list[Handover]
    """Copies of what each step started from, if they were asked for."""
    gradient: Tensor | None = None
    """Of the loss in the noise. None if it was not asked for, or if no graph joins them."""

    @property
    def loss(self) -> Tensor:
        return self.costs.sum(0)

    @property
    def inputs(self) -> Tensor:
        """Of the simulator's steps: the state and the sample."""
        return torch.cat([self.before.state, self.samples], 2)

    @property
    def outputs(self) -> Tensor:
        """Of the simulator's steps: the state, the observation and the cost."""
        return torch.cat([self.after.state, self.after.observation, self.costs[..., None]], 2)

    def objective(self, weights: Tensor | None = None) -> Tensor:
        """The weighted sum of all `outputs`, or else of the costs, with its graph.

        A part with no weight is left out, since its derivative may turn zeros into NaNs.
        """
        if weights is None:
            return self.attached[-1].sum()
        columns = weights[: len(self.costs)].split([x.shape[2] for x in self.attached], 2)
        pairs = zip(columns, self.attached, strict=True)
        return sum(((w.to(x) * x).sum() for w, x in pairs if w.any()), weights.new_zeros(()))


class Experiment:
    """Use it inside `problem.actor.isolated()`. `arithmetic` is entered for every rollout."""

    distribution: ActionDistribution
    """The policy's, once it has run."""

    def __init__(
        self, problem: Problem, key: BatchKey, arithmetic: Callable[[], Context] = nullcontext
    ) -> None:
        self.problem, self.key, self.arithmetic = problem, key, arithmetic
        self.rows, self.horizon = self.key.count, problem.settings.horizon
        self.each, self.steps = numbers(self.rows), numbers(self.horizon)[:, None]
        self.step = 0
        """The step that is running, for watches to read."""
        self._dtypes: set[torch.dtype] = set()

    @classmethod
    def small(cls, problem: Problem, rows: int, **settings: Any) -> "Experiment":
        """A batch of the checks' own. It has `rows` trajectories, if the simulator allows that."""
        changed = problem.settings.model_copy(update=settings)
        other = Problem(problem.env, problem.policy, changed, problem.value)
        other.actor.snapshots = problem.actor.snapshots
        key = BatchKey(changed.seed, 0, Purpose.CHECK, other.adapter.fixed_size or rows)
        return cls(other, key, without_dynamo)  # Compiling for this size would not pay.

    @property
    def gaussian(self) -> bool:
        return self.distribution.gaussian

    @property
    def no_pathwise(self) -> str:
        """Why only the score estimator applies, or ""."""
        adapter, actor = self.problem.adapter, self.problem.actor
        return self.distribution.base.no_pathwise or adapter.why_not_differentiable(actor)

    def trajectory(self, row: int) -> int:
        return self.problem.rows(self.key.block).start + row

    def normal(self, draw: int, width: int | None = None) -> Tensor:
        """Numbers [step, trajectory, width], by default like `noise`, and independent of it."""
        key = replace(self.key, purpose=Purpose.CHECK, block=1000 * (self.key.block + 1) + draw)
        width = self.problem.adapter.width if width is None else width
        return key.normal(Stream.ACTIONS, self.horizon, width)

    @cached_property
    def base(self) -> Trial:
        """The undisturbed rollout."""
        return self.run(keep=True)

    @cached_property
    def noise(self) -> Tensor:
        return self.key.normal(Stream.ACTIONS, self.horizon, self.problem.adapter.width)

    @cached_property
    def entries(self) -> Handover:
        """Of each part, as a list."""
        parts = zip(Handover._fields, self.base.trees[-1], self.base.after, strict=True)
        return Handover(*(named_entries(k, x, self.rows)[: y.shape[2]] for k, x, y in parts))

    @property
    def output_entries(self) -> list[Entry]:
        return [*self.entries.state, *self.entries.observation, Entry("the reward")]

    @cached_property
    def epsilon(self) -> float:
        """The relative rounding error of the signals, whatever type they arrive in."""
        seen = finite(self.base.after.observation)
        narrow = {torch.float32} if seen.any() and seen.equal(seen.float().double()) else set()
        return max(torch.finfo(x).eps for x in self._dtypes | narrow if x.is_floating_point)

    @cached_property
    def open_state(self) -> bool:
        """Whether the state's tensors are all that a step inherits, so that setting them works.

        Early actions are changed while the state is put back. Later steps must then not notice.
        """
        base = self.base
        if not base.before.state.shape[-1]:
            return False

        def put_back(step: int, _: Handover) -> Handover:
            saved: Handover = tree_map(Tensor.clone, base.trees[step])
            return saved

        early = self.steps <= self.each % max(self.horizon - 1, 1)
        samples = base.samples + 0.1 * early[..., None] * self.direction(0)
        trial = self.run(samples=samples, steer=put_back, alive=base.alive)
        now, then = (torch.cat([x.after.state, x.costs[..., None]], 2) for x in (trial, base))
        return not differs(finite(then), finite(now), self.epsilon, 1)[~early & base.alive].any()

    @cached_property
    def reached(self) -> Handover:
        """Which entries of what each step starts from the actions move."""
        moved = self.run(samples=self.base.samples + 0.1 * self.direction(0), alive=self.base.alive)
        pairs = zip(moved.before, self.base.before, strict=True)
        return Handover(*((x != y) & (x.isfinite() | y.isfinite()) for x, y in pairs))

    def direction(self, draw: int) -> Tensor:
        """A random change of every sample by about its spread. A quarter of it stays in range."""
        samples = finite(self.base.samples)
        change = self.normal(draw, samples.shape[-1])
        if self.gaussian:  # Neighbouring steps' noise gives a spread even for one trajectory.
            size = spread(samples, self.base.alive).median(0).values
            return change * size.where(size > 0, self.problem.settings.sigma)
        room = torch.minimum(samples - samples.amin((0, 1)), samples.amax((0, 1)) - samples)
        return (change * spread(samples, self.base.alive)).clamp(-3 * room, 3 * room)

    def differentiated(
        self, counted: slice | None = slice(None), noise: Tensor | None = None, **options: Any
    ) -> Trial:
        """A rollout with gradients on, and the `gradient` of the `counted` trajectories' losses.

        The noise reaches the loss through the simulator and the policy's feedback, keeps
        trajectories apart in one backward pass, and has a natural unit: one std.
        """
        noise = (self.noise if noise is None else noise).clone().requires_grad_()
        trial = self.run(noise=noise, graph=True, **options)
        if counted is not None and self.gaussian and self.problem.differentiable:
            trial = trial._replace(gradient=gradient_of(trial.attached[-1][:, counted], noise))
        return trial._replace(attached=(), taken=[])

    def run(
        self,
        *,
        noise: Tensor | None = None,
        samples: Tensor | None = None,
        only: Tensor | None = None,
        steer: Steer | None = None,
        alive: Tensor | None = None,
        steps: int | None = None,
        graph: bool = False,
        watch: Context | None = None,
        keep: bool = False,
    ) -> Trial:
        """Roll out `steps` steps. With `samples` the policy still runs, but is not obeyed.

        `only` limits that to some trajectories. `alive` overrules the ends of episodes, and `keep`
        asks for `Trial.trees`.
        """
        problem, device = self.problem, self.problem.actor.device
        samples, only, alive = tree_map(lambda x: x.to(device), (samples, only, alive))
        records: list[list[Tensor]] = []
        taken, trees = list[tuple[DistParams, Tensor]](), list[Handover]()

        def entries(*trees: Tree) -> list[Tensor]:
            with outside_function_modes():  # They would only slow this down.
                return [flat(tree, self.rows, device) for tree in trees]

        def decide(observation: Tree, memory: Tree, rows: int) -> Decision:
            self.step, given = len(records), Handover(now.state, observation, memory)
            now.given = given = steer(self.step, given) if steer else given
            records.append(entries(*given))
            if keep:
                trees.append(tree_map(Tensor.clone, given))
            decision: Decision = problem.actor(given.observation, given.memory, rows)
            self.distribution, _, now.memory = decision
            return decision

        def advance(plan: Plan, carry: Carry, outputs: DistParams, noise: Tensor) -> Any:
            t, outputs = self.step, tuple(map(_own_copy, outputs))
            living = carry.alive if alive is None else alive[t]
            chosen: Any = _Dictated(
                self.distribution.base, None if samples is None else samples[t], only
            )
            valued = plan.valued and t + 1 == self.horizon
            masked = device.type != "cpu" or not living.all()  # Looking would stall a GPU.
            plan = Plan(replace(self.distribution, base=chosen), True, masked, valued)
            carry, sample, reward = problem.stepper.advance(
                plan, Carry(now.given.state, now.given.observation, living), outputs, noise
            )
            now.state, left = carry.state, (carry.state, carry.observation, now.memory)
            cost = torch.where(living, reward.double() * problem.cost_weights[t], 0.0)
            records[t] += entries(*left, outputs, chosen.value, cost)
            records[t].append(torch.stack([living, carry.alive], 1))
            taken.append((outputs, sample))
            if keep:
                self._dtypes |= {x.dtype for x in tensors((left, outputs, reward))}
            return carry, sample, reward

        # The analysis's own loop runs these two, so that it meets the same random numbers.
        steered: Any = copy(problem)
        steered.stepper = SimpleNamespace(advance=advance)
        with torch.set_grad_enabled(graph), self.arithmetic():
            self.step, start = 0, problem.start(self.key)
            noise = start.noise if noise is None else noise.to(start.noise)
            now = SimpleNamespace(state=start.state)
            with watch or nullcontext():
                EagerBackend(steered).run(replace(start, noise=noise[:steps]), decide)
        return _trial(records, taken, trees)


def gradient_of(terms: Tensor, x: Tensor, create_graph: bool = False) -> Tensor | None:
    """Of the terms' sum, or None if no graph joins them."""
    if not terms.requires_grad:
        return None
    return torch.autograd.grad(terms.sum(), x, create_graph=create_graph, allow_unused=True)[0]


class _Dictated:
    """A base distribution whose sample may be dictated, and is a tensor of its own."""

    def __init__(self, base: Any, dictated: Tensor | None, only: Tensor | None) -> None:
        self.base, self.dictated, self.only = base, dictated, only

    def sample(self, dist_params: DistParams, noise: Tensor) -> Tensor:
        # Draw in any case, so that a simulator on the global generator sees its usual numbers.
        sample = self.base.sample(dist_params, noise)
        if self.dictated is not None:
            dictated = self.dictated.to(sample.dtype).reshape(sample.shape)
            sample = dictated if self.only is None else choose(self.only, dictated, sample)
        sample = _own_copy(sample)
        self.value = sample.detach().to(torch.float64, copy=True)
        return sample


def _own_copy(x: Tensor) -> Tensor:
    """In which autograd can take a derivative, even if no graph leads to it."""
    if torch.is_grad_enabled() and x.is_floating_point() and not x.requires_grad:
        x = x.detach().requires_grad_()
    return x.clone()


def _trial(
    records: list[list[Tensor]], taken: list[tuple[DistParams, Tensor]], trees: list[Handover]
) -> Trial:
    """From each step's signals [trajectory, entry], which reach the host in one transfer."""
    columns = [list(steps) for steps in zip(*records, strict=True)]
    for before, after in zip(columns[:3], columns[3:6], strict=True):
        if len({x.shape for x in before + after}) > 1:  # A part whose size changes is hidden.
            before[:] = after[:] = [x[:, :0] for x in before]
    parts = list(map(torch.stack, columns))
    joined = torch.cat([x.detach() for x in parts], 2).cpu()
    *handed, decisions, samples, costs, alive = joined.split([x.shape[2] for x in parts], 2)
    signals = Handover(*handed[:3]), Handover(*handed[3:]), decisions, samples, costs[..., 0]
    attached = parts[3], parts[4], parts[-2]
    return Trial(*signals, alive[..., 0] > 0, alive[..., 1] > 0, attached, taken, trees)
