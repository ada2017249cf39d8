"""The score-function (REINFORCE) estimator: each action's advantage times its score."""

from ..core.distributions import DistParams
from .batch import Batch
from .protocol import Estimator


class Score(Estimator):
    name = "score"
    unbiased = True
    needs_pathwise = False

    def cotangent(self, batch: Batch) -> DistParams:
        return batch.score
