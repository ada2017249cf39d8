"""A trained agent, and what a user can say about one that its checkpoint does not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict
from torch import nn

_Names = Annotated[
    tuple[str, ...] | None, BeforeValidator(lambda x: (x,) if isinstance(x, str) else x or None)
]


@dataclass(frozen=True)
class Agent:
    """For `analyze(env, agent.policy, value=agent.value, **agent.settings)`."""

    policy: nn.Module
    """The actor with its normaliser, encoder, std, and the tanh or clamp on its actions."""
    value: nn.Module | None = None
    """The critic that training added at the end of a window."""
    settings: Mapping[str, float] = field(default_factory=dict)
    """The `horizon`, `discount` and `reward_scale` of training, where they were saved."""
    epoch: int | None = None
    """The trainer's own count: mineral's epochs, rsl_rl's iterations, Stable-Baselines3's steps."""


class Options(BaseModel):
    """The keywords of `load_agent`, which describes them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    policy: Any = None
    config: Path | None = None
    normalizer: Any = None
    activation: str | None = None
    keys: _Names = None
    distribution: Literal["normal", "tanh_normal"] | None = None
    bounds: tuple[float | list[float], float | list[float]] | None = None
    std_mapping: str | None = None
    std_range: tuple[float, float] | None = None
    learn_std: bool | None = None
    ignore: _Names = None
    unpickle: bool = False

    def allow(self, kind: str, *names: str) -> None:
        """Refuse any other option, which would have no effect on this `kind` of checkpoint."""
        for name, value in self:
            if value is not None and name not in (*names, "ignore", "unpickle"):
                rest = f"it takes {', '.join(names)}" if names else "it records all that it needs"
                raise ValueError(f"`{name}` does not apply to {kind}; {rest}")
