"""Whether rounding changes the answer, and at which line the digits are lost.

Chaos also parts two replays, but it does so for any small change. So the difference counts only
where it is far more than a nudge of the noise makes in float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .adjoints import Adjoints, adjoints_of
from .experiment import Experiment, Trial
from .faults import Fault
from .float64 import ANY_LINE, Float64Replay
from .signals import Entry, finite, first, spread

TOLERANCE = 0.01
NUDGE = 1e-4  # In stds of the noise.
MOST_LINES = 6


class _Outcome(NamedTuple):
    trial: Trial
    gradient: Tensor
    """In each action, [trajectory, entry]."""

    @classmethod
    def of(cls, trial: Trial, adjoints: Adjoints) -> "_Outcome":
        gradient = (adjoints.decisions * adjoints.scale).where(trial.alive[..., None], 0.0)
        return cls(trial, gradient.transpose(0, 1).flatten(1))

    def errors(self, true: "_Outcome") -> Tensor:
        """Of the gradient and of the loss, [2, trajectory]. Score needs the loss's deviations."""
        norms = true.gradient.norm(dim=1)
        gradient = (self.gradient - true.gradient).norm(dim=1) / norms.clamp(min=norms.nanmedian())
        loss, shift = true.trial.loss, self.trial.loss - true.trial.loss
        deviation = (loss - loss.nanmedian()).abs().nanmean()
        varies = deviation > 1e-13 * loss.abs().nanmedian()
        in_loss = (shift - shift.nanmedian()).abs() / deviation * varies
        return torch.stack([gradient.nan_to_num(0, 1e9), finite(in_loss)])


def _outcome(experiment: Experiment, noise: Tensor | None = None) -> _Outcome:
    trial = experiment.base if noise is None else experiment.run(noise=noise)
    return _Outcome.of(trial, adjoints_of(experiment, noise=noise))


def precision_fault(replay: Float64Replay, adjoints: Adjoints, lost: Tensor) -> Fault | None:
    """Call it inside `replay.objects_widened()`, with the original's adjoints."""
    original, wide = replay.original, replay.experiment()
    narrow, true = _Outcome.of(original.base, adjoints), _outcome(wide)
    errors = narrow.errors(true) * ~lost
    fewest = max(2, original.rows // 50)
    if (errors > TOLERANCE).sum(1).max() < fewest:
        return None
    nudge = NUDGE * original.normal(6)
    for sign in (1, -1):
        if original.gaussian:
            nudged = _outcome(wide, original.noise + sign * nudge)
        else:
            nudged = _with_nudged_weights(wide, sign * NUDGE)
        errors = errors * (errors > 10 * nudged.errors(true))
    counts = (errors > TOLERANCE).sum(1)
    if counts.max() < fewest:
        return None
    which = 0 if counts[0] >= fewest else 1
    rows = errors[which] > TOLERANCE
    typical, row = errors[which][rows].median().item(), int(errors[which].argmax())

    source = _line(replay, true, which, rows, typical)
    step, (name, entry) = _first_apart(original, true.trial, row)
    what = ("gradient", "loss")[which]
    size = f"{typical:.0%}" if typical < 10 else f"{typical:.2g} times"
    detail = (
        f"A replay in float64 changes the {what} of {int(rows.sum())} of {original.rows} "
        f"trajectories, typically by {size} {('of its norm', 'of its spread in the batch')[which]}."
        + (f" The two first part in {name}." if name else "")
        + (" Rounding at that line alone does as much." if source else "")
    )
    coarse = str(replay.coarsest).removeprefix("torch.")
    remedy = (
        "Compute in float64 (`dtype: float64` in a workflow), or rearrange the sum in which a "
        "small number meets a large one: keep offsets out of the state and the reward."
        if replay.coarsest == torch.float32
        else f"Remove the cast or the autocast to {coarse}."
    )
    return Fault("precision", detail, remedy, step, original.trajectory(row), entry, source)


def _with_nudged_weights(experiment: Experiment, size: float) -> _Outcome:
    """For distributions that take no noise."""
    actor = experiment.problem.actor
    with actor.shifted(size * torch.cat([p.detach().flatten() for p in actor.weights.values()])):
        return _Outcome.of(experiment.run(), adjoints_of(experiment))


def _line(replay: Float64Replay, true: _Outcome, which: int, rows: Tensor, error: float) -> str:
    """The line whose rounding alone makes a like error, among those that would lose the most."""
    replay.experiment(ANY_LINE).run()
    losses = replay.losses
    worst = sorted(losses, key=losses.__getitem__, reverse=True)[:MOST_LINES]
    for line in filter(worst.__contains__, losses):  # In the order in which they run.
        if _outcome(replay.experiment(line)).errors(true)[which][rows].median() > error / 2:
            return line
    return ""


def _first_apart(original: Experiment, true: Trial, row: int) -> tuple[int | None, Entry]:
    """The step and the entry in which the replays first differ by 1% of the batch's spread."""
    base, sizes = original.base, spread(true.outputs, true.alive)
    gaps = finite((base.outputs - true.outputs).abs() / sizes)[:, row, :-1] * base.alive[:, [row]]
    if not (gaps > TOLERANCE).any():
        return None, Entry("")
    step = int(first((gaps > TOLERANCE).any(1)))
    return step, original.output_entries[gaps[step].argmax()]
