"""The step loop. Every rollout in gradsweep, for any purpose, is `Simulation.roll`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..settings import Settings
from .actor import Actor, Decision
from .families import Family, Gaussian, Head
from .randomness import Draw, Purpose, Stream, global_state, seed_globals
from .tape import Tape, Trace
from .trees import Tree, choose, cut, each
from .worlds import Step, world_of

Value = Callable[[Tree], Tensor]
Decide = Callable[[Tree, Tree, int], Decision]


@dataclass(frozen=True)
class Start:
    """Where step 0 begins. No gradient flows into it. `memory` is None without a warm-up."""

    draw: Draw
    state: Tree
    observation: Tree
    memory: Tree | None
    noise: Tensor


class Moment(NamedTuple):
    state: Tree
    observation: Tree
    alive: Tensor


class Plan(NamedTuple):
    """What a step does that no tensor decides."""

    family: Family
    noisy: bool
    masked: bool
    valued: bool
    """Whether the terminal value is due, because this is the last step."""


class Simulation:
    """An environment and a policy. Use it inside `actor.isolated()`."""

    def __init__(
        self, env: Any, policy: nn.Module, settings: Settings, value: Value | None = None
    ) -> None:
        self.world = world_of(env)
        self.actor = Actor(policy, self.world.width, settings)
        self.settings, self.value = settings, value
        self.differentiable = bool(getattr(env, "differentiable", True))
        self.block = self.world.fixed_size or settings.block
        self.blocks = -(-settings.trajectories // self.block)
        self.steps_taken = 0
        # Masks cost time until an episode ends, but looking for an end would stall a GPU.
        self.always_masked = self.actor.device.type != "cpu"

    def kept(self, block: int) -> int:
        """How many of a block's trajectories count."""
        return min(self.block, self.settings.trajectories - block * self.block)

    def draw(self, block: int, purpose: Purpose) -> Draw:
        # A lone last trajectory gets a companion, which gives it a baseline.
        size = self.world.fixed_size or max(self.kept(block), 2)
        return Draw(self.settings.seed, block, purpose, size)

    def pieces(self, draw: Draw, count: int) -> list[Draw]:
        """The same trajectories in `count` parts, if they can be simulated apart."""
        if count == 1 or not self._divisible:
            return [draw]
        count = min(count, draw.size)
        edges = [draw.size * k // count for k in range(count + 1)]
        return [replace(draw, first=first, last=last) for first, last in pairwise(edges)]

    @torch.no_grad()
    def start(self, draw: Draw) -> Start:
        """Reset and warm up. A stateful environment needs this before each `roll`."""
        actor, world = self.actor, self.world
        seed_globals(draw.integer(Stream.GLOBAL_START), actor.device)
        state, observation = world.start(draw, actor)
        memory = None
        if self.settings.warmup:
            first_state, first_memory = each(Tensor.clone, state), actor.initial_memory(draw.count)
            memory = first_memory
            for noise in self._noise(draw, Stream.WARMUP, self.settings.warmup):
                family, head, memory = actor(observation, memory, draw.count)
                step = world.step(state, family.action(family.base.sample(head, noise)), actor)
                state, observation = world.restart_ended(step, first_state)
                memory = each(lambda x, y, done=step.done: choose(done, y, x), memory, first_memory)
            self.steps_taken += draw.count * self.settings.warmup
        state, observation = world.begin_recording(state, observation, actor)
        noise = self._noise(draw, Stream.ACTIONS, self.settings.horizon)
        return Start(draw, state, observation, memory, noise)

    def roll(self, start: Start, decide: Decide | None = None, *, noisy: bool = True) -> Trace:
        """Simulate the horizon, with `decide` in the policy's place if it is given."""
        actor, rows, horizon = self.actor, start.draw.count, len(start.noise)
        decide, seed = decide or self.decide, start.draw.integer(Stream.GLOBAL_STEPS)
        seed_globals(seed, actor.device)
        trace = Trace(start.noise, self.weights)
        memory = actor.initial_memory(rows) if start.memory is None else start.memory
        alive = torch.ones(rows, dtype=torch.bool, device=actor.device)
        now = Moment(start.state, start.observation, alive)
        masked = self.always_masked

        for t, noise in enumerate(start.noise):
            family, head, next_memory = decide(now.observation, memory, rows)
            trace.families.append(family)
            trace.observations.append(now.observation)
            trace.memories.append(memory)
            trace.heads.append(head)
            trace.alive.append(now.alive)
            if self.world.fixed_size:
                # Else one trajectory's reset would shift the random numbers of all the others.
                seed_globals((seed + t + 1) % 2**32, actor.device)
            plan = Plan(family, noisy, masked, valued=t + 1 == horizon and self.value is not None)
            now, sample, reward = self.advance(plan, now, head, noise)
            trace.samples.append(sample)
            trace.rewards.append(reward)
            memory, masked = next_memory, masked or now.alive is not alive

        self.steps_taken += rows * horizon
        return trace

    def decide(self, observation: Tree, memory: Tree, rows: int) -> Decision:
        return self.actor.forward(observation, memory, rows)

    def advance(
        self, plan: Plan, now: Moment, head: Head, noise: Tensor
    ) -> tuple[Moment, Tensor, Tensor]:
        """Sample an action and take it. Gives the next moment, the raw sample and the reward."""
        base = plan.family.base
        sample = base.sample(head, noise) if plan.noisy else base.mode(head)
        action = plan.family.action(sample)
        step = self.world.step(
            now.state, cut(now.alive, action) if plan.masked else action, self.actor
        )
        reward = self.reward(step, now.alive, last=plan.valued)
        if not plan.masked and not step.done.any():
            return Moment(step.state, step.observation, now.alive), sample, reward
        # Ended trajectories pass no gradient back, and keep showing the policy a sound observation.
        alive = now.alive & ~step.done
        state = each(lambda x: cut(alive, x), step.state)
        observation = each(
            lambda new, old: choose(alive, new, old.detach()), step.observation, now.observation
        )
        return Moment(state, observation, alive), sample, reward

    def reward(self, step: Step, alive: Tensor, *, last: bool) -> Tensor:
        """The step's scaled reward, with the terminal value where an episode is cut short."""
        settings = self.settings
        reward = step.reward if settings.reward_scale == 1 else settings.reward_scale * step.reward
        if self.value is None:
            return reward
        ends = [(alive & ~step.done, step.observation)] if last else []
        if step.timed_out is not None:
            timed_out = alive & step.timed_out
            if step.last_observation is not None:
                ends.append((timed_out, step.last_observation))
            elif timed_out.any():
                raise ValueError(
                    "an episode timed out, but the value function cannot see its last "
                    "observation; put that in info['obs_before_reset']"
                )
        for mask, observation in ends:
            value = self.value(each(lambda x, mask=mask: cut(mask, x), observation))
            reward = reward + settings.discount * torch.where(mask, value.reshape(mask.shape), 0.0)
        return reward

    @cached_property
    def weights(self) -> Tensor:
        steps = torch.arange(self.settings.horizon, dtype=torch.float64, device=self.actor.device)
        return -(self.settings.discount**steps)

    @cached_property
    def _divisible(self) -> bool:
        """Pieces would all draw the same numbers from a global generator."""
        if self.world.fixed_size:
            return False
        draw, device = Draw(self.settings.seed, 0, Purpose.CHECK, 2), self.actor.device
        seed_globals(draw.integer(Stream.GLOBAL_STEPS), device)
        before, steps = global_state(device), self.steps_taken
        with torch.no_grad():
            self.roll(self.start(draw))
        self.steps_taken = steps
        return global_state(device) == before

    def _noise(self, draw: Draw, stream: Stream, steps: int) -> Tensor:
        noise = draw.normal(stream, steps, self.world.width)
        return noise.to(self.actor.device, self.actor.dtype).contiguous()


def require_valid(trace: Trace, tape: Tape) -> None:
    """Refuse the policies whose score would come out finite but wrong."""
    if isinstance(tape.family.base, Gaussian) and len(tape.heads) == 2:
        std = tape.heads[1][tape.alive]
        if (std < 0).any() or (std == 0).all():
            raise ValueError(
                f"the policy's std must be positive, found {std.nan_to_num().min().item():.3g}; "
                "if this is a log-std, return its exp()"
            )
    if tape.family.action(trace.samples[0].detach()).requires_grad:
        raise ValueError(
            "a transform of the policy's distribution is learned; move its location and scale "
            "into the base distribution"
        )
