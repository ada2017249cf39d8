"""Record a step only if the user's own code shows that the recording can stand in for it."""

from collections.abc import Hashable
from itertools import count
from typing import TYPE_CHECKING

from ...compiler.fingerprint import fingerprint
from ...compiler.jets import without_dynamo
from ...compiler.recent import Recent
from ...core.actor import Decision
from ...core.declining import Attempt
from ...core.distributions import Gaussian
from ...core.randomness import array_state
from ...core.step import Start
from ...core.trajectories import AutogradRollout
from ...core.trees import Tree
from ...spec.errors import UnsupportedError
from .step import RecordedStep
from .verify import verify

if TYPE_CHECKING:
    from ..simulator import Simulation

State = tuple[bytes, object]
"""Of the user's objects, and of the global generators."""

STEP_METHODS = ("transition", "observe", "forward")
VERIFIED = Recent[set[Hashable]](256)
"""By the fingerprint of the user's objects and the horizon: the programs that passed."""


class Verifier:
    """The user's code runs first, so state that it hides has not been touched by a recording."""

    def __init__(self) -> None:
        self.passed: set[Hashable] = set()
        self.trace: AutogradRollout | None = None
        """The last rollout by the user's code, which serves as the result if recording fails."""

    def record(self, simulation: "Simulation", start: Start) -> RecordedStep:
        actor, self.trace = simulation.actor, None
        now, memory = start.begin(actor)
        # This also lets a policy fill its caches.
        if not isinstance(actor.forward(now.observation, memory, len(now.alive))[0].base, Gaussian):
            raise UnsupportedError("the policy's distribution draws random numbers of its own")
        state = _state(simulation)
        known = VERIFIED.get((state[0], len(start.noise)), set)
        self.passed |= known
        if not self.passed:
            state = self._run_users_code(simulation, start)
        step = RecordedStep(simulation.stepper, start)
        _require_unchanged(state, _state(simulation))
        if step.key not in self.passed:
            if self.trace is None:
                self._run_users_code(simulation, start)
            assert self.trace is not None
            verify(step, self.trace, list(actor.weights.values()), simulation.differentiable)
            self.passed.add(step.key)
            known.add(step.key)
        self.trace = None
        return step

    def _run_users_code(self, simulation: "Simulation", start: Start) -> State:
        steps, states = count(), []

        def decide(observation: Tree, memory: Tree, rows: int) -> Decision:
            if next(steps) == 1:  # The first step is free to fill a cache.
                with Attempt():  # The rollout must end all the same.
                    states.append(_state(simulation))
            return simulation.actor.forward(observation, memory, rows)

        taken = simulation.steps_taken
        with without_dynamo():
            self.trace = simulation.roll(start, decide)
        simulation.steps_taken = taken
        last = _state(simulation)
        _require_unchanged(next(iter(states), None), last)
        return last


def _state(simulation: "Simulation") -> State:
    actor = simulation.actor
    roots = simulation.adapter.env, actor.policy, simulation.value
    return fingerprint(roots, STEP_METHODS, actor.weights.values()), array_state(actor.device)


def _require_unchanged(before: State | None, after: State) -> None:
    if before != after:
        raise UnsupportedError("a step changes Python state or draws random numbers")
