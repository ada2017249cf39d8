"""The pathwise estimator: backpropagation through the simulator, at fixed noise."""

from ..core.distributions import DistParams
from .batch import Batch
from .protocol import Estimator


class Pathwise(Estimator):
    name = "pathwise"

    def cotangent(self, batch: Batch) -> DistParams:
        return batch.pathwise
