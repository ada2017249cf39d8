"""Record a step only if the user's own code shows that the recording can stand in for it."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from cachetools import LRUCache

from ...adapters.jax_policy import JaxPolicy
from ...compiler.fingerprint import Fingerprint, fingerprint, first_change
from ...compiler.program import collector_paused
from ...core.declining import Attempt
from ...core.memory import release_free_memory
from ...core.notices import announced
from ...core.randomness import array_state
from ...core.step import Start
from ...core.torch_private import next_sequence_number, without_dynamo
from ...core.trees import tree_map
from ...spec.errors import UnsupportedError
from ..eager import EagerBackend
from .step import RecordedStep
from .verify import Kernels, verify

STEP_METHODS = ("transition", "observe", "forward", "differentiable")
# A robot runs this many in a few steps, and a whole horizon of them takes longer than compiling.
OPERATIONS_TO_VERIFY = 10_000
VERIFIED = LRUCache[Hashable, set[Hashable]](256)
"""By the fingerprint of the user's objects and the horizon: the outlines that passed."""


class PythonState(NamedTuple):
    objects: Fingerprint
    generators: object


class RecordingCache:
    """Verified recordings, for analyses of one environment and policy to share."""

    def __init__(self) -> None:
        self.steps = LRUCache[Hashable, RecordedStep](8)
        self.verified: set[tuple[Hashable, int]] = set()
        """Outlines and horizons. Other numbers or another batch size need no new verification."""


class Recorder:
    """The user's code runs first, so state that it hides has not been touched by a recording."""

    def __init__(self, eager: EagerBackend, cache: RecordingCache, kernels: Kernels) -> None:
        self.eager, self.problem, self.cache, self.kernels = eager, eager.problem, cache, kernels
        self.failure = "the environment is stateful" if self.problem.stateful else ""
        if isinstance(self.problem.policy, JaxPolicy):
            self.failure = "the policy is written in JAX"
        self._steps = WeakKeyDictionary[Start, RecordedStep]()

    def step(self, start: Start) -> RecordedStep:
        """Each start is looked at anew, since `init` may leave tensors behind that steps read."""
        self.failure = self.failure or self.eager.why_no_graph
        if not self.failure and start not in self._steps:
            with Attempt() as attempt, torch.enable_grad():
                self._steps[start] = self._cached(start)
                if self.eager.spare is not None:
                    self.eager.spare = None
                    release_free_memory()
            self.failure = attempt.failure
        if self.failure:
            raise UnsupportedError(self.failure)
        return self._steps[start]

    def _cached(self, start: Start) -> RecordedStep:
        actor, settings = self.problem.actor, self.problem.settings
        carry, memory = start.begin(actor)
        layout = repr(tree_map(lambda x: (x.shape, x.dtype, x.device), (carry, memory)))
        numbers = settings.sigma, settings.squash, settings.reward_scale, settings.discount
        key = layout, numbers, len(start.noise), *actor.weights, torch.get_default_dtype()
        if self.cache.steps and (step := self.cache.steps.get((fingerprint(*self._reach), key))):
            return step
        # This also lets a policy fill its caches, after which an earlier recording may fit.
        distribution, *_ = actor.forward(carry.observation, memory, len(carry.alive))
        if not distribution.gaussian:
            raise UnsupportedError(
                "the policy's distribution draws random numbers of its own. "
                "Return a `Normal`, or (mean, std)"
            )
        state = self._python_state()
        if step := self.cache.steps.get((state.objects, key)):
            return step
        with announced("recording the simulator's step, and verifying the recording"):
            step, state = self._record(start, state)
        if not step.copies_weights:
            self.cache.steps[state.objects, key] = step
        return step

    def _record(self, start: Start, state: PythonState) -> tuple[RecordedStep, PythonState]:
        horizon, verified = len(start.noise), self.cache.verified
        known = VERIFIED.setdefault((state.objects.digest, horizon), set())
        verified.update((key, horizon) for key in known)
        if all(length != horizon for _, length in verified):
            state = self._run_users_code(start)
        with collector_paused():
            step = RecordedStep(self.problem.stepper, start)
        self._require_unchanged(state, self._python_state())
        if (step.outline, horizon) not in verified:
            if self.eager.spare is None:
                self._require_unchanged(self._run_users_code(start), self._python_state())
            assert self.eager.spare is not None
            with collector_paused():
                verify(step, self.eager.spare, self.kernels)
            verified.add((step.outline, horizon))
            known.add(step.outline)
        return step, state

    def _run_users_code(self, start: Start) -> PythonState:
        """A step that changes nothing in Python runs the same code each time, so a few steps of
        a long one show as much as the horizon would."""
        # The first of several steps is free to fill a cache.
        settled, first = min(1, len(start.noise) - 1), next_sequence_number()
        states: list[PythonState | None] = []
        begun = partial(fingerprint, [start.state, start.observation, start.memory], (), ())
        given = begun()

        def is_last(step: int) -> bool:
            enough = next_sequence_number() - first > OPERATIONS_TO_VERIFY
            if step <= settled or (enough and len(states) < 3):
                states.append(None)
                with Attempt():  # The rollout must end all the same.
                    states[-1] = self._python_state()
                    # After a cut, another backend must still be able to begin from `start`.
                    return enough and states[-1] == states[-2] and begun() == given
            return False

        with without_dynamo():
            self.eager.spare = self.eager.run(start, is_last=is_last)
        now = self._python_state()  # It raises if an earlier one failed for good.
        before = states[settled]
        # A draw from a global generator is left to the recording, which can name its line.
        self._require_unchanged(before, now._replace(generators=before and before.generators))
        return before or now

    def _require_unchanged(self, before: PythonState | None, after: PythonState) -> None:
        if before != after:
            name = first_change(before.objects, *self._reach) if before else ""
            through = f", through {name}" if name else ""
            raise UnsupportedError(
                f"a step changes Python state or draws random numbers{through}. "
                "Keep what changes in the state that `transition` returns, and draw in `init`"
            )

    def _python_state(self) -> PythonState:
        return PythonState(fingerprint(*self._reach), array_state(self.problem.actor.device))

    @property
    def _reach(self) -> tuple[Any, Any, Any]:
        """The arguments of `fingerprint`."""
        problem = self.problem
        roots = problem.env, problem.policy, problem.value
        return roots, STEP_METHODS, problem.actor.weights.values()
