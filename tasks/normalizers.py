"""Observation statistics: those of a training, and other libraries' in one frozen form."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .core.torch_private import pytree_paths
from .core.trees import Tree, tree_map

MAIN_KEY = "obs"  # mineral's key for an observation that is a plain tensor
EPSILON = 1e-5  # mineral's and DiffRL's
STATISTICS = ("observation_mean", "observation_var", "observation_count")
"""The buffers in which a training leaves its statistics on a policy or a critic."""

Bounds = tuple[float, float]

_MOMENT_NAMES = (("running_mean", "running_var"), ("mean", "var"))
_KNOWN_ENTRIES = re.compile(
    r"(running_)?(mean|var|count)|std|n|eps(ilon)?|clip(_obs)?|with_clamp|clamp_range|shape"
)
_RSL_RL_EPSILON = 1e-2
_PROBES = (-1000.0, -1.0, 1.0, 1000.0)  # In stds from the mean: the outer ones meet any clamp.


class Normalizer(nn.Module):
    """`(x - mean) / sqrt(variance + epsilon)`, clamped to `bounds`. The statistics are copied."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self, mean: Any, variance: Any, epsilon: float = EPSILON, bounds: Bounds | None = None
    ) -> None:
        super().__init__()
        self.epsilon, self.bounds = epsilon, bounds
        for name, value in (("running_mean", mean), ("running_var", variance)):
            self.register_buffer(name, torch.as_tensor(value).detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.running_mean) / (self.running_var + self.epsilon).sqrt()
        return x if self.bounds is None else x.clamp(*self.bounds)


def as_vector(observation: Tree) -> Tensor:
    """[row, entry], in the order of the keys."""
    return torch.cat([x.reshape(len(x), -1) for _, x in _by_key(observation)], 1)


