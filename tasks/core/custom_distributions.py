"""Any distribution but a plain Gaussian, through its own `sample`, `rsample` and `log_prob`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ReferenceType

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.transforms import Transform

from .distributions import DistParams
from .torch_private import has_batch_shape

Path = tuple[Any, ...]
"""The attribute names and indices that lead from a distribution to one of its tensors."""
Shapes = Mapping[Path, tuple[int, ...]]
"""The tensors that depend on the policy's weights, each with its shape for one trajectory."""


@dataclass(frozen=True)
class ScoreOnly:
    """Its one parameter is the log-probability of the action that was drawn, so the score is 1."""

    distribution: Any
    drawn: Tensor
    no_pathwise: str

    def sample(self, dist_params: DistParams, noise: Tensor) -> Tensor:
        return self.drawn

    def mode(self, dist_params: DistParams) -> Tensor:
        return _mode(self.distribution).detach()

    def log_prob(self, dist_params: DistParams, sample: Tensor) -> Tensor:
        return (
            dist_params[0] if sample is self.drawn else log_prob_by_row(self.distribution, sample)
        )

    def score(self, dist_params: DistParams, sample: Tensor, noise: Tensor) -> DistParams:
        return (torch.ones_like(dist_params[0]),)


@dataclass(frozen=True)
class Reparameterized:
    """Its one parameter holds the distribution's learned tensors side by side.

    A copy of the distribution takes them in place of its own, so its constructor is never called.
    `rsample` and `log_prob` may read different ones, so estimators can mix it only as a whole.
    """

    distribution: Any
    shapes: Shapes
    no_pathwise = ""

    def sample(self, dist_params: DistParams, noise: Tensor) -> Tensor:
        return self.around(dist_params).rsample()  # type: ignore[no-any-return]

    def mode(self, dist_params: DistParams) -> Tensor:
        # Draw all the same, so that a simulator on the global generator sees its usual numbers.
        (distribution := self.around(dist_params)).rsample()
        return _mode(distribution)

    def log_prob(self, dist_params: DistParams, sample: Tensor) -> Tensor:
        return log_prob_by_row(self.around(dist_params), sample)

    @torch.enable_grad()
    def score(self, dist_params: DistParams, sample: Tensor, noise: Tensor) -> DistParams:
        leaves = tuple(part.detach().requires_grad_() for part in dist_params)
        total = self.log_prob(leaves, sample.detach()).sum()
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    def around(self, dist_params: DistParams) -> Any:
        return _rebuilt(self.distribution, self._by_path(dist_params), (), {})

    def pairs(self, dist_params: DistParams) -> list[tuple[Tensor, Tensor]]:
        """Each of the distribution's learned tensors, with the one that takes its place."""
        given = self._by_path(dist_params)
        return [(x, given[path]) for path, x, _ in tensors_in(self.distribution) if path in given]

    def _by_path(self, dist_params: DistParams) -> dict[Path, Tensor]:
        columns = dist_params[0].split([math.prod(shape) for shape in self.shapes.values()], 1)
        pairs = zip(self.shapes.items(), columns, strict=True)
        return {path: x.reshape(len(x), *shape) for (path, shape), x in pairs}


class Joint(Distribution):
    """Independent distributions, whose actions stand side by side."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = list(parts)
        self.has_rsample = all(map(has_rsample, parts))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return _side_by_side([part.sample() for part in self.parts])

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return _side_by_side([part.rsample() for part in self.parts])

    @property
    def mode(self) -> Tensor:
        return _side_by_side([_mode(part) for part in self.parts])

    def log_prob(self, value: Tensor) -> Tensor:
        shapes = [(*part.batch_shape[1:], *part.event_shape) for part in self.parts]
        columns = value.split([torch.Size(shape).numel() for shape in shapes], 1)
        terms = [
            log_prob_by_row(part, x.reshape(len(value), *shape))
            for part, x, shape in zip(self.parts, columns, shapes, strict=True)
        ]
        return torch.stack(terms).sum(0)


def is_distribution(x: Any) -> bool:
    return not isinstance(x, Tensor) and hasattr(x, "sample") and hasattr(x, "log_prob")


def has_rsample(distribution: Any) -> bool:
    """A class that defines `rsample` often forgets to set torch's flag for it."""
    for owner in (distribution, *type(distribution).__mro__):
        if owner is not Distribution and "has_rsample" in getattr(owner, "__dict__", ()):
            return bool(distribution.has_rsample)
    return getattr(type(distribution), "rsample", Distribution.rsample) is not Distribution.rsample


