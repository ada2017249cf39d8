"""A TorchRL environment as a stateful one. Gradients flow wherever its `step` lets them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..policies import MASK, Observation

Key = str | tuple[str, ...]

_ONE_REWARD = "sum the rewards into one team reward, in the environment or in a Transform"


class TorchRLEnv:
    """Adapts a single-agent TorchRL environment.

    One that has a batch keeps it. One that takes any batch, such as `PendulumEnv`, runs `num_envs`
    trajectories. The policy sees the entries named by `keys`: one as a tensor, several as a dict.
    By default these are the top-level tensors of the observation spec, which leaves out nested
    parameters. An `action_mask` reaches the policy as "mask". Actions are clamped to a `Bounded`
    spec, unless `clip_actions` is false.
    """

    def __init__(
        self,
        env: Any,
        num_envs: int = 256,
        *,
        keys: Sequence[Key] | str | None = None,
        clip_actions: bool = True,
    ) -> None:
        from torchrl.data import Bounded, Categorical, OneHot
        from torchrl.envs import ParallelEnv, TransformedEnv

        if len(env.batch_size) > 1 or (env.batch_locked and not env.batch_size):
            raise ValueError(
                f"a TorchRL environment needs one batch dimension, found {list(env.batch_size)}; "
                "torchrl.envs.SerialEnv makes a batch of single environments"
            )
        if len(env.action_keys) != 1 or len(env.reward_keys) != 1:
            raise ValueError(
                "a TorchRL environment needs one action and one reward, "
                f"found {env.action_keys} and {env.reward_keys}; with several agents, join "
                f"their actions in one entry and {_ONE_REWARD}"
            )
        rewards = env.full_reward_spec[env.reward_key].shape[len(env.batch_size) :].numel()
        if rewards != 1:
            raise ValueError(
                f"a TorchRL environment needs one reward a step, but {env.reward_key} holds "
                f"{rewards}, as with one for each agent; {_ONE_REWARD}"
            )
        self.env = env
        self.num_envs: int = env.batch_size[0] if env.batch_size else num_envs
        self.keys = _observation_keys(env.observation_spec, keys)

        self._spec = env.full_action_spec[env.action_key]
        self._action_shape = (self.num_envs, *self._spec.shape[len(env.batch_size) :])
        self._clips = clip_actions and isinstance(self._spec, Bounded)
        self._one_hot = type(self._spec) is OneHot
        if self._one_hot or type(self._spec) is Categorical:
            self.num_actions = int(self._spec.space.n)
            self.differentiable = False
        elif self._spec.dtype.is_floating_point:
            self.num_actions = math.prod(self._action_shape[1:])
        else:
            raise ValueError(f"actions must be continuous or one choice, found {self._spec}")
        while isinstance(env, TransformedEnv):
            env = env.base_env
        if isinstance(env, ParallelEnv):  # No graph comes back from another process.
            self.differentiable = False
        self._data: Any = None

    def seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def reset(self) -> Observation:
        from tensordict import TensorDict

        batch = None if self.env.batch_size else TensorDict({}, [self.num_envs], self.env.device)
        self._data = self.env.reset(batch)
        return self._observation(self._data)

    def initialize_trajectory(self) -> Observation:
        self._data = self._data.detach()
        return self._observation(self._data)

    def step(self, action: Tensor) -> tuple[Observation, Tensor, Tensor, Tensor, dict[str, Any]]:
        if self._one_hot:
            action = torch.nn.functional.one_hot(action, self.num_actions)
        action = action.to(self._spec.device, self._spec.dtype).reshape(self._action_shape)
        if self._clips:
            action = action.clamp(self._spec.space.low, self._spec.space.high)
        self._data.set(self.env.action_key, action)
        stepped, self._data = self.env.step_and_maybe_reset(self._data)
        after = stepped["next"]
        done = after["done"].reshape(self.num_envs)
        terminated = after.get("terminated", done).reshape(self.num_envs)
        reward = after[self.env.reward_key].reshape(self.num_envs)
        info = {"final_obs": self._observation(after)}
        return self._observation(self._data), reward, terminated, done & ~terminated, info

    def _observation(self, data: Any) -> Observation:
        parts = {}
        for key in self.keys:
            name = MASK if key == "action_mask" else key if isinstance(key, str) else "_".join(key)
            parts[name] = data[key] if data[key].ndim > 1 else data[key][:, None]
        return parts if len(parts) > 1 else parts[name]


def _observation_keys(spec: Any, keys: Sequence[Key] | str | None) -> list[Key]:
    leaves: list[Key] = list(spec.keys(include_nested=True, leaves_only=True))
    if keys is None:
        # A step counter is bookkeeping that transforms add to the spec.
        top = [key for key in leaves if isinstance(key, str) and key != "step_count"]
        return list(top) or leaves
    chosen = [keys] if isinstance(keys, str) else keys
    wanted = [key if isinstance(key, str) else tuple(key) for key in chosen]
    if not wanted or any(key not in leaves for key in wanted):
        raise ValueError(f"keys must be among the observations {leaves}, found {wanted}")
    return wanted
