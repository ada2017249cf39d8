"""An environment, a policy and settings, and where each batch of trajectories starts."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..spec.settings import Settings
from .actor import Actor
from .env_adapters import adapter_of
from .randomness import BatchKey, Purpose, Stream, seed_globals
from .step import Start, Stepper
from .trees import choose, tree_map
from .value import Value


class Problem:
    """What a backend is asked to simulate. Use it inside `actor.isolated()`."""

    def __init__(
        self, env: Any, policy: nn.Module, settings: Settings, value: Value | None = None
    ) -> None:
        self.env, self.policy, self.settings, self.value = env, policy, settings, value
        self.adapter = adapter_of(env)
        self.actor = Actor(policy, self.adapter.width, settings)
        self.stepper = Stepper(self.adapter, self.actor, value)
        self.stateful = self.adapter.fixed_size is not None
        self.block = self.adapter.fixed_size or settings.block
        self.blocks = -(-settings.trajectories // self.block)

    @property
    def differentiable(self) -> bool:
        return self.stepper.differentiable

    @cached_property
    def cost_weights(self) -> Tensor:
        """The factor from each step's reward to its cost: -discount**step."""
        steps = torch.arange(self.settings.horizon, dtype=torch.float64, device=self.actor.device)
        return -(self.settings.discount**steps)

    def counted(self, block: int) -> int:
        """How many of a block's trajectories count. A batch that grows repeats the first sizes."""
        return min(self.block, self.settings.trajectories - block % self.blocks * self.block)

    def rows(self, block: int) -> range:
        """The numbers of those trajectories in the whole batch."""
        repeats, rest = divmod(block, self.blocks)
        first = repeats * self.settings.trajectories + rest * self.block
        return range(first, first + self.counted(block))

    def key(self, block: int, purpose: Purpose) -> BatchKey:
        # A lone last trajectory gets a companion, which gives it a baseline.
        size = self.adapter.fixed_size or max(self.counted(block), 2)
        return BatchKey(self.settings.seed, block, purpose, size)

    @torch.no_grad()
    def start(self, key: BatchKey) -> Start:
        """Reset and warm up. A stateful environment needs this before each rollout."""
        actor, adapter = self.actor, self.adapter
        seed_globals(key.integer(Stream.GLOBAL_START), actor.device)
        state, observation = adapter.start(key, actor)
        actor.inspect(observation, key.count)
        memory = None
        if self.settings.warmup:
            first_state = tree_map(Tensor.clone, state)
            memory = first_memory = actor.initial_memory(key.count)
            for noise in self._noise(key, Stream.WARMUP, self.settings.warmup):
                distribution, dist_params, memory = actor(observation, memory, key.count)
                action = distribution.action(distribution.base.sample(dist_params, noise))
                step = adapter.step(state, action, actor)
                state, observation = adapter.restart_ended(step, first_state)
                memory = tree_map(
                    lambda x, first, done=step.done: choose(done, first, x), memory, first_memory
                )
        state, observation = adapter.detach(state, observation, actor)
        noise = self._noise(key, Stream.ACTIONS, self.settings.horizon)
        return Start(key, state, observation, memory, noise)

    def _noise(self, key: BatchKey, stream: Stream, steps: int) -> Tensor:
        noise = key.normal(stream, steps, self.adapter.width)
        return noise.to(self.actor.device, self.actor.dtype).contiguous()
