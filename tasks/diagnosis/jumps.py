"""Find where the loss jumps, by bisecting between two noises for every trajectory at once.

A gap that stays as the two sides close in is a jump. One that shrinks with them is a slope or a
kink, however it is written. It counts only if the loss jumps too, which spares a wrapped angle.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters.jax import WatchedOperation
from ..jumps.search import is_engine
from ..jumps.switches import SWITCHES
from .experiment import Context, Experiment, Trial
from .faults import Fault
from .signals import Entry, finite, first, largest, numbers, spread
from .watches import KernelWatch, NumberedCall

SMALLEST = 1e-3
"""The smallest jump that counts, as a share of the spread of what jumps."""
SUDDEN = 30.0
"""How many times a jump exceeds every gap before it. Ten times more if no operation explains it."""
MOST_LOCATED, MOST_HELD = 3, 8
LOOKBACK = 16
"""How many steps before a jump shows its switch is looked for. In an engine each takes seconds."""
_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "rem": "%"}
_SYMBOLS |= dict.fromkeys(("to_copy", "convert_element_type"), "a cast")
_REMEDY = (
    "Pathwise is blind to a jump, and so biased. Make it continuous (a ramp or a sigmoid for a "
    "step, the time of impact for a bounce), or use `hybrid` or `score`."
)


class Crossings(NamedTuple):
    """Tensors are [trajectory]. The two sides lie at `low` and `high` along each one's path."""

    jumps: Tensor
    low: Tensor
    high: Tensor
    step: Tensor
    signal: Tensor
    sudden: Tensor
    loss_gap: Tensor


class JumpSearch:
    """Under `chaos` any gap reaches the loss in the end, so there it must do so at once."""

    def __init__(self, experiment: Experiment, chaos: bool, path: int = 0) -> None:
        self.experiment, self.chaos, base = experiment, chaos, experiment.base
        self.other = experiment.normal(10 + path)
        self.partner = 1 + path
        outputs = [Entry("the policy's output")] * base.decisions.shape[2]
        *seen, reward = experiment.output_entries
        self.entries = [*seen, *outputs, Entry("the episode's end"), reward]
        values = self._signals(base)
        sizes = spread(values, base.alive)
        sizes = torch.maximum(sizes, sizes.median(0, keepdim=True).values)
        rounding = 100 * experiment.epsilon * finite(values).abs().mean(1, keepdim=True)
        self.scale = torch.maximum(sizes.where(sizes > 0, 1.0), rounding / SMALLEST)

    def _run(self, places: Tensor, watch: Context | None = None) -> Trial:
        """Each path starts at the trajectory's own noise, and stays in the noise's distribution."""
        experiment, along = self.experiment, places[:, None]
        if experiment.gaussian:
            angle = along * math.pi / 2
            noise = experiment.noise * angle.cos() + self.other * angle.sin()
            return experiment.run(noise=noise, watch=watch)
        # Other samplers may reject draws, and so jump by themselves.
        samples = experiment.base.samples
        return experiment.run(
            samples=samples.lerp(samples.roll(self.partner, 1), along), watch=watch
        )

    @staticmethod
    def _signals(trial: Trial) -> Tensor:
        """In the order of `entries`."""
        ends = torch.stack([trial.goes_on.double(), trial.costs], 2)
        parts = [trial.after.state, trial.after.observation, trial.decisions, ends]
        return torch.cat(parts, 2).where(trial.alive[..., None], 0.0)

    def _at(self, places: Tensor) -> Tensor:
        return self._signals(self._run(places)) / self.scale

    def crossings(self) -> Crossings | None:
        each = self.experiment.each
        low, width = torch.zeros_like(each, dtype=torch.float64), 1.0
        at_low, at_high = self._at(low), self._at(low + 1)
        whole = finite((at_high - at_low)[..., -1] * self.scale[..., -1]).sum(0).abs().mean()
        expected = torch.zeros_like(at_low)
        # Half of the paths heed only the cost, so that harmless jumps cannot distract them all.
        heeded = (each % 2 == 0)[:, None].repeat(1, at_low.shape[-1])
        heeded[:, -1] = True
        levels, wider = 18 if self.experiment.epsilon > 1e-10 else 26, []
        for level in range(levels):
            if levels - level in (2, 4):
                wider.append(finite(at_high - at_low))
            width /= 2
            middle = self._at(low + width)
            left, right = finite(middle - at_low), finite(at_high - middle)
            if level > 1 and (left - right).abs().max() < SMALLEST:
                return None
            surprises = [
                (
                    largest(torch.minimum((x - expected).abs(), x.abs()) * heeded)
                    / _before(x, width)
                ).amax(0)
                for x in (left, right)
            ]
            upper = surprises[1] > surprises[0]
            low, side = low + width * upper, upper[:, None]
            at_low, at_high = middle.where(side, at_low), at_high.where(side, middle)
            expected = left.where(side, right) / 2
        sound = (at_low + at_high)[..., -1].isfinite().all(0)
        found = self._judge([*wider, finite(at_high - at_low)], low, width, whole, sound)
        return found if found.jumps.any() else None

    def _judge(
        self, gaps: list[Tensor], low: Tensor, width: float, whole: Tensor, sound: Tensor
    ) -> Crossings:
        """`gaps` are across 16, 4 and 1 widths, and `whole` is the loss's change along a path."""
        experiment, gap = self.experiment, gaps[-1]
        horizon, each = experiment.horizon, experiment.each
        lasting = gap.abs().where(_stays(gaps) & (gap.abs() > SMALLEST), 0.0)
        suddenness = lasting.amax(2) / _before(gap, width)
        step = first(suddenness > SUDDEN)
        costs = [x[..., -1] for x in gaps]
        felt = first(costs[-1].abs() > SMALLEST)
        losses = [(x * self.scale[..., -1]).sum(0) for x in costs]
        rounding = 100 * experiment.epsilon * finite(experiment.base.costs).norm(dim=0)
        jumps = sound & (step < horizon) & _stays(losses)
        jumps &= losses[-1].abs() > torch.maximum(SMALLEST * whole, rounding)
        jumps &= _stays(costs)[felt.clamp(max=horizon - 1), each] | (felt == horizon)
        if self.chaos:
            jumps &= felt <= step + 4
        step = step.clamp(max=horizon - 1)
        there = lasting[step, each]
        # An episode's end comes first, and the state before what is made from it.
        columns, state = numbers(there.shape[1]), len(experiment.entries.state)
        order = (columns < state).double() + (columns < len(experiment.output_entries) - 1)
        order[-2] = 3
        signal = (there.tanh() / 2 + order).where(there > 0, -1.0).argmax(1)
        return Crossings(jumps, low, low + width, step, signal, suddenness[step, each], losses[-1])

    def faults(self, found: Crossings) -> list[Fault]:
        """One for each kind of jump, the weightiest first."""
        sizes = found.loss_gap.abs().where(found.jumps, 0.0)
        kinds = sorted(
            set(found.signal[found.jumps].tolist()), key=lambda k: -sizes[found.signal == k].sum()
        )
        faults: dict[str, Fault] = {}
        for kind in kinds[:MOST_LOCATED]:
            rows = found.jumps & (found.signal == kind)
            row = int(sizes.where(rows, 0.0).argmax())
            call = self._switch(found, row)
            if call or found.sudden[row] > 10 * SUDDEN:
                faults.setdefault(call.line if call else "", self._fault(found, row, call))
        return list(faults.values())

    def _switch(self, found: Crossings, row: int) -> NumberedCall | None:
        """The first operation that flips between the sides, and changes the gap if it may not."""
        experiment, step = self.experiment, int(found.step[row])
        beyond = found.high.where(experiment.each == row, found.low)
        steps = range(step - (0 if is_engine(experiment.problem) else LOOKBACK), step + 1)
        near, far = _Switches(experiment, steps), _Switches(experiment, steps)
        low, high = self._run(found.low, near).loss[row], self._run(beyond, far).loss[row]
        flipped = [x for x in near.kept if x in far.kept and _flips(near.kept[x], far.kept[x])]
        for call in flipped[:MOST_HELD]:
            held = KernelWatch(experiment, range(call.step, call.step + 1), {call: near.kept[call]})
            if (self._run(beyond, held).loss[row] - high).abs() > (high - low).abs() / 4:
                return call
        return None

    def _fault(self, found: Crossings, row: int, call: NumberedCall | None) -> Fault:
        experiment, (name, number) = self.experiment, self.entries[found.signal[row]]
        if call is None:
            reason = "No operation explains it, so look for a branch in a kernel or in Python."
        else:
            inside = f" ({call.line})" if call.line != call.source else ""
            reason = f"It comes from `{_SYMBOLS.get(call.name, call.name)}`{inside}."
        detail = (
            f"Between two almost equal action noises {name} jumps, and the loss by "
            f"{abs(found.loss_gap[row]):.3g}. {reason} Varying the noise led across a jump in "
            f"{int(found.jumps.sum())} of {experiment.rows} trajectories."
        )
        step, source = (call.step, call.source) if call else (int(found.step[row]), "")
        return Fault("jump", detail, _REMEDY, step, experiment.trajectory(row), number, source)


