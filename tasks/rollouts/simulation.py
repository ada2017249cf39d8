"""Starting a block and rolling it out, by the user's own code or by a recording of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..fallback import Attempt, UnsupportedError
from ..kernels.scan import Scan
from ..kernels.trust import Verifier
from ..settings import Settings
from .actor import Actor, Decision
from .families import Gaussian
from .randomness import Draw, Purpose, Stream, global_state, seed_globals
from .step import Plan, Start, Stepper
from .tape import Rollout, Tape, Trace
from .trees import Tree, choose, each
from .value import Value
from .worlds import world_of

Decide = Callable[[Tree, Tree, int], Decision]

# Recording costs about as much as this many steps.
SHORTEST_RECORDED = 4


class Simulation:
    """An environment and a policy. Use it inside `actor.isolated()`."""

    def __init__(
        self, env: Any, policy: nn.Module, settings: Settings, value: Value | None = None
    ) -> None:
        self.world = world_of(env)
        self.actor = Actor(policy, self.world.width, settings)
        self.settings, self.value = settings, value
        self.block = self.world.fixed_size or settings.block
        self.blocks = -(-settings.trajectories // self.block)
        self.steps_taken = 0
        self.stepper = Stepper(self.world, self.actor, value)
        self.differentiable = self.stepper.differentiable
        self.compiles = settings.compiles
        self._scans: dict[Draw, Scan | None] = {}
        self._declined, self._verifier = Attempt(), Verifier()
        self._unused: Start | None = None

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
        actor.inspect(observation, draw.count)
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

    def simulate(
        self,
        draw: Draw,
        *,
        noisy: bool = True,
        offset: Tensor | None = None,
        backward: bool = False,
    ) -> Rollout:
        """By the fastest route, with `offset` on the parameters after the warm-up.

        Set `backward` if head gradients will be asked for.
        """
        if scan := self.scan(draw):
            with Attempt() as attempt, self.actor.shifted(offset):
                return scan.roll(noisy, backward)
            self._scans[draw], self._declined = None, attempt
        # The user's code is not run twice where once will do, since it may keep count.
        start, trace = self._unused, self._verifier.trace
        self._unused = self._verifier.trace = None
        if start is not None and start.draw == draw and trace and noisy and offset is None:
            self.steps_taken += start.noise.shape[:2].numel()
            return trace
        if start is None or start.draw != draw or trace:
            start = self.start(draw)
        with self.actor.shifted(offset):
            return self.roll(start, noisy=noisy)

    def roll(self, start: Start, decide: Decide | None = None, *, noisy: bool = True) -> Trace:
        """Run the user's code over the horizon, with `decide` in the policy's place if given."""
        actor, rows, horizon = self.actor, start.draw.count, len(start.noise)
        decide, seed = decide or actor.forward, start.draw.integer(Stream.GLOBAL_STEPS)
        seed_globals(seed, actor.device)
        trace = Trace(start.noise, self.weights)
        now, memory = start.begin(actor)
        alive = now.alive
        # Masks cost time until an episode ends, but looking for an end would stall a GPU.
        masked = actor.device.type != "cpu"

        for t, noise in enumerate(start.noise):
            if self.world.fixed_size:
                # Else one trajectory's reset would shift the random numbers of all the others.
                seed_globals((seed + t + 1) % 2**32, actor.device)
            family, head, next_memory = decide(now.observation, memory, rows)
            trace.families.append(family)
            trace.moments.append(now)
            trace.memories.append(memory)
            trace.heads.append(head)
            trace.alive.append(now.alive)
            plan = Plan(family, noisy, masked, valued=t + 1 == horizon and self.value is not None)
            now, sample, reward = self.stepper.advance(plan, now, head, noise)
            trace.samples.append(sample)
            trace.rewards.append(reward)
            memory, masked = next_memory, masked or now.alive is not alive

        self.steps_taken += rows * horizon
        return trace

    def scan(self, draw: Draw) -> Scan | None:
        """The rollout as recorded programs, or None if its step cannot be recorded.

        Each draw is recorded anew, since `init` may leave tensors behind that the steps read.
        """
        if draw not in self._scans:
            self._scans = {x: scan for x, scan in self._scans.items() if x.whole == draw.whole}
            self._scans[draw] = None
            if self.settings.horizon >= SHORTEST_RECORDED and not self._declined.failure:
                with Attempt() as self._declined, torch.enable_grad():
                    self._scans[draw] = self._record(draw)
        return self._scans[draw]

    def _record(self, draw: Draw) -> Scan:
        if self.world.fixed_size:
            raise UnsupportedError("the environment is stateful")
        start = self._unused = self.start(draw)
        step = self._verifier.record(self, start)
        self._unused = None
        return Scan(self, start, step, self._compiles(draw))

    @property
    def compile_failure(self) -> str:
        failures = [
            self._declined.failure,
            *(scan.loops.failure for scan in self._scans.values() if scan),
        ]
        visible = self.compiles or self._declined.unexpected
        return next(filter(None, failures), "") if visible else ""

    def _compiles(self, draw: Draw) -> bool:
        # A short last block would need kernels of its own, for one use.
        return self.compiles and draw.size == self.draw(0, draw.purpose).size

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


def require_valid(tape: Tape) -> None:
    """Refuse the policies whose score would come out finite but wrong."""
    if isinstance(tape.family.base, Gaussian) and len(tape.heads) == 2:
        std = tape.heads[1][tape.alive]
        if (std < 0).any() or (std == 0).all():
            raise ValueError(
                f"the policy's std must be positive, found {std.nan_to_num().min().item():.3g}; "
                "if this is a log-std, return its exp()"
            )
