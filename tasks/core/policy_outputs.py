"""From what a policy returns to an `ActionDistribution` and its `DistParams`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Independent, Normal, TransformedDistribution
from torch.distributions.transforms import ComposeTransform, Transform

from ..spec.settings import Settings
from .custom_distributions import (
    Joint,
    Reparameterized,
    ScoreOnly,
    Shapes,
    has_rsample,
    is_distribution,
    learned_tensors,
    log_prob_by_row,
    tensors_in,
)
from .distributions import ActionDistribution, BaseDistribution, DistParams, Gaussian


@dataclass(frozen=True)
class Reading:
    """How to read a policy's distributions. It is decided once, from an example."""

    fixed_transforms: bool = True
    """Whether the outer transforms can count as part of the simulator."""
    shapes: Shapes = field(default_factory=dict)
    no_pathwise: str = ""


def distribution_in(output: Any) -> Any:
    """None if the policy returned a mean, or a mean and a std."""
    parts = output if isinstance(output, tuple | list) else (output,)
    found = [part for part in parts if is_distribution(part)]
    return Joint(found) if len(found) > 1 else next(iter(found), None)


def refuse_unused_sigma(output: Any, settings: Settings) -> None:
    paired = isinstance(output, tuple | list) and len(output) == 2
    if "sigma" in settings.model_fields_set and (paired or distribution_in(output) is not None):
        raise ValueError(
            f"sigma={settings.sigma:g} would have no effect, since the policy returns its own "
            f"{'std' if distribution_in(output) is None else 'distribution'}; leave sigma out, "
            "and change the noise in the policy"
        )


def read_output(
    output: Any, rows: int, width: int, settings: Settings, reading: Reading, drawn: Tensor | None
) -> tuple[ActionDistribution, DistParams]:
    """For `rows` observations and `width` actions. A replay gives the samples that were `drawn`."""
    distribution, transforms = unwrapped(distribution_in(output), reading.fixed_transforms)
    base: BaseDistribution
    if distribution is None or _samples_like(distribution, Normal):
        parts = output if isinstance(output, tuple | list) else (output,)
        parts = parts if distribution is None else (distribution.loc, distribution.scale)
        base = Gaussian(settings.sigma if len(parts) == 1 else None)
        dist_params = _gaussian_head(parts, rows, width)
    elif reading.no_pathwise:
        drawn = distribution.sample().detach() if drawn is None else drawn
        base = ScoreOnly(distribution, drawn, reading.no_pathwise)
        dist_params = (log_prob_by_row(distribution, drawn),)
    else:
        base = Reparameterized(distribution, reading.shapes)
        dist_params = learned_tensors(distribution, reading.shapes, rows)
    if settings.squash is not None:
        _refuse_second_tanh([*transforms, *getattr(distribution, "transforms", [])])
    # Fresh nodes, so that each part's gradient leaves out the paths through the others.
    return ActionDistribution(base, tuple(transforms), settings.squash), tuple(
        x.view_as(x) for x in dist_params
    )


def choose_reading(example: Any, rows: int, width: int, settings: Settings) -> Reading:
    """`example` has `rows` trajectories, a number that none of its other dimensions has.

    Its tensors require a gradient exactly where they depend on the policy's weights.
    """
    fixed = not any(x.requires_grad for _, x, _ in tensors_in(unwrapped(example, True)[1]))
    distribution, _ = unwrapped(example, fixed)
    if _samples_like(distribution, Normal):
        return Reading(fixed)
    name, sample = type(distribution).__name__, distribution.sample()
    _refuse_moving_support(distribution)
    if sample.shape[:1] != (rows,):
        raise ValueError(
            f"a sample of the policy's {name} has shape {list(sample.shape)} for {rows} "
            "observations; expand its parameters so that each trajectory has its own"
        )
    discrete = not sample.is_floating_point() or bool((sample == sample.round()).all())
    if discrete and settings.squash is not None:
        raise ValueError("squash needs continuous actions, but this policy's are discrete")
    if not discrete and sample[0].numel() != width and not isinstance(distribution, Joint):
        raise ValueError(
            f"the environment takes {width} actions, but a sample of the policy's {name} has "
            f"shape {list(sample.shape)}"
        )
    if not has_rsample(distribution):
        reason = "the actions are discrete" if discrete else f"{name} has no rsample"
        return Reading(fixed, no_pathwise=reason)
    shapes = {
        path: tuple(x.shape[1:])
        if x.shape[:1] == (rows,)
        else (1,) * (max(rank, sample.ndim) - 1 - x.ndim) + tuple(x.shape)
        for path, x, rank in tensors_in(distribution)
        if x.requires_grad
    }
    if not shapes or not _is_determined_by(distribution, shapes, rows):
        reason = f"{name} has learned parts that are not tensors with a row for each trajectory"
        return Reading(fixed, no_pathwise=reason)
    return Reading(fixed, shapes)


