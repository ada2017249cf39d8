"""SHAC's loop (Xu et al. 2022): simulate a window, update the policy, then the critic."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters import runs_own_analysis
from ...adapters.jax_policy import JaxPolicy
from ...backends.recording.recorder import RecordingCache
from ...checkpoints.trained import CriticMLP
from ...core.backward import PLAIN
from ...core.env_states import NO_STATES
from ...core.placement import draws_on_host
from ...core.trees import Tree, tensors, tree_map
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
from ...spec.train_settings import TrainSettings, require_suited_to_a_critic
from ..window.descent import Descent
from ..window.updates import Finished, Updates
from .critic import LearnedValue, RunningStatistics
from .runner import EpisodeRunner, Ran
from .windows import TrainingSource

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
        self.settings, self.train, self.descent = settings, train, descent
        self.estimator, self.warnings = train.estimator or "adaptive", list[str]()
        self.updates = Updates(settings.model_copy(update={"curvature": ()}), replays=False)
        selection = Selection(settings)
        chosen = selection.known[selection.name_of(self.estimator)]

        def standardizes(module: nn.Module) -> bool:
            # A `JaxPolicy` goes back to JAX as `params`, which could not hold statistics.
            own = any(isinstance(x, Normalizer | JaxPolicy) for x in module.modules())
            return train.normalize and not own

        runner = EpisodeRunner(env, policy, settings, train.episode_length, standardizes(policy))
        self.runner, actor = runner, runner.actor
        with actor.isolated():
            runner.begin()
            first = as_vector(runner.carried.seen).double()
            if value is None:
                with draws_on_host():
                    value = CriticMLP([first.shape[1], *train.critic.hidden])
                value.to(actor.device, actor.dtype)
            runner.choose_backend(chosen.rule if isinstance(chosen, ByRule) else PLAIN, recordings)
        self.standardized = modules = [*filter(standardizes, (policy, value))]
        fresh = first.mean(0), torch.ones_like(first[0]), first.new_zeros(())
        known = [*filter(None, map(attached_statistics, modules))]
        known.append(dict(zip(STATISTICS, fresh, strict=True)))
        self.statistics = RunningStatistics(known[0], next(iter(actor.weights.values())))
        self.critic = LearnedValue(value, train.critic)
        # Last, so that a refusal leaves the caller's modules whole.
        for module in (*modules, *[self.critic.fitted] * (value in modules)):
            detach_statistics(module)

    def check(self) -> tuple[Finding, ...]:
        self.warnings += [UNDISCOUNTED] * (self.settings.discount == 1)
        return self.runner.check()

    def simulate(self, seed: int, failures: tuple[Finding, ...] = ()) -> Ran:
        """The next window, which nothing has learned from."""
        with self.runner.actor.isolated():
            return self.runner.run(seed, self.statistics.mean_and_scale, self._value, failures)

    def step(self, seed: int, failures: tuple[Finding, ...]) -> Result:
        window, history, usage, noted, carried = self.simulate(seed, failures)
        warnings = [*self.warnings, *noted]
        if diverged := int(history.progress.diverged.sum()):
            warnings.append(f"the simulation diverged in {diverged} steps, which count as falls")
        source = partial(TrainingSource, window, history, usage, failures, tuple(warnings))
        finished = Finished(window.trajectories, window.capabilities, source)
        result = self.updates.update(
            finished, self.estimator, self.train.analyze_every, self.descent
        )

        seen = tree_map(lambda x: x[:, :-1].flatten(0, 1), history.progress.seen)
        inputs = tree_map(lambda x: x.unflatten(0, history.ends.shape), self._for_critic(seen))
        self.critic.fit(inputs, history)
        self.statistics.add(as_vector(seen))
        self.runner.carried, self.warnings = carried, []
        episode_return, episode_length = carried.last_episode.tolist()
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
            **self.runner.state_dict(),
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
        else:
            self.runner.load_state_dict(state)

    def _parts(self) -> dict[str, Any]:
        critic = {"fitted": self.critic.fitted, "optimizer": self.critic.optimizer}
        return critic | {"statistics": self.statistics, "updates": self.updates}

    def _for_critic(self, seen: Tree) -> Tree:
        wanted = self.critic.target in self.standardized
        return standardized(seen, *self.statistics.mean_and_scale) if wanted else seen

    def _value(self, seen: Tree) -> Tensor:
        value: Tensor = self.critic.target(self._for_critic(seen))
        if value.numel() != (rows := len(tensors(seen)[0])):
            raise ValueError(
                f"value must give one number for each of {rows} observations, "
                f"found {list(value.shape)}"
            )
        return value.reshape(rows)


def _refuse_what_cannot_work(env: Any, policy: nn.Module, value: Any, settings: Settings) -> None:
    if runs_own_analysis(env):
        raise ValueError(f"{type(env).__name__} has no observation for a `critic`; leave it out")
    require_suited_to_a_critic(settings)
    if value is not None:
        weights = set(value.parameters()) if isinstance(value, nn.Module) else set()
        if not weights or weights & set(policy.parameters()):
            raise ValueError(
                "with `critic`, a `value` is trained, so it must be a torch.nn.Module whose "
                "parameters are not the policy's"
            )
