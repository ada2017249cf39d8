"""A backward pass that notes the cotangents between every two steps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.gates import Gates
from ..core.backward import Cotangents
from ..core.trees import floats, refilled, tensors, with_floats
from .experiment import Experiment, Steer
from .signals import Handover, finite, flat, has_entries, largest

CEILING = 1e12
"""Where the state is open, larger cotangents are scaled down to this, so that none overflows."""


@dataclass(frozen=True)
class Adjoints:
    """Cotangents [step, trajectory, entry], each step's divided by exp(log_scale)."""

    before: Handover
    """Of what the step starts from. A state's leaves out the path through its observation."""
    after: Handover
    """Of what it leaves: the next step's `before`, scaled down and with 0 for NaN."""
    decisions: Tensor
    samples: Tensor
    log_scale: Tensor

    @property
    def scale(self) -> Tensor:
        """The factor that gives the true cotangents, but no more than can still be squared."""
        return self.log_scale.clamp(max=300).exp()[..., None]

    @property
    def inputs(self) -> Tensor:
        """Of `Trial.inputs`."""
        return torch.cat([self.before.state, self.samples], 2)

    @property
    def outputs(self) -> Tensor:
        """Of `Trial.outputs`, on the way back from the loss."""
        of_costs = torch.ones_like(self.log_scale)[..., None]
        return torch.cat([self.after.state, self.after.observation, of_costs], 2)


def adjoints_of(experiment: Experiment, weights: Tensor | None = None, **options: Any) -> Adjoints:
    """Go back from `Trial.objective` with these weights. The options are `Experiment.run`'s.

    Every step starts from tensors with a graph, so a cut in one step does not blind the next.
    """
    gates, shown, rows = Gates(), list[Handover](), experiment.rows
    reached = experiment.reached if experiment.open_state else None
    trial = experiment.run(steer=gated(experiment, gates, shown), graph=True, **options)
    before = Handover(*map(torch.zeros_like, trial.before))
    factors = torch.ones_like(trial.costs)

    def note(step: int, cotangents: Cotangents) -> Cotangents:
        pairs = zip(floats(shown[step]), cotangents, strict=True)
        filled = [torch.zeros_like(x) if given is None else given for x, given in pairs]
        for whole, tree in zip(before, with_floats(shown[step], filled), strict=True):
            if (part := flat(tree, rows)).shape == whole[step].shape:
                whole[step] = part
        if reached is None:
            return list(map(finite, filled))
        # A huge cotangent that leads to no action must not scale the others away.
        counted = torch.cat([x[step] * y[step] for x, y in zip(before, reached, strict=True)], 1)
        factors[step] = factor = (CEILING / largest(finite(counted))).clamp(max=1)
        return [_scaled(x, factor) if has_entries(x, rows) else x for x in filled]

    outputs, samples = zip(*trial.taken, strict=True)
    targets = [gates.anchor, *tensors((outputs, samples))]
    with torch.enable_grad(), gates.changing({"state": note}):
        total = trial.objective(weights) + 0 * gates.anchor
        _, *found = torch.autograd.grad(total, targets, materialize_grads=True)
    decisions, drawn = (
        torch.stack([flat(step, rows) for step in part])
        for part in refilled((outputs, samples), found)
    )
    after = [_scaled(x, factors) if reached else finite(x) for x in before]
    log_scale = _next(-factors.log()).flip(0).cumsum(0).flip(0)
    return Adjoints(before, Handover(*map(_next, after)), decisions, drawn, log_scale)


def gated(experiment: Experiment, gates: Gates, shown: list[Handover]) -> Steer:
    """Passes what each step starts from through a gate, and adds it to `shown`."""
    is_open = experiment.open_state

    def steer(step: int, given: Handover) -> Handover:
        shown.append(gates("state", step, given if is_open else given._replace(state=())))
        return shown[-1] if is_open else shown[-1]._replace(state=given.state)

    return steer


def _scaled(cotangent: Tensor, factor: Tensor) -> Tensor:
    most = min(CEILING, torch.finfo(cotangent.dtype).max)
    factor = factor.reshape(factor.shape + (1,) * (cotangent.ndim - factor.ndim)).to(cotangent)
    return (finite(cotangent) * factor).clamp(-most, most)


def _next(x: Tensor) -> Tensor:
    return torch.cat([x[1:], torch.zeros_like(x[:1])])
