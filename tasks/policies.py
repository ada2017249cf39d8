"""The built-in policies. A dict observation is flattened and joined in the order of its keys."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, ConfigDict, Field, validate_call
from torch import Tensor, nn
from torch.distributions import Categorical

from .spec.settings import Real, Whole

Observation = Tensor | Mapping[str, Tensor]
Size = Annotated[Whole, Field(ge=1)]
ObservationSize = int | dict[str, int]
Widths = Annotated[
    Sequence[Size], BeforeValidator(lambda widths: [widths] if isinstance(widths, int) else widths)
]
Activation = Literal["tanh", "relu", "elu", "silu", "gelu"]
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU, "gelu": nn.GELU}
MASK = "mask"
INITIAL_STD = 0.3

checked = validate_call(config=ConfigDict(allow_inf_nan=False))


def features(observation: Observation) -> Tensor:
    """One row of numbers for each trajectory."""
    if isinstance(observation, Mapping):
        return torch.cat([features(observation[key]) for key in sorted(observation)], -1)
    return observation if observation.ndim == 2 else observation.reshape(len(observation), -1)


def feature_count(size: ObservationSize) -> int:
    return sum(size.values()) if isinstance(size, dict) else size


def _perceptron(widths: Sequence[int], activation: Activation) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


class MLP(nn.Module):
    """A perceptron for the action's mean, with a fixed, free or state-dependent std.

    A `fixed` std is the `sigma` setting. The other two are learned and start near `initial_std`.
    """

    @checked
    def __init__(
        self,
        observation_size: ObservationSize,
        action_size: Size,
        hidden: Widths = (64, 64),
        activation: Activation = "tanh",
        std: Literal["fixed", "free", "state"] = "fixed",
        initial_std: Annotated[Real, Field(gt=0)] = INITIAL_STD,
    ) -> None:
        super().__init__()
        if std == "fixed" and initial_std != INITIAL_STD:
            raise ValueError(
                "initial_std is for a learned std; set std to free or state, or give a fixed std "
                "as the setting `sigma`"
            )
        self.std, self.initial_std = std, initial_std
        outputs = 2 * action_size if std == "state" else action_size
        self.layers = _perceptron([feature_count(observation_size), *hidden, outputs], activation)
        if std == "free":
            self.log_std = nn.Parameter(torch.full((action_size,), math.log(initial_std)))

    def forward(self, observation: Observation) -> Tensor | tuple[Tensor, Tensor]:
        output: Tensor = self.layers(features(observation))
        if self.std == "fixed":
            return output
        if self.std == "free":
            return output, self.log_std.exp().expand_as(output)
        mean, log_factor = output.chunk(2, -1)
        return mean, self.initial_std * log_factor.exp()


class Linear(nn.Linear):
    """Linear feedback: the action's mean is weight @ observation + bias."""

    @checked
    def __init__(
        self, observation_size: ObservationSize, action_size: Size, bias: bool = True
    ) -> None:
        super().__init__(feature_count(observation_size), action_size, bias)

    def forward(self, input: Observation) -> Tensor:
        return super().forward(features(input))


class OpenLoop(nn.Module):
    """One mean action for each step, whatever is observed. All of them start at `action`.

    Past `horizon` steps the last action is held.
    """

    @checked
    def __init__(
        self, action_size: Size, horizon: Size, action: Real | Sequence[Real] = 0.0
    ) -> None:
        super().__init__()
        start = torch.tensor(action)
        if start.shape not in ((), (action_size,)):
            raise ValueError(f"action needs one number or {action_size}, found {action}")
        self.actions = nn.Parameter(start.expand(horizon, action_size).clone())

    def initial_state(self, n: int) -> Tensor:
        return torch.zeros(n, dtype=torch.int64, device=self.actions.device)

    def forward(self, observation: Observation, step: Tensor) -> tuple[Tensor, Tensor]:
        mean = nn.functional.embedding(step, self.actions)
        return mean, (step + 1).clamp(max=len(self.actions) - 1)


class CategoricalMLP(nn.Module):
    """A perceptron that picks one of `action_size` actions.

    If the observation is a dict with the key `mask`, only the actions it marks are allowed.
    """

    @checked
    def __init__(
        self,
        observation_size: ObservationSize,
        action_size: Size,
        hidden: Widths = (64, 64),
        activation: Activation = "tanh",
    ) -> None:
        super().__init__()
        masks = observation_size.get(MASK, 0) if isinstance(observation_size, dict) else 0
        inputs = feature_count(observation_size) - masks
        self.layers = _perceptron([inputs, *hidden, action_size], activation)

    def forward(self, observation: Observation) -> Categorical:
        if isinstance(observation, Mapping) and MASK in observation:
            seen = {key: part for key, part in observation.items() if key != MASK}
            logits = torch.where(observation[MASK].bool(), self.layers(features(seen)), -math.inf)
        else:
            logits = self.layers(features(observation))
        # Validation would read the logits on the host at every step.
        return Categorical(logits=logits, validate_args=False)
