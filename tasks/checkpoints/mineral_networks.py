"""mineral's perceptrons, encoder and critics, from their weights and their configuration."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..normalizers import Normalizer
from ..policies import features
from .mineral_config import EncoderConfig, Layers
from .weights import Weights, activation_named


def perceptron(weights: Weights, prefix: str, config: Layers) -> nn.Sequential:
    """Its layers have the places that they have in the checkpoint. Dropout is off."""
    widths = config.units if config.out_dim is None else [*config.units, config.out_dim]
    layers = nn.Sequential()

    def add(layer: nn.Module) -> None:
        layers.append(weights.fill(layer, f"{prefix}.{len(layers)}"))

    for index, width in enumerate(widths):
        layers.append(weights.linear(f"{prefix}.{len(layers)}", width))
        is_first, is_last = index == 0, index == len(widths) - 1
        if is_last and config.plain_last:
            break
        drops = {"every": True, "first": is_first, "last": is_last}[config.where_dropout]
        if config.dropout is not None and drops:
            add(nn.Identity())
        if config.norm_type:
            add(getattr(nn, config.norm_type)(width, **config.norm_kwargs))
        if config.act_type:
            add(activation_named(config.act_type, **config.act_kwargs)())
    return layers


class MultiEncoder(nn.Module):
    """The code of a point cloud, then that of the flat observations.

    mineral joins observations in the order of their space, which Gym sorts unless it was given an
    order. `order` is that of the normaliser, which shows such a case.
    """

    def __init__(self, weights: Weights, config: EncoderConfig, order: Sequence[str]) -> None:
        super().__init__()
        self.order = [] if list(order) == sorted(order) else list(order)
        # Plain text, since the fast backends decline a policy that holds unknown objects.
        self.flat_keys, self.cloud_keys = config.mlp_keys, config.pcd_keys
        self.cloud_parts = config.pcd_inputs_kwargs.pos_keys, config.pcd_inputs_kwargs.x_keys
        self.code_keys, self.pool = config.concat_keys, config.pcd_kwargs.pool
        self.points = self.projection = self.flat = None
        if "_pcd" in weights:
            cloud = config.pcd_kwargs
            layers = Layers(norm_type=cloud.norm_type, act_type=cloud.act_type)
            each = layers.model_copy(update={"units": cloud.block_channels})
            self.points = perceptron(weights, "_pcd.mlp", each)
            last = layers.model_copy(
                update={"units": [cloud.global_feature_dim], "plain_last": cloud.plain_last}
            )
            if cloud.remove_last_act:  # It removes the last layer, whatever that is.
                last = last.model_copy(update={"act_type" if cloud.act_type else "norm_type": None})
            self.projection = perceptron(weights, "_pcd.final_projection", last)
        if "_mlp" in weights and config.mlp_kwargs:
            self.flat = perceptron(weights, "_mlp.mlp", config.mlp_kwargs)

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        keys = [key for key in sorted(observation) if not key.startswith("info_")]
        keys.sort(key=lambda key: self.order.index(key) if key in self.order else len(self.order))
        codes = {}
        if self.points is not None and self.projection is not None:
            clouds = [key for key in _matching(self.cloud_keys, keys) if observation[key].ndim == 3]
            chosen = [key for part in self.cloud_parts for key in _matching(part, clouds)[-1:]]
            each = self.points(torch.cat(_entries(observation, chosen, self.cloud_keys), -1))
            codes["pcd"] = self.projection(each.amax(1) if self.pool == "max" else each.mean(1))
        chosen = [key for key in _matching(self.flat_keys, keys) if observation[key].ndim in (2, 3)]
        if chosen or self.flat is not None or not codes:
            parts = _entries(observation, chosen, self.flat_keys)
            joined = torch.cat([features(part) for part in parts], -1)
            codes["mlp"] = joined if self.flat is None else self.flat(joined)
        return torch.cat([codes[name] for name in _matching(self.code_keys, list(codes))], -1)


def _matching(pattern: str | None, keys: list[str]) -> list[str]:
    return [key for key in keys if pattern is not None and re.match(pattern, key)]


def _entries(observation: Mapping[str, Tensor], keys: list[str], pattern: str) -> list[Tensor]:
    if not keys:
        raise ValueError(
            f"the encoder reads the entries that match {pattern!r}, but the observation has "
            f"{list(observation)}"
        )
    return [observation[key] for key in keys]


class Critics(nn.ModuleList):
    """The mean or the least of the members' values. `scale` is PPO's normaliser of returns."""

    def __init__(
        self, members: Sequence[nn.Module], average: bool = True, scale: Normalizer | None = None
    ) -> None:
        super().__init__(members)
        self.average, self.bounds = average, scale and scale.bounds
        self.shift = 0.0 if scale is None else scale.running_mean.item()
        self.factor = 1.0 if scale is None else (scale.running_var.item() + scale.epsilon) ** 0.5

    def forward(self, inputs: Tensor) -> Tensor:
        values = torch.cat([member(inputs) for member in self], -1)
        value = values.mean(-1) if self.average else values.amin(-1)
        return self.shift + self.factor * value.clamp(*self.bounds) if self.bounds else value
