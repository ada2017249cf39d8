"""When a growing batch has answered its question.

A batch is looked at each time that it has doubled. Look k, from 0, gets the share
1 / ((k + 1)(k + 2)) of the error rate. These shares add up to 1, so any number of looks is safe,
and none depends on the limit, so raising that changes no earlier decision.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scipy.special import ndtri

from .bias import DETECTABLE, LEVEL, Bias
from .estimator_stats import EstimatorStats
from .jumps import Jump
from .verdict import FEWEST_TRAJECTORIES, MARGIN

CERTAIN, CLOSE, LIMIT = "certain", "close", "limit"
POWER = 0.8
# Two mixes whose weights on pathwise differ by less than this are nearly the same estimator.
SAME_ALPHA = 0.15


@dataclass(frozen=True)
class Look:
    count: int
    """Trajectories so far, a multiple of `first`."""
    first: int
    """Trajectories at the first look. Errors are stated for a batch of this size."""
    limit: int

    @property
    def index(self) -> int:
        return (self.count // self.first - 1).bit_length()

    @property
    def next_count(self) -> int:
        """At the next look. It equals `count` at the limit."""
        doubled = self.first << (self.count // self.first).bit_length()
        return max(min(doubled, self.limit // self.first * self.first), self.count)

    @property
    def share(self) -> float:
        return 1 / ((self.index + 1) * (self.index + 2))

    @property
    def standard_errors(self) -> float:
        """The half-width of an interval at this look."""
        return float(ndtri(1 - self.share * LEVEL / 2))

    def adjusted(self, bias: Bias) -> Bias:
        """A p-value that holds its level over all looks, and the bias that it can detect."""
        factor = (self.standard_errors + float(ndtri(POWER))) ** 2 / DETECTABLE
        pvalue = min(bias.pvalue / self.share, 1.0)
        return replace(bias, pvalue=pvalue, detectable=factor * bias.detectable)

    def at_first_size(self, stats: EstimatorStats) -> EstimatorStats:
        """The error that the estimator has on `first` trajectories, as measured on all of them."""
        here, there = 1 / (self.count - stats.nonfinite or math.nan), 1 / self.first
        there *= self.count * here
        se = math.hypot(stats.mse_se, stats.variance_se * math.sqrt(max(there**2 - here**2, 0.0)))
        return replace(stats, mse=stats.mse + stats.variance * (there - here), mse_se=se)


def stop_reason(
    look: Look, estimators: Mapping[str, EstimatorStats], recommended: str, jumps: Sequence[Jump]
) -> str:
    """Why the batch need not grow, or "" if it must."""
    # A limit between two doublings is no look of a run with a higher limit, so it decides nothing.
    if look.count == look.first << look.index and (
        reason := _decided(look, estimators, recommended, jumps)
    ):
        return reason
    return LIMIT if look.next_count == look.count else ""


def _decided(
    look: Look, estimators: Mapping[str, EstimatorStats], recommended: str, jumps: Sequence[Jump]
) -> str:
    judged = {name: x for name, x in estimators.items() if math.isfinite(x.mse_upper)}
    if len(judged) < 2:
        return CERTAIN if recommended in judged else ""
    if look.count < FEWEST_TRAJECTORIES or any(jump.is_rare(look.count) for jump in jumps):
        return ""
    best = judged.get(recommended) or min(judged.values(), key=lambda x: x.mse_upper)
    if best.few_share > 0.5:  # Its variance may be far larger than it seems.
        return ""
    z, rivals = look.standard_errors, [x for x in judged.values() if x is not best]
    upper = best.mse + z * best.mse_se
    lowers = [x.mse_lower(z, look.first) for x in rivals if not _alike(x, best)]
    if recommended in judged and lowers and upper < min(lowers):
        return CERTAIN
    return CLOSE if upper <= MARGIN * min(lowers, default=math.inf) and best.mse > 0 else ""


def _alike(a: EstimatorStats, b: EstimatorStats) -> bool:
    """Their errors rise and fall together, so their own intervals overstate the doubt."""
    return abs(a.alpha - b.alpha) < SAME_ALPHA and b.mse <= MARGIN * a.mse <= MARGIN**2 * b.mse
