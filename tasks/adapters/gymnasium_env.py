"""A Gymnasium vector environment as a stateful one. It runs in NumPy, so only score applies."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..normalizers import MAIN_KEY
from ..policies import MASK, Observation


class GymnasiumEnv:
    """Adapts a Gymnasium vector environment with `Box` or `Discrete` actions.

    `Box` observations keep their shape, a `Dict` stays a dict, and the rest are flattened, with
    discrete values one-hot. An `action_mask` in the info reaches the policy as "mask". Actions
    are clipped to their `Box`, as trainers clip them, unless `clip_actions` is false.
    """

    differentiable = False

    def __init__(self, env: Any, *, clip_actions: bool = True) -> None:
        from gymnasium import spaces
        from gymnasium.vector import AutoresetMode

        self.env = env
        self.num_envs: int = env.num_envs
        self._actions = env.single_action_space
        self._clips = clip_actions and isinstance(self._actions, spaces.Box)
        if isinstance(self._actions, spaces.Discrete):
            self.num_actions = int(self._actions.n)
        elif isinstance(self._actions, spaces.Box):
            self.num_actions = math.prod(self._actions.shape)
        else:
            raise ValueError(f"actions must be a Box or Discrete, found {self._actions}")
        # `metadata` can be one dict for all environments of a class, with the last one's mode.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.resets_late = mode is AutoresetMode.NEXT_STEP
        self._resets_by_hand = mode is AutoresetMode.DISABLED

    def reset(self, seed: int | None = None) -> Observation:
        # Gymnasium gives environment i the seed `seed + i`, so near seeds would share episodes.
        if seed is not None:
            seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0] >> 2)
        batch, info = self.env.reset(seed=seed)
        return self._observation(self._rows(batch), info)

    def step(self, action: Tensor) -> tuple[Observation, Tensor, Tensor, Tensor, dict[str, Any]]:
        actions = action.detach().cpu().numpy().reshape(self.num_envs, *self._actions.shape)
        if self._clips:
            actions = actions.clip(self._actions.low, self._actions.high)
        actions = actions.astype(self._actions.dtype)
        batch, reward, terminated, truncated, info = self.env.step(
            actions + getattr(self._actions, "start", 0)
        )
        ended = terminated | truncated
        rows = self._rows(batch)
        last = self._observation(rows, info)
        observation = last
        if "final_obs" in info:
            finals = zip(ended, info["final_obs"], rows, strict=True)
            last = self._observation([final if end else row for end, final, row in finals], info)
        elif self._resets_by_hand and ended.any():
            batch, fresh = self.env.reset(options={"reset_mask": ended})
            if "action_mask" in info:
                masks = np.where(ended[:, None], fresh["action_mask"], info["action_mask"])
                info = {"action_mask": masks}
            observation = self._observation(self._rows(batch), info)
        outcome = torch.tensor(reward), torch.tensor(terminated), torch.tensor(truncated)
        return observation, *outcome, {"final_obs": last}

    def _rows(self, batch: Any) -> list[Any]:
        from gymnasium.vector.utils import iterate

        return list(iterate(self.env.observation_space, batch))

    def _observation(self, rows: list[Any], info: dict[str, Any]) -> Observation:
        from gymnasium import spaces

        space = self.env.single_observation_space
        if isinstance(space, spaces.Dict):
            parts = {key: _stack(part, [row[key] for row in rows]) for key, part in space.items()}
        else:
            parts = {MAIN_KEY: _stack(space, rows)}
        if "action_mask" in parts:
            parts[MASK] = parts.pop("action_mask").bool()
        elif "action_mask" in info:
            parts[MASK] = torch.tensor(info["action_mask"]).bool()
        return parts[MAIN_KEY] if list(parts) == [MAIN_KEY] else parts


def _stack(space: Any, rows: list[Any]) -> Tensor:
    from gymnasium import spaces

    if not isinstance(space, spaces.Box):
        rows = [spaces.flatten(space, row) for row in rows]
    stacked = torch.from_numpy(np.stack(rows))
    return stacked if stacked.is_floating_point() else stacked.float()


def make(id: str, num_envs: int = 64, clip_actions: bool = True, **arguments: Any) -> GymnasiumEnv:
    """A registered Gymnasium environment, by its id. Score only."""
    try:
        import gymnasium
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}; install gradsweep[gymnasium]") from error

    reset_at_once = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    env = gymnasium.make_vec(id, num_envs, "sync", reset_at_once, **arguments)
    return GymnasiumEnv(env, clip_actions=clip_actions)
