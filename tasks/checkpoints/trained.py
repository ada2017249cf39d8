"""The checkpoints that gradsweep's own training writes, and the critic in them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..core.trees import Tree
from ..normalizers import STATISTICS, as_vector, attach_statistics
from .agent import Agent
from .files import read_torch, zipped_names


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


def is_from_training(saved: Any) -> bool:
    """Whether gradsweep's own training wrote it. All that the actions need is under `policy`."""
    return isinstance(saved, Mapping) and {"iteration", "failures", "policy"} <= saved.keys()


def settings_of(content: bytes) -> dict[str, float]:
    """Those of the training that wrote this checkpoint."""
    saved = read_torch(content, unpickle=False)
    return dict(saved.get("critic", {}).get("settings", {})) if is_from_training(saved) else {}


def with_critic(policy: nn.Module, content: bytes, unpickle: bool) -> Agent | None:
    """The policy with what training saved beside its weights. None for any other checkpoint."""
    is_torchs = any(name.endswith("/data.pkl") for name in zipped_names(content))
    if not is_torchs or not is_from_training(saved := read_torch(content, unpickle)):
        return None
    part, critic = saved.get("critic", {}), None
    if part.get("widths"):  # A critic that was a module of the user's has none.
        with torch.device("meta"):  # So that nothing is drawn from the global generator.
            critic = CriticMLP(part["widths"])
        weights = {k: x for k, x in part["target"].items() if k not in STATISTICS}
        critic.load_state_dict(weights, assign=True)
        if STATISTICS[0] in part["target"]:
            attach_statistics(critic, part["target"])
        critic.to(next(policy.parameters(), critic.head.weight))
    return Agent(policy, critic, part.get("settings", {}), saved["iteration"])
