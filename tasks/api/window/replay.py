"""Running a window again from its first state, as a simulator for the curvature and the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from ...backends.eager import EagerBackend
from ...backends.simulator import Simulator
from ...core.contexts import Rewind, replayer
from ...core.custom_distributions import log_prob_by_row
from ...core.env_states import SavedState, pinned
from ...core.policy_outputs import distribution_in
from ...core.problem import Problem
from ...core.randomness import BatchKey, iteration_seed
from ...core.step import Start
from ...core.trees import Tree, choose, tensors
from ...core.value import Held
from ...spec.settings import Settings
from ...spec.usage import Usage
from .audit import SHARED_CRITIC, Audit
from .recording import WindowSteps, as_tensors
from .sampling import Draw

Step = Callable[[Tensor], tuple[Any, ...]]


@dataclass(frozen=True)
class Redraw:
    """What `Window.distribution` and `Window.log_prob` show during a replay."""

    distribution: Any
    action: Tensor

    @property
    def log_prob(self) -> Tensor:
        return log_prob_by_row(self.distribution, self.action)


class Rerun:
    """One window as a stateful environment. As in `analyze`, a row counts until its first `done`.

    Later episodes would make the loss jump whenever a change of the weights moves an ending.
    """

    def __init__(self, env: Any, step: Step | None, recording: WindowSteps, number: int) -> None:
        """`number` counts the windows, each of which is replayed on other noise."""
        self.env, self.recording, self.first = env, recording, SavedState(env)
        self.num_envs, self.num_actions = recording.rows, recording.actor.width
        self.seed_of_noise = iteration_seed(recording.settings.seed, number)
        self.drawn: Draw | Redraw | None = None
        self._step = step or self._plain_step
        self._taken: list[tuple[Tensor, Rewind]] = []
        self._held: Held | None = None
        self._output: Any = None
        self._time, self._unbilled = 0, Usage()

    def note(self, action: Tensor) -> None:
        """After each `sample`, for checking later that a replay does what the loop did."""
        self._taken.append((action.detach().clone(), replayer(action.device)))

    @cached_property
    def mismatch(self) -> str:
        """How a replay of the window's own actions differs from the window, or ""."""
        self._unbilled = Usage(self.recording.ends.numel())
        with self._running():
            return self._difference()

    @contextmanager
    def simulator(self, settings: Settings) -> Iterator[Simulator]:
        own = {"squash": None, "reward_scale": 1.0, "backend": "eager", "seed": self.seed_of_noise}
        with self._running():
            problem = _RerunProblem(
                self, self.recording.actor.policy, settings.model_copy(update=own)
            )
            with problem.actor.isolated():
                simulator = Simulator(problem, [EagerBackend(problem)])
                simulator.usage, self._unbilled = self._unbilled, Usage()
                yield simulator

    def close(self, audit: Audit) -> None:
        """The window is over. A critic that shares weights keeps them as they are now."""
        if SHARED_CRITIC in audit.warnings:
            self._held = Held(self.recording.actor.weights.values(), copy=True)

    def reset(self) -> Tree:
        self.first.restore()
        self._time = 0
        return self.recording.inputs[0][0]

    def step(self, action: Tensor) -> tuple[Tree, Tensor, Tensor, None]:
        recording, settings = self.recording, self.recording.settings
        self.drawn = Redraw(self._distribution(action), action)
        bound, self._time = settings.squash, self._time + 1
        observation, reward, done, value = self._take(
            action.clone() if bound is None else bound * action.tanh()
        )
        earned = settings.reward_scale * reward
        if value is not None:
            closes = done | (self._time == len(recording.rewards))
            earned = earned + settings.discount * value.where(closes, 0.0)
        return observation, earned, done, None

    def _take(self, action: Tensor) -> tuple[Tree, Tensor, Tensor, Tensor | None]:
        with self._held or nullcontext(), self.recording.actor.snapshots.watching():
            returned = self._step(action)
        if not isinstance(returned, tuple) or len(returned) not in (2, 3, 4):
            raise TypeError("step must return (observation, reward, done) and may add next_value")
        return as_tensors(returned[0]), *self.recording.outcome(*returned[1:])

    def _plain_step(self, action: Tensor) -> tuple[Any, ...]:
        observation, reward, *ends, _ = self.env.step(action)
        return observation, reward, ends[0] | ends[1] if ends[1:] else ends[0]

    def _distribution(self, action: Tensor) -> Any:
        output = self._output[0] if self.recording.actor.recurrent else self._output
        if (distribution := distribution_in(output)) is not None:
            return distribution
        mean, *std = output if isinstance(output, tuple | list) else (output,)
        mean = mean.reshape(action.shape) if mean.numel() == action.numel() else mean
        return Normal(mean.expand_as(action), *std or [self.recording.settings.sigma])

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Afterwards the simulator is where the user's loop left it."""
        actor = self.recording.actor

        def remember(module: Any, inputs: Any, output: Any) -> None:
            self._output = output

        with actor.isolated(), pinned(self.env), actor.policy.register_forward_hook(remember):
            try:
                yield
            finally:
                self.drawn = self._output = None

    def _difference(self) -> str:
        """Take the window's own actions again, and compare all that its first episodes saw."""
        recording = self.recording
        alive, last = torch.ones_like(recording.dones[0]), len(self._taken) - 1
        self.reset()
        for t, (action, same_random_numbers) in enumerate(self._taken):
            self.drawn = recording.draws[t]
            with same_random_numbers():
                observation, reward, done, value = self._take(action.clone())
            closes, going_on = alive & recording.closes[:, t], alive & ~done
            values = [
                torch.zeros_like(reward) if x is None else x for x in (value, recording.values[t])
            ]
            pairs = {
                "reward": (alive, reward, recording.rewards[t]),
                "done": (alive, done, recording.dones[t]),
                "next_value": (closes, *values),
            }
            if t < last:
                pairs["observation"] = going_on, observation, recording.inputs[t + 1][0]
            if name := next((name for name, pair in pairs.items() if not _alike(*pair)), ""):
                return (
                    f"a replay of the window's own actions gave another {name} at step {t}. Give "
                    "Window a `step` that does all that your loop does between sample() and "
                    "record(), and make get_state() cover the whole state"
                )
            alive = going_on
        return ""


class _RerunProblem(Problem):
    def start(self, key: BatchKey) -> Start:
        """A recurrent policy remembers what it did at the window's start."""
        start, recording = super().start(key), self.env.recording
        fresh = recording.learned_memory or not recording.actor.recurrent
        return start if fresh else replace(start, memory=recording.inputs[0][1])


def _alike(rows: Tensor, found: Tree, wanted: Tree) -> bool:
    """A GPU's kernels may add in any order, so a few rows may drift apart."""
    found, wanted = tensors(found), tensors(wanted)
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return False
    differs = torch.zeros_like(rows)
    for pair in zip(found, wanted, strict=True):
        x, y = (choose(rows, z.to(rows.device).double().nan_to_num(0, 0, 0), 0.0) for z in pair)
        differs |= ((x - y).abs() > 1e-4 * (y.abs() + y.abs().mean())).reshape(len(rows), -1).any(1)
    return bool(differs.sum() <= 0.02 * rows.sum())
