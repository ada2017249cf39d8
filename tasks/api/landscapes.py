"""The landscape that `train` and a `Window` show to an optimizer."""

from torch import Tensor

from ..core.actor import Actor
from ..core.trajectories import Trajectories
from ..curvature.natural_step import natural_step
from ..optimizers.landscape import Landscape


def landscape_of(actor: Actor, trajectories: Trajectories) -> Landscape:
    def distance(direction: Tensor) -> float:
        with actor.isolated():
            return natural_step(actor, trajectories, direction)

    return Landscape(list(actor.weights.values()), distance)
