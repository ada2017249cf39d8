"""Find where the loss jumps, by bisecting between two noises for every trajectory at once.

A gap that stays as the two sides close in is a jump. One that shrinks with them is a slope or a
kink, however it is written. It counts only if the loss jumps too, which spares a wrapped angle.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters.jax import JaxOperation
from ..adapters.jax_watch import JaxWatch
from ..compiler.jets import EagerMode
from ..compiler.sources import users_line
from ..core.torch_private import writes_in_place
from ..core.trees import tensors, tree_map
from ..jumps.switches import switch_of
from .experiment import Context, Experiment, Trial
from .faults import Fault
from .signals import finite, first, largest, spread

SMALLEST = 1e-3
"""The smallest jump that counts, as a share of the spread of what jumps."""
SUDDEN = 30.0
"""How many times a jump exceeds every gap before it. Ten times more if no operation explains it."""
MOST_LOCATED = 3
_LOOKBACK = 16
_REMEDY = (
    "Pathwise is blind to a jump, and so biased. Make it continuous (a ramp or a sigmoid for a "
    "step, the time of impact for a bounce), or use `hybrid` or `score`."
)


@dataclass(frozen=True)
class Crossings:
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
        self.other = experiment.normal(10 + path, experiment.noise.shape[-1])
        self.partner = 1 + path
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
        """The state, the observation, the policy's output, whether it goes on, and the cost."""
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
        # The state comes before what is made from it.
        width_of_state = experiment.base.after.state.shape[-1]
        observed = width_of_state + experiment.base.after.observation.shape[-1]
        rank = torch.arange(there.shape[1], device=each.device)
        order = (rank < width_of_state).double() + (rank < observed).double()
        signal = (there.tanh() / 2 + order).where(there > 0, -1.0).argmax(1)
        ended = there[:, -2] > 0
        signal = signal.where(~ended, there.shape[1] - 2)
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

    def _switch(self, found: Crossings, row: int) -> "_SwitchCall | None":
        """The first operation that flips between the sides, and changes the gap if it may not."""
        experiment, step = self.experiment, int(found.step[row])
        beyond = found.high.where(experiment.each == row, found.low)
        steps = range(step - _LOOKBACK, step + 1)
        near, far = _Switches(experiment, steps), _Switches(experiment, steps)
        low, high = self._run(found.low, near).loss[row], self._run(beyond, far).loss[row]
        flipped = [call for call, x in near.seen.items() if x.flips_to(far.seen.get(call))]
        for call in flipped[:8]:
            held = _Switches(experiment, steps, {call: near.seen[call]})
            if (self._run(beyond, held).loss[row] - high).abs() > (high - low).abs() / 4:
                return call
        return None

    def _fault(self, found: Crossings, row: int, call: "_SwitchCall | None") -> Fault:
        experiment, signal = self.experiment, int(found.signal[row])
        base, names = experiment.base, experiment.names
        state = names.state if base.after.state.shape[-1] else []
        observed = names.observation if base.after.observation.shape[-1] else []
        outputs = ["the policy's output"] * base.decisions.shape[-1]
        name = [*state, *observed, *outputs, "the episode's end", "the reward"][signal]
        entry = signal - len(state) if signal >= len(state) else signal
        if call is None:
            reason = "No operation explains it, so look for a branch in a kernel or in Python."
        else:
            inside = f" ({call.line})" if call.line != call.source else ""
            reason = f"It comes from `{_SYMBOLS.get(call.operation, call.operation)}`{inside}."
        detail = (
            f"Between two almost equal action noises {name} jumps, and the loss by "
            f"{abs(found.loss_gap[row]):.3g}. {reason} Varying the noise led across a jump in "
            f"{int(found.jumps.sum())} of {experiment.rows} trajectories."
        )
        return Fault(
            "jump",
            detail,
            _REMEDY,
            call.step if call else int(found.step[row]),
            experiment.trajectory(row),
            entry if signal < len(state) + len(observed) else None,
            call.source if call else "",
        )


