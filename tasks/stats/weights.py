"""Rules for the weight on pathwise, in a mix with an unbiased estimator."""

import math
from dataclasses import dataclass

AOBG_FAILURE_PROBABILITY = 0.05
DDCG_SLACK = 0.3


@dataclass(frozen=True)
class Pair:
    """What a rule may know of an unbiased gradient g0 and the pathwise one g1."""

    n: int
    v0: float
    v1: float
    covariance: float
    square0: float
    """‖mean g0‖²"""
    square1: float
    gap: float
    """‖mean g1 - mean g0‖²"""
    reach: float
    """The largest deviation of one g0 from the mean."""
    parameters: int
    loss_variance: float
    sigma: float | None
    gamma: float | None
    bias: float = 0.0
    """The squared bias of pathwise, as far as the evidence bears it out."""

    @property
    def difference_variance(self) -> float:
        return max(self.v0 + self.v1 - 2 * self.covariance, 0.0)


def _ratio(top: float, bottom: float) -> float:
    """With nothing to choose by, the weight goes to the unbiased side."""
    return top / bottom if bottom > 0 else 0.0


def ivw(pair: Pair) -> float:
    return _ratio(pair.v0, pair.v0 + pair.v1)


def min_variance(pair: Pair) -> float:
    return _ratio(pair.v0 - pair.covariance, pair.difference_variance)


def aobg(pair: Pair) -> float:
    """`ivw`, held back so that a Bernstein bound keeps the bias below gamma."""
    gamma = math.sqrt(pair.square0) if pair.gamma is None else pair.gamma
    log = math.log((pair.parameters + 1) / AOBG_FAILURE_PROBABILITY)
    radius = math.sqrt(2 * pair.v0 * log / pair.n) + 2 * pair.reach * log / (3 * pair.n)
    if radius > gamma:
        return 0.0
    return min(ivw(pair), (gamma - radius) / math.sqrt(pair.gap)) if pair.gap else ivw(pair)


def ddcg(pair: Pair) -> float:
    """`ivw`, unless pathwise varies less than a nearly quadratic loss would make it."""
    assert pair.sigma is not None
    expected = 2 * (1 - DDCG_SLACK) * pair.loss_variance / pair.sigma**2 - 2 * pair.square1
    return ivw(pair) if pair.v1 >= expected else 0.0


def hybrid(pair: Pair) -> float:
    """The weight of least mean squared error."""
    weight = _ratio(pair.v0 - pair.covariance, pair.difference_variance + pair.n * pair.bias)
    return min(max(weight, 0.0), 1.0)
