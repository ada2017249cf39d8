"""When a growing batch has answered its question.

A batch is looked at each time that it has doubled. Look k, from 0, gets the share
1 / ((k + 1)(k + 2)) of the error rate. These shares add up to 1, so any number of looks is safe,
and none depends on the limit, so raising that changes no earlier decision.
"""

import math
from dataclasses import dataclass, replace

from scipy.special import ndtri

from .answer import Answer
from .bias import DETECTABLE, LEVEL, SquaredMean
from .errors import Errors
from .verdict import FEWEST_TRAJECTORIES

CERTAIN, CLOSE, LIMIT = "certain", "close", "limit"
POWER = 0.8
CLOSE_FACTOR = 1.5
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

    def adjusted(self, bias: SquaredMean) -> SquaredMean:
        """A p-value that holds its level over all looks, and the bias that it can detect."""
        factor = (self.standard_errors + float(ndtri(POWER))) ** 2 / DETECTABLE
        pvalue = min(bias.pvalue / self.share, 1.0)
        return replace(bias, pvalue=pvalue, detectable=factor * bias.detectable)


def stop_reason(look: Look, answer: Answer) -> str:
    """Why the batch need not grow, or "" if it must."""
    # A limit between two doublings is no look of a run with a higher limit, so it decides nothing.
    if look.count == look.first << look.index and (reason := _decided(look, answer)):
        return reason
    return LIMIT if look.next_count == look.count else ""


def _decided(look: Look, answer: Answer) -> str:
    recommended = answer.result.values["recommended"]
    judged = {name: x for name, x in answer.errors.items() if math.isfinite(x.mse.value)}
    if len(judged) < 2:
        return CERTAIN if recommended in judged else ""
    if look.count < FEWEST_TRAJECTORIES or answer.unbounded:
        return ""
    best = judged.get(recommended) or min(judged.values(), key=lambda x: x.mse.high)
    lowers = [x.mse.low for x in judged.values() if x is not best and not _alike(x, best)]
    if recommended in judged and lowers and best.mse.high < min(lowers):
        return CERTAIN
    close = best.mse.high < CLOSE_FACTOR * min(lowers, default=math.inf)
    return CLOSE if close and best.mse.value > 0 else ""


def _alike(a: Errors, b: Errors) -> bool:
    """Their errors rise and fall together, so their own intervals overstate the doubt."""
    low, high = sorted([a.mse.value, b.mse.value])
    return abs(a.alpha - b.alpha) < SAME_ALPHA and high <= CLOSE_FACTOR * low
