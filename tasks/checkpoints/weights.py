"""Layers made from a state dict, with an account of the weights that none of them took."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from ..spec.errors import did_you_mean
from .files import unwrapped

Layer = TypeVar("Layer", bound=nn.Module)
MakeLayer = Callable[[], nn.Module]

_ELEMENTWISE = (
    "CELU ELU GELU Hardswish Hardtanh Identity LeakyReLU Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid "
    "Softplus Softsign Tanh"
)
_RSL_RL_NAMES = {"crelu": "CELU", "lrelu": "LeakyReLU", "swish": "SiLU"}
_ACTIVATIONS = {name.lower(): name for name in _ELEMENTWISE.split()} | _RSL_RL_NAMES


def activation_named(name: str, **arguments: Any) -> MakeLayer:
    if (key := name.lower().replace("_", "")) not in _ACTIVATIONS:
        hint = did_you_mean(key, _ACTIVATIONS, f"use one of {', '.join(_ACTIVATIONS)}")
        raise ValueError(f"the activation {name!r} is not known{hint}")
    arguments.pop("inplace", None)
    return partial(getattr(nn, _ACTIVATIONS[key]), **arguments)


class Weights:
    """Each weight is taken once. `finish` refuses any that is left, as part of an unknown layer."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._left: dict[str, Tensor] = unwrapped(state)

    def __contains__(self, prefix: str) -> bool:
        return bool(self._under(prefix))

    def take(self, name: str) -> Tensor:
        if name not in self._left:
            raise ValueError(f"the checkpoint lacks {name}")
        return self._left.pop(name).detach().clone()

    def take_all(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(f"{prefix}."): self.take(name) for name in self._under(prefix)}

    def fill(self, layer: Layer, prefix: str) -> Layer:
        """The layer with the weights that stand under `prefix`."""
        state = {}
        for name, wanted in layer.state_dict().items():
            state[name] = self.take(f"{prefix}.{name}")
            if state[name].shape != wanted.shape:
                raise ValueError(
                    f"{prefix}.{name} is {list(state[name].shape)} in the checkpoint, where "
                    f"{list(wanted.shape)} is needed"
                )
        layer.load_state_dict(state, assign=True)
        return layer

    def linear(self, prefix: str, width: int | None = None) -> nn.Linear:
        if (weight := self._left.get(f"{prefix}.weight")) is None or weight.ndim != 2:
            raise ValueError(f"the checkpoint has no Linear layer at {prefix}")
        has_bias = f"{prefix}.bias" in self._left
        # On the meta device nothing is initialised, so the global generator stays as it was.
        layer = nn.Linear(weight.shape[1], width or weight.shape[0], has_bias, device="meta")
        return self.fill(layer, prefix)

    def perceptron(self, prefix: str, activation: MakeLayer, *, plain_last: bool) -> nn.Sequential:
        """Linear layers at the places 0, 2, 4 and so on, with activations between them."""
        layers = nn.Sequential()
        while (place := f"{prefix}.{len(layers)}") in self:
            layers.append(self.linear(place))
            if not plain_last or f"{prefix}.{len(layers) + 1}" in self:
                layers.append(self.fill(activation(), f"{prefix}.{len(layers)}"))
        if plain_last and not layers:
            raise ValueError(f"the checkpoint has no Linear layer at {prefix}.0")
        return layers

    def find(self, pattern: str) -> list[str]:
        return [name for name in self._left if re.search(pattern, name)]

    def finish(self, *unused: str) -> None:
        """`unused` are the prefixes of parts that the actor does not depend on."""
        ignored = {name for prefix in unused for name in self._under(prefix)}
        if left := [name for name in self._left if name not in ignored]:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise ValueError(
                f"the checkpoint holds {', '.join(left[:3])}{more}, which belong to layers that "
                "gradsweep cannot rebuild. Build the policy yourself, and load the weights into it"
            )

    def _under(self, prefix: str) -> list[str]:
        return [name for name in self._left if f"{name}.".startswith(f"{prefix}.")]
