"""The built-in mixtures. Their formulas are in `stats.weights`."""

from collections.abc import Callable
from dataclasses import dataclass

from ..spec.capabilities import Capabilities
from ..stats import weights
from .protocol import Mixture


@dataclass
class ByFormula(Mixture):
    name: str
    formula: Callable[[weights.Pair], float]
    base: str = "score"

    def weight(self, pair: weights.Pair) -> float:
        return self.formula(pair)


class Ddcg(ByFormula):
    def skip_reason(self, capabilities: Capabilities) -> str:
        stated_for = "stated for noise on the parameters: needs an open-loop policy with one std"
        return capabilities.no_pathwise or ("" if capabilities.parameter_noise else stated_for)
