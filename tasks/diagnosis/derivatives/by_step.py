"""Test each step's derivative on its own, where what goes into the step can be read and set.

With cotangents λ of the real backward pass, and the changes δ between two real rollouts, every step
must satisfy λ(inputs) · δ(inputs) = λ(outputs) · δ(outputs) + δ(cost). One backward pass and a few
rollouts test all steps of all trajectories. The changes are those that actions can cause, and are
shrunk between steps, so chaos cannot grow them.
"""

from functools import cached_property, partial

import torch
from torch import Tensor

from ...core.trees import refilled, tensors, tree_map
from ..adjoints import Adjoints, adjoints_of
from ..experiment import Context, Experiment, Trial
from ..signals import Handover, by_row, finite, flat, has_entries, largest, spread
from .comparison import TOLERANCE, Change, Comparison, compare, rounding_of, terms
from .mismatch import DerivativeSearch, Mismatch, WrongEntry

MOST_ENTRIES = 32
"""Of a large state, only those that move most are tested one by one."""


class StepTest:
    """Tests the policy, and the simulator too if its state is open."""

    def __init__(self, experiment: Experiment, adjoints: Adjoints) -> None:
        self.experiment, self.adjoints, self.base = experiment, adjoints, experiment.base
        self.halves = ("policy", "simulator") if experiment.open_state else ("policy",)
        before, after = adjoints.before, adjoints.after
        self.weights = {
            "policy": ((before.observation, before.memory), (adjoints.decisions, after.memory)),
            "simulator": (
                (before.state, adjoints.samples),
                (after.state, after.observation, torch.ones_like(self.base.costs)[..., None]),
            ),
        }

    def search(self) -> DerivativeSearch:
        first = self._compare(0)
        settled = (first.agrees | first.contradicted).all(0)
        if not self._matters(first, first.contradicted).any():
            return DerivativeSearch(None, settled)
        # Rounding can fake a contradiction in one direction, but hardly in two.
        found = [first, self._compare(1), self._compare(2)]
        confirmed = torch.stack([x.contradicted for x in found]).sum(0) >= 2
        wrong = torch.stack([self._matters(x, x.contradicted & confirmed) for x in found])
        return DerivativeSearch(
            partial(self._explain, found, wrong) if wrong.any() else None, settled
        )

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
            rounding_of(sum(self.weights[half], ()), sum(_signals(half, self.base), ()), epsilon)
            for half in self.halves
        ]
        return compare(
            lambda size: self._change(self._moved(size, direction)), torch.stack(rounding), epsilon
        )

    def _change(self, trial: Trial) -> Change:
        valid, changes = self.base.alive & (trial.goes_on == self.base.goes_on), []
        for half in self.halves:
            sides = zip(
                self.weights[half], _signals(half, trial), _signals(half, self.base), strict=True
            )
            predicted, measured = (terms(*side) for side in sides)
            changes.append(Change.of(predicted, measured, valid))
        return Change(*map(torch.stack, zip(*changes, strict=True)))

    @cached_property
    def _spread(self) -> Tensor:
        parts = self.base.before if self.experiment.open_state else self.base.before[1:]
        found = spread(torch.cat(parts, 2), self.base.alive)
        return found.where(found > 0, torch.inf)

    def _moved(self, size: float, direction: Tensor, watch: Context | None = None) -> Trial:
        base, experiment = self.base, self.experiment
        shown = slice(0 if experiment.open_state else 1, None)

        def shrunk(step: int, given: Handover) -> Handover:
            parts = [k for k in range(3)[shown] if base.before[k].shape[-1]]
            now = flat(tuple(given[k] for k in parts), experiment.each)
            then = torch.cat([x[step] for x in base.before[shown]], 1)
            factor = (2 * abs(size) / largest(finite(now - then) / self._spread[step])).clamp(max=1)

            def near(x: Tensor, y: Tensor) -> Tensor:
                moves = has_entries(x, experiment.rows)
                return y + by_row(factor, x) * finite(x - y) if moves else y.clone()

            trees = enumerate(zip(given, base.trees[step], strict=True))
            return Handover(*(tree_map(near, x, y) if k in parts else x for k, (x, y) in trees))

        samples = base.samples + size * direction
        return experiment.run(samples=samples, steer=shrunk, alive=base.alive, watch=watch)

    def _explain(self, found: list[Comparison], wrong: Tensor) -> Mismatch:
        experiment, anywhere = self.experiment, wrong.any(0).any(0)
        steps = anywhere.any(1).nonzero()[:, 0].tolist()
        step = steps[0]
        errors = torch.stack([x.error for x in found]).where(wrong, 0.0)[:, :, step]
        draw, half, row = (errors == errors.max()).nonzero()[0].tolist()
        place, direction = (half, step, row), experiment.direction(draw)
        size, in_policy = found[draw].size[place].item(), self.halves[half] == "policy"

        def gap(side: int, watch: Context) -> float:
            change = self._change(self._moved(side * size, direction, watch))
            return (change.predicted - change.measured)[place].item()

        predicted, measured = found[draw].predicted[place], found[draw].measured[place]
        entries = [] if in_policy else self._entries(step, row, self._moved(size, direction), size)
        lacks_path = not predicted or any(
            abs(x.predicted) < 1e-5 * abs(x.measured) for x in entries
        )
        when = (
            f"in {len(steps)} steps from {step} to {steps[-1]}" if steps[1:] else "in no other step"
        )
        extent = (
            f"It shows in {int(anywhere.any(0).sum())} of {experiment.rows} trajectories, {when}"
        )
        ratio = (predicted / measured).item()
        return Mismatch(row, step, step, ratio, extent, entries, lacks_path, gap, in_policy)

    def _entries(self, step: int, row: int, moved: Trial, size: float) -> list[WrongEntry]:
        """Compare the step's Jacobian, in inputs that actions move and outputs that count."""
        experiment, base, names = self.experiment, self.base, self.experiment.names
        width = len(names.state)

        def read(trial: Trial, side: int) -> Tensor:
            return torch.cat(_signals("simulator", trial)[side], 2)[step, row]

        moves = finite(read(moved, 0) - read(base, 0)) / size
        weights = torch.cat(self.weights["simulator"][1], 2)[step, row]
        inputs = _greatest(moves)
        outputs = _greatest(weights * (finite(read(moved, 1) - read(base, 1)).abs() + 1e-30))

        def pulled_back(output: int) -> Tensor:
            def objective(trial: Trial) -> Tensor:
                return weights[output] * _signals_of("simulator", trial, output)[step, row]

            found = adjoints_of(experiment, objective, steps=step + 1)
            cotangents = torch.cat([found.before.state, found.samples], 2)[step, row]
            return cotangents[inputs] / weights[output]

        jacobian = torch.stack([pulled_back(output) for output in outputs])

        def change(size: float) -> Change:
            trials = [self._one_moved(step, row, k, size * moves[k]) for k in inputs]
            shifts = torch.stack(
                [(read(x, 0) - read(base, 0))[k] for x, k in zip(trials, inputs, strict=True)]
            )
            measured = torch.stack([(read(x, 1) - read(base, 1))[outputs] for x in trials], 1)
            return Change.of((jacobian * shifts)[..., None], measured[..., None])

        rounding = 2 * experiment.epsilon * finite(read(base, 1))[outputs, None].abs()
        found = compare(change, rounding.expand_as(jacobian), experiment.epsilon)
        actions = [f"action[{k}]" for k in range(base.samples.shape[-1])]
        input_names, output_names = (
            names.state + actions,
            [*names.state, *names.observation, "reward"],
        )
        wrong = []
        for i, j in (found.error > TOLERANCE / 5).nonzero().tolist():
            output, source = outputs[i], inputs[j]
            unit = moves[source]
            if output == len(output_names) - 1:
                entry, unit = None, unit * experiment.problem.cost_weights[step]
            else:
                entry = output if output < width else output - width
            slopes = (found.predicted[i, j] / unit).item(), (found.measured[i, j] / unit).item()
            wrong.append(
                WrongEntry(
                    output_names[output],
                    entry,
                    input_names[source],
                    source if source < width else None,
                    *slopes,
                    found.error[i, j].item(),
                )
            )
        # An observation and a reward are made from the state, so they inherit its errors.
        return [x for x in wrong if x.output in names.state] or wrong

    def _one_moved(self, step: int, row: int, entry: int, shift: Tensor) -> Trial:
        base, rows = self.base, self.experiment.rows
        shifts = torch.zeros_like(torch.cat([base.before.state[0], base.samples[0]], 1))
        shifts[row, entry] = shift
        in_state, in_sample = shifts.tensor_split([base.before.state.shape[-1]], 1)

        def steer(now: int, given: Handover) -> Handover:
            if now != step:
                return given
            leaves = tensors(given.state)
            parts = iter(in_state.split([x[0].numel() for x in leaves if has_entries(x, rows)], 1))
            moved = (
                x + next(parts).reshape(x.shape).to(x) if has_entries(x, rows) else x
                for x in leaves
            )
            return given._replace(state=refilled(given.state, moved))

        samples = base.samples + (self.experiment.steps == step)[..., None] * in_sample
        return self.experiment.run(samples=samples, steer=steer, steps=step + 1)


def _signals(half: str, trial: Trial) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The inputs and the outputs of one half of a step."""
    before, after = trial.before, trial.after
    if half == "policy":
        return (before.observation, before.memory), (trial.decisions, after.memory)
    return (before.state, trial.samples), (after.state, after.observation, trial.costs[..., None])


def _signals_of(half: str, trial: Trial, output: int) -> Tensor:
    """One output. Unlike an index into all of them, it sends no zeros back into the others."""
    for part in _signals(half, trial)[1]:
        if output < part.shape[-1]:
            break
        output -= part.shape[-1]
    return part[..., output]


def _greatest(x: Tensor) -> list[int]:
    order = x.abs().argsort(descending=True)[:MOST_ENTRIES]
    return sorted(order[x[order] != 0].tolist())
