"""Test the derivatives of a simulator whose state is hidden, from actions to observations.

Each trajectory has a window of steps. Its actions there are moved, and the weighted change in its
observations and costs there is compared with autograd. The first window is the whole horizon.
Shorter ones follow where chaos unsettles it, and a window that fails is bisected from both ends.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..adjoints import Adjoints, adjoints_of
from ..experiment import Context, Experiment, Trial
from ..signals import finite, spread
from .comparison import TOLERANCE, Change, Comparison, compare, rounding_of, terms
from .mismatch import DerivativeSearch, Mismatch, WrongEntry

LENGTHS = (64, 16, 4)
ENOUGH = 0.9
MOST_ENTRIES = 64
STRAYED = 0.3
"""A move that takes the observations this many spreads away is no longer a small one."""


@dataclass(frozen=True, eq=False)
class Windows:
    """Steps are [trajectory], both ends included."""

    first: Tensor
    last: Tensor
    weights: Tensor
    """On the observations [step, trajectory, entry]."""
    seen_from: Tensor | None = None
    """The first step whose outputs count, if that is later than `first`."""
    draw: int = 0


class WindowTest:
    def __init__(self, experiment: Experiment, adjoints: Adjoints) -> None:
        self.experiment, self.base = experiment, experiment.base
        self.real = adjoints.after.observation
        # Every step's action should count about equally, though late ones have less effect.
        effect = finite(adjoints.samples).norm(dim=2).where(self.base.alive, torch.nan)
        effect = effect.nanmedian(1).values
        typical = effect[effect > 0].median()
        self.emphasis = (typical / effect).nan_to_num(1, 1).clamp(0.1, 4)[:, None, None]
        self.spreads = spread(self.base.after.observation, self.base.alive)
        self._trials: dict[float, Trial] = {}
        self._moves: Tensor | None = None

    def search(self) -> DerivativeSearch:
        experiment, base = self.experiment, self.base
        used = (self.real != 0).any(0).any(0)
        settled, horizon = torch.zeros_like(base.alive), experiment.horizon
        for length in (horizon, *(x for x in LENGTHS if x < horizon)):
            places = (experiment.each + 0.5) / experiment.rows
            first = (places * (horizon + length - 1) - length + 1).long().clamp(0, horizon - length)
            weights = self.real if length == horizon else self._random_weights(used)
            windows = Windows(first, first + length - 1, weights)
            found = self._compare(windows)
            settled |= self._within(first, windows.last) & (found.agrees | found.contradicted)
            if (found.error > TOLERANCE).any():
                # Rounding can fake a contradiction in one direction, but hardly in two.
                again = [self._compare(replace(windows, draw=draw)) for draw in (1, 2)]
                wrong = torch.stack([x.error > TOLERANCE for x in (found, *again)])
                if (wrong := wrong & (wrong.sum(0) >= 2)).any():
                    draw = int(wrong.sum(1).argmax())
                    chosen = replace(windows, draw=draw)
                    return DerivativeSearch(
                        partial(self._explain, chosen, wrong[draw], used), settled
                    )
            if settled[base.alive].double().mean() >= ENOUGH:
                break
        return DerivativeSearch(None, settled)

    def _random_weights(self, entries: Tensor) -> Tensor:
        """Under which each of these entries counts about as much as a step's cost."""
        base = self.base
        sizes = spread(base.after.observation, base.alive).mean(0)
        cost = spread(base.costs[..., None], base.alive).mean()
        scale = (cost if cost > 0 else 1.0) / sizes.where(sizes > 0, torch.inf)
        return self.experiment.normal(3, len(entries)) * scale * entries

    def _within(self, first: Tensor, last: Tensor) -> Tensor:
        steps = self.experiment.steps
        return (first <= steps) & (steps <= last)

    def _direction(self, windows: Windows) -> Tensor:
        inside = self._within(windows.first, windows.last)[..., None]
        weights: Tensor = self.emphasis * inside / 4
        return self.experiment.direction(windows.draw) * weights

    def _moved(self, direction: Tensor, steps: int, size: float) -> Trial:
        """Bisecting the outputs leaves the moves as they are, so the last rollouts are kept."""
        if self._moves is None or not self._moves[:steps].equal(direction[:steps]):
            self._moves, self._trials = direction[:steps], {}
        if size not in self._trials:
            samples = self.base.samples + size * direction
            self._trials[size] = self.experiment.run(samples=samples, steps=len(self._moves))
        return self._trials[size]

    def _test(self, windows: Windows) -> tuple[Callable[[Trial], Change], Tensor]:
        """What a moved rollout changes in each trajectory's window, and the rounding in that."""
        base, steps = self.base, int(windows.last.max()) + 1
        start = windows.first if windows.seen_from is None else windows.seen_from
        seen = (self._within(start, windows.last) & base.alive)[:steps, :, None]
        weights = windows.weights[:steps] * seen, seen.double()

        def outputs(trial: Trial) -> tuple[Tensor, Tensor]:
            return trial.after.observation[:steps], trial.costs[:steps, :, None]

        def objective(trial: Trial) -> Tensor:
            return torch.cat([w * x for w, x in zip(weights, outputs(trial), strict=True)], 2)

        slopes = adjoints_of(self.experiment, objective, samples=base.samples, steps=steps).samples

        def change(trial: Trial) -> Change:
            predicted = terms([slopes], [trial.samples[:steps]], [base.samples[:steps]])
            measured = terms(weights, outputs(trial), outputs(base))
            ends = (trial.goes_on[:steps] != base.goes_on[:steps]) & seen[..., 0]
            strayed = self._strayed(trial, steps) & seen[..., 0]
            return Change.of(_by_row(predicted), _by_row(measured), ~(ends | strayed).any(0))

        each_step = rounding_of(weights, outputs(base), self.experiment.epsilon)
        return change, each_step.norm(dim=0) * (windows.last - windows.first + 1) ** 0.25

    def _strayed(self, trial: Trial, steps: int) -> Tensor:
        """Under chaos late steps saturate, while early ones can keep the sum looking straight."""
        moves = finite(trial.after.observation[:steps] - self.base.after.observation[:steps])
        spreads = self.spreads[:steps]
        scaled = (moves / spreads).where(spreads > 0, torch.nan)
        return scaled.square().nanmean(2) > STRAYED**2

    def _compare(self, windows: Windows, rows: Tensor | None = None) -> Comparison:
        change, rounding = self._test(windows)
        moved = partial(self._moved, self._direction(windows), int(windows.last.max()) + 1)
        rounding = rounding if rows is None else rounding.where(rows, torch.inf)
        return compare(lambda size: change(moved(size)), rounding, self.experiment.epsilon)

    def _wrong(self, windows: Windows, rows: Tensor) -> Tensor:
        return rows & self._compare(windows, rows).contradicted

    def _narrowed(self, windows: Windows, rows: Tensor) -> Windows:
        """Bisect for the first wrong outputs, then for the last actions that reach them."""
        windows = replace(windows, first=windows.first * rows, last=windows.last * rows)
        low, high, seen_from = windows.first, windows.last, windows.first
        while (low < high).any():
            middle = (low + high) // 2
            test = replace(windows, last=middle, seen_from=low)
            wrong = self._wrong(test, rows & (low < high))
            high, seen_from = middle.where(wrong, high), low.where(wrong, seen_from)
            low = low.where(wrong, torch.minimum(middle + 1, high))
        # The earliest are the likeliest to show the fault itself, and the cheapest to run.
        rows = rows & (high <= high[rows].min() + 1)
        windows = Windows(
            windows.first * rows, high * rows, windows.weights, seen_from * rows, windows.draw
        )
        low, high = windows.first, windows.last
        while (low < high).any():
            middle = (low + high + 1) // 2
            wrong = self._wrong(replace(windows, first=middle), rows & (low < high))
            low, high = middle.where(wrong, low), high.where(wrong, torch.maximum(middle - 1, low))
        return replace(windows, first=low)

    def _explain(self, windows: Windows, rows: Tensor, used: Tensor) -> Mismatch:
        experiment = self.experiment
        extent = f"It shows in {int(rows.sum())} of {experiment.rows} trajectories"
        # Observations show a fault sooner than costs do, unless it needs the real cotangents.
        random = replace(windows, weights=self._random_weights(used if used.any() else ~used))
        if (also := self._wrong(random, rows)).any():
            windows, rows = random, also
        windows = self._narrowed(windows, rows)
        found = self._compare(windows, rows)
        rank = windows.last + 2 * (windows.last - windows.first) - found.error / 10
        row = int(rank.where(rows & found.contradicted, torch.inf).argmin())
        first, last = int(windows.first[row]), int(windows.last[row])
        change, direction = self._test(windows)[0], self._direction(windows)
        size = found.size[row].item()

        def gap(side: int, watch: Context) -> float:
            samples, steps = (
                self.base.samples + side * size * direction,
                int(windows.last.max()) + 1,
            )
            moved = change(experiment.run(samples=samples, steps=steps, watch=watch))
            return (moved.predicted - moved.measured)[row].item()

        entries = self._entries(direction, row, first, last)
        # Other paths, through the hidden state's other entries, leave a little of the derivative.
        lacks_path = any(abs(x.predicted) < 0.03 * abs(x.measured) for x in entries[:1])
        ratio = (found.predicted[row] / found.measured[row]).item()
        return Mismatch(row, first, last, ratio, extent, entries, lacks_path, gap)

    def _entries(self, direction: Tensor, row: int, first: int, last: int) -> list[WrongEntry]:
        experiment, base, steps = self.experiment, self.base, last + 1
        names = [*experiment.names.observation, "reward"]

        def read(trial: Trial) -> Tensor:
            return torch.cat([trial.after.observation[last, row], trial.costs[last, row, None]])

        sizes = spread(torch.cat([base.after.observation, base.costs[..., None]], 2), base.alive)
        sizes = sizes.mean(0)[0].where(sizes.mean(0)[0] > 0, 1.0)
        moves = finite(read(self._moved(direction, steps, 0.25)) - read(base)).abs() / sizes
        outputs = moves.argsort(descending=True)[:MOST_ENTRIES].tolist()

        def pulled_back(k: int) -> Tensor:
            found = adjoints_of(experiment, lambda x: read(x)[k], samples=base.samples, steps=steps)
            return found.samples[:, row].flatten()

        jacobian = torch.stack([pulled_back(k) for k in outputs])

        def change(size: float) -> Change:
            trial = self._moved(direction, steps, size)
            shifts = (trial.samples[:steps] - base.samples[:steps])[:, row].flatten()
            return Change.of(jacobian * shifts, (read(trial) - read(base))[outputs, None])

        rounding = 2 * experiment.epsilon * finite(read(base))[outputs].abs()
        found = compare(change, rounding, experiment.epsilon)
        moved = f"the action of step {first}" if first == last else f"the actions from step {first}"
        gaps = (found.predicted - found.measured).abs() / sizes[outputs]
        wrong = [
            WrongEntry(
                names[k],
                k if k + 1 < len(names) else None,
                moved,
                None,
                found.predicted[i].item(),
                found.measured[i].item(),
                gaps[i].item(),
            )
            for i, k in enumerate(outputs)
            if found.error[i] > TOLERANCE
        ]
        observed = [x for x in wrong if x.output_entry is not None]
        return sorted(observed or wrong, key=lambda x: -x.weight)


def _by_row(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1)
