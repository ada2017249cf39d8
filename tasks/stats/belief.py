"""How much of the measured bias of pathwise `hybrid` believes."""

import math
from collections.abc import Sequence

import numpy as np

from .bias import DETECTABLE, SquaredMean, pooled_mean
from .evidence import Evidence
from .moments import Moments
from .pool import Series

# A bias is half believed at the p-value BELIEF * V1 / V0, since believing a false one costs
# V0 / V1 times the error of pathwise.
BELIEF = 0.004
# Mixing gains about (V1 / V0)² V0 on pathwise. A single batch that may have a jump spends some of
# that on doubt, which brings its worst error near the least that `benchmarks.trust.limit` finds.
# It spends less where the reference is far quieter than score, and so shows any bias that matters.
SPENT = 0.3
# Score's noise comes from the loss's slopes, its jumps and its starts. A jump is likely where the
# mean square of pathwise is only this share of that noise. The share depends on the signs of a
# jump, since wide starts alone can take it far below 1e-3.
SUSPICIOUS = {"smooth": 1e-7, "unread": 1e-7, "outliers": 4e-5, "jumps": 5e-3}
# One step's noise causes a crossing, and score credits every step with it. So the bias outweighs
# score's noise only once the crossings are several times the steps.
STEP_NOISE = 3.0
# With many crossings a large bias shows by itself, and more doubt would only cost.
MOST_SUSPICION = 0.015
# Trajectories that stand out this much more in score than in pathwise crossed a jump.
CROSSERS = {"smooth": math.inf, "unread": 200.0, "outliers": 200.0, "jumps": 50.0}
# Their bias is half believed at this p-value. That gives the least worst error, from falls that
# all pull one way to falls that nearly cancel.
CROSSERS_LEVEL = 0.007


def believed_bias(
    own: SquaredMean, moments: Moments, places: Sequence[int], evidence: Evidence, horizon: int
) -> float:
    """The squared bias that this batch shows, alone or with the earlier ones.

    `own` is what it measured, and `places` are those of pathwise, the reference and score.
    """
    (k, r, s), n, earlier = places, moments.running.count, Series(evidence.earlier)
    jumps = not evidence.smooth and any(row["jump"] for row in earlier.rows)
    jumps = jumps or bool(evidence.jumps) or evidence.suspects_pathwise
    unread = "outliers" if evidence.outliers and not earlier.rows else "unread"
    case = "jumps" if jumps else "smooth" if evidence.smooth else unread
    noise, variances = n * own.detectable / DETECTABLE, moments.running.covariance.diagonal()
    slopes, jump = moments.products[:, k, k], evidence.jump
    odds = SUSPICIOUS[case] * noise / slopes.mean()
    crossed = jump.crossings(n) if jump else 1 if jumps and earlier.rows else n / 4
    suspicion = min(np.fmin(odds, crossed / (STEP_NOISE * horizon)) ** 2, MOST_SUSPICION)
    suspicion /= (1 + len(earlier.rows)) ** 2  # A run would have shown such a bias.

    gaps = moments.deviations[:, [k, r, k], [k, r, r]] @ [1.0, 1.0, -2.0]
    gap_lead, slope_lead = (gaps / gaps.sum() @ x / np.sort(x)[n // 2] for x in (gaps, slopes))
    if gap_lead / slope_lead > CROSSERS[case]:
        suspicion = CROSSERS_LEVEL

    ratio = variances[k] / variances[r]
    spent = 0.0 if evidence.smooth or earlier.rows else SPENT * ratio * variances[k] / variances[s]
    level = float(np.fmin(BELIEF * ratio + spent + suspicion, 0.5))
    if not earlier.rows:
        return _by_pvalue(own, level)
    squares = np.append(earlier("bias_squared"), own.squared)
    pooled = pooled_mean(squares, np.append(earlier("bias_detectable"), own.detectable))
    # Its noise is smaller, and so a false alarm costs less. This batch may show a new bias.
    return max(_by_pvalue(own, level / len(squares)), _by_pvalue(pooled, level * len(squares)))


def _by_pvalue(bias: SquaredMean, level: float) -> float:
    return max(bias.squared, 0.0) * level / (level + bias.pvalue + 1e-300)