def unwrapped(distribution: Any, transformed: bool) -> tuple[Any, list[Transform]]:
    """The distribution that the noise comes from, and the maps that follow it."""
    transforms: list[Transform] = []
    while _samples_like(distribution, Independent) or (
        transformed and _samples_like(distribution, TransformedDistribution)
    ):
        transforms[:0] = getattr(distribution, "transforms", [])
        distribution = distribution.base_dist
    return distribution, transforms


def _samples_like(distribution: Any, kind: type) -> bool:
    """The samplers decide which actions are taken, whatever else a subclass overrides."""
    return isinstance(distribution, kind) and all(
        getattr(getattr(distribution, name), "__func__", None) is getattr(kind, name)
        for name in ("sample", "rsample")
    )


def _is_determined_by(distribution: Any, shapes: Shapes, rows: int) -> bool:
    """Whether a copy with these tensors detached behaves the same, and has lost every weight."""
    dist_params = tuple(x.detach() for x in learned_tensors(distribution, shapes, rows))
    copy = Reparameterized(distribution, shapes).around(dist_params)
    with torch.random.fork_rng([dist_params[0].device] if dist_params[0].is_cuda else []):
        sample = distribution.rsample().detach()
    try:
        again, log_prob = copy.rsample(), log_prob_by_row(copy, sample)
    except RuntimeError:  # A shared tensor does not broadcast once it has rows.
        return False
    pairs = (again, sample), (log_prob, log_prob_by_row(distribution, sample))
    return all(
        not a.requires_grad and a.shape == b.shape and a.allclose(b, 1e-3, 1e-5, equal_nan=True)
        for a, b in pairs
    )


def _refuse_moving_support(distribution: Any) -> None:
    # Other libraries declare their bounds in units of their own, so their samples are tested.
    if type(distribution).__module__.startswith("torch.distributions"):
        bounds = (getattr(distribution.support, x, None) for x in ("lower_bound", "upper_bound"))
        if any(isinstance(bound, Tensor) and bound.requires_grad for bound in bounds):
            raise ValueError(
                f"the support of {type(distribution).__name__} moves with its parameters, which "
                "biases the score estimator; squash a Normal instead"
            )


def _gaussian_head(parts: Any, rows: int, width: int) -> DistParams:
    if len(parts) not in (1, 2) or not isinstance(parts[0], Tensor):
        found = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(
            f"a policy must return a mean, (mean, std) or a distribution, found {found}"
        )
    mean = parts[0]
    if mean.ndim < 2 or len(mean) != rows:
        mean = _as_rows(mean, rows, width, "mean")
    if mean.shape[1:].numel() != width:
        raise ValueError(
            f"the environment takes {width} actions, but the policy's mean has shape "
            f"{list(mean.shape)}"
        )
    if len(parts) == 1:
        return (mean,)
    std = parts[1] if isinstance(parts[1], Tensor) else mean.new_full((), parts[1])
    if std.ndim == 1:
        std = _as_rows(std, rows, width, "std")
    return mean, std.expand_as(mean)


def _as_rows(x: Tensor, rows: int, width: int, name: str) -> Tensor:
    if x.numel() == rows * width and (width == 1 or rows == 1):
        return x.reshape(rows, width)
    if x.numel() in (1, width):
        return x.reshape(1, -1).expand(rows, x.numel() if name == "mean" else width)
    raise ValueError(f"the policy's {name} needs shape [{rows}, {width}], found {list(x.shape)}")


def _refuse_second_tanh(transforms: list[Transform]) -> None:
    for transform in transforms:
        if isinstance(transform, ComposeTransform):
            _refuse_second_tanh(transform.parts)
        elif "tanh" in type(transform).__name__.lower():
            raise ValueError(
                "the policy's distribution already applies tanh, so squash would apply it twice; "
                "leave squash out"
            )