def _stays(gaps: list[Tensor]) -> Tensor:
    widest, wider, gap = gaps
    return ((wider - gap).abs() < 0.1 * gap.abs()) & ((widest - gap).abs() < 0.25 * gap.abs())


def _before(gap: Tensor, width: float) -> Tensor:
    """The largest gap in any earlier step, which chaos would go on to widen."""
    so_far = largest(gap).cummax(0).values
    return torch.cat([torch.zeros_like(so_far[:1]), so_far[:-1]]) + width


class _Switches(KernelWatch):
    def keeps(self, operation: WatchedOperation) -> bool:
        """The known switches, and whatever makes whole numbers of real ones, as a search does."""
        whole = not all(x.is_floating_point() for x in operation.outputs)
        reals = any(x.is_floating_point() for x in operation.inputs)
        return reals and (whole or operation.name in SWITCHES)


def _flips(near: WatchedOperation, far: WatchedOperation) -> bool:
    """Whether its result jumps for almost equal inputs, and not merely in the wake of a jump."""
    inputs, outputs = (
        [(finite(x.double()), finite(y.double())) for x, y in zip(*sides, strict=True)]
        for sides in ((near.inputs, far.inputs), (near.outputs, far.outputs))
    )
    if any(x.shape != y.shape or not x.numel() for x, y in inputs + outputs):
        return False
    # A lone number has no others to show its size, and may be near 0 just because it flips there.
    if any((x - y).abs().max() > 0.01 * x.abs().mean() and x.numel() > 1 for x, y in inputs):
        return False
    moved, jumped = (max(float((x - y).abs().max()) for x, y in z) for z in (inputs, outputs))
    return jumped > min(0.5, SUDDEN * moved)
