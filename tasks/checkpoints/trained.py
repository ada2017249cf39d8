"""The checkpoints that gradsweep's own training writes, and the critic in them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ..core.trees import Tree
from ..normalizers import STATISTICS, as_vector, attach_statistics
from .agent import Agent
from .files import read_torch
from .own_policy import is_from_training, load_checkpoint


class CriticMLP(nn.Module):
    """SHAC's critic. `widths` begin with the number of entries in an observation."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths, self.layers = list(widths), nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.layers.extend([nn.Linear(inputs, outputs), nn.ELU(), nn.LayerNorm(outputs)])
        self.head = nn.Linear(widths[-1], 1)

    def forward(self, observation: Tree) -> Tensor:
        value: Tensor = self.head(self.layers(as_vector(observation).to(self.head.weight.dtype)))
        return value[:, 0]


def load(content: bytes, policy: nn.Module) -> Agent:
    if not is_from_training(saved := read_torch(content, unpickle=False)):
        raise ValueError("`policy` is for a checkpoint that gradsweep's own training wrote")
    agent, policy = without_policy(saved), load_checkpoint(copy.deepcopy(policy), content)
    value = agent.value and agent.value.to(next(policy.parameters()))
    return replace(agent, policy=policy, value=value)


def without_policy(saved: Mapping[str, Any]) -> Agent:
    """The file does not record the policy's architecture."""
    part = saved.get("critic", {})
    return Agent(nn.Identity(), _critic(part), part.get("settings", {}), saved["iteration"])


def _critic(part: Mapping[str, Any]) -> CriticMLP | None:
    """None if there was none, or if it was a module of the user's."""
    if not part.get("widths"):
        return None
    weights, critic = part["target"], CriticMLP(part["widths"])
    critic.load_state_dict({k: x for k, x in weights.items() if k not in STATISTICS}, assign=True)
    if STATISTICS[0] in weights:
        attach_statistics(critic, weights)
    return critic
