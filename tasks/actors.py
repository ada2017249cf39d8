"""Actors as DiffRL and mineral train them: normalised observations, an encoder, then a network."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .policies import (
    ACTIVATIONS,
    Activation,
    Observation,
    ObservationSize,
    Size,
    Widths,
    checked,
    feature_count,
    features,
)
from .spec.settings import Real

MAIN_KEY = "obs"  # mineral's key for an observation that is a plain tensor
_MOMENT_NAMES = (("running_mean", "running_var"), ("mean", "var"))


class Normalized(nn.Module):
    """An actor or a critic behind a frozen observation normaliser and an optional encoder.

    `obs_rms` has `running_mean` and `running_var` (or `mean` and `var`), or maps observation keys
    to such statistics, or is the state dict of either. They are copied, so later updates do not
    reach this module. Keys without statistics pass unchanged.

    `encoder` is a module that takes the dict of observations, or a dict of modules, one a key,
    whose outputs are joined in that dict's order. A plain tensor has the key "obs".
    """

    def __init__(
        self,
        network: nn.Module,
        obs_rms: Any = None,
        *,
        encoder: nn.Module | Mapping[str, nn.Module] | None = None,
        epsilon: float = 1e-5,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        self.epsilon, self.clip = epsilon, clip
        like = next(network.parameters(), torch.empty(0))
        self.obs_rms = nn.ModuleDict(
            {key: _Moments(*pair, like) for key, pair in _moments_by_key(obs_rms).items()}
        )
        self.encoder = nn.ModuleDict(encoder) if isinstance(encoder, Mapping) else encoder
        self.network = network
        # DiffRL's stochastic actor returns a sample, with noise of its own, unless asked not to.
        self._samples = (
            isinstance(getattr(network, "logstd", None), Tensor)
            and "deterministic" in inspect.signature(network.forward).parameters
        )

    @property
    def initial_state(self) -> Callable[[int], Any]:
        """Present only if the network is recurrent."""
        return self.network.initial_state  # type: ignore[return-value]

    def forward(self, observation: Observation, *state: Any) -> Any:
        inputs = self._encode(self._normalize(observation))
        network: Any = self.network
        if self._samples:
            return network(inputs, deterministic=True), network.logstd.exp()
        return network(inputs, *state)

    def _normalize(self, observation: Observation) -> dict[str, Tensor]:
        parts = dict(observation) if isinstance(observation, Mapping) else {MAIN_KEY: observation}
        for key, moments in self.obs_rms.items():
            if key not in parts:
                raise ValueError(
                    f"obs_rms has statistics for {key!r}, but the observation has {list(parts)}"
                )
            assert isinstance(moments, _Moments)
            part = (parts[key] - moments.running_mean) / (moments.running_var + self.epsilon).sqrt()
            parts[key] = part if self.clip is None else part.clamp(-self.clip, self.clip)
        return parts

    def _encode(self, parts: dict[str, Tensor]) -> Any:
        if isinstance(self.encoder, nn.ModuleDict):
            codes = [features(encoder(parts[key])) for key, encoder in self.encoder.items()]
            return torch.cat(codes, -1)
        if self.encoder is not None:
            return self.encoder(parts)
        return parts[MAIN_KEY] if list(parts) == [MAIN_KEY] else parts


class _Moments(nn.Module):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, mean: Any, variance: Any, like: Tensor) -> None:
        super().__init__()
        for name, value in (("running_mean", mean), ("running_var", variance)):
            self.register_buffer(name, torch.as_tensor(value).detach().to(like, copy=True))


def _moments_by_key(obs_rms: Any) -> dict[str, tuple[Any, Any]]:
    if obs_rms is None:
        return {}
    if isinstance(obs_rms, nn.ModuleDict):
        obs_rms = dict(obs_rms.items())
    if (pair := _moments(obs_rms)) is not None:
        return {MAIN_KEY: pair}
    if not isinstance(obs_rms, Mapping):
        raise ValueError(_no_moments(type(obs_rms).__name__))

    by_key: dict[str, Any] = {}
    for name, item in obs_rms.items():
        key, dot, field = name.rpartition(".")
        if dot:
            by_key.setdefault(key, {})[field] = item
        elif not isinstance(item, nn.Module) or item.state_dict() or _moments(item):
            by_key[name] = item  # What is skipped is mineral's Identity, which has no state.
    pairs = {}
    for key, item in by_key.items():
        if (pair := _moments(item)) is None:
            raise ValueError(_no_moments(f"neither under {key!r}"))
        pairs[key] = pair
    return pairs


def _moments(statistics: Any) -> tuple[Any, Any] | None:
    for names in _MOMENT_NAMES:
        if isinstance(statistics, Mapping):
            mean, variance = (statistics.get(name) for name in names)
        else:
            mean, variance = (getattr(statistics, name, None) for name in names)
        if hasattr(mean, "shape") and hasattr(variance, "shape"):
            return mean, variance
    return None


def _no_moments(found: str) -> str:
    return f"obs_rms needs running_mean and running_var, or mean and var; found {found}"


class MineralActor(nn.Module):
    """The architecture of mineral's actor, so that its checkpoints load without mineral.

    A checkpoint records neither the activation nor the range of the log-std: give the ones that
    it was trained with. It applies no tanh; set `squash: 1` for BPTT, SHAC and SAPO alike.
    """

    @checked
    def __init__(
        self,
        observation_size: ObservationSize,
        action_size: Size,
        hidden: Widths = (128, 64, 32),
        activation: Activation = "elu",
        std: Literal["free", "state"] = "free",
        log_std_range: tuple[Real, Real] | None = None,
    ) -> None:
        super().__init__()
        self.log_std_range = log_std_range
        by_key = observation_size if isinstance(observation_size, dict) else {}
        widths = [by_key.get(MAIN_KEY, feature_count(observation_size)), *hidden]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), ACTIVATIONS[activation]()]
        self.actor_mlp = nn.ModuleDict({"mlp": nn.Sequential(*layers)})
        self.mu = nn.Linear(widths[-1], action_size)
        self.sigma: nn.Linear | nn.Parameter = (
            nn.Linear(widths[-1], action_size)
            if std == "state"
            else nn.Parameter(torch.full((action_size,), -1.0))
        )

    def forward(self, observation: Observation) -> tuple[Tensor, Tensor]:
        if isinstance(observation, Mapping) and MAIN_KEY in observation:
            observation = observation[MAIN_KEY]
        hidden = self.actor_mlp["mlp"](features(observation))
        mean = self.mu(hidden)
        log_std = self.sigma if isinstance(self.sigma, Tensor) else self.sigma(hidden)
        if self.log_std_range is not None:
            log_std = log_std.clamp(*self.log_std_range)
        return mean, log_std.exp().expand_as(mean)
