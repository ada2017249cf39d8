"""TorchRL's actors: a pickled one as it is, or a perceptron from its state dict."""

import math
import os
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..actors import Normalized, is_tensordict_module
from ..normalizers import MAIN_KEY, normalizers_by_key
from .agent import Agent, Options
from .files import WEIGHT_KEYS, is_state_dict, read_torch
from .leftovers import refuse_leftovers
from .networks import GaussianActor, Join, Squash, Std
from .weights import Weights, activation_named

_FREE_STD = "state_independent_scale"
_STD_RANGE = (1e-4, math.inf)
_ACTORS_NAME = re.compile(r"(_orig_mod\.|module\.)*module\.0\.(_orig_mod\.)?module\.")
_COUNTERS = ("epoch", "iteration", "iter", "step")


def wrote(saved: Any) -> bool:
    return _actor_in(saved) is not None


def load(saved: Any, options: Options) -> Agent:
    actor = _actor_in(saved)
    beside = {} if actor is saved else {k: v for k, v in saved.items() if v is not actor}
    epoch = next((beside[name] for name in _COUNTERS if isinstance(beside.get(name), int)), None)
    if isinstance(actor, nn.Module):
        options.allow("a pickled TorchRL actor", "normalizer", "keys")
    else:
        names = ("normalizer", "activation", "keys", "distribution", "bounds")
        options.allow("a state dict of TorchRL", *names, "std_mapping", "std_range")
        actor = _rebuilt(Weights(actor), options)
    statistics = _statistics(options.normalizer, beside, options.unpickle)
    refuse_leftovers(
        beside, [name + x for name, _ in _transforms(beside) for x in ("", "loc", "scale")]
    )
    if len(keys := getattr(actor, "in_keys", ())) > 1:
        options.allow(f"an actor that reads {keys} by name", "normalizer")
        if statistics is not None:
            raise ValueError(
                f"the actor reads {keys}, and a saved normaliser does not say which of "
                "them it is for; use gradsweep.Normalized(actor, {key: normaliser})"
            )
        return Agent(Normalized(actor), epoch=epoch)
    layers = OrderedDict(join=Join(options.keys), actor=Normalized(actor, statistics))
    return Agent(nn.Sequential(layers), epoch=epoch)


def _actor_in(saved: Any) -> Any:
    named: list[Any] = [saved.get(key) for key in WEIGHT_KEYS] if isinstance(saved, Mapping) else []
    for candidate in (saved, *named):
        is_weights = is_state_dict(candidate) and all(map(_ACTORS_NAME.match, map(str, candidate)))
        if is_weights or is_tensordict_module(candidate):
            return candidate
    return None


def _rebuilt(weights: Weights, options: Options) -> nn.Module:
    free = weights.find(rf"\.{_FREE_STD}$")
    needed = ["activation", "distribution"]
    needed += ["bounds"] if options.distribution != "normal" else []
    needed += [] if free else ["std_mapping", "std_range"]
    if missing := [name for name in needed if getattr(options, name) is None]:
        raise ValueError(
            f"a state dict of TorchRL does not record {', '.join(missing)}. Give them as in "
            "training; TorchRL's defaults would be activation: tanh, distribution: tanh_normal, "
            "bounds: [-1, 1], std_mapping: biased_softplus_1.0, std_range: [1e-4, .inf]. Or save "
            "the actor itself, with torch.save(actor, path)"
        )
    if options.distribution == "normal" and options.bounds:
        raise ValueError("`bounds` are those of a tanh_normal; a normal distribution has none")
    assert options.activation is not None
    first = weights.find(r"\.0\.weight$")
    prefix = re.sub(r"\.0\.weight$", "", first[0]) if first else "0"
    mean = weights.perceptron(prefix, activation_named(options.activation), plain_last=True)
    std = weights.take(free[0]) if free else None
    weights.finish()
    to_std = Std(options.std_mapping or "exp", *(options.std_range or _STD_RANGE))
    bounds = [Squash(*options.bounds)] if options.bounds else []
    return GaussianActor(nn.Identity(), mean, std, to_std, bounds)


def _statistics(given: Any, beside: Mapping[str, Any], unpickle: bool) -> Any:
    """The ObservationNorm that was given, or else the one that was saved beside the actor."""
    if given is False:
        return None
    source = beside if given is None else given
    if isinstance(given, str | os.PathLike):
        source = read_torch(Path(given).read_bytes(), unpickle)
    transforms = dict(_transforms(source)).values()
    if len(found := [x for x in transforms if x]) < len(transforms):
        raise ValueError(
            "the checkpoint holds a VecNorm, whose state lacks its decay and its eps. Save "
            "vecnorm.to_observation_norm().state_dict() and give that file as `normalizer`, "
            "or give `normalizer: false` if the environment applies it"
        )
    # A RewardScaling has the same entries, with one number in each.
    vectors = [transform for transform in found if transform["loc"].numel() > 1]
    if len(vectors) == 1 or (given is not None and len(found) == 1):
        return normalizers_by_key((vectors or found)[0])[MAIN_KEY]
    if found or given is not None:
        raise ValueError(
            f"{len(found)} saved transforms have a loc and a scale, and it is not clear which "
            "one normalises the observation. Give `normalizer`, a file with that ObservationNorm's "
            "state dict alone, or `normalizer: false` if the environment applies it"
        )
    return None


def _transforms(source: Any, path: str = "") -> Iterator[tuple[str, dict[str, Tensor] | None]]:
    """Each affine transform's prefix and entries; or a VecNorm's name and None."""
    state = source.state_dict() if isinstance(source, nn.Module) else source
    for name, value in state.items() if isinstance(state, Mapping) else ():
        if str(name).endswith("standard_normal"):
            prefix = name.removesuffix("standard_normal")
            yield path + prefix, {x: state[prefix + x] for x in ("loc", "scale", "standard_normal")}
        elif str(name).endswith("_extra_state") and "loc" in str(list(value or ())):
            yield path + name, None
        else:
            yield from _transforms(value, f"{path}{name}.")
