"""Test each step's derivative on its own, where what goes into the step can be read and set.

With cotangents λ of the real backward pass, and the changes δ between two real rollouts, every step
must satisfy λ(inputs) · δ(inputs) = λ(outputs) · δ(outputs) + δ(cost). One backward pass and a few
rollouts test all steps of all trajectories. The changes are those that actions can cause, and are
shrunk between steps, so chaos cannot grow them.
"""

from functools import partial

import torch
from torch import Tensor

from ..adjoints import Adjoints
from ..experiment import Context, Experiment, Trial
from ..signals import Handover, finite, flat, largest, spread, with_entries
from .comparison import TOLERANCE, Change, Comparison, compare, rounding_of, terms
from .mismatch import DerivativeSearch, Mismatch


class StepTest:
    """Tests the two halves of a step: the policy, and the simulator if its state is open."""

    def __init__(self, experiment: Experiment, adjoints: Adjoints) -> None:
        self.experiment, self.adjoints, self.base = experiment, adjoints, experiment.base
        self.weights, self.signals = self._halves(adjoints), self._halves(self.base)
        settable = Handover._fields[0 if experiment.open_state else 1 :]
        self.parts = [name for name in settable if getattr(experiment.entries, name)]
        """Those of a `Handover` whose changes are shrunk."""
        self.origin = torch.cat([getattr(self.base.before, name) for name in settable], 2)
        spreads = spread(self.origin, self.base.alive)
        self.spreads = spreads.where(spreads > 0, torch.inf)

    def _halves(self, x: Trial | Adjoints) -> list[tuple[Tensor, Tensor]]:
        """The inputs and the outputs of each, or their cotangents."""
        policy = torch.cat(x.before[1:], 2), torch.cat([x.decisions, x.after.memory], 2)
        return [policy, (x.inputs, x.outputs)] if self.experiment.open_state else [policy]

    def search(self) -> DerivativeSearch:
        found = [first := self._compare(0)]
        if self._matters(first, first.contradicted).any():
            found += [self._compare(1), self._compare(2)]
        # Rounding can fake a contradiction in one direction, but hardly in two.
        confirmed = torch.stack([x.contradicted for x in found]).sum(0) >= 2
        wrong = torch.stack([self._matters(x, x.contradicted & confirmed) for x in found])
        settled = (first.agrees | first.contradicted).all(0)
        return DerivativeSearch(wrong.any(0).any(0), settled, partial(self._locate, found, wrong))

    def _matters(self, found: Comparison, wrong: Tensor) -> Tensor:
        """Where the error is large for its step, or adds up over a trajectory's steps."""
        gaps = (found.predicted - found.measured).where(wrong, 0.0)
        slopes = finite(self.adjoints.samples * self.experiment.direction(0)).norm(dim=(0, 2))
        adds_up: Tensor = gaps.sum(1, keepdim=True).abs() > 2 * TOLERANCE * slopes
        return wrong & (adds_up | (found.error > TOLERANCE))

    def _compare(self, draw: int) -> Comparison:
        """Places are [half, step, trajectory]."""
        direction, epsilon = self.experiment.direction(draw), self.experiment.epsilon
        rounding = [
            rounding_of(torch.cat(weights, 2), torch.cat(signals, 2), epsilon)
            for weights, signals in zip(self.weights, self.signals, strict=True)
        ]
        return compare(
            lambda size: self._change(self._moved(size, direction)), torch.stack(rounding), epsilon
        )

    def _change(self, trial: Trial) -> Change:
        valid = self.base.alive & (trial.goes_on == self.base.goes_on)
        halves = zip(self.weights, self._halves(trial), self.signals, strict=True)
        changes = []
        for half in halves:
            predicted, measured = map(terms, *half)
            changes.append(Change.of(predicted, measured, valid))
        return Change(*map(torch.stack, zip(*changes, strict=True)))

    def _moved(self, size: float, direction: Tensor, watch: Context | None = None) -> Trial:
        base, experiment = self.base, self.experiment

        def shrunk(step: int, given: Handover) -> Handover:
            now, then = ([getattr(x, k) for k in self.parts] for x in (given, base.trees[step]))
            moves = finite(flat(now, experiment.rows) - self.origin[step])
            factor = (2 * abs(size) / largest(moves / self.spreads[step])).clamp(max=1)
            near = with_entries(then, self.origin[step] + factor[:, None] * moves)
            return given._replace(**dict(zip(self.parts, near, strict=True)))

        samples = base.samples + size * direction
        return experiment.run(samples=samples, steer=shrunk, alive=base.alive, watch=watch)

    def _locate(self, found: list[Comparison], wrong: Tensor, places: Tensor) -> Mismatch:
        experiment, steps = self.experiment, places.any(1).nonzero()[:, 0].tolist()
        step = steps[0]
        errors = torch.stack([x.error for x in found]).where(wrong & places, 0.0)[:, :, step]
        draw, half, row = (errors == errors.max()).nonzero()[0].tolist()
        place, direction = (half, step, row), experiment.direction(draw)
        size = found[draw].size[place].item()

        def gap(side: int, watch: Context) -> float:
            change = self._change(self._moved(side * size, direction, watch))
            return (change.predicted - change.measured)[place].item()

        moves = finite(self._moved(size, direction).inputs - self.base.inputs)[:, row] / size
        when = (
            f"in {len(steps)} steps from {step} to {steps[-1]}" if steps[1:] else "in no other step"
        )
        return Mismatch(
            row,
            step,
            step,
            (found[draw].predicted / found[draw].measured)[place].item(),
            f"It shows in {int(places.any(0).sum())} of {experiment.rows} trajectories, {when}",
            moves * (experiment.steps == step) if half else None,
            self.adjoints.outputs[step, row],
            gap,
        )