_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "_to_copy": "a cast"}
_SYMBOLS |= {"convert_element_type": "a cast", "rem": "%"}
# From the inputs and the result of one of JAX's primitives to the side of the switch it is on.
_SIDES: dict[str, Any] = {
    **dict.fromkeys(("sign", "floor", "ceil", "round"), lambda x, result: result),
    "rem": lambda a, b, result: (a / b).trunc(),
    "atan2": lambda y, x, result: (y > 0) & (x < 0),
}


def _stays(gaps: list[Tensor]) -> Tensor:
    widest, wider, gap = gaps
    return ((wider - gap).abs() < 0.1 * gap.abs()) & ((widest - gap).abs() < 0.25 * gap.abs())


def _before(gap: Tensor, width: float) -> Tensor:
    """The largest gap in any earlier step, which chaos would go on to widen."""
    so_far = largest(gap).cummax(0).values
    return torch.cat([torch.zeros_like(so_far[:1]), so_far[:-1]]) + width


class _SwitchCall(NamedTuple):
    step: int
    line: str
    """The innermost, which may be a built-in environment's."""
    source: str
    operation: str
    number: int


class _Outcome(NamedTuple):
    level: Tensor
    side: Tensor
    output: Any

    def flips_to(self, other: "_Outcome | None") -> bool:
        """Whether it flips with almost equal inputs, and not merely in the wake of a jump."""
        if other is None or other.level.shape != self.level.shape or self.side.equal(other.side):
            return False
        level = finite(self.level)
        moved = (level - finite(other.level)).abs().max()
        return bool(moved <= 0.01 * level.abs().mean() or level.numel() == 1)


class _Switches(JaxWatch, EagerMode):
    """Notes what each operation that can jump gives, and gives the `held` ones those results."""

    def __init__(
        self,
        experiment: Experiment,
        steps: range,
        held: Mapping[_SwitchCall, _Outcome] | None = None,
    ) -> None:
        super().__init__()
        self.experiment, self.steps, self.held = experiment, steps, held or {}
        self.seen: dict[_SwitchCall, _Outcome] = {}
        self._counts = Counter[tuple[int, str, str, str]]()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.experiment.step not in self.steps:
            return func(*args, **(kwargs or {}))
        switch = switch_of(func, args, kwargs or {})
        output = func(*args, **(kwargs or {}))
        # Besides the known switches, whatever makes whole numbers of real ones, as a search does.
        reals = [x for x in tensors(args) if x.is_floating_point()]
        whole = [x for x in tensors(output) if not x.is_floating_point()]
        if not (switch or (reals and whole)) or not (line := users_line(True)):
            return output
        if switch and not whole:
            level, side = switch.level, switch.outcome
        else:
            level, side = switch.level if switch else max(reals, key=Tensor.numel), whole[0]
        given = self._noted(line, users_line(), func.overloadpacket.__name__, level, side, output)
        if given is None:
            return output
        return output.copy_(given) if writes_in_place(func) else tree_map(Tensor.clone, given)

    @property
    def step(self) -> int:
        return self.experiment.step

    def follows(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        return self.step in self.steps

    def see(self, operation: JaxOperation) -> Any:
        name, line, inputs, outputs = operation[:4]
        whole = [x for x in outputs if not x.is_floating_point()]
        reals = [x for x in inputs if x.is_floating_point()]
        if not (line and reals and (whole or name in _SIDES)):
            return None
        side = whole[0] if whole else _SIDES[name](*inputs, *outputs)
        return self._noted(line, line, name, max(reals, key=Tensor.numel), side, outputs)

    def _noted(
        self, line: str, source: str, name: str, level: Tensor, side: Tensor, output: Any
    ) -> Any:
        """The output that this call is held to, or None."""
        self._counts[place := (self.step, line, source, name)] += 1
        call = _SwitchCall(*place, self._counts[place])
        self.seen[call] = _Outcome(level.clone(), side.clone(), tree_map(Tensor.clone, output))
        return self.held[call].output if call in self.held else None
