"""Put the weights that `torch.save` wrote into a policy.

A checkpoint loads whole or not at all: a policy that ran with some of its weights, or without the
normaliser it was trained with, would give plausible and wrong numbers.
"""

import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .actors import Normalized

_WEIGHT_KEYS = (
    "actor",
    "policy",
    "model",
    "state_dict",
    "actor_state_dict",
    "policy_state_dict",
    "model_state_dict",
)
_WRAPPER_PREFIXES = re.compile(r"^module\.|(?<![^.])_orig_mod\.")  # DataParallel, torch.compile
_NORMALISER = re.compile(r"rms|norm(ali[sz]|_state|$)|running_mean")
_NOT_OBSERVATIONS = re.compile(r"ret|rew|val|critic|grad|optim|prop")
_DIFFRL_OBS_RMS = {2: 1, 5: 3}  # Its place in the lists that BPTT and SHAC save, by their length.


def load_checkpoint(policy: nn.Module, content: bytes, *, unpickle: bool = False) -> nn.Module:
    """The policy with the checkpoint's weights, inside `Normalized` if it has an `obs_rms`.

    The weights are loaded in place. A pickled module, which needs `unpickle`, replaces the policy.
    """
    saved = _read(content, unpickle)
    if isinstance(saved, list | tuple) and len(saved) in _DIFFRL_OBS_RMS and _is_diffrl(saved):
        return Normalized(_placed_like(policy, saved[0]), saved[_DIFFRL_OBS_RMS[len(saved)]])
    if isinstance(saved, nn.Module):
        return _placed_like(policy, saved)
    if _is_state_dict(saved):
        return _load_weights(policy, saved)
    if isinstance(saved, Mapping):
        for key in _WEIGHT_KEYS:
            if _is_state_dict(saved.get(key)):
                return _load_parts(policy, saved, key)
    found = f"the keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
    raise ValueError(
        f"a checkpoint must be a state dict, or hold one under one of {_WEIGHT_KEYS}; "
        f"found {found}. For any other layout, give your own loader"
    )


def _read(content: bytes, unpickle: bool) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=not unpickle)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"the checkpoint's classes cannot be imported here: {error}") from error
    except Exception as error:  # A damaged file fails in many ways, from KeyError to OSError.
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed and isinstance(error, pickle.UnpicklingError):
            raise ValueError(
                f"the checkpoint holds a pickled {needed[1]}, and loading that can run any code. "
                "If you trust the file, set `unpickle: true`"
            ) from None
        raise ValueError(
            f"the checkpoint ({len(content)} bytes) is cut short or was not written by torch.save"
        ) from error


def _is_state_dict(saved: Any) -> bool:
    return (
        isinstance(saved, Mapping)
        and len(saved) > 0
        and all(isinstance(v, Tensor) or str(k).endswith("_extra_state") for k, v in saved.items())
    )


def _is_diffrl(saved: Any) -> bool:
    statistics = saved[_DIFFRL_OBS_RMS[len(saved)]]
    return isinstance(saved[0], nn.Module) and (statistics is None or hasattr(statistics, "var"))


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
                "'obs_rms' is understood. Give your own loader, which can use gradsweep.Normalized"
            )
    wrapper = policy if isinstance(policy, Normalized) else Normalized(policy)
    if any(name.startswith("network.") for name in saved[key]) and wrapper is policy:
        return _load_weights(policy, saved[key])

    if wrapper.encoder is not None:
        _load_weights(wrapper.encoder, saved.get("encoder") or {}, "encoder")
    elif saved.get("encoder"):
        raise ValueError(
            "the checkpoint has an encoder's weights and the policy has no encoder; "
            "return gradsweep.Normalized(actor, encoder=...) from the policy's factory"
        )
    _load_weights(wrapper.network, saved[key])
    if not saved.get("obs_rms"):
        return wrapper if "obs_rms" in saved else policy
    return Normalized(
        wrapper.network,
        saved["obs_rms"],
        encoder=wrapper.encoder,
        epsilon=wrapper.epsilon,
        clip=wrapper.clip,
    )


def _load_weights(module: nn.Module, weights: Mapping[str, Any], role: str = "policy") -> nn.Module:
    wanted = module.state_dict()
    if weights.keys() != wanted.keys():
        weights = {_WRAPPER_PREFIXES.sub("", name): value for name, value in weights.items()}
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
