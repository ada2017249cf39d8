"""The landscape that `train` shows to an optimizer."""

from collections.abc import Callable

from torch import Tensor

from ..backends.simulator import Simulator
from ..core.actor import Actor
from ..core.randomness import Purpose
from ..core.trajectories import Trajectories
from ..curvature.natural_step import natural_step
from ..optimizers.landscape import Landscape


def landscape_of(
    actor: Actor,
    trajectories: Callable[[], Trajectories],
    losses: Callable[[Tensor | None], Tensor] | None,
) -> Landscape:
    def distance(direction: Tensor) -> float:
        with actor.isolated():
            return natural_step(actor, trajectories(), direction)

    return Landscape(list(actor.weights.values()), distance, losses)


def simulated_landscape(simulator: Simulator) -> Landscape:
    """On one block of noise that the gradient did not see. The simulator counts the steps."""
    actor = simulator.problem.actor

    def losses(offset: Tensor | None) -> Tensor:
        with actor.isolated():
            return simulator.costs(simulator.keys(0, Purpose.PROFILE), offset=offset).sum(1)

    return landscape_of(
        actor, lambda: simulator.trajectories(simulator.keys(0, Purpose.PROFILE)), losses
    )
