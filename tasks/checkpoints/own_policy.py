"""Put the weights that `torch.save` wrote into a policy that the user has built.

A checkpoint loads whole or not at all: a policy that ran with some of its weights, or without the
normaliser it was trained with, would give plausible and wrong numbers.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..actors import Normalized
from ..adapters.jax_policy import JaxPolicy
from ..normalizers import Normalizer, normalizers_by_key
from .files import WEIGHT_KEYS, is_state_dict, read_torch, unwrapped
from .jax_params import holds_pytree, saved_weights

_NORMALISER = re.compile(r"rms|norm(ali[sz]|_state|$)|running_mean")
_NOT_OBSERVATIONS = re.compile(r"ret|rew|val|critic|grad|optim|prop")
_DIFFRL_OBS_RMS = {2: 1, 5: 3}  # Its place in the lists that BPTT and SHAC save, by their length.
# The epsilon and the bounds of mineral's PPO and SAC, by keys that only their checkpoints have.
_CLAMPING_TRAINERS = {
    ("mini_epoch", "value_rms"): (1e-5, (-5.0, 5.0)),
    ("mini_epoch", "actor_target"): (1e-4, (-5.0, 5.0)),
}


def load_checkpoint(policy: nn.Module, content: bytes, *, unpickle: bool = False) -> nn.Module:
    """The policy with the checkpoint's weights, inside `Normalized` if it has an `obs_rms`.

    The weights are loaded in place. A pickled module, which needs `unpickle`, replaces the policy.
    """
    if isinstance(policy, JaxPolicy) and holds_pytree(content):
        return _load_weights(policy, saved_weights(policy, content))
    saved = read_torch(content, unpickle)
    if isinstance(saved, list | tuple) and len(saved) in _DIFFRL_OBS_RMS and _is_diffrl(saved):
        return Normalized(_placed_like(policy, saved[0]), saved[_DIFFRL_OBS_RMS[len(saved)]])
    if isinstance(saved, nn.Module):
        return _placed_like(policy, saved)
    if is_state_dict(saved):
        if isinstance(policy, Normalized) and _is_network_alone(policy, saved):
            _load_weights(policy.network, saved)
            return policy
        return _load_weights(policy, saved)
    if isinstance(saved, Mapping):
        for key in WEIGHT_KEYS:
            if is_state_dict(saved.get(key)):
                return _load_parts(policy, saved, key)
    found = f"the keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
    raise ValueError(
        f"a checkpoint must be a state dict, or hold one under one of {WEIGHT_KEYS}; "
        f"found {found}. For any other layout, give your own loader"
    )


def _is_diffrl(saved: Any) -> bool:
    statistics = saved[_DIFFRL_OBS_RMS[len(saved)]]
    return isinstance(saved[0], nn.Module) and (statistics is None or hasattr(statistics, "var"))


def _is_network_alone(policy: Normalized, weights: Mapping[str, Any]) -> bool:
    """Whether these are the weights of the inner network, and no encoder is left without any."""
    inner = not any(name.startswith("network.") for name in unwrapped(weights))
    return inner and not (policy.encoder and policy.encoder.state_dict())


def _placed_like(policy: nn.Module, module: nn.Module) -> nn.Module:
    like = next(policy.parameters(), None)
    return module if like is None else module.to(like.device, like.dtype)


def _load_parts(policy: nn.Module, saved: Mapping[str, Any], key: str) -> nn.Module:
    """mineral's layout, and any other that keeps the weights beside an optimizer's state."""
    for name in map(str, saved):
        unknown = name != "obs_rms" and isinstance(saved.get(name), Mapping)
        if unknown and _NORMALISER.search(name) and not _NOT_OBSERVATIONS.search(name):
            raise ValueError(
                f"the checkpoint's {name!r} looks like an observation normaliser, and only "
                "'obs_rms' is understood. For rsl_rl and TorchRL write `policy: saved`; or give "
                "your own loader, which can use gradsweep.Normalized"
            )
    wrapper = policy if isinstance(policy, Normalized) else Normalized(policy)
    if any(name.startswith("network.") for name in saved[key]) and wrapper is policy:
        return _load_weights(policy, saved[key])

    # With `share_encoder: False`, mineral's "encoder" is the critic's.
    encoder = saved.get("actor_encoder") or saved.get("encoder") or {}
    if wrapper.encoder is not None:
        _load_weights(wrapper.encoder, encoder, "encoder")
    elif encoder:
        raise ValueError(
            "the checkpoint has an encoder's weights and the policy has no encoder; "
            "return gradsweep.Normalized(actor, encoder=...) from the policy's factory"
        )
    _load_weights(wrapper.network, saved[key])
    if not saved.get("obs_rms"):
        return wrapper if "obs_rms" in saved else policy
    return Normalized(
        wrapper.network,
        _normalizers(saved, wrapper),
        encoder=wrapper.encoder,
        epsilon=wrapper.epsilon,
        clip=wrapper.clip,
    )


def _normalizers(saved: Mapping[str, Any], wrapper: Normalized) -> dict[str, Normalizer]:
    """A state dict holds no epsilon and no clamp, so they come from the policy or the trainer."""
    normalizers = normalizers_by_key(saved["obs_rms"])
    for key, normalizer in normalizers.items():
        if key in wrapper.obs_rms:
            own = wrapper.obs_rms[key]
            assert isinstance(own, Normalizer)
            normalizer.epsilon, normalizer.bounds = own.epsilon, own.bounds
        for marks, constants in _CLAMPING_TRAINERS.items():
            if saved.keys() >= set(marks):
                normalizer.epsilon, normalizer.bounds = constants
    return normalizers


def _load_weights(module: nn.Module, weights: Mapping[str, Any], role: str = "policy") -> nn.Module:
    wanted = module.state_dict()
    if weights.keys() != wanted.keys():
        weights = unwrapped(weights)
    faults = [f"it lacks {name}" for name in wanted if name not in weights]
    faults += [f"the {role} has no {name}" for name in weights if name not in wanted]
    faults += [
        f"{name} is {list(weights[name].shape)} there and {list(value.shape)} in the {role}"
        for name, value in wanted.items()
        if isinstance(value, Tensor) and name in weights and weights[name].shape != value.shape
    ]
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise ValueError(f"the checkpoint does not fit the {role}: {'; '.join(faults[:4])}{more}")
    module.load_state_dict(weights)
    return module
