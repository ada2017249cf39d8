"""One window of training as a source of trajectories, from a backend or from the user's code."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.simulator import Simulator
from ...core.actor import Actor
from ...core.autograd import pull_back
from ...core.backward import PLAIN, Adjoint, BackwardRule
from ...core.problem import Problem
from ...core.randomness import BatchKey, Stream
from ...core.step import Start
from ...core.trajectories import Trajectories, stack_steps
from ...core.trees import Tree, choose, floats, tree_map, with_floats
from ...core.value import Value
from ...estimators.batch import Batch
from ...estimators.protocol import AnyEstimator
from ...spec.capabilities import Capabilities
from ...spec.errors import UnsupportedError
from ...spec.findings import Finding
from ...spec.settings import Settings
from ...spec.usage import Usage
from ..source import Block, Passes, TrajectorySource
from ..window.recording import WindowSteps
from ..window.source import ClosedWindow
from .episodes import Episodes, Fixed, Progress

NO_REPLAY = "a window of training is simulated once; analyse a checkpoint of it"
# A smaller product of decays could not be undone in float32.
LEAST_DECAY = 1e-20


@dataclass(frozen=True)
class History:
    """`progress` is [row, step], with one more step than the horizon. The rest has no more."""

    progress: Progress
    value: Value
    settings: Settings

    @cached_property
    def ends(self) -> Tensor:
        return (self.progress.fell | self.progress.timed_out)[:, 1:]

    @cached_property
    def values(self) -> Tensor:
        """Of every observation, the last included."""
        seen = tree_map(lambda x: x.flatten(0, 1), self.progress.seen)
        with torch.no_grad():
            return self.value(seen).view_as(self.progress.age)

    @cached_property
    def next_values(self) -> Tensor:
        """Of the observation that each step reached, before any reset."""
        values, timed_out = self.values.where(~self.progress.fell, 0.0), self.progress.timed_out
        if timed_out.any():
            with torch.no_grad():
                values[timed_out] = self.value(
                    tree_map(lambda x: x[timed_out], self.progress.last_seen)
                )
        return values[:, 1:]

    @cached_property
    def weights(self) -> Tensor:
        """From each reward to its cost."""
        return -self.progress.weight[:, :-1].double()

    @cached_property
    def expected_costs(self) -> Tensor:
        return self.weights * self.values[:, :-1]

    @cached_property
    def costs(self) -> Tensor:
        closes = self.ends.clone()
        closes[:, -1] = True
        earned = self.settings.reward_scale * self.progress.reward[:, 1:].double()
        return self.weights * (earned + self.settings.discount * closes * self.next_values)


class _OnFirst(nn.Module):
    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: tuple[Tree, Progress]) -> Any:
        return self.policy(observation[0])


class Continued(Problem):
    """It starts from `first`, and takes one step more than the horizon, to show where that ends."""

    first: tuple[Progress, Fixed]

    def __init__(self, episodes: Episodes, rows: int) -> None:
        settings = episodes.actor.settings
        own = {"discount": 1.0, "reward_scale": 1.0, "estimators": None}
        own |= {"horizon": settings.horizon + 1, "trajectories": rows, "block": rows}
        super().__init__(episodes, _OnFirst(episodes.actor.policy), settings.model_copy(update=own))
        self.episodes = episodes
        # All that a recording depends on, without the actor's ever-changing snapshots.
        numbers = episodes.length, episodes.standardizes, settings.discount, settings.reward_scale
        self.env = episodes.adapter.env, *numbers

    def start(self, key: BatchKey) -> Start:
        state = tree_map(Tensor.clone, self.first)
        self.actor.inspect(observation := self.episodes.observe(state), key.count)
        noise = self._noise(key, Stream.ACTIONS, self.settings.horizon)
        return Start(key, state, observation, None, noise)


def can_run(rule: BackwardRule, horizon: int) -> bool:
    """Whether a `SimulatedWindow` can."""
    if rule.truncate is not None:
        return rule.decay == 1 and (horizon % rule.truncate == 0 or horizon < rule.truncate)
    return rule.decay**horizon > LEAST_DECAY


class SimulatedWindow:
    """The critic changes at every update, and so stays out of the recorded step.

    The backward pass is cut after the last step, and the critic's slopes enter there. So does that
    at a time-out, through `last_seen`, which can hold one for each row.
    """

    served = None

    def __init__(self, simulator: Simulator, key: BatchKey, episodes: Episodes, value: Value):
        self.simulator, self.key, self.actor = simulator, key, episodes.actor
        self.horizon = horizon = self.actor.settings.horizon
        self.rollout = simulator.rollout(key, rule=BackwardRule(truncate=horizon))
        whole = self.rollout.trajectories()
        self.observed = whole.observations
        self.history = history = History(self.observed[1], value, self.actor.settings)
        parts = self.observed[0], whole.dist_params, whole.samples, whole.noise, whole.alive
        counted: Tree = *tree_map(lambda x: x[:, :horizon].contiguous(), parts), history.costs
        self.trajectories = replace(
            Trajectories(whole.distribution, *counted),
            ends=history.ends,
            values=history.expected_costs,
        )
        self.trajectories.require_positive_std()
        self.capabilities = Capabilities(gaussian=True, hides_state=True)

    @property
    def holds_its_time_outs(self) -> bool:
        return bool((self.history.progress.timed_out.sum(1) <= 1).all())

    def batch(self, settings: Settings, chosen: AnyEstimator, backward: bool) -> Batch:
        pathwise = (self._pathwise.cotangent or ()) if backward else ()
        capabilities = self.capabilities
        if backward:
            connected = any(x.any() for x in pathwise)
            custom = self._pathwise.custom_backward
            capabilities = replace(capabilities, connected=connected, custom_backward=custom)
        return Batch(
            self.trajectories, settings, capabilities, pathwise, self._vjp, actor=self.actor
        )

    @cached_property
    def _pathwise(self) -> Adjoint:
        return self._vjp(PLAIN)

    def _vjp(self, rule: BackwardRule) -> Adjoint:
        horizon = self.horizon
        if rule.state_clip or rule.record_norms or not can_run(rule, horizon):
            raise UnsupportedError("in training, this backward rule needs `backend: eager`")
        every = min(rule.truncate or horizon, horizon)
        mix = tuple(torch.cat([x, torch.zeros_like(x[:, :1])], 1) for x in rule.mix)
        rule = replace(rule, truncate=every, closing=self._closing(every, rule.decay), mix=mix)
        self.rollout, adjoint = self.simulator.vjp(self.key, rule, self.rollout)
        found = adjoint.cotangent or tuple(map(torch.zeros_like, self.trajectories.dist_params))
        alphas = None if adjoint.alphas is None else adjoint.alphas[:horizon]
        return Adjoint(tuple(x[:, :horizon] for x in found), alphas, adjoint.custom_backward)

    def _closing(self, every: int, decay: float) -> Tree:
        progress, cuts = self.history.progress, slice(every, None, every)
        closing = tree_map(torch.zeros_like, self.observed)
        # On its way back to the time-out, the cotangent of `last_seen` decays with the rest.
        undone = decay ** torch.arange(1 - self.horizon, 1).to(self.history.weights)
        at_time_out = (self.history.weights * undone * progress.timed_out[:, 1:]).sum(1, True)
        for seen, weights, into in (
            (progress.seen, -progress.weight[:, cuts], closing[1].seen),
            (progress.last_seen, self.actor.settings.discount * at_time_out, closing[1].last_seen),
        ):
            leaves = [x[:, cuts].flatten(0, 1).clone().requires_grad_() for x in floats(seen)]
            at_cuts = with_floats(tree_map(lambda x: x[:, cuts].flatten(0, 1), seen), leaves)
            values = self.history.value(at_cuts).view(len(weights), -1)
            slopes = pull_back([values], [weights.to(values).expand_as(values)], leaves)
            for whole, slope in zip(floats(into), slopes, strict=True):
                whole[:, cuts] = 0 if slope is None else slope.unflatten(0, values.shape)
        return closing


def looped_window(
    episodes: Episodes,
    first: tuple[Progress, Fixed],
    memory: Tree,
    key: BatchKey,
    value: Value,
    stepping: Callable[[], AbstractContextManager[Any]],
) -> tuple[ClosedWindow, History, Progress]:
    """The loop that a user would write around a `Window`, and where it ends. It suits every
    simulator and policy. The simulator runs inside `stepping`."""
    actor, state, visited = episodes.actor, tree_map(Tensor.clone, first), [first[0]]
    steps = WindowSteps(actor, key.count, memory)
    gaussian = is_gaussian(actor, first[0].seen, key.count)
    detached = episodes.adapter.why_not_differentiable(actor)
    for noise in key.normal(Stream.ACTIONS, actor.settings.horizon, actor.width).to(actor.device):
        action = steps.sample(episodes.observe(state)[0], noise if gaussian else None)
        with stepping():
            state, *_ = episodes.transition(state, action.detach() if detached else action)
        now = state[0]
        reached = tree_map(
            lambda x, y, now=now: choose(now.timed_out, x, y), now.last_seen, now.seen
        )
        steps.record(now.reward, now.fell | now.timed_out, value(reached).where(~now.fell, 0.0))
        visited.append(tree_map(lambda x: x.detach().clone(), now))
    episodes.require_last_observations()
    progress = stack_steps([x._replace(state=()) for x in visited])
    history = History(progress, value, actor.settings)
    window = ClosedWindow(steps)
    window.trajectories = replace(window.trajectories, values=history.expected_costs)
    return window, history, visited[-1]


@torch.no_grad()
def is_gaussian(actor: Actor, seen: Tree, rows: int) -> bool:
    return actor.forward(tree_map(Tensor.clone, seen), actor.initial_memory(rows), rows)[0].gaussian


@dataclass
class TrainingSource(TrajectorySource):
    window: ClosedWindow | SimulatedWindow
    history: History
    usage: Callable[[], Usage]
    failures: tuple[Finding, ...]
    warnings: tuple[str, ...]
    settings: Settings
    chosen: AnyEstimator

    advice = "to find the cause, call gradsweep.diagnose on a checkpoint of this training"

    def __post_init__(self) -> None:
        self.actor = self.window.actor

    def check(self) -> tuple[Finding, ...]:
        return self.failures

    def block(self, index: int, passes: Passes) -> Block:
        batch = self.window.batch(self.settings, self.chosen, passes.backward)
        lengths = (self.history.progress.fell[:, :-1].cumsum(1) == 0).sum(1)
        rows, served = range(len(lengths)), self.window.served
        return Block(batch, rows, lengths, self.usage, served, warnings=self.warnings)

    def why_no_replay(self) -> str:
        return NO_REPLAY

    def replaying(self) -> AbstractContextManager[Simulator]:
        raise UnsupportedError(NO_REPLAY)
