"""A place where autograd and finite differences disagree, and which derivatives are wrong there."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..adjoints import adjoints_of
from ..experiment import Context, Experiment, Trial
from ..signals import Entry, Handover, finite, flat, numbers, spread, with_entries
from .comparison import TOLERANCE, Change, compare, terms

MOST_ENTRIES = 32
"""Of many inputs or outputs, only those that move most are tested one by one."""


class Mismatch(NamedTuple):
    row: int
    first: int
    last: int
    """The fault lies in one of the steps from `first` to `last`."""
    ratio: float
    """Autograd's slope over the measured one."""
    extent: str
    """How widespread it is, in words."""
    move: Tensor | None
    """Of the row's `Trial.inputs`, [step, entry], which shows it. None if it is in the policy."""
    weights: Tensor
    """How much each of the last step's `Trial.outputs` counts."""
    gap: Callable[[int, Context], float]
    """Measures the disagreement again, to the side 1 or -1 and under a watch."""


class DerivativeSearch(NamedTuple):
    """Tensors are [step, trajectory]."""

    wrong: Tensor
    settled: Tensor
    """Where the comparison could tell."""
    locate: Callable[[Tensor], Mismatch]
    """Narrows down the first disagreement in some of the `wrong` places."""


class WrongEntry(NamedTuple):
    """One derivative, of an output in an input."""

    output: Entry
    input: Entry
    predicted: float
    measured: float
    harm: float
    """The gap that it makes, in spreads of the output."""


def wrong_entries(experiment: Experiment, mismatch: Mismatch) -> list[WrongEntry]:
    """The worst first. Only an open state's inputs can be moved one by one."""
    row, first, last, _, _, move, weights, _ = mismatch
    if move is None:
        return []
    base, names, state = experiment.base, experiment.output_entries, experiment.entries.state
    if experiment.open_state:
        inputs = [*state, *(Entry(f"action[{k}]") for k in range(base.samples.shape[2]))]
        moves = {inputs[k]: move * (numbers(len(inputs)) == k) for k in _greatest(move[last])}
    else:
        moves = {Entry(f"the action{' of' if first == last else 's from'} step {first}"): move}

    def moved(shift: Tensor) -> tuple[Tensor, Tensor]:
        trial = _shifted(experiment, row, last, shift)
        return trial.inputs[:, row].flatten(), trial.outputs[last, row]

    given, got = base.inputs[: last + 1, row].flatten(), base.outputs[last, row]
    outputs = _greatest(weights * (finite(moved(move / 16)[1] - got).abs() + 1e-30))

    def pulled_back(output: int) -> Tensor:
        chosen = torch.zeros_like(base.outputs)
        chosen[last, row, output] = weights[output]
        found = adjoints_of(experiment, chosen, samples=base.samples, steps=last + 1)
        return found.inputs[:, row].flatten() / weights[output]

    jacobian = torch.stack([pulled_back(output) for output in outputs])

    def change(size: float) -> Change:
        """Places are [input, output]."""
        runs = zip(*(moved(size * shift) for shift in moves.values()), strict=True)
        now, then = map(torch.stack, runs)
        return Change.of(terms(jacobian, now[:, None], given), (then - got)[:, outputs, None])

    rounding = 2 * experiment.epsilon * finite(got)[outputs].abs()
    found = compare(change, rounding.expand(len(moves), -1), experiment.epsilon)
    spreads = spread(base.outputs, base.alive).mean(0)[0, outputs]
    harm = (found.predicted - found.measured).abs() / spreads.where(spreads > 0, 1.0)
    # Slopes are for a move of size 1, and of a cost. These make them derivatives, of a reward.
    units = torch.stack([x[x != 0][0] for x in moves.values()])[:, None].repeat(1, len(names))
    units[:, -1] *= experiment.problem.cost_weights[last].item()
    columns = found.predicted / units[:, outputs], found.measured / units[:, outputs], harm
    wrong = [
        WrongEntry(names[outputs[j]], [*moves][i], *(x[i, j].item() for x in columns))
        for i, j in (found.error > TOLERANCE / 5).nonzero().tolist()
    ]
    # An observation is made from the state, and a reward from both, so they inherit its errors.
    in_state = [x for x in wrong if x.output in state]
    observed = [x for x in wrong if x.output.number is not None]
    return sorted(in_state or observed or wrong, key=lambda x: -x.harm)


def _shifted(experiment: Experiment, row: int, last: int, shift: Tensor) -> Trial:
    """A rollout up to the last step, in which one row's inputs are shifted."""
    shifts = torch.zeros_like(experiment.base.inputs)
    shifts[:, row] = shift
    in_state, in_samples = shifts.tensor_split([len(experiment.entries.state)], 2)

    def steer(step: int, given: Handover) -> Handover:
        if not in_state[step].any():
            return given
        entries = flat(given.state, experiment.rows) + in_state[step]
        return given._replace(state=with_entries(given.state, entries))

    return experiment.run(samples=experiment.base.samples + in_samples, steer=steer, steps=last + 1)


def _greatest(x: Tensor) -> list[int]:
    order = x.abs().argsort(descending=True)[:MOST_ENTRIES]
    return sorted(order[x[order] != 0].tolist())
