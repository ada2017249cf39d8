"""Starting a block and rolling it out, by the user's own code or by a recording of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..core.actor import Actor, Decision
from ..core.declining import Attempt
from ..core.distributions import Gaussian
from ..core.env_adapters import adapter_of
from ..core.randomness import BatchKey, Purpose, Stream, global_state, seed_globals
from ..core.step import Plan, Start, Stepper
from ..core.trajectories import AutogradRollout, Rollout, Trajectories
from ..core.trees import Tree, choose, tree_map
from ..core.value import Value
from ..spec.errors import UnsupportedError
from ..spec.settings import Settings
from .recorded.backend import Scan
from .recording.recorder import Verifier

Decide = Callable[[Tree, Tree, int], Decision]

# Recording costs about as much as this many steps.
SHORTEST_RECORDED = 4


class Simulation:
    """An environment and a policy. Use it inside `actor.isolated()`."""

    def __init__(
        self, env: Any, policy: nn.Module, settings: Settings, value: Value | None = None
    ) -> None:
        self.adapter = adapter_of(env)
        self.actor = Actor(policy, self.adapter.width, settings)
        self.settings, self.value = settings, value
        self.block = self.adapter.fixed_size or settings.block
        self.blocks = -(-settings.trajectories // self.block)
        self.steps_taken = 0
        self.stepper = Stepper(self.adapter, self.actor, value)
        self.differentiable = self.stepper.differentiable
        self.compiles = settings.compiles
        self._scans: dict[BatchKey, Scan | None] = {}
        self._declined, self._verifier = Attempt(), Verifier()
        self._unused: Start | None = None

    def kept(self, block: int) -> int:
        """How many of a block's trajectories count."""
        return min(self.block, self.settings.trajectories - block * self.block)

    def key(self, block: int, purpose: Purpose) -> BatchKey:
        # A lone last trajectory gets a companion, which gives it a baseline.
        size = self.adapter.fixed_size or max(self.kept(block), 2)
        return BatchKey(self.settings.seed, block, purpose, size)

    def microbatches(self, key: BatchKey, count: int) -> list[BatchKey]:
        """The same trajectories in `count` parts, if they can be simulated apart."""
        if count == 1 or not self._divisible:
            return [key]
        count = min(count, key.size)
        edges = [key.size * k // count for k in range(count + 1)]
        return [replace(key, first=first, last=last) for first, last in pairwise(edges)]

    @torch.no_grad()
    def start(self, key: BatchKey) -> Start:
        """Reset and warm up. A stateful environment needs this before each `roll`."""
        actor, adapter = self.actor, self.adapter
        seed_globals(key.integer(Stream.GLOBAL_START), actor.device)
        state, observation = adapter.start(key, actor)
        actor.inspect(observation, key.count)
        memory = None
        if self.settings.warmup:
            first_state, first_memory = (
                tree_map(Tensor.clone, state),
                actor.initial_memory(key.count),
            )
            memory = first_memory
            for noise in self._noise(key, Stream.WARMUP, self.settings.warmup):
                distribution, params, memory = actor(observation, memory, key.count)
                step = adapter.step(
                    state, distribution.action(distribution.base.sample(params, noise)), actor
                )
                state, observation = adapter.restart_ended(step, first_state)
                memory = tree_map(
                    lambda x, y, done=step.done: choose(done, y, x), memory, first_memory
                )
            self.steps_taken += key.count * self.settings.warmup
        state, observation = adapter.begin_recording(state, observation, actor)
        noise = self._noise(key, Stream.ACTIONS, self.settings.horizon)
        return Start(key, state, observation, memory, noise)

    def simulate(
        self,
        key: BatchKey,
        *,
        noisy: bool = True,
        offset: Tensor | None = None,
        backward: bool = False,
    ) -> Rollout:
        """By the fastest route, with `offset` on the parameters after the warm-up.

        Set `backward` if head gradients will be asked for.
        """
        if scan := self.scan(key):
            with Attempt() as attempt, self.actor.shifted(offset):
                return scan.roll(noisy, backward)
            self._scans[key], self._declined = None, attempt
        # The user's code is not run twice where once will do, since it may keep count.
        start, trace = self._unused, self._verifier.trace
        self._unused = self._verifier.trace = None
        if start is not None and start.key == key and trace and noisy and offset is None:
            self.steps_taken += start.noise.shape[:2].numel()
            return trace
        if start is None or start.key != key or trace:
            start = self.start(key)
        with self.actor.shifted(offset):
            return self.roll(start, noisy=noisy)

    def roll(
        self, start: Start, decide: Decide | None = None, *, noisy: bool = True
    ) -> AutogradRollout:
        """Run the user's code over the horizon, with `decide` in the policy's place if given."""
        actor, rows, horizon = self.actor, start.key.count, len(start.noise)
        decide, seed = decide or actor.forward, start.key.integer(Stream.GLOBAL_STEPS)
        seed_globals(seed, actor.device)
        trace = AutogradRollout(start.noise, self.weights)
        now, memory = start.begin(actor)
        alive = now.alive
        # Masks cost time until an episode ends, but looking for an end would stall a GPU.
        masked = actor.device.type != "cpu"

        for t, noise in enumerate(start.noise):
            if self.adapter.fixed_size:
                # Else one trajectory's reset would shift the random numbers of all the others.
                seed_globals((seed + t + 1) % 2**32, actor.device)
            distribution, params, next_memory = decide(now.observation, memory, rows)
            trace.distributions.append(distribution)
            trace.moments.append(now)
            trace.memories.append(memory)
            trace.heads.append(params)
            trace.alive.append(now.alive)
            plan = Plan(
                distribution, noisy, masked, valued=t + 1 == horizon and self.value is not None
            )
            now, sample, reward = self.stepper.advance(plan, now, params, noise)
            trace.samples.append(sample)
            trace.rewards.append(reward)
            memory, masked = next_memory, masked or now.alive is not alive

        self.steps_taken += rows * horizon
        return trace

    def scan(self, key: BatchKey) -> Scan | None:
        """The rollout as recorded programs, or None if its step cannot be recorded.

        Each draw is recorded anew, since `init` may leave tensors behind that the steps read.
        """
        if key not in self._scans:
            self._scans = {x: scan for x, scan in self._scans.items() if x.whole == key.whole}
            self._scans[key] = None
            if self.settings.horizon >= SHORTEST_RECORDED and not self._declined.failure:
                with Attempt() as self._declined, torch.enable_grad():
                    self._scans[key] = self._record(key)
        return self._scans[key]

    def _record(self, key: BatchKey) -> Scan:
        if self.adapter.fixed_size:
            raise UnsupportedError("the environment is stateful")
        start = self._unused = self.start(key)
        step = self._verifier.record(self, start)
        self._unused = None
        return Scan(self, start, step, self._compiles(key))

    @property
    def compile_failure(self) -> str:
        failures = [
            self._declined.failure,
            *(scan.loops.failure for scan in self._scans.values() if scan),
        ]
        visible = self.compiles or self._declined.unexpected
        return next(filter(None, failures), "") if visible else ""

    def _compiles(self, key: BatchKey) -> bool:
        # A short last block would need kernels of its own, for one use.
        return self.compiles and key.size == self.key(0, key.purpose).size

    @cached_property
    def weights(self) -> Tensor:
        steps = torch.arange(self.settings.horizon, dtype=torch.float64, device=self.actor.device)
        return -(self.settings.discount**steps)

    @cached_property
    def _divisible(self) -> bool:
        """Pieces would all draw the same numbers from a global generator."""
        if self.adapter.fixed_size:
            return False
        key, device = BatchKey(self.settings.seed, 0, Purpose.CHECK, 2), self.actor.device
        seed_globals(key.integer(Stream.GLOBAL_STEPS), device)
        before, steps = global_state(device), self.steps_taken
        with torch.no_grad():
            self.roll(self.start(key))
        self.steps_taken = steps
        return global_state(device) == before

    def _noise(self, key: BatchKey, stream: Stream, steps: int) -> Tensor:
        noise = key.normal(stream, steps, self.adapter.width)
        return noise.to(self.actor.device, self.actor.dtype).contiguous()


def require_valid(trajectories: Trajectories) -> None:
    """Refuse the policies whose score would come out finite but wrong."""
    if isinstance(trajectories.distribution.base, Gaussian) and len(trajectories.heads) == 2:
        std = trajectories.heads[1][trajectories.alive]
        if (std < 0).any() or (std == 0).all():
            raise ValueError(
                f"the policy's std must be positive, found {std.nan_to_num().min().item():.3g}; "
                "if this is a log-std, return its exp()"
            )
