"""A backward pass that notes the cotangents between every two steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.trees import refilled, tensors
from .experiment import Experiment, Trial
from .signals import Carried, by_row, finite, flat, has_entries, largest

CEILING = 1e12
"""Where the state is open, larger cotangents are scaled down to this, so that none overflows."""


@dataclass(frozen=True)
class Adjoints:
    """Cotangents [step, trajectory, entry], each step's divided by exp(log_scale)."""

    before: Carried
    """Of what the step starts from. A state's leaves out the path through its observation."""
    after: Carried
    """Of what it leaves: the next step's `before`, scaled down and with 0 for NaN."""
    decisions: Tensor
    samples: Tensor
    log_scale: Tensor


def adjoints_of(
    experiment: Experiment,
    objective: Callable[[Trial], Tensor] = lambda trial: trial.costs,
    **options: Any,
) -> Adjoints:
    """Go back from the objective's sum. The options are those of `Experiment.run`.

    Every step starts from tensors with a graph, so a cut in one step does not blind the next.
    """
    gates = Gates(experiment)
    trial = experiment.run(steer=gates, graph=True, **options)
    outputs, samples = zip(*trial.taken, strict=True)
    targets = [gates.anchor, *tensors((outputs, samples))]
    with torch.enable_grad():
        total = objective(trial).sum() + 0 * gates.anchor
        _, *found = torch.autograd.grad(total, targets, materialize_grads=True)
    decisions, drawn = (
        torch.stack([flat(step, experiment.each) for step in part])
        for part in refilled((outputs, samples), found)
    )
    before = Carried(*map(torch.zeros_like, trial.before))
    for step, parts in gates.cotangents.items():
        for whole, part in zip(before, parts, strict=True):
            if whole.shape[-1] == part.shape[-1]:
                whole[step] = part
    factors = gates.factors[: len(decisions)]
    after = Carried(*(_next(finite(x) * factors[..., None]) for x in before))
    log_scale = _next(-factors.log()).flip(0).cumsum(0).flip(0)
    return Adjoints(before, after, decisions, drawn, log_scale)


def _next(x: Tensor) -> Tensor:
    return torch.cat([x[1:], torch.zeros_like(x[:1])])


class Gates:
    """Steers a rollout through a `_Gate` at the start of each step."""

    def __init__(self, experiment: Experiment) -> None:
        self.each, self.open_state = experiment.each, experiment.open_state
        self.anchor = torch.zeros((), device=self.each.device, requires_grad=True)
        self.cotangents: dict[int, Carried] = {}
        self.factors = self.each.new_ones(experiment.horizon, len(self.each), dtype=torch.float64)

    def __call__(self, step: int, given: Carried) -> Carried:
        shown = given if self.open_state else given._replace(state=())
        rows = len(self.each)
        counts = [sum(has_entries(x, rows) for x in tensors(tree)) for tree in shown]

        def note(cotangents: list[Tensor]) -> Tensor:
            rest = iter(cotangents)
            parts = (flat(tuple(next(rest) for _ in range(n)), self.each) for n in counts)
            self.cotangents[step] = noted = Carried(*parts)
            if self.open_state:
                self.factors[step] = (CEILING / largest(finite(torch.cat(noted, 1)))).clamp(max=1)
            return self.factors[step]

        leaves = tensors(shown)
        if not any(counts):
            return given
        gate: Callable[..., tuple[Tensor, ...]] = _Gate.apply
        gated = iter(gate(note, self.anchor, *(x for x in leaves if has_entries(x, rows))))
        passed: Carried = refilled(
            shown, (next(gated) if has_entries(x, rows) else x for x in leaves)
        )
        return passed if self.open_state else passed._replace(state=given.state)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, note: Any, anchor: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.note = note
        return tuple(x.clone() for x in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        factor = ctx.note(cotangents)
        return None, None, *(finite(x) * by_row(factor, x) for x in cotangents)
