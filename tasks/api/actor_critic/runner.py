"""The simulator's side of a training. Only here does it matter what kind of simulator that is."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ...adapters import adapt
from ...adapters.jax_policy import JaxPolicy
from ...backends.choice import choose_backends
from ...backends.eager import EagerBackend
from ...backends.recording.recorder import RecordingCache
from ...backends.simulator import Simulator
from ...core.actor import Actor
from ...core.backward import BackwardRule
from ...core.env_adapters import PureEnv, adapter_of
from ...core.env_states import SavedState, has_states
from ...core.problem import Problem
from ...core.randomness import BatchKey, Purpose, Stream, seed_globals
from ...core.restarts import hides_time_outs
from ...core.step import RESTARTS_ITSELF
from ...core.torch_private import pytree_leaves, pytree_paths
from ...core.trees import Tree, tree_map
from ...core.value import Value
from ...diagnosis.checks import quick_failures
from ...spec.findings import GRADIENTS_ON, Finding
from ...spec.settings import Settings
from ...spec.train_settings import TrainSettings
from ...spec.usage import Usage
from ..window.source import ClosedWindow
from .carried import Carried, as_list, filled
from .episodes import Episodes, Fixed, Progress
from .windows import Continued, History, SimulatedWindow, can_run, is_gaussian, looped_window

# So many windows share the cost of compiling, at the least.
REPEATS = 64
_USUAL_LENGTH = TrainSettings.model_fields["episode_length"].default


class Ran(NamedTuple):
    """One window, and what the next one starts from if the training takes this one."""

    window: ClosedWindow | SimulatedWindow
    history: History
    usage: Callable[[], Usage]
    warnings: tuple[str, ...]
    carried: Carried


class EpisodeRunner:
    """Call `begin` and `run` inside `actor.isolated()`."""

    carried: Carried

    def __init__(
        self,
        env: Any,
        policy: nn.Module,
        settings: Settings,
        episode_length: int,
        standardizes: bool,
    ) -> None:
        # As in a warm-up, the simulator must start its next episode without delay.
        whole = settings.model_copy(update={"block": settings.trajectories, "warmup": 1})
        self.env, self.settings, self.length = adapt(env, whole), settings, episode_length
        self.adapter = adapter = adapter_of(self.env)
        self.actor = Actor(policy, adapter.width, settings)
        self.rows = adapter.fixed_size or settings.trajectories
        self.stateful = adapter.fixed_size is not None
        if "trajectories" in settings.model_fields_set and settings.trajectories != self.rows:
            raise ValueError(
                f"trajectories is {settings.trajectories}, but the simulator's num_envs is "
                f"{self.rows}, and a training with a critic uses all of those; leave it out"
            )
        own_length = getattr(env, "episode_length", None)
        if self.stateful and episode_length not in (_USUAL_LENGTH, own_length):
            raise ValueError("a stateful simulator ends its own episodes; remove `episode_length`")
        length = None if self.stateful else episode_length
        self.episodes = Episodes(adapter, self.actor, length, standardizes)
        self._problem: Continued | None = None
        self._declined = Usage()

    def begin(self) -> None:
        """Start every row's first episode."""
        state, seen = self._reset(self._key(self.settings.seed))
        self.actor.inspect(seen, self.rows)
        memory = tree_map(Tensor.detach, self.actor.initial_memory(self.rows))
        self.carried = Carried.at_reset(state, seen, memory)

    def choose_backend(self, rule: BackwardRule, recordings: RecordingCache) -> None:
        """Let the fast backends run the windows, if they can take this backward rule."""
        if type(self.adapter) is not PureEnv or self.settings.backend == "eager":
            return
        if reason := self._why_no_backend(rule):
            self._declined = Usage(notes=(f"the fast backends declined: {reason}",))
        else:
            self._problem = Continued(self.episodes, self.rows)
            self._backends = choose_backends(self._problem, recordings, REPEATS)

    def _why_no_backend(self, rule: BackwardRule) -> str:
        actor, horizon = self.actor, self.settings.horizon
        if actor.recurrent or isinstance(actor.policy, JaxPolicy):
            return "the policy is recurrent, or in JAX"
        if _shared(self.carried.state):
            return "a part of the state has no row for each environment"
        if not can_run(rule, horizon):
            return "the estimator's backward rule does not suit this horizon"
        if self.length < horizon:
            return "episodes are shorter than a window"
        if not is_gaussian(actor, self.carried.seen, self.rows):
            return "the actions are not independent Gaussians"
        return self.adapter.why_not_differentiable(actor)

    def check(self) -> tuple[Finding, ...]:
        """The quick checks that fail. They leave a stateful simulator in a new first state."""
        actor, settings = self.actor, self.settings
        found = quick_failures(self.env, actor.policy, settings) if settings.check else ()
        with actor.isolated():
            if hides_time_outs(self.adapter, actor, self._key(settings.seed), self.length):
                raise ValueError(RESTARTS_ITSELF)
            if not self.stateful:
                self._require_no_draws_on_the_simulator()
            self.begin()
        return found

    def run(
        self, seed: int, scaling: tuple[Tensor, Tensor], value: Value, failures: tuple[Finding, ...]
    ) -> Ran:
        """`scaling` is the observations' mean and scale."""
        key, carried, spent = self._key(seed), self.carried, self._declined
        first = self._first(key, scaling)
        no_graph = any(failure.check == GRADIENTS_ON for failure in failures)
        if self._problem is not None and not no_graph:
            self._problem.first, simulator = first, Simulator(self._problem, self._backends)
            fast = SimulatedWindow(simulator, key, self.episodes, value)
            if fast.holds_its_time_outs:
                last = tree_map(lambda x: x[:, -1].clone(), fast.history.progress)
                after = carried.after(fast.history, last, ())
                return Ran(fast, fast.history, lambda: simulator.usage, (), after)
            spent = Usage(simulator.usage.steps)
        # Before the first step, a memory that the policy learns has its graph.
        memory = carried.memory if carried.windows else None
        stepping = self._eager.without_graph if no_graph else nullcontext
        window, history, last = looped_window(self.episodes, first, memory, key, value, stepping)
        if not all(map(np.array_equal, *(_shared(x.state) for x in (first[0], last)))):
            raise ValueError(
                "a part of the simulator's state that all rows share changes, so one row cannot "
                "start again alone; give each tensor of the state a row for each environment"
            )
        usage = spent.merge(Usage(history.ends.numel(), ("eager",)))
        after = carried.after(history, last, tree_map(Tensor.detach, window.steps.memory))
        return Ran(window, history, lambda: usage, window.audit.warnings, after)

    def saved_simulator(self) -> list[Any] | None:
        """What the simulator holds itself, or None if that cannot be saved."""
        if not self.stateful:
            return []
        found = as_list(SavedState(self.env).content) if has_states(self.env) else [self.env]
        return (
            found if all(isinstance(x, Tensor | int | float | str | None) for x in found) else None
        )

    def state_dict(self) -> dict[str, Any]:
        return {"carried": as_list(self.carried), "simulator": self.saved_simulator()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.carried = filled(self.carried, state["carried"])
        if self.stateful:
            saved = SavedState(self.env)
            saved.content = filled(saved.content, state["simulator"])
            saved.restore()

    @cached_property
    def _eager(self) -> EagerBackend:
        """It knows how to step a simulator whose values change with gradients on."""
        eager = EagerBackend(Problem(self.env, self.actor.policy, self.settings))
        eager.changes_with_graph = True
        return eager

    def _key(self, seed: int) -> BatchKey:
        return BatchKey(seed, 0, Purpose.GRADIENT, self.rows)

    def _reset(self, key: BatchKey) -> tuple[Tree, Tree]:
        seed_globals(key.integer(Stream.GLOBAL_START), self.actor.device)
        return tree_map(lambda x: x.detach().clone(), self.adapter.start(key, self.actor))  # type: ignore[no-any-return]

    def _require_no_draws_on_the_simulator(self) -> None:
        """Each window calls `init` for its restarts, which must leave running episodes alone."""

        def by_row() -> dict[str, Tensor]:
            found = pytree_paths(getattr(self.env, "__dict__", {}))
            rows = (self.rows,)
            return {k: x.clone() for k, x in found if isinstance(x, Tensor) and x.shape[:1] == rows}

        self._reset(self._key(self.settings.seed))
        before = by_row()
        self._reset(self._key(self.settings.seed + 1))
        for path, x in by_row().items():
            if not x.equal(before.get(path, x)):
                raise ValueError(
                    f"the simulator's init draws vars(self){path} anew, which would change every "
                    "running episode whenever one starts again; return it as a part of the state"
                )

    def _first(self, key: BatchKey, scaling: tuple[Tensor, Tensor]) -> tuple[Progress, Fixed]:
        state, seen = self.carried.state, self.carried.seen
        if self.stateful:
            if has_states(self.env):  # That cuts the graph, if nothing else does.
                SavedState(self.env).restore()
            state, seen = again = self.adapter.detach(state, seen, self.actor)
        else:
            again = self._reset(key)
        numbers = (x.expand(self.rows, -1) for x in scaling)
        return Progress.at(state, seen, self.carried.age, self.actor.dtype), Fixed(*again, *numbers)


def _shared(state: Tree) -> list[Any]:
    leaves = [x for x in pytree_leaves(state) if not (isinstance(x, Tensor) and x.ndim)]
    return [x.item() if isinstance(x, Tensor) else x for x in leaves]
