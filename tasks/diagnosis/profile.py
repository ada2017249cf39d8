"""The measurements of a diagnosis: all blocks' surveys, summarised by step and by entry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.trees import tree_map
from ..spec.results import Result
from ..stats.pareto import pareto_k
from .adjoints import Adjoints
from .experiment import Experiment
from .growth import amplification, lyapunov_exponent
from .signals import finite, spread

QUANTILES = {"median": 0.5, "p90": 0.9, "max": 1.0}
MOST_ENTRIES = 256


class RowGradients(NamedTuple):
    """One estimator's, for each trajectory, in float64."""

    cotangent: Tensor
    """On the policy's outputs, [step, trajectory, entry]."""
    norms: Tensor
    """In the policy's parameters, [trajectory]. NaN where the trajectory is lost."""
    total: Tensor
    """The sum of the finite gradients, [parameter, block]."""

    @property
    def variance(self) -> float:
        """The trace of the covariance of one trajectory's gradient."""
        norms = self.norms[self.norms.isfinite()]
        if (n := len(norms)) < 2:
            return math.nan
        excess = norms.square().sum() - self.total.sum(1).square().sum() / n
        return max(excess.item() / (n - 1), 0)


@dataclass(frozen=True)
class Profile:
    """Tensors are [step, trajectory, ...] over the batch, with NaN for what does not count."""

    names: list[str]
    """Of the entries: the state's if it is open, and else the observation's."""
    by_entry: Tensor
    """The largest magnitude over steps of each entry's adjoint, [entry, trajectory]."""
    weighty: Tensor
    """For each step and trajectory, the entry whose adjoint times its spread is largest."""
    adjoint: Tensor
    """The adjoint's norm."""
    felt: Tensor
    """The same, without the entries that no action moves, and with the action's own."""
    amplification: Tensor
    pathwise: RowGradients
    score: RowGradients
    overflowed: Tensor

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        adjoints: Adjoints,
        pathwise: RowGradients,
        score: RowGradients,
        overflowed: Tensor,
    ) -> "Profile":
        base, kept = experiment.base, pathwise.norms.isfinite()
        part = 0 if experiment.open_state else 1
        entries, actions = (
            (x * adjoints.scale).where((base.alive & kept)[..., None], torch.nan)
            for x in (adjoints.before[part], adjoints.samples)
        )
        moved = entries * experiment.reached[part]
        weighted = finite(moved * spread(base.before[part], base.alive)).abs()
        # What reaches a hidden state shows in the actions, and an observation's only in feedback.
        adjoint = entries if experiment.open_state else torch.cat([entries, actions], 2)
        return cls(
            [entry.name for entry in experiment.entries[part]],
            finite(entries).abs().amax(0).where(kept[:, None], torch.nan).T,
            torch.cat([weighted, torch.full_like(adjoints.scale, 1e-300)], 2).argmax(2),
            adjoint.norm(dim=2),
            torch.cat([moved, actions], 2).norm(dim=2),
            amplification(experiment).where(kept, torch.nan),
            pathwise,
            score,
            overflowed,
        )

    @classmethod
    def join(cls, parts: Sequence["Profile"]) -> "Profile":
        def joined(*xs: Tensor) -> Tensor:
            return torch.cat(xs, min(xs[0].ndim - 1, 1))

        return cls(parts[0].names, *tree_map(joined, *((*vars(x).values(),)[1:] for x in parts)))

    @cached_property
    def kept(self) -> Tensor:
        return self.pathwise.norms.isfinite() & self.score.norms.isfinite()

    @cached_property
    def lyapunov_exponent(self) -> float:
        return lyapunov_exponent(self.amplification)

    @cached_property
    def pareto_k(self) -> float:
        return pareto_k(self.pathwise.norms[self.kept].numpy())

    def variance_by_step(self, cotangent: Tensor) -> Tensor:
        kept = cotangent[:, self.kept]
        return (kept - kept.mean(1, keepdim=True)).square().sum((1, 2)) / (kept.shape[1] - 1)

    def result(self) -> Result:
        variance = self.variance_by_step(self.pathwise.cotangent)
        levels = self.adjoint.new_tensor(list(QUANTILES.values()))
        values = {
            "adjoint_norm": torch.stack([x.nanquantile(levels) for x in self.adjoint]),
            "variance_share": variance / variance.sum(),
            "gap_share": self._gap_share(),
        }
        labels = {"adjoint_quantile": list(QUANTILES)}
        if len(self.by_entry):
            order = finite(self.by_entry).amax(1).argsort(descending=True)
            shown = order[:MOST_ENTRIES].sort().values
            values["adjoint_by_entry"] = self.by_entry[shown].nanquantile(levels, 1).T
            labels["entry"] = [self.names[k] for k in shown.tolist()]
        numbers = {"lyapunov_exponent": self.lyapunov_exponent, "pareto_k": self.pareto_k}
        return Result({name: x.numpy() for name, x in values.items()} | numbers, labels)

    def _gap_share(self) -> Tensor:
        """NaN unless the gap stands out from its sampling noise, in one step or in all together."""
        difference = self.pathwise.cotangent - self.score.cotangent
        noise = self.variance_by_step(difference) / self.kept.sum()
        excess = difference[:, self.kept].mean(1).square().sum(1) - noise
        # Were it noise alone, each step's excess would deviate by at most √2 times `noise`.
        shows = (excess > 20 * noise).any() or excess.sum() > 6 * noise.norm()
        excess = excess.clamp(min=0)
        return excess / excess.sum() if shows else torch.full_like(excess, torch.nan)