def standardized(observation: Tree, mean: Tensor, scale: Tensor) -> Tree:
    """`mean` and `scale` have the entries of `as_vector`. Integers and masks stay as they are.

    A trained policy may get a single observation, or a batch of several dimensions.
    """
    plain = isinstance(observation, Tensor) and observation.is_floating_point()
    if plain and observation.shape[-1:] == mean.shape[-1:]:  # So it can be traced for a robot.
        return (observation - mean) * scale
    changed, first, parts = {}, 0, _by_key(observation)
    rows, rest = divmod(sum(x.numel() for _, x in parts), mean.shape[-1])
    if rest:
        raise ValueError(
            f"training saw observations of {mean.shape[-1]} entries, but these have the shapes "
            f"{[list(x.shape) for _, x in parts]}"
        )
    for key, x in parts if rows else ():
        own = slice(first, first := first + x.numel() // rows)
        if x.is_floating_point() and not key.endswith("mask']"):
            entries = (x.reshape(rows, -1) - mean[..., own]) * scale[..., own]
            changed[id(x)] = entries.view(x.shape)
    return tree_map(lambda x: changed.get(id(x), x), observation)


def attach_statistics(module: nn.Module, statistics: Mapping[str, Tensor]) -> None:
    """From now on the module standardises its first argument, and saves the `STATISTICS`."""
    detach_statistics(module)
    for name in STATISTICS:
        module.register_buffer(name, statistics[name].to(next(module.parameters()), copy=True))
    module.register_forward_pre_hook(_standardize)


def attached_statistics(module: nn.Module) -> dict[str, Tensor]:
    """Empty if there are none."""
    attached = _standardize in vars(module)["_forward_pre_hooks"].values()
    return {name: module.get_buffer(name) for name in STATISTICS if attached}


def detach_statistics(module: nn.Module) -> None:
    for name in attached_statistics(module):
        delattr(module, name)
    hooks = vars(module)["_forward_pre_hooks"]
    for key in [key for key, hook in hooks.items() if hook is _standardize]:
        del hooks[key]


def _standardize(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if not arguments:
        raise TypeError("this module standardises its first argument, so pass that by position")
    scale = (module.observation_var + EPSILON).rsqrt()
    return standardized(arguments[0], module.observation_mean, scale), *arguments[1:]


def _by_key(observation: Tree) -> list[tuple[str, Tensor]]:
    leaves = [pair for pair in pytree_paths(observation) if isinstance(pair[1], Tensor)]
    return sorted((pair for pair in leaves if pair[1].ndim), key=lambda pair: pair[0])


def normalizers_by_key(obs_rms: Any, verify: bool = True) -> dict[str, Normalizer]:
    """With `verify`, statistics that can normalise by themselves must do it as their copy does."""
    if obs_rms is None:
        return {}
    if isinstance(obs_rms, nn.ModuleDict):
        obs_rms = dict(obs_rms.items())
    if (found := _normalizer(obs_rms, verify)) is not None:
        return {MAIN_KEY: found}
    if not isinstance(obs_rms, Mapping):
        if hasattr(obs_rms, "epsilon") and _field(obs_rms, "norm_obs", "obs_rms") is not None:
            return _of_wrapper(obs_rms)
        raise ValueError(_no_moments(type(obs_rms).__name__))

    by_key: dict[str, Any] = {}
    for name, item in obs_rms.items():
        key, dot, field = name.rpartition(".")
        if dot and _array(item) is not None:
            by_key.setdefault(key, {})[field] = item
        elif not isinstance(item, nn.Module) or item.state_dict() or _normalizer(item, False):
            by_key[name] = item  # What is skipped is mineral's Identity, which has no state.
    normalizers = {}
    for key, item in by_key.items():
        if (found := _normalizer(item, verify)) is None:
            raise ValueError(_no_moments(f"neither under {key!r}"))
        normalizers[key] = found
    return normalizers


def _of_wrapper(wrapper: Any) -> dict[str, Normalizer]:
    """Stable-Baselines3's VecNormalize and Gymnasium's NormalizeObservation keep the constants."""
    if not getattr(wrapper, "norm_obs", True):
        return {}
    normalizers = normalizers_by_key(wrapper.obs_rms)
    for normalizer in normalizers.values():
        normalizer.epsilon, normalizer.bounds = float(wrapper.epsilon), _bounds(wrapper)
    return normalizers


def _normalizer(statistics: Any, verify: bool) -> Normalizer | None:
    candidates = _candidates(statistics)
    if not candidates or not verify:
        return next(iter(candidates), None)
    for candidate in candidates:
        if _behaves_like(statistics, candidate):
            return candidate
    raise ValueError(
        f"{type(statistics).__name__} does not compute (x - mean) / sqrt(var + epsilon) with the "
        "epsilon and the clamp that its attributes show; give Normalized `epsilon` and `clip`, or "
        "make the normaliser a layer of the policy"
    )


def _candidates(statistics: Any) -> list[Normalizer]:
    """What the statistics may compute, the likeliest first. Empty if they are not statistics."""
    if isinstance(statistics, Normalizer):
        return [copy.deepcopy(statistics)]
    epsilon = _field(statistics, "eps", "epsilon")
    if pair := _arrays(statistics, "_mean", "_std"):  # rsl_rl adds its epsilon to the std.
        std = pair[1] + (_RSL_RL_EPSILON if epsilon is None else epsilon)
        return [Normalizer(pair[0].squeeze(0), std.squeeze(0) ** 2, 0.0)]
    if (standard := _field(statistics, "standard_normal")) is not None:
        return _of_torchrl(statistics, bool(standard))
    if pair := next(filter(None, (_arrays(statistics, *names) for names in _MOMENT_NAMES)), None):
        # Some classes call the count that they start from epsilon, so the usual ones come next.
        epsilons = [float(x) for x in (epsilon, EPSILON, 1e-8) if x is not None]
    elif pair := _arrays(statistics, "mean", "std"):
        std = torch.as_tensor(pair[1]).double() + float(epsilon or 0)
        if not (std > 0).all():
            raise ValueError("the observation's std must be positive; add training's epsilon to it")
        pair, epsilons = (pair[0], std**2), [0.0]
    else:
        return []
    for name in statistics if isinstance(statistics, Mapping) else ():
        if not _KNOWN_ENTRIES.fullmatch(str(name)):
            raise ValueError(
                f"obs_rms also holds {name!r}, and gradsweep does not know what it does to the "
                "observation; remove it, and give any `epsilon` or `clip` under those names"
            )
    return [Normalizer(pair[0], pair[1], epsilon, _bounds(statistics)) for epsilon in epsilons]


def _bounds(statistics: Any) -> Bounds | None:
    if _field(statistics, "with_clamp"):
        low, high = _field(statistics, "clamp_range")
        return float(low), float(high)
    clip = _field(statistics, "clip", "clip_obs")
    if callable(clip) or isinstance(clip, bool) or not clip:
        return None
    return -float(clip), float(clip)


def _of_torchrl(statistics: Any, standard_normal: bool) -> list[Normalizer]:
    """An ObservationNorm is `(x - loc) / scale` if `standard_normal`, or else `x * scale + loc`."""
    pair = _arrays(statistics, "loc", "scale")
    if pair is None or not all(isinstance(x, Tensor) for x in pair) or (pair[1] <= 0).any():
        return []
    loc, scale = (x.double() for x in pair)
    mean, std = (loc, scale) if standard_normal else (-loc / scale, 1 / scale)
    return [Normalizer(mean, std**2, 0.0)]


@torch.no_grad()
def _behaves_like(statistics: Any, normalizer: Normalizer) -> bool:
    if not isinstance(_field(statistics, "running_mean", "mean"), Tensor):
        return True
    is_layer = (
        isinstance(statistics, nn.Module) and type(statistics).forward is not nn.Module.forward
    )
    if not is_layer and not hasattr(statistics, "normalize"):
        return True
    # A call may update the statistics. Those that carry a graph can be copied only without it.
    held = [*getattr(statistics, "__dict__", {}).values(), *getattr(statistics, "buffers", list)()]
    detached = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and x.grad_fn}
    twin = copy.deepcopy(statistics, detached)
    if isinstance(twin, nn.Module):
        twin.eval()
    mean, std = normalizer.running_mean, (normalizer.running_var + normalizer.epsilon).sqrt()
    probes = torch.stack([mean + distance * std for distance in _PROBES])
    theirs, ours = getattr(twin, "normalize", twin)(probes.clone()), normalizer(probes)
    rounding = 4 * torch.finfo(torch.float32).eps * mean.abs() / std
    return not ((theirs - ours).abs() > 1e-4 * (1 + ours.abs()) + rounding).any()


def _arrays(statistics: Any, first: str, second: str) -> tuple[Any, Any] | None:
    pair = _array(_field(statistics, first)), _array(_field(statistics, second))
    return None if any(x is None for x in pair) else pair


def _array(value: Any) -> Any:
    """Plain numbers and lists of them count as arrays."""
    if isinstance(value, list | tuple | int | float):
        return np.array(value, np.float64)
    return value if hasattr(value, "shape") else None


def _field(source: Any, *names: str) -> Any:
    """The first of these entries or attributes that exists, or None."""
    is_mapping = isinstance(source, Mapping)
    found = (source.get(name) if is_mapping else getattr(source, name, None) for name in names)
    return next((value for value in found if value is not None), None)


def _no_moments(found: str) -> str:
    return f"obs_rms needs running_mean and running_var, or mean and var or std; found {found}"