def log_prob_by_row(distribution: Any, sample: Tensor) -> Tensor:
    log_prob: Tensor = distribution.log_prob(sample)
    rows = len(sample)
    # A sample with an extra dimension would broadcast against every other trajectory's.
    if log_prob.shape[:1] != (rows,) or log_prob.numel() > sample.numel():
        raise ValueError(
            f"{type(distribution).__name__}.log_prob gives shape {list(log_prob.shape)} for a "
            f"sample of shape {list(sample.shape)}; it must keep the trajectories first and apart"
        )
    return log_prob.reshape(rows, -1).sum(1)


def tensors_in(root: Any) -> Iterator[tuple[Path, Tensor, int]]:
    """Each tensor, with the number of dimensions of a sample from the distribution that owns it."""
    return _walk(root, (), 0, set())


def with_tensors(distribution: Any, pairs: Sequence[tuple[Tensor, Tensor]]) -> Any:
    """A copy with the second tensor of each pair wherever the first one stands."""
    new = {id(old): x for old, x in pairs}
    given = {path: new[id(x)] for path, x, _ in tensors_in(distribution) if id(x) in new}
    return _rebuilt(distribution, given, (), {})


def learned_tensors(distribution: Any, shapes: Shapes, rows: int) -> DistParams:
    found = {path: x for path, x, _ in tensors_in(distribution)}
    return (_side_by_side([found[path].expand(rows, *shape) for path, shape in shapes.items()]),)


def _parts(x: Any) -> Mapping[Any, Any]:
    if isinstance(x, Transform) or is_distribution(x):
        return {} if isinstance(x, torch.nn.Module) else getattr(x, "__dict__", {})
    if type(x) in (list, tuple):
        return dict(enumerate(x))
    return x if type(x) is dict else {}


def _walk(x: Any, path: Path, rank: int, seen: set[int]) -> Iterator[tuple[Path, Tensor, int]]:
    if isinstance(x, Tensor):
        yield path, x, rank
    elif id(x) not in seen:  # A transform and its inverse refer to each other.
        seen.add(id(x))
        if isinstance(x, Distribution) and has_batch_shape(x):
            rank = len(x.batch_shape) + len(x.event_shape)
        for key, part in _parts(x).items():
            yield from _walk(part, (*path, key), rank, seen)


def _rebuilt(x: Any, given: Mapping[Path, Tensor], path: Path, copies: dict[int, Any]) -> Any:
    """A copy with the `given` tensors, made in the order of `_walk`."""
    if isinstance(x, Tensor):
        return given[path].to(x.dtype) if path in given else x
    if isinstance(x, ReferenceType):  # It would lead back to the original tensors.
        return None
    if id(x) in copies or not _parts(x):
        return copies.get(id(x), x)
    container = isinstance(x, list | tuple | dict)
    if not container:
        copies[id(x)] = object.__new__(type(x))
    parts = {key: _rebuilt(part, given, (*path, key), copies) for key, part in _parts(x).items()}
    if container:
        copies[id(x)] = parts if isinstance(x, dict) else type(x)(parts.values())
    else:
        vars(copies[id(x)]).update(parts)
    return copies[id(x)]


def _side_by_side(samples: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(len(x), -1) for x in samples], 1)


def _mode(distribution: Any) -> Tensor:
    try:
        return distribution.mode  # type: ignore[no-any-return]
    except (NotImplementedError, AttributeError):
        raise ValueError(
            f"the zero_noise baseline takes the most likely action, and "
            f"{type(distribution).__name__} has no mode; use baseline='leave_one_out'"
        ) from None
