"""The perceptron actors of rsl_rl 2 to 6."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..normalizers import MAIN_KEY, normalizers_by_key
from .agent import Agent, Options
from .leftovers import refuse_leftovers
from .networks import Clamp, GaussianActor, Join, Squash, Std
from .weights import Weights, activation_named

_FREE_STDS = {
    "std": "none",
    "log_std": "exp",
    "distribution.std_param": "none",
    "distribution.log_std_param": "exp",
}
_STD_RANGE = (1e-6, 1e6)
_SQUASHED_STD_RANGE = (math.exp(-5), math.exp(2))


def wrote(saved: Any) -> bool:
    has_weights = isinstance(saved, Mapping) and saved.keys() & {
        "model_state_dict",
        "actor_state_dict",
    }
    return bool(has_weights) and saved.keys() >= {"iter", "infos"}


def load(saved: Mapping[str, Any], options: Options) -> Agent:
    names = ("activation", "keys", "bounds", "std_mapping", "std_range", "learn_std")
    options.allow("a checkpoint of rsl_rl", *names)
    if options.activation is None:
        raise ValueError(
            "a checkpoint of rsl_rl does not record the activation. Give `activation` as in the "
            "training's configuration, where the default is elu"
        )
    # Up to version 3, one model holds the actor and the critic.
    is_joint = "model_state_dict" in saved
    weights = Weights(saved[entry := "model_state_dict" if is_joint else "actor_state_dict"])
    statistics = weights.take_all("actor_obs_normalizer" if is_joint else "obs_normalizer")
    refuse_leftovers(saved, [entry] if statistics else [entry, "obs_norm_state_dict"])
    normalizers = normalizers_by_key(statistics or saved.get("obs_norm_state_dict"))
    activation = activation_named(options.activation)
    mean = weights.perceptron("actor" if is_joint else "mlp", activation, plain_last=True)
    actor = _actor(weights, mean, options, saved.get("optimizer_state_dict") or {})
    weights.finish("critic", "critic_obs_normalizer")
    layers = OrderedDict(
        join=Join(options.keys), normalizer=normalizers.get(MAIN_KEY, nn.Identity()), actor=actor
    )
    return Agent(nn.Sequential(layers), epoch=saved["iter"])


def _actor(
    weights: Weights, mean: nn.Module, options: Options, optimizer: Mapping[str, Any]
) -> nn.Module:
    bounds: list[Squash] = [Clamp(*options.bounds)] if options.bounds else []
    std, mapping, std_range = None, options.std_mapping, _STD_RANGE
    recorded = None
    if name := next((name for name in _FREE_STDS if name in weights), None):
        std, recorded = weights.take(name), _FREE_STDS[name]
    elif "distribution.range_scale" in weights:
        half, middle = (weights.take(f"distribution.range_{part}") for part in ("scale", "offset"))
        bounds.insert(0, Squash(middle - half, middle + half))
        recorded, std_range = "tanh_range", _SQUASHED_STD_RANGE
    if recorded and mapping not in (None, recorded):
        raise ValueError(f"the checkpoint shows that std_mapping is {recorded}; leave it out")
    if (mapping := recorded or mapping) is None:
        raise ValueError(
            "the checkpoint has no std of its own. If the actor's network gives one, say how: "
            "`std_mapping` is none for rsl_rl's type 'scalar', and exp for 'log'. A Beta "
            "distribution and a deterministic actor cannot be rebuilt"
        )
    to_std = Std(mapping, *(options.std_range or std_range))
    actor = GaussianActor(nn.Identity(), mean, std, to_std, bounds)
    if isinstance(actor.std, Tensor):
        actor.std.requires_grad_(_learns(str(name), actor.std, optimizer, options.learn_std))
    elif options.learn_std is not None:
        raise ValueError("`learn_std` is for a free std, and this actor's network gives its std")
    return actor


def _learns(name: str, std: Tensor, optimizer: Mapping[str, Any], given: bool | None) -> bool:
    """Whether the std was trained. It is saved as a weight even with `learn_std=False`."""
    if given is not None:
        return given
    if state := optimizer.get("state"):
        # The std is the first parameter, and one that never had a gradient has no state.
        return any(getattr(x, "shape", None) == std.shape for x in state.get(0, {}).values())
    # Only the class of version 5 can fix its std, and then with one value for all actions.
    if name.startswith("distribution.") and (std == std[0]).all():
        raise ValueError(
            "the checkpoint has no optimizer's state to show whether the std was trained. Give "
            "`learn_std` as in the training's configuration, where the default is true"
        )
    return True
