"""SHAC's loop (Xu et al. 2022): simulate a window, update the policy, then the critic."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...adapters import adapt, runs_own_analysis
from ...adapters.jax_policy import JaxPolicy
from ...backends.choice import choose_backends
from ...backends.recording.recorder import RecordingCache
from ...backends.simulator import Simulator
from ...checkpoints.trained import CriticMLP
from ...core.actor import Actor
from ...core.backward import PLAIN
from ...core.env_adapters import PureEnv, adapter_of
from ...core.env_states import NO_STATES, SavedState, has_states
from ...core.placement import draws_on_host
from ...core.randomness import BatchKey, Purpose, Stream, seed_globals
from ...core.restarts import hides_time_outs
from ...core.step import RESTARTS_ITSELF
from ...core.torch_private import pytree_leaves
from ...core.trees import Tree, tensors, tree_map
from ...diagnosis.checks import quick_failures
from ...estimators.damped import ByRule
from ...estimators.selection import Selection
from ...normalizers import (
    STATISTICS,
    Normalizer,
    as_vector,
    attach_statistics,
    attached_statistics,
    detach_statistics,
    standardized,
)
from ...spec.findings import Finding
from ...spec.results import Result
from ...spec.settings import Settings
from ...spec.train_settings import TrainSettings
from ...spec.usage import Usage
from ..window.descent import Descent
from ..window.source import ClosedWindow
from ..window.updates import NEED_A_REPLAY, Finished, Updates
from .carried import Carried, as_list, filled, restore_simulator, saved_simulator
from .critic import LearnedValue, RunningStatistics
from .episodes import Episodes, Fixed, Progress
from .windows import (
    Continued,
    History,
    SimulatedWindow,
    TrainingSource,
    can_run,
    is_gaussian,
    looped_window,
)

# So many windows share the cost of compiling, at the least.
REPEATS = 64
_NOT_HERE = (*NEED_A_REPLAY, "curvature", "diagnose", "warmup", "max_trajectories", "clip")
_USUAL_LENGTH = TrainSettings.model_fields["episode_length"].default
UNDISCOUNTED = "with a discount of 1 the critic's values may grow without limit; SHAC uses 0.99"
RESTARTED = f"the episodes started afresh on resuming, since the simulator lacks {NO_STATES}"


class ActorCritic:
    """Until `close`, it standardises the observations itself, and the modules do not."""

    def __init__(
        self,
        env: Any,
        policy: nn.Module,
        value: Any,
        settings: Settings,
        train: TrainSettings,
        descent: Descent,
        recordings: RecordingCache,
    ) -> None:
        assert train.critic is not None
        _refuse_what_cannot_work(env, policy, value, settings)
        # As in a warm-up, the simulator must start its next episode without delay.
        whole = settings.model_copy(update={"block": settings.trajectories, "warmup": 1})
        self.env, self.train, self.descent = adapt(env, whole), train, descent
        self.adapter = adapter = adapter_of(self.env)
        self.actor = actor = Actor(policy, adapter.width, settings)
        self.rows = adapter.fixed_size or settings.trajectories
        self.stateful = adapter.fixed_size is not None
        own_length = getattr(env, "episode_length", None)
        if self.stateful and train.episode_length not in (_USUAL_LENGTH, own_length):
            raise ValueError("a stateful simulator ends its own episodes; remove `episode_length`")
        self.estimator = train.estimator or "adaptive"
        self.updates = Updates(settings.model_copy(update={"curvature": ()}), replays=False)
        self.settings, self.warnings = settings, list[str]()

        key = BatchKey(settings.seed, 0, Purpose.GRADIENT, self.rows)
        with actor.isolated():
            self.carried = self._begun(key)
            first = as_vector(self.carried.seen).double()
            if value is None:
                with draws_on_host():
                    value = CriticMLP([first.shape[1], *train.critic.hidden])
                value.to(actor.device, actor.dtype)
        modules = [x for x in (policy, value) if train.normalize and not _has_normalizer(x)]
        fresh = first.mean(0), torch.ones_like(first[0]), first.new_zeros(())
        known = [*filter(None, map(attached_statistics, modules))]
        known.append(dict(zip(STATISTICS, fresh, strict=True)))
        self.statistics = RunningStatistics(known[0], next(iter(actor.weights.values())))
        self.standardized, self.critic = modules, LearnedValue(value, train.critic)
        length = None if self.stateful else train.episode_length
        self.episodes = Episodes(adapter, actor, length, policy in modules)
        self.problem = Continued(self.episodes, self.rows) if self._suits_a_backend(key) else None
        self.backends = choose_backends(self.problem, recordings, REPEATS) if self.problem else []
        # Last, so that a refusal leaves the caller's modules whole.
        for module in (*modules, *[self.critic.fitted] * (value in modules)):
            detach_statistics(module)

    @property
    def resumable(self) -> bool:
        return not self.stateful or saved_simulator(self.env) is not None

    def check(self) -> tuple[Finding, ...]:
        """The quick checks that fail. They leave a stateful simulator in a new first state."""
        actor, key = self.actor, BatchKey(self.settings.seed, 0, Purpose.GRADIENT, self.rows)
        found = quick_failures(self.env, actor.policy, self.settings) if self.settings.check else ()
        with actor.isolated():
            if hides_time_outs(self.adapter, actor, key, self.train.episode_length):
                raise ValueError(RESTARTS_ITSELF)
            self.carried = self._begun(key)
        self.warnings += [UNDISCOUNTED] * (self.settings.discount == 1)
        return found

    def step(self, seed: int, failures: tuple[Finding, ...]) -> Result:
        key = BatchKey(seed, 0, Purpose.GRADIENT, self.rows)
        with self.actor.isolated():
            window, history, last, usage = self._window(key, self._first(key))
        warnings, memory = [*self.warnings], ()
        if isinstance(window, ClosedWindow):
            warnings += window.audit.warnings
            memory = tree_map(Tensor.detach, window.steps.memory)
        if diverged := int(history.progress.diverged.sum()):
            warnings.append(f"the simulation diverged in {diverged} steps, which count as falls")
        source = partial(TrainingSource, window, history, usage, failures, tuple(warnings))
        finished = Finished(window.trajectories, window.capabilities, source)
        result = self.updates.update(
            finished, self.estimator, self.train.analyze_every, self.descent
        )

        seen = tree_map(lambda x: x[:, :-1].flatten(0, 1), history.progress.seen)
        inputs = tree_map(lambda x: x.unflatten(0, (self.rows, -1)), self._for_critic(seen))
        self.critic.fit(inputs, history)
        self.statistics.add(as_vector(seen))
        self.carried = self.carried.after(history, last, memory)
        self.warnings = []
        episode_return, episode_length = self.carried.finished.nanmean(0).tolist()
        reward = history.progress.reward[:, 1:].mean().item()
        own = {"episode_return": episode_return, "episode_length": episode_length}
        return result | Result(own | {"mean_reward": reward})

    def statistics_of(self, module: nn.Module) -> dict[str, Tensor]:
        """What its state dict holds beside its weights, once the training is over."""
        return self.statistics.state_dict() if module in self.standardized else {}

    def close(self) -> None:
        for module in self.standardized if self.statistics.count else ():
            attach_statistics(module, self.statistics.state_dict())

    def state_dict(self) -> dict[str, Any]:
        target, given = self.critic.target, self.settings.model_fields_set
        names = ("horizon", "discount", "reward_scale", *given & {"squash", "sigma"})
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "target": target.state_dict() | self.statistics_of(target),
            "widths": target.widths if isinstance(target, CriticMLP) else None,
            "settings": {name: getattr(self.settings, name) for name in sorted(names)},
            "carried": as_list(self.carried),
            "simulator": saved_simulator(self.env) if self.stateful else [],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        added = self.statistics_of(self.critic.target)
        self.critic.target.load_state_dict(
            {k: x for k, x in state["target"].items() if k not in added}
        )
        if state["simulator"] is None:
            self.warnings = [RESTARTED]
            return
        self.carried = filled(self.carried, state["carried"])
        if self.stateful:
            restore_simulator(self.env, state["simulator"])

    def _parts(self) -> dict[str, Any]:
        critic = {"fitted": self.critic.fitted, "optimizer": self.critic.optimizer}
        return critic | {"statistics": self.statistics, "updates": self.updates}

    def _reset(self, key: BatchKey) -> tuple[Tree, Tree]:
        seed_globals(key.integer(Stream.GLOBAL_START), self.actor.device)
        return tree_map(lambda x: x.detach().clone(), self.adapter.start(key, self.actor))  # type: ignore[no-any-return]

    def _begun(self, key: BatchKey) -> Carried:
        (state, seen), actor = self._reset(key), self.actor
        actor.inspect(seen, self.rows)
        memory = tree_map(Tensor.detach, actor.initial_memory(self.rows))
        return Carried.at_reset(state, seen, memory)

    def _first(self, key: BatchKey) -> tuple[Progress, Fixed]:
        state, seen = self.carried.state, self.carried.seen
        if self.stateful:
            if has_states(self.env):  # That cuts the graph, if nothing else does.
                SavedState(self.env).restore()
            state, seen = again = self.adapter.detach(state, seen, self.actor)
        else:
            again = self._reset(key)
        numbers = (x.expand(self.rows, -1) for x in self.statistics.mean_and_scale)
        return Progress.at(state, seen, self.carried.age, self.actor.dtype), Fixed(*again, *numbers)

    def _suits_a_backend(self, key: BatchKey) -> bool:
        actor, selection = self.actor, Selection(self.settings)
        chosen = selection.known[selection.name_of(self.estimator)]
        rule = chosen.rule if isinstance(chosen, ByRule) else PLAIN
        with actor.isolated():
            return (
                type(self.adapter) is PureEnv
                and self.settings.backend != "eager"
                and not (actor.recurrent or isinstance(actor.policy, JaxPolicy))
                and not self.adapter.why_not_differentiable(actor)
                and not _shared(self.carried.state)
                and can_run(rule, self.settings.horizon)
                and self.train.episode_length >= self.settings.horizon
                and is_gaussian(self.episodes, self._first(key))
            )

    def _window(
        self, key: BatchKey, first: tuple[Progress, Fixed]
    ) -> tuple[Any, History, Progress, Any]:
        """Also where it ends, and a function that gives its `Usage`."""
        spent = Usage()
        if self.problem is not None:
            self.problem.first, simulator = first, Simulator(self.problem, self.backends)
            fast = SimulatedWindow(simulator, key, self.episodes, self._value)
            if fast.holds_its_time_outs:
                last = tree_map(lambda x: x[:, -1].clone(), fast.history.progress)
                return fast, fast.history, last, lambda: simulator.usage
            spent = Usage(simulator.usage.steps)
        # Before the first step, a memory that the policy learns has its graph.
        memory = self.carried.memory if self.updates.count else None
        window, history, last = looped_window(self.episodes, first, memory, key, self._value)
        if not all(map(np.array_equal, *(_shared(x.state) for x in (first[0], last)))):
            raise ValueError(
                "a part of the simulator's state that all rows share changes, so one row cannot "
                "start again alone; give each tensor of the state a row for each environment"
            )
        usage = spent.merge(Usage(history.ends.numel(), ("eager",)))
        return window, history, last, lambda: usage

    def _for_critic(self, seen: Tree) -> Tree:
        wanted = self.critic.target in self.standardized
        return standardized(seen, *self.statistics.mean_and_scale) if wanted else seen

    def _value(self, seen: Tree) -> Tensor:
        value: Tensor = self.critic.target(self._for_critic(seen))
        return value.reshape(len(tensors(seen)[0]))


def _refuse_what_cannot_work(env: Any, policy: nn.Module, value: Any, settings: Settings) -> None:
    if runs_own_analysis(env):
        raise ValueError(f"{type(env).__name__} has no observation for a `critic`; leave it out")
    asked = [name for name in _NOT_HERE if getattr(settings, name)]
    asked += ["start"] * (settings.start != "reset")
    asked += ["baseline: zero_noise"] * (settings.baseline == "zero_noise")
    if asked:
        raise ValueError(
            f"a training with a critic takes no `{asked[0]}`; give that to an analysis of its "
            "checkpoint"
        )
    if value is not None:
        weights = set(value.parameters()) if isinstance(value, nn.Module) else set()
        if not weights or weights & set(policy.parameters()):
            raise ValueError(
                "with `critic`, a `value` is trained, so it must be a torch.nn.Module whose "
                "parameters are not the policy's"
            )


def _has_normalizer(module: nn.Module) -> bool:
    return any(isinstance(x, Normalizer) for x in module.modules())


def _shared(state: Tree) -> list[Any]:
    leaves = [x for x in pytree_leaves(state) if not (isinstance(x, Tensor) and x.ndim)]
    return [x.item() if isinstance(x, Tensor) else x for x in leaves]
