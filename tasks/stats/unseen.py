"""How far a rare jump, which the batches met too seldom or not at all, could move a result."""

import numpy as np

from .bias import DETECTABLE
from .jumps import FEWEST_CROSSINGS
from .pool import SETTLED, Series

# A batch misses an event 1 time in 20, if it would meet this many on average.
MISSED = 3.0
# It takes an unusual draw to cross a rare jump, so a crossing has this many times the usual square.
UNUSUAL = 2.0


def luck(series: Series) -> float:
    """A batch that has just enough crossings for an interval often has more than is usual."""
    crossings = float(np.nansum(series("jump_crossings")))
    return 1 + 2 * (FEWEST_CROSSINGS / max(crossings, FEWEST_CROSSINGS)) ** 2 * (crossings > 0)


def unseen_factor(series: Series) -> float:
    """By how much a jump that every trajectory missed could raise a variance."""
    weights, count = series("unseen_weight"), series("trajectory_count").sum()
    return float(1 + MISSED * max(weights.mean() * weights.all(), outlier_weight(series)) / count)


def outlier_weight(series: Series) -> float:
    """A start can make an outlier too, and a settled run has met any jump that is so common."""
    return float(series("outlier_weight").max()) if len(series.rows) < SETTLED else 0.0


def unseen_bias(series: Series) -> float:
    """The squared length of the gradient of such a jump. It shifts score by up to this much."""
    share = unseen_factor(series) - 1
    if not share or not (own := series.measuring("score")).rows:
        return 0.0
    noise = own("gradient_detectable", "score").mean() / DETECTABLE / len(own.rows)
    return float(MISSED * share * UNUSUAL * noise)
