"""The precision in which a rollout runs, which can be below that of the policy's parameters."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from ..backends.simulator import Simulation
from ..core.actor import Decision
from ..core.randomness import BatchKey
from ..core.trajectories import AutogradRollout
from ..core.trees import Tree
from ..tools.precision import PrecisionWatch, coarsest, too_coarse

# The second step is the first whose state depends on the parameters.
_STEPS_OF_A_RECORDING = 2


@dataclass(frozen=True)
class Precision:
    """The coarsest types on the way from the parameters to the policy's output, and to the loss."""

    policy: torch.dtype = torch.float64
    loss: torch.dtype = torch.float64

    def merge(self, other: Self) -> Self:
        return type(self)(coarsest(self.policy, other.policy), coarsest(self.loss, other.loss))

    def skip_reason(self, method: str) -> str:
        """Why rounding rules out a curvature method, or ""."""
        if name := too_coarse(self.policy):
            return f"the policy computes in {name}, which is too coarse; run it in float32"
        if method != "score" and (name := too_coarse(self.loss)):
            return (
                f"the simulator or the value function computes in {name}, which is too coarse; "
                "run it in float32"
            )
        return ""


@torch.no_grad()
def watched_rollout(
    simulation: Simulation, key: BatchKey, steps: int | None = None
) -> tuple[Precision, AutogradRollout]:
    """Run the user's code for the first `steps` steps, or for all."""
    actor, start = simulation.actor, simulation.start(key)
    watch = PrecisionWatch(actor.weights.values())
    in_policy = set(watch.dtypes)

    def decide(observation: Tree, memory: Tree, rows: int) -> Decision:
        elsewhere, watch.dtypes = watch.dtypes, in_policy
        decision = actor.forward(observation, memory, rows)
        watch.dtypes = elsewhere
        return decision

    with watch:
        trace = simulation.roll(replace(start, noise=start.noise[:steps]), decide)
    return Precision(coarsest(*in_policy), coarsest(watch.dtype, *in_policy)), trace


def precision_of(simulation: Simulation, key: BatchKey) -> Precision:
    """A recorded rollout does the same at every step, so its first steps are enough."""
    taken, steps = simulation.steps_taken, None
    if simulation.scan(key):
        key, steps = replace(key, first=0, last=2), _STEPS_OF_A_RECORDING
    precision, _ = watched_rollout(simulation, key, steps)
    simulation.steps_taken = taken
    return precision
