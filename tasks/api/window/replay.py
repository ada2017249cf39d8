"""Running a window again from its first state, as a problem that the stages of `analyze` take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from ...backends.eager import EagerBackend
from ...backends.simulator import Simulator
from ...core.custom_distributions import log_prob_by_row
from ...core.env_states import SavedState, pinned
from ...core.policy_outputs import distribution_in
from ...core.problem import Problem
from ...core.randomness import BatchKey, Purpose, iteration_seed
from ...core.step import Start
from ...core.trees import Tree, choose, tensors
from ...core.value import Held
from ...estimators.estimate import Estimate
from ...spec.results import Result
from ...spec.settings import METHODS, Settings
from ...tools.contexts import Rewind, replayer
from ..analysis import GradientAnalysis, Piloted
from .audit import SHARED_CRITIC, Audit, DeclinedError
from .recording import Recording, as_tensors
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


class Replay:
    """One window as a stateful environment. As in `analyze`, a row counts until its first `done`.

    Later episodes would make the loss jump whenever a change of the weights moves an ending.
    """

    def __init__(self, env: Any, step: Step | None, recording: Recording, number: int) -> None:
        """`number` counts the windows, each of which is replayed on other noise."""
        self.env, self.recording, self.first = env, recording, SavedState(env)
        self.num_envs, self.num_actions = recording.rows, recording.actor.width
        self.seed_of_noise = iteration_seed(recording.settings.seed, number)
        self.drawn: Draw | Redraw | None = None
        self.steps = 0
        """How many transitions have been simulated again."""
        self._step = step or self._plain_step
        self._taken: list[tuple[Tensor, Rewind]] = []
        self._held: Held | None = None
        self._output: Any = None
        self._time, self._verified, self._direct = 0, False, False

    def note(self, action: Tensor) -> None:
        """After each `sample`, for checking later that a replay does what the loop did."""
        self._taken.append((action.detach().clone(), replayer(action.device)))

    def analyse(self, estimate: Estimate, settings: Settings) -> Result:
        """The results of `analyze` that need further rollouts."""
        methods = METHODS if settings.curvature is None else settings.curvature
        if self._direct and "score" in methods:  # Its formula has no term for a bonus.
            settings = settings.model_copy(
                update={"curvature": tuple(x for x in methods if x != "score")}
            )
        capabilities = estimate.capabilities
        if capabilities.custom_backward:
            reason = "a hand-written backward may have a wrong second derivative"
            capabilities = replace(capabilities, not_differentiable=reason)
        with self._running():
            problem = self._problem(settings)
            analysis = _Analysis(problem, [EagerBackend(problem)], 1, True)
            return analysis.along(replace(estimate, capabilities=capabilities))

    def losses(self, offset: Tensor | None = None) -> Tensor:
        """Each row's loss, with `offset` added to the policy's present weights. Every call takes
        the same noise, which is not the window's own."""
        with self._running():
            problem = self._problem(self.recording.settings)
            with problem.actor.isolated():
                simulator = Simulator(problem, [EagerBackend(problem)])
                return simulator.costs([problem.key(0, Purpose.PROFILE)], offset=offset).sum(1)

    def close(self, audit: Audit) -> None:
        """The window is over. A critic that shares weights keeps them as they are now."""
        self._direct = audit.direct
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
        self.steps += self.num_envs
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

    def _problem(self, settings: Settings) -> Problem:
        own = {"squash": None, "reward_scale": 1.0, "backend": "eager", "check": False}
        shape = {"trajectories": self.num_envs, "horizon": len(self.recording.rewards)}
        settings = settings.model_copy(update=own | shape | {"seed": self.seed_of_noise})
        return _Problem(self, self.recording.actor.policy, settings)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Afterwards the simulator is where the user's loop left it."""
        actor = self.recording.actor

        def remember(module: Any, inputs: Any, output: Any) -> None:
            self._output = output

        with actor.isolated(), pinned(self.env), actor.policy.register_forward_hook(remember):
            try:
                self._verified = self._verified or self._verify()
                yield
            finally:
                self.drawn = self._output = None

    def _verify(self) -> bool:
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
                raise DeclinedError(
                    f"a replay of the window's own actions gave another {name} at step {t}. Give "
                    "Window a `step` that does all that your loop does between sample() and "
                    "record(), and make get_state() cover the whole state"
                )
            alive = going_on
        return True


class _Problem(Problem):
    def start(self, key: BatchKey) -> Start:
        """A recurrent policy remembers what it did at the window's start."""
        start, recording = super().start(key), self.env.recording
        fresh = recording.learned_memory or not recording.actor.recurrent
        return start if fresh else replace(start, memory=recording.inputs[0][1])


class _Analysis(GradientAnalysis):
    def along(self, estimate: Estimate) -> Result:
        piloted = Piloted(**vars(estimate), pilot=self._pilot(estimate))
        return self.finish(piloted, self.curvature(piloted, 0) if self.curvature_blocks else None)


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
