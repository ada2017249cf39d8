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
from .mismatch import DerivativeSearch, Mismatch

LENGTHS = (64, 16, 4)
ENOUGH = 0.9
STRAYED = 0.3
"""A move that takes the observations this many spreads away is no longer a small one."""


@dataclass(frozen=True, eq=False)
class Windows:
    """Steps are [trajectory], both ends included."""

    first: Tensor
    last: Tensor
    weights: Tensor
    """On `Trial.outputs`."""
    seen_from: Tensor | None = None
    """The first step whose outputs count, if that is later than `first`."""
    draw: int = 0


class WindowTest:
    def __init__(self, experiment: Experiment, adjoints: Adjoints) -> None:
        self.experiment, self.base = experiment, experiment.base
        self.real = adjoints.outputs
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
        settled, horizon = torch.zeros_like(base.alive), experiment.horizon
        for length in (horizon, *(x for x in LENGTHS if x < horizon)):
            places = (experiment.each + 0.5) / experiment.rows
            first = (places * (horizon + length - 1) - length + 1).long().clamp(0, horizon - length)
            weights = self.real if length == horizon else self._random_weights()
            windows = Windows(first, first + length - 1, weights)
            found, inside = [self._compare(windows)], self._within(first, windows.last)
            settled |= inside & (found[0].agrees | found[0].contradicted)
            if (found[0].error > TOLERANCE).any():
                found += [self._compare(replace(windows, draw=draw)) for draw in (1, 2)]
            # Rounding can fake a contradiction in one direction, but hardly in two.
            wrong = torch.stack([x.error > TOLERANCE for x in found])
            wrong &= wrong.sum(0) >= 2
            if wrong.any() or settled[base.alive].double().mean() >= ENOUGH:
                break
        chosen = replace(windows, draw=int(wrong.sum(1).argmax()))
        return DerivativeSearch(inside & wrong[chosen.draw], settled, partial(self._locate, chosen))

    def _random_weights(self, at_least: bool = False) -> Tensor:
        """Under which each observed entry that the loss feels counts about as much as a cost.

        If it feels none, all of them count `at_least`.
        """
        observed = slice(len(self.experiment.entries.state), -1)
        used, sizes = self.real[..., observed].any(0).any(0), self.spreads.mean(0)
        used |= at_least and not used.any()
        cost = spread(self.base.costs[..., None], self.base.alive).mean()
        scale = (cost if cost > 0 else 1.0) / sizes.where(sizes > 0, torch.inf)
        weights = self.real.clone()
        weights[..., observed] = self.experiment.normal(3, len(used)) * scale * used
        return weights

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
        weights, outputs = windows.weights[:steps] * seen, base.outputs[:steps]
        slopes = adjoints_of(self.experiment, weights, samples=base.samples, steps=steps).samples

        def change(trial: Trial) -> Change:
            predicted = terms(slopes, trial.samples[:steps], base.samples[:steps])
            measured = terms(weights, trial.outputs[:steps], outputs)
            ends = (trial.goes_on[:steps] != base.goes_on[:steps]) & seen[..., 0]
            strayed = self._strayed(trial, steps) & seen[..., 0]
            return Change.of(_by_row(predicted), _by_row(measured), ~(ends | strayed).any(0))

        each_step = rounding_of(weights, outputs, self.experiment.epsilon)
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

    def _locate(self, windows: Windows, places: Tensor) -> Mismatch:
        experiment, rows = self.experiment, places.any(0)
        extent = f"It shows in {int(rows.sum())} of {experiment.rows} trajectories"
        # Observations show a fault sooner than costs do, unless it needs the real cotangents.
        random = replace(windows, weights=self._random_weights(at_least=True))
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
            samples, steps = self.base.samples + side * size * direction, windows.last.max() + 1
            moved = change(experiment.run(samples=samples, steps=int(steps), watch=watch))
            return (moved.predicted - moved.measured)[row].item()

        move = torch.cat([torch.zeros_like(self.base.before.state), direction], 2)[:, row]
        ratio = (found.predicted[row] / found.measured[row]).item()
        return Mismatch(row, first, last, ratio, extent, move, windows.weights[last, row], gap)


def _by_row(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1)
