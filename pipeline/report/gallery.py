"""Which figures a report shows. Each appears only if the results hold what it needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ...tasks.spec.remedies import is_label
from ...tasks.spec.results import VARIABLES
from ..analysis.axes import (
    ITERATION,
    at_end,
    estimator_names,
    is_numeric,
    measured,
    setting_axes,
    text,
)
from ..analysis.comparison import PairwiseComparison
from ..analysis.regions import positions
from ..errors import plain
from . import plots
from .plots.slices import coverage, ranked_axes
from .plots.training import line_axes

Panel = Callable[[Axes], Any]
_TRAINING = {
    "episode_return": "Return of an episode",
    "episode_length": "Length of an episode",
    "mean_reward": "Reward for a step",
    "loss": "Loss",
    "update_kl": "KL divergence of each update",
    "update_norm": "Length of each update",
    "valid_fraction": "Fraction of sampled tours that are valid",
    "tour_length": "Length of the valid sampled tours",
    "greedy_length": "Length of the valid greedy tours",
}

# Variables that have no figure of their own. Each is drawn plainly, if it was measured.
_FURTHER = {
    "Tours": ("valid_fraction", "tour_length", "greedy_length"),
    "Variance by branch": ("valid_variance", "invalid_variance"),
    "Clipping": ("clipped_variance", "clip_bias_squared", "clip_fraction"),
    "The Hessian": ("hessian_trace",),
}


@dataclass(frozen=True)
class Exhibit:
    title: str
    caption: str
    panels: list[Panel]
    inches_high: float = 3.2


def _inches_for(rows: int) -> float:
    return max(Exhibit.inches_high, 1.1 + 0.18 * rows)


class Gallery:
    """The figures for a dataset that `in_memory` has prepared, by section."""

    def __init__(self, dataset: xr.Dataset) -> None:
        lone = {axis: 0 for axis in setting_axes(dataset) if dataset.sizes[axis] == 1}
        self.history = dataset.isel(lone, drop=True)
        self.final = at_end(self.history)
        self.trained = self.history.sizes.get(ITERATION, 0) > 1
        self.axes = ranked_axes(self.history)
        self.main = next(iter(self.axes), ITERATION if self.trained else None)

    def opening(self) -> list[Exhibit]:
        """The figures that follow the page's first sentences."""
        names = estimator_names(self.final)
        ladder = [name for name in names if is_label(name)]
        remedies = self._panels(plots.remedies, "true_cosine") if ladder else []
        exhibits = [
            Exhibit(
                "Loss against step",
                "Measured on fresh noise, at each distance against the direction that was tried. "
                "Lower is better, and bars are 95% intervals.",
                self._panels(plots.step, "search_gain"),
            ),
            Exhibit(
                "Remedies",
                "How well each one points along the true gradient. Further right is better.",
                remedies,
                _inches_for(len(ladder) + 3),
            ),
        ]
        return [exhibit for exhibit in exhibits if exhibit.panels]

    def sections(self) -> dict[str, list[Exhibit]]:
        sections = {
            "Training": self._training(),
            "Diagnosis": self._diagnosis(),
            "Best estimator": self._best(),
            "Error and variance": self._along_axes(),
            "Inside the gradients": self._inside(),
            "Curvature": self._curvature(),
            "More": self._further(),
        }
        kept = {name: [e for e in exhibits if e.panels] for name, exhibits in sections.items()}
        diagnosed = {"Diagnosis"} if "root_cause" in self.final else set()
        return {name: shown for name, shown in kept.items() if shown or name in diagnosed}

    def _panels(
        self,
        plot: Callable[..., Axes],
        needs: str,
        *shown: str | None,
        most: int = 0,
        **options: Any,
    ) -> list[Panel]:
        """A figure at each value of the other axes, or at a few that span the lead of pathwise."""
        data = self.history if ITERATION in shown else self.final
        if needs not in data:
            return []
        held = [axis for axis in setting_axes(data) if axis not in shown]
        measured_here = coverage(data, needs, held) > 0
        if axis := options.get("along"):  # A lone point makes a poor curve.
            curves = (coverage(data, needs, [*held, axis]) > 0).sum(axis) > 1
            measured_here = curves if curves.any() else measured_here
        places = list(positions(measured_here))
        most = most or (4 if axis and len(held) == 1 else 3)
        if len(places) > most:
            ratio = PairwiseComparison().ratio(self.final)
            worst = ratio.fillna(0).max([dim for dim in ratio.dims if dim not in held])
            order = np.argsort(worst.transpose(*held).values[measured_here.values], kind="stable")
            ranks = np.linspace(0, len(order) - 1, most) if most > 1 else [len(order) / 2]
            places = [places[k] for k in sorted(order[np.array(ranks, int)])]
        return [partial(plot, data.isel(place), **options) for place in places]

    def _training(self) -> Iterator[Exhibit]:
        if not self.trained:
            return
        lines = line_axes(self.history)
        for name, title in _TRAINING.items():
            yield Exhibit(
                title,
                "Before each iteration's update, on its batch." if name == "loss" else "",
                self._panels(plots.training, name, ITERATION, *lines, variable=name),
            )

    def _diagnosis(self) -> Iterator[Exhibit]:
        yield Exhibit(
            "Adjoint by step",
            "The adjoint is the loss's gradient in the state. Read from right to left: a steady "
            "rise is chaos, and a sudden one is an event such as a contact.",
            self._panels(plots.adjoint_by_step, "adjoint_norm"),
        )
        yield Exhibit(
            "Adjoint by entry",
            "The entries of the state, or else of the observation, that matter most to the loss.",
            self._panels(plots.adjoint_by_entry, "adjoint_by_entry"),
        )
        yield Exhibit(
            "Each step's share",
            "Which actions carry the variance and the bias. The gap between pathwise and score is "
            "drawn only if it stands out from the noise.",
            self._panels(plots.shares_by_step, "variance_share"),
        )
        along = next(iter(self.axes), None)
        yield Exhibit(
            "Chaos and heavy tails",
            "A positive Lyapunov exponent means that nearby trajectories part at that rate per "
            "step. From a Pareto k of 0.5, the pathwise variance is infinite.",
            [
                panel
                for name in ("lyapunov_exponent", "pareto_k")
                for panel in self._panels(
                    plots.curve, name, along, most=1, variable=name, along=along
                )
            ],
            Exhibit.inches_high if along else 1.2,
        )

    def _best(self) -> Iterator[Exhibit]:
        if self.axes:
            x, y = self.axes[0], next(iter(self.axes[1:]), None)
            maps = partial(self._panels, plots.best_estimator, most=2, x=x, y=y)
            height = 1.5 if y is None and is_numeric(self.final[x]) else Exhibit.inches_high
            if self._has_comparison():
                yield Exhibit(
                    "Pathwise or score",
                    "Which clearly has the lower error in most seeds, and by what factor.",
                    maps("mse", x, y, between=("pathwise", "score")),
                    height,
                )
            caption = "What most seeds recommend, of all the estimators that were run."
            yield Exhibit("Recommended estimator", caption, maps("recommended", x, y), height)

    def _has_comparison(self) -> bool:
        return bool(PairwiseComparison().lead(self.final).count())

    def _along_axes(self) -> Iterator[Exhibit]:
        error = (
            "Error is variance over the batch size, plus squared bias. The bias is measured "
            "against a noisier estimator, so small errors vary widely between batches."
        )
        variance = "Variance alone can mislead: a gradient that misses a jump is steady and wrong."
        for rank, axis in enumerate(self.axes + [ITERATION] * self.trained):
            most = 1 if rank >= 2 and axis != ITERATION else 0
            errors = self._panels(plots.error, "mse", axis, most=most, along=axis)
            variances = self._panels(plots.variance, "variance", axis, most=most, along=axis)
            if len(errors) == len(variances) == 1:
                yield Exhibit(
                    f"Along {plain(axis)}", f"{error} {variance}".strip(), errors + variances
                )
            else:
                yield Exhibit(f"Error along {plain(axis)}", error, errors)
                yield Exhibit(f"Variance along {plain(axis)}", variance, variances)
            error = variance = ""
        if self.main is None:
            named = {"score", "pathwise", "hybrid", *text(self.final, "recommended").values.flat}
            names = [name for name in estimator_names(self.final) if name in named] or None
            panels = self._panels(plots.error, "mse", estimators=names)
            panels += self._panels(plots.variance, "variance", estimators=names)
            yield Exhibit("The main estimators", f"{error} {variance}", panels)

    def _inside(self) -> Iterator[Exhibit]:
        if self._has_comparison():
            yield Exhibit(
                "Error against the mixing weight",
                "The curve mixes score and pathwise with a fixed weight. An estimator lies off it "
                "if it mixes other things, as hybrid does, or pays for choosing its weight.",
                self._panels(plots.mixing, "covariance"),
            )
        yield Exhibit(
            "Tail of the gradient norms",
            "Where a line ends steeply, a few trajectories carry the variance, and one batch "
            "usually underestimates it.",
            self._panels(plots.tail, "norm_median"),
        )
        yield Exhibit(
            "Variance by layer",
            "The variance in each parameter tensor of the policy.",
            self._panels(plots.variance_by_layer, "variance_by_tensor"),
        )

    def _curvature(self) -> Iterator[Exhibit]:
        along = ITERATION if self.trained else self.main
        yield Exhibit(
            "Curvature by method",
            "The second derivative of the loss along the gradient. Pathwise is wrong at kinks and "
            "jumps, and score is noisy. A setting with no trusted value is unresolved.",
            self._panels(plots.curvature, "curvature_by_method", along, along=along),
        )
        if along:
            searched = measured(self.history, "best_step").count()
            name = "best_step" if searched else "step_size"
            yield Exhibit(
                "Step length",
                "The step with the lowest measured loss, or 0 where none clearly lowers it."
                if searched
                else "The minimum of the local parabola. It needs a trusted, positive curvature.",
                self._panels(plots.curve, name, along, variable=name, along=along),
            )
        yield Exhibit(
            "Loss along the direction",
            "Training moves to the left. Where the points leave the parabola, the curvature no "
            "longer predicts the loss. Bars are 95% intervals of the change in loss.",
            self._panels(plots.profile, "profile_loss"),
        )

    def _further(self) -> Iterator[Exhibit]:
        if self.final.sizes.get("estimator", 0) > (4 if self.main else 3):
            yield Exhibit(
                "Every estimator",
                "Estimated mean squared error of the batch's gradient. Further left is better.",
                self._panels(plots.error, "mse"),
                _inches_for(self.final.sizes["estimator"]),
            )
        for title, names in _FURTHER.items():
            present = [name for name in names if measured(self.history, name).count()]
            present = [name for name in present if not (self.trained and name in _TRAINING)]
            panels = [
                panel
                for name in present
                for panel in self._panels(
                    plots.curve, name, self.main, most=1, variable=name, along=self.main
                )
            ]
            meanings = "; ".join(f"{name}: {VARIABLES[name].long_name}" for name in present)
            lone_dots = self.main is None and not any(VARIABLES[name].dims for name in present)
            yield Exhibit(title, f"{meanings}.", panels, 1.2 if lone_dots else Exhibit.inches_high)
