"""Runs one block of the analysis again and again, with its inputs moved and its signals kept."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core.distributions import DistParams
from ..core.problem import Problem
from ..core.randomness import Purpose, Stream, seed_globals
from ..core.step import Carry, Plan
from ..core.trees import tensors, tree_map
from .signals import Carried, entry_names, finite, flat, spread

Steer = Callable[[int, Carried], Carried]
"""Changes what a step starts from."""
Context = AbstractContextManager[Any]


@dataclass(frozen=True)
class Trial:
    """One rollout. Tensors are [step, trajectory, ...] in float64, with any graph attached."""

    before: Carried
    after: Carried
    decisions: Tensor
    """The policy's outputs."""
    samples: Tensor
    costs: Tensor
    alive: Tensor
    goes_on: Tensor
    """Whether the episode is still alive after the step."""
    taken: list[tuple[DistParams, Tensor]]
    """Each step's own outputs and sample, in which to take derivatives."""
    trees: list[Carried] = field(default_factory=list)
    """Copies of what each step started from, if they were asked for."""

    @property
    def loss(self) -> Tensor:
        return self.costs.sum(0)


class Experiment:
    """Use it inside `problem.actor.isolated()`. `arithmetic` is entered for every rollout."""

    def __init__(
        self, problem: Problem, block: int, arithmetic: Callable[[], Context] = nullcontext
    ) -> None:
        self.problem, self.block, self.arithmetic = problem, block, arithmetic
        self.key = problem.key(block, Purpose.GRADIENT)
        self.rows, self.horizon = self.key.count, problem.settings.horizon
        self.each = torch.arange(self.rows, device=problem.actor.device)
        self.steps = torch.arange(self.horizon, device=problem.actor.device)[:, None]
        self.step = 0
        """The step that is running, for watches to read."""
        self.gaussian = False
        self._dtypes: set[torch.dtype] = set()

    def trajectory(self, row: int) -> int:
        return self.problem.rows(self.block).start + row

    def normal(self, draw: int, width: int) -> Tensor:
        """Numbers [step, trajectory, width] that are independent of the rollout's own."""
        key = replace(self.key, purpose=Purpose.CHECK, block=1000 * (self.block + 1) + draw)
        return key.normal(Stream.ACTIONS, self.horizon, width).to(self.each.device)

    @cached_property
    def base(self) -> Trial:
        """The undisturbed rollout."""
        return self.run(keep=True)

    @cached_property
    def noise(self) -> Tensor:
        return self.key.normal(Stream.ACTIONS, self.horizon, self.problem.adapter.width).to(
            self.each.device
        )

    @cached_property
    def names(self) -> Carried:
        trees = zip(Carried._fields, self.base.trees[-1], strict=True)
        return Carried(*(entry_names(name, tree, self.rows) for name, tree in trees))

    @cached_property
    def epsilon(self) -> float:
        """The relative rounding error of the signals, whatever type they arrive in."""
        seen = finite(self.base.after.observation)
        narrow = {torch.float32} if seen.any() and seen.equal(seen.float().double()) else set()
        return max(torch.finfo(dtype).eps for dtype in self._dtypes | narrow)

    @cached_property
    def open_state(self) -> bool:
        """Whether the state's tensors are all that a step inherits, so that setting them works.

        Early actions are changed while the state is put back. Later steps must then not notice.
        """
        base = self.base
        if not base.before.state.shape[-1]:
            return False

        def put_back(step: int, _: Carried) -> Carried:
            saved: Carried = tree_map(Tensor.clone, base.trees[step])
            return saved

        early = self.steps <= self.each % max(self.horizon - 1, 1)
        samples = base.samples + 0.1 * early[..., None] * self.direction(0)
        trial = self.run(samples=samples, steer=put_back, alive=base.alive)
        now, then = (
            finite(torch.cat([x.after.state, x.costs[..., None]], 2)) for x in (trial, base)
        )
        allowed = 16 * self.epsilon * then.abs().amax(1, keepdim=True)
        return not ((now - then).abs() > allowed)[~early & base.alive].any()

    def direction(self, draw: int) -> Tensor:
        """A random change of every sample by about its spread. A quarter of it stays in range."""
        samples = finite(self.base.samples)
        change = self.normal(draw, samples.shape[-1])
        if self.gaussian:  # Neighbouring steps' noise gives a spread even for one trajectory.
            size = spread(samples, self.base.alive).median(0).values
            return change * size.where(size > 0, self.problem.settings.sigma)
        room = torch.minimum(samples - samples.amin((0, 1)), samples.amax((0, 1)) - samples)
        return (change * spread(samples, self.base.alive)).clamp(-3 * room, 3 * room)

    def run(
        self,
        *,
        noise: Tensor | None = None,
        samples: Tensor | None = None,
        steer: Steer | None = None,
        alive: Tensor | None = None,
        steps: int | None = None,
        graph: bool = False,
        watch: Context | None = None,
        keep: bool = False,
    ) -> Trial:
        """Roll out `steps` steps. With `samples` the policy still runs, but is not obeyed.

        `alive` overrules the ends of episodes, and `keep` asks for `Trial.trees`.
        """
        problem, actor, each = self.problem, self.problem.actor, self.each
        seed = self.key.integer(Stream.GLOBAL_STEPS)
        records, taken, trees = [], [], []
        with torch.set_grad_enabled(graph), self.arithmetic():
            self.step, start = 0, problem.start(self.key)
            noise = start.noise if noise is None else noise.to(start.noise)
            seed_globals(seed, actor.device)
            carry, memory = start.begin(actor)
            with watch or nullcontext():
                for t in range(steps or self.horizon):
                    self.step = t
                    if problem.stateful:
                        seed_globals((seed + t + 1) % 2**32, actor.device)
                    given = Carried(carry.state, carry.observation, memory)
                    given = steer(t, given) if steer else given
                    living = carry.alive if alive is None else alive[t]
                    before = Carried(*(flat(tree, each) for tree in given))
                    if keep:
                        trees.append(tree_map(Tensor.clone, given))

                    distribution, outputs, memory = actor(
                        given.observation, given.memory, len(each)
                    )
                    self.gaussian = distribution.gaussian
                    outputs = tuple(map(_own_copy, outputs))
                    chosen = _Chosen(distribution.base, None if samples is None else samples[t])
                    valued = t + 1 == self.horizon and problem.value is not None
                    plan = Plan(replace(distribution, base=chosen), True, not living.all(), valued)
                    carry, sample, reward = problem.stepper.advance(
                        plan, Carry(given.state, given.observation, living), outputs, noise[t]
                    )

                    left = Carried(carry.state, carry.observation, memory)
                    cost = torch.where(living, reward.double() * problem.cost_weights[t], 0.0)
                    after = Carried(*(flat(tree, each) for tree in left))
                    chose = flat(outputs, each), flat(chosen.value, each)
                    records.append((before, after, *chose, cost, living, carry.alive))
                    taken.append((outputs, sample))
        if keep:
            self._dtypes = {
                x.dtype for x in tensors((left, outputs, reward)) if x.is_floating_point()
            }
        befores, afters, *columns = zip(*records, strict=True)
        decisions, drawn, costs, living, goes_on = map(torch.stack, columns)
        parts = _stacked([*befores, *afters])
        before = Carried(*(x[: len(records)] for x in parts))
        after = Carried(*(x[len(records) :] for x in parts))
        return Trial(before, after, decisions, drawn, costs, living, goes_on, taken, trees)


class _Chosen:
    """A base distribution whose sample may be dictated, and is a tensor of its own."""

    def __init__(self, base: Any, dictated: Tensor | None) -> None:
        self.base, self.dictated = base, dictated

    def sample(self, dist_params: DistParams, noise: Tensor) -> Tensor:
        # Draw in any case, so that a simulator on the global generator sees its usual numbers.
        sample = self.base.sample(dist_params, noise)
        if self.dictated is not None:
            sample = self.dictated.to(sample.dtype).reshape(sample.shape)
        sample = _own_copy(sample)
        self.value = sample.detach().clone()
        return sample


def _own_copy(x: Tensor) -> Tensor:
    """In which autograd can take a derivative, even if no graph leads to it."""
    if torch.is_grad_enabled() and x.is_floating_point() and not x.requires_grad:
        x = x.detach().requires_grad_()
    return x.clone()


def _stacked(steps: Sequence[Carried]) -> Carried:
    """A part whose size changes from step to step counts as hidden."""
    parts = zip(*steps, strict=True)
    return Carried(
        *(
            torch.stack(xs if len({x.shape for x in xs}) == 1 else [x[:, :0] for x in xs])
            for xs in parts
        )
    )
