"""The report's figures. Each takes results and Matplotlib axes, draws, and returns the axes.

Lines are medians over seeds, and bands the intervals of `dataset.gradsweep.summary`. Other axes
are never pooled: one that a figure does not show is held at the value in the title. To choose
that value, pass `results.sel(...)`. After training, a figure shows the last iteration.
"""

from .diagnosis import adjoint_by_entry, adjoint_by_step, shares_by_step
from .landscape import profile, step
from .map import best_estimator
from .setting import mixing, remedies, tail, variance_by_layer
from .style import COLORS
from .sweeps import curvature, curve, error, variance
from .training import training

__all__ = [
    "COLORS",
    "adjoint_by_entry",
    "adjoint_by_step",
    "best_estimator",
    "curvature",
    "curve",
    "error",
    "mixing",
    "profile",
    "remedies",
    "shares_by_step",
    "step",
    "tail",
    "training",
    "variance",
    "variance_by_layer",
]
