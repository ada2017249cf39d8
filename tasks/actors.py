"""Actors as DiffRL and mineral train them: normalised observations, an encoder, then a network."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import (
    Independent,
    Normal,
    TransformedDistribution,
    constraints,
    transforms,
)

from .normalizers import MAIN_KEY, normalizers_by_key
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

_ENCODED_KEY = "z"  # The entry of a MultiEncoder's output that mineral's networks read


class Normalized(nn.Module):
    """An actor or a critic behind a frozen observation normaliser and an optional encoder.

    Each observation becomes `(x - mean) / sqrt(var + epsilon)`, and is then clamped.

    Args:
        network: A module. Of DiffRL's sampling actor and TorchRL's probabilistic one, the
            distribution is taken in place of a sample.
        obs_rms: A normaliser of mineral, DiffRL, Stable-Baselines3, rsl_rl or TorchRL, or anything
            with `running_mean` and `running_var` (or `mean` and `var`); a dict of those by
            observation key; or the state dict of either. The statistics are copied, so later
            updates do not reach this module. Keys without statistics pass unchanged.
        encoder: A module that takes the dict of observations, or a dict of modules, one a key,
            whose outputs are joined in that dict's order. A plain tensor has the key "obs".
        epsilon: By default the normaliser's own, or 1e-5 if it has none.
        clip: Clamp to [-clip, clip]. By default the normaliser's own range, if it has one.
    """

    def __init__(
        self,
        network: nn.Module,
        obs_rms: Any = None,
        *,
        encoder: nn.Module | Mapping[str, nn.Module] | None = None,
        epsilon: float | None = None,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        self.epsilon, self.clip = epsilon, clip
        normalizers = normalizers_by_key(obs_rms, verify=epsilon is None and clip is None)
        for normalizer in normalizers.values():
            normalizer.epsilon = normalizer.epsilon if epsilon is None else epsilon
            normalizer.bounds = normalizer.bounds if clip is None else (-clip, clip)
        like = next(network.parameters(), torch.empty(0))
        self.obs_rms = nn.ModuleDict(normalizers).to(like)
        self.encoder = nn.ModuleDict(encoder) if isinstance(encoder, Mapping) else encoder
        self.network = network
        # DiffRL's stochastic actor returns a sample, with noise of its own, unless asked not to.
        self._samples = (
            isinstance(getattr(network, "logstd", None), Tensor)
            and "deterministic" in inspect.signature(network.forward).parameters
        )
        self._takes_tensordict = is_tensordict_module(network)
        self._takes_tensor = _takes_tensor(network)

    @property
    def initial_state(self) -> Callable[[int], Any]:
        """Present only if the network is recurrent."""
        return self.network.initial_state  # type: ignore[return-value]

    def forward(self, observation: Observation, *state: Any) -> Any:
        inputs = self._encode(self._normalize(observation))
        network: Any = self.network
        if self._samples:
            return network(inputs, deterministic=True), network.logstd.exp()
        if self._takes_tensordict:
            return _through_tensordict(network, inputs)
        return network(inputs, *state)

    def _normalize(self, observation: Observation) -> dict[str, Tensor]:
        parts = dict(observation) if isinstance(observation, Mapping) else {MAIN_KEY: observation}
        for key, normalizer in self.obs_rms.items():
            if key not in parts:
                raise ValueError(
                    f"obs_rms has statistics for {key!r}, but the observation has {list(parts)}"
                )
            parts[key] = normalizer(parts[key])
        return parts

    def _encode(self, parts: dict[str, Tensor]) -> Any:
        if isinstance(self.encoder, nn.ModuleDict):
            codes = [features(encoder(parts[key])) for key, encoder in self.encoder.items()]
            return torch.cat(codes, -1)
        if self.encoder is None:
            return parts[MAIN_KEY] if list(parts) == [MAIN_KEY] else parts
        code = self.encoder(parts)
        is_keyed = isinstance(code, Mapping) and _ENCODED_KEY in code
        return code[_ENCODED_KEY] if is_keyed and self._takes_tensor else code


class ClampTransform(transforms.Transform):
    """It has no inverse. An analysis needs none, since it scores the sample before the clamp."""

    domain = codomain = constraints.real

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__()
        self.low, self.high = low, high

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


def is_tensordict_module(module: Any) -> bool:
    return any(cls.__name__ == "TensorDictModuleBase" for cls in type(module).__mro__)


def _takes_tensor(network: nn.Module) -> bool:
    """A class of the user's own may want an encoder's whole output. Torch's and ours do not."""
    while type(network) is nn.Sequential and len(network):
        network = network[0]
    return type(network).__module__.startswith(("torch.nn.", "gradsweep."))


def _through_tensordict(module: Any, inputs: Observation) -> Any:
    from tensordict import TensorDict

    keys = list(module.in_keys)
    names = [key if isinstance(key, str) else "_".join(key) for key in keys]  # As in TorchRLEnv
    parts = inputs if isinstance(inputs, Mapping) else {names[0]: inputs}
    if not set(names) <= set(parts):
        raise ValueError(f"the TorchRL module reads {names}, but the observation has {list(parts)}")
    entries = {key: parts[name] for key, name in zip(keys, names, strict=True)}
    data = TensorDict(entries, [len(parts[names[0]])])
    samplers = [part for part in module.modules() if hasattr(part, "distribution_class")]
    if not samplers:
        return module(data)[_output_key(module)]
    return _within_spec(module.get_dist(data), samplers[-1])


def _output_key(module: Any) -> Any:
    """The last entry that it writes, if that is the action or the others only lead up to it."""
    *earlier, last = module.out_keys
    read = {key for part in module.modules() for key in getattr(part, "in_keys", ())}
    if last != "action" and not read.issuperset(earlier):
        raise ValueError(
            f"the TorchRL module writes {module.out_keys}, and it is not clear which is its "
            "output. Give the ProbabilisticActor around it, or the part that writes only the "
            "action or only the value"
        )
    return last


def _within_spec(distribution: Any, sampler: Any) -> Any:
    """With `safe=True`, TorchRL clamps each sample to its spec, outside the distribution."""
    box: Any = sampler.spec[sampler.out_keys[0]].space if getattr(sampler, "safe", False) else None
    if not hasattr(box, "low"):
        return distribution
    inner = (
        distribution if type(distribution) is Normal else getattr(distribution, "base_dist", None)
    )
    if isinstance(distribution, Normal | Independent) and type(inner) is Normal:
        clamp = ClampTransform(box.low.to(inner.loc), box.high.to(inner.loc))
        return TransformedDistribution(inner, [clamp], validate_args=False)
    low, high = (torch.as_tensor(getattr(distribution, x, torch.nan)) for x in ("low", "high"))
    if not ((low >= box.low.to(low.device)) & (high <= box.high.to(high.device))).all():
        raise ValueError(
            f"the actor has safe=True, and a {type(distribution).__name__} cannot be clamped to "
            "its spec. Build it with safe=False, and clamp the action in the simulator"
        )
    return distribution


class MineralActor(nn.Module):
    """The architecture of mineral's actor, so that its checkpoints load without mineral.

    A checkpoint records neither the activation nor the range of the log-std: give the ones that
    it was trained with, or let `load_agent` read them from the run's configuration. It applies no
    tanh; set `squash: 1` for BPTT, SHAC and SAPO alike.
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
