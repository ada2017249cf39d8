"""Put saved weights into a policy that the user has built.

A checkpoint loads whole or not at all: a policy that ran with some of its weights, or without the
normaliser it was trained with, would give plausible and wrong numbers.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from torch import Tensor, nn

from ..actors import Normalized
from ..adapters.brax_envs import require
from ..adapters.jax_policy import JaxPolicy
from ..normalizers import EPSILON, STATISTICS, Normalizer, attach_statistics, normalizers_by_key
from . import mineral
from .files import WEIGHT_KEYS, is_state_dict, read_torch, unwrapped, whole_policy
from .leftovers import refuse_leftovers, without
from .pickles import read_pickle
from .trained import is_from_training

_TORCH_SAVE, _PICKLE = b"PK", b"\x80"


def load_checkpoint(
    policy: nn.Module, content: bytes, *, unpickle: bool = False, ignore: Sequence[str] = ()
) -> nn.Module:
    """The policy with the checkpoint's weights, inside `Normalized` if it has statistics.

    The weights are loaded in place. A pickled module, which needs `unpickle`, replaces the policy.
    `ignore` names entries beside the weights on which the actions do not depend.
    """
    if isinstance(policy, JaxPolicy) and not content.startswith(_TORCH_SAVE):
        return _load_weights(policy, _pytree_weights(policy, content))
    saved = without(read_torch(content, unpickle), ignore)
    if (module := whole_policy(saved)) is not None:
        like = next(policy.parameters(), None)
        module = module if like is None else module.to(like.device, like.dtype)
        if isinstance(policy, Normalized) and _is_network_alone(policy, module.state_dict()):
            return _rewrapped(policy, module, policy.obs_rms)
        return module
    saved = saved["policy"] if is_from_training(saved) else saved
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


def _pytree_weights(policy: JaxPolicy, content: bytes) -> Mapping[str, Any]:
    """Flax's msgpack, or a pickle of dicts of arrays, by the names that a `JaxPolicy` gives."""
    if content.startswith(_PICKLE):
        params = read_pickle(content)
    else:
        require("flax", "flax")
        from flax.serialization import msgpack_restore

        params = msgpack_restore(content)
    # Flax's users save a module's variables, or their "params" alone.
    if isinstance(params, Mapping) and "params" in policy.params and "params" not in params:
        params = {"params": params}
    return JaxPolicy(policy.network.apply, params).state_dict()


def _is_whole_wrapper(weights: Mapping[str, Any]) -> bool:
    return any(name.startswith("network.") for name in unwrapped(weights))


def _is_network_alone(policy: Normalized, weights: Mapping[str, Any]) -> bool:
    """Whether these are the weights of the inner network, and no encoder is left without any."""
    return not _is_whole_wrapper(weights) and not (policy.encoder and policy.encoder.state_dict())


def _load_parts(policy: nn.Module, saved: Mapping[str, Any], key: str) -> nn.Module:
    """A layout that keeps the weights beside statistics, an encoder or an optimizer's state."""
    names, statistics = _statistics(saved)
    if _is_copy(statistics, saved[key], policy):
        statistics = {}
    if isinstance(policy, Normalized) and _is_whole_wrapper(saved[key]):
        refuse_leftovers(saved, [key, *([] if statistics else names)])
        return _load_weights(policy, saved[key])
    refuse_leftovers(saved, [key, *names, *mineral.ENCODERS])
    wrapper = policy if isinstance(policy, Normalized) else Normalized(policy)
    encoder = mineral.actors_encoder(saved)
    if wrapper.encoder is not None:
        _load_weights(wrapper.encoder, encoder, "encoder")
    elif encoder:
        raise ValueError(
            "the checkpoint has an encoder's weights and the policy has no encoder; "
            "return gradsweep.Normalized(actor, encoder=...) from the policy's factory"
        )
    _load_weights(wrapper.network, saved[key])
    if not statistics:
        return wrapper if "obs_rms" in saved and not saved["obs_rms"] else policy
    # A state dict holds no epsilon and no clamp, so they come from the policy or the trainer.
    for name, own in normalizers_by_key(wrapper.obs_rms, verify=False).items():
        if new := statistics.get(name):
            new.epsilon = own.epsilon if new.epsilon == EPSILON else new.epsilon
            new.bounds = new.bounds or own.bounds
    return _rewrapped(wrapper, wrapper.network, mineral.with_constants(statistics, saved))


def _rewrapped(wrapper: Normalized, network: nn.Module, statistics: Any) -> Normalized:
    return Normalized(
        network, statistics, encoder=wrapper.encoder, epsilon=wrapper.epsilon, clip=wrapper.clip
    )


def _statistics(saved: Mapping[str, Any]) -> tuple[list[str], dict[str, Normalizer]]:
    """The entries that hold the observation's statistics, and the normalisers that they make."""
    if saved.get("obs_rms") is not None:
        return ["obs_rms"], normalizers_by_key(saved["obs_rms"])
    for subject, spread in product(("obs", "observation", "state"), ("std", "var")):
        names = {"mean": f"{subject}_mean", spread: f"{subject}_{spread}"}
        if all(saved.get(name) is not None for name in names.values()):
            moments = {field: saved[name] for field, name in names.items()}
            return list(names.values()), normalizers_by_key(moments)
    return [], {}


def _is_copy(
    statistics: dict[str, Normalizer], weights: Mapping[str, Any], policy: nn.Module
) -> bool:
    """Whether the policy holds these statistics as constants, and so applies them itself."""
    trained = {name.rpartition(".")[2] for name, x in policy.named_parameters() if x.requires_grad}
    held = [x for name, x in weights.items() if name.rpartition(".")[2] not in trained]

    def is_held(*forms: Tensor) -> bool:
        pairs = product(forms, (x.flatten().double() for x in held if isinstance(x, Tensor)))
        return any(a.numel() == len(b) and a.flatten().double().allclose(b) for a, b in pairs)

    means = [is_held(x.running_mean) for x in statistics.values() if x.running_mean.any()]
    variances = [x.running_var for x in statistics.values() if (x.running_var != 1).any()]
    found = {*means, *(is_held(x, x.sqrt(), x.rsqrt()) for x in variances)}
    if len(found) > 1:
        raise ValueError(
            "the policy's own buffers hold only part of the statistics that were saved beside it, "
            "so it is not clear who applies them. If the policy does, name them in `ignore`"
        )
    return found == {True}


def _load_weights(module: nn.Module, weights: Mapping[str, Any], role: str = "policy") -> nn.Module:
    if set(STATISTICS) <= weights.keys() - module.state_dict().keys():  # From `train.critic`.
        _load_weights(module, {k: x for k, x in weights.items() if k not in STATISTICS}, role)
        attach_statistics(module, weights)
        return module
    state = module.state_dict()
    wanted = unwrapped(state)
    if weights.keys() == state.keys():
        wanted = state
    else:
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
    module.load_state_dict({own: weights[name] for own, name in zip(state, wanted, strict=True)})
    return module
