"""An environment, a policy and settings, and where each batch of trajectories starts."""

from functools import cached_property, partial
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from ..spec.settings import Settings
from .actor import Actor
from .env_adapters import adapter_of
from .env_states import SavedState, has_states
from .randomness import BatchKey, Purpose, Stream, seed_globals
from .step import Start, Stepper
from .trees import Tree, choose, tensors, tree_map
from .value import Value

WARM_STATES = 16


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
        if settings.start == "current" and not self.stateful:
            raise ValueError(
                "start='current' is for a stateful simulator; a pure one starts from its init()"
            )
        self.warmup_steps = 0
        """How many transitions the warm-ups have taken so far."""
        self._warm: LRUCache[BatchKey, tuple[SavedState, Tree, Tree]] = LRUCache(WARM_STATES)
        self._restores = None if self.stateful and has_states(env) else False
        """Whether a saved state can stand in for a warm-up. None until that has been tried."""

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

    def rows(self, block: int, blocks: int = 1) -> range:
        """The numbers of those trajectories in the whole batch, for one block or several alike."""
        repeats, rest = divmod(block, self.blocks)
        first = repeats * self.settings.trajectories + rest * self.block
        return range(first, first + blocks * self.counted(block))

    def key(self, block: int, purpose: Purpose, blocks: int = 1) -> BatchKey:
        # A lone last trajectory gets a companion, which gives it a baseline.
        size = self.adapter.fixed_size or max(self.counted(block), 2)
        return BatchKey(self.settings.seed, block, purpose, size, blocks=blocks)

    @torch.no_grad()
    def start(self, key: BatchKey) -> Start:
        """Reset and warm up. A stateful environment needs this before each rollout."""
        self.stepper.require_last_observations(
            self.key(0, Purpose.GRADIENT), self.settings.warmup + self.settings.horizon
        )
        state, observation = self._reset(key)
        memory = None
        if self.settings.warmup and key not in self._warm:
            state, observation, memory, action = self._warm_up(key, state, observation)
            if self._restores is not False:
                self._warm[key] = SavedState(self.env), observation, memory
                self._restores = self._restores or self._goes_on_alike(key, action)
                if not self._restores:
                    self._warm.clear()
                return self.start(key)
        elif self.settings.warmup:
            saved, *seen = self._warm[key]
            saved.restore()
            observation, memory = tree_map(Tensor.clone, seen)
        state, observation = self.adapter.detach(state, observation, self.actor)
        noise = self._noise(key, Stream.ACTIONS, self.settings.horizon)
        return Start(key, state, observation, memory, noise)

    def _reset(self, key: BatchKey) -> tuple[Tree, Tree]:
        seed_globals(key.integer(Stream.GLOBAL_START), self.actor.device)
        state, observation = self.adapter.start(key, self.actor)
        self.actor.inspect(observation, key.count)
        return state, observation

    def _warm_up(
        self, key: BatchKey, state: Tree, observation: Tree
    ) -> tuple[Tree, Tree, Tree, Tensor]:
        """The state, the observation and the memory afterwards, and the last action."""
        actor, adapter, first_state = self.actor, self.adapter, tree_map(Tensor.clone, state)
        memory = first_memory = actor.initial_memory(key.count)
        for noise in self._noise(key, Stream.WARMUP, self.settings.warmup):
            distribution, dist_params, memory = actor(observation, memory, key.count)
            action = distribution.action(distribution.base.sample(dist_params, noise))
            step = adapter.step(state, action, actor)
            state, observation = adapter.restart_ended(step, first_state)
            memory = tree_map(partial(choose, step.done), first_memory, memory)
        self.warmup_steps += key.count * self.settings.warmup
        return state, observation, memory, action

    def _goes_on_alike(self, key: BatchKey, action: Tensor) -> bool:
        """Whether the saved state is complete, as far as one more step can show."""

        def outcome() -> list[Tensor]:
            seed_globals(key.integer(Stream.GLOBAL_STEPS), self.actor.device)
            self.warmup_steps += key.count
            return tensors(tuple(self.adapter.step((), action, self.actor)))

        first = outcome()
        self._reset(key)
        self._warm[key][0].restore()
        second = outcome()
        return len(first) == len(second) and all(map(torch.equal, first, second))

    def _noise(self, key: BatchKey, stream: Stream, steps: int) -> Tensor:
        noise = key.normal(stream, steps, self.adapter.width)
        return noise.to(self.actor.device, self.actor.dtype).contiguous()
