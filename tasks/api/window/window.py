"""`Window`: the three calls that go into the user's loop."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.env_states import NO_STATES, has_states
from ...core.trees import Tree, tensors, tree_map
from ...optimizers.landscape import Landscape
from ...optimizers.updates import require_one_evaluation
from ...spec.keywords import shows_settings
from ...spec.results import Result
from ...spec.settings import Named, Settings
from ...spec.train_settings import ANALYZE_EVERY
from ..landscapes import landscape_of
from .descent import Descent
from .recording import WindowSteps, as_tensors
from .replay import Redraw, Rerun, Step
from .sampling import Draw, actor_for
from .source import ClosedWindow
from .updates import Finished, Updates, reported, require_every

if TYPE_CHECKING:
    import xarray


class Window:
    """Any estimator's gradient, and the results of `analyze`, inside your own training loop.

        window = gradsweep.Window(actor, discount=0.99)
        for t in range(horizon):
            action = window.sample(obs)
            obs, reward, done, info = env.step(action.tanh())
            window.record(reward, done, next_value=critic(info["obs_before_reset"])[:, 0])
        result = window.backward("hybrid")
        optimizer.step()

    A row is one environment's whole window, and the loss is the mean over rows of

        L = -sum(discount**k * (reward_scale * reward[t] + closes[t] * discount * next_value[t]))

    where k counts the steps since the window's start or the row's last `done`, and `closes` is
    true at each `done` and at the last step. `update(optimizer)` can take the place of the last two
    lines. After either, `sample` begins the next window.
    """

    @shows_settings
    def __init__(
        self,
        policy: nn.Module,
        *,
        every: int | None = None,
        memory: Tree | None = None,
        env: Any = None,
        step: Step | None = None,
        **settings: Any,
    ) -> None:
        """
        Args:
            policy: Maps observations to a mean, to (mean, std) or to a distribution.
            every: Analyse only every so many windows: by default each one in `backward`, and every
                20th in `update`. The others give just the loss, and a mixture keeps its weight.
            memory: What a recurrent policy remembers at the start, such as an earlier window's
                `memory`. By default it is the policy's `initial_state`.
            env: A simulator with `get_state` and `set_state`, or DiffRL's or rewarped's. With it,
                the curvature and the step are measured by replaying the window.
            step: The body of your loop, for a replay. It takes an action, and returns the next
                observation and the arguments of `record`. By default it is `env.step`.
        """
        if not isinstance(policy, nn.Module):
            raise TypeError(f"policy must be a torch.nn.Module, found {type(policy).__name__}")
        require_every(every)
        if env is not None and not has_states(env):
            raise TypeError(f"to replay a window, {type(env).__name__} needs {NO_STATES}")
        if step is not None and env is None:
            raise ValueError("step is for a replay, which also needs env")
        self.policy, self.settings = policy, Settings.from_keywords(settings)
        self.memory = tree_map(Tensor.detach, memory)
        """A recurrent policy's memory at the end of the last window, with no graph."""
        self._env, self._step, self._every = env, step, every
        self._updates = Updates(self.settings, env is not None)
        self._values_ahead: Tensor | None = None
        self._rerun: Rerun | None = None
        self._recording: WindowSteps | None = None
        self._window: ClosedWindow | None = None
        self._landscape: Landscape | None = None
        self._closed = False

    def sample(self, observation: Any, *, noise: Tensor | None = None) -> Tensor:
        """Call the policy and draw an action, with its graph, as `rsample` would.

        Args:
            observation: A tensor, or a dict or tuple of them, with one row an environment.
            noise: Standard normal numbers for Gaussian actions, in place of torch's generator.
        """
        if self._rerun and self._rerun.drawn:
            raise RuntimeError("step must not call sample() or record(); a replay does their work")
        observation = as_tensors(observation)
        rows = _rows_of(observation)
        recording = None if self._closed else self._recording
        if recording is None:
            recording = self._begin(observation, rows)
        elif recording.awaits_record:
            raise RuntimeError("sample() was called twice; call record() after each step")
        elif rows != recording.rows:
            raise ValueError(f"this window has {recording.rows} rows, but the observation {rows}")
        action = recording.sample(recording.actor.adopt(observation), noise)
        self._recording, self._closed = recording, False
        self._window = self._landscape = None
        if self._rerun:
            self._rerun.note(action)
        return action

    def record(self, reward: Any, done: Any = None, next_value: Any = None) -> None:
        """Note what the last action brought. Each argument has one entry an environment.

        Args:
            reward: With its graph. It may include a bonus from `distribution` or `log_prob`.
            done: Where an episode ended with this step, for whatever reason.
            next_value: The value of the observation reached, before any reset, with its graph.
                Make it 0 where an episode terminated. Left out, it counts as 0.
        """
        if self._recording is None or not self._recording.awaits_record:
            raise RuntimeError("record() needs a sample() before it, once for each step")
        self._recording.record(reward, done, next_value)

    def backward(
        self, estimator: str | Named = "hybrid", *, scale: float = 1.0
    ) -> "xarray.Dataset":
        """Add an estimate of the loss's gradient to the `.grad` of the policy's parameters.

        Args:
            estimator: Any estimator or remedy. If it would be wrong for this window, a
                `ValueError` says why, `.grad` is unchanged, and you may ask for another.
            scale: A factor on what is added to `.grad`, such as 1 / horizon. Results ignore it.

        Returns:
            The dataset of `analyze`. Its `warnings` are also issued as `GradsweepWarning`s,
            except the one about heavy tails.
        """
        with torch.inference_mode(False), torch.enable_grad():
            window = self._close("backward")
            finished = Finished.of(window, self._rerun)
            gradient, result = self._updates.gradient(finished, estimator, self._every or 1)
        self._landscape = landscape_of(window.actor, window.trajectories)
        dataset = self._finish(result)
        parts = window.actor.unflatten(scale * gradient)
        torch.autograd.backward(list(window.actor.weights.values()), list(parts.values()))
        return dataset

    def update(
        self,
        optimizer: Optimizer,
        estimator: str | Named = "adaptive",
        *,
        max_norm: float | None = 1.0,
        reuse: bool = True,
    ) -> "xarray.Dataset":
        """Improve the policy, in place of `zero_grad`, `backward`, clipping and `step`.

        Args:
            optimizer: It steps only the policy's parameters, and `.grad` is left as it was.
            estimator: As in `backward`.
            max_norm: Each gradient, of the loss's mean over rows and steps, is clipped to this.
            reuse: Take several steps on this window, until its actions' distribution has moved
                as far as the window can speak for. That needs Gaussian actions.

        Returns:
            As `backward` does, with `update_steps` and `update_kl`.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"update needs a torch.optim.Optimizer, found {optimizer!r}")
        descent = Descent(optimizer, max_norm, reuse)
        require_one_evaluation(optimizer)
        with torch.inference_mode(False), torch.enable_grad():
            window = self._close("update")
            values, ahead = window.trajectories.values, self._values_ahead
            if values is not None and ahead is not None and len(ahead) == len(values):
                values[:, 0] = ahead  # The first actions' baseline, which no `record` gave.
            finished = Finished.of(window, self._rerun)
            result = self._updates.update(
                finished, estimator, self._every or ANALYZE_EVERY, descent
            )
        self._values_ahead = window.steps.values_ahead
        return self._finish(result)

    def clear(self) -> None:
        """Drop the steps since the last `backward`."""
        self._recording = self._window = self._rerun = self._landscape = self._values_ahead = None

    @property
    def landscape(self) -> Landscape:
        """For `AutoAdam.step`: the last window's unit of distance in the policy's parameters."""
        if self._landscape is None:
            raise RuntimeError("the landscape exists only between backward() and the next sample()")
        return self._landscape

    @property
    def distribution(self) -> Any:
        """The distribution of the last action, before any `squash`. Compute bonuses from this."""
        return self._last_draw().distribution

    @property
    def log_prob(self) -> Tensor:
        """Of the last action under `distribution`, with one entry an environment."""
        return self._last_draw().log_prob

    def _close(self, call: str) -> ClosedWindow:
        recording = self._recording
        if recording is None:
            raise RuntimeError(
                f"there is no window to go back through: each {call}() needs new calls of "
                "sample() and record()"
            )
        if recording.awaits_record:
            raise RuntimeError(f"the last sample() has no record(); call that before {call}()")
        self._closed = True
        if recording.actor.recurrent:
            self.memory = tree_map(Tensor.detach, recording.memory)
        self._window = self._window or ClosedWindow(recording)
        if self._rerun:
            self._rerun.close(self._window.audit)
        return self._window

    def _finish(self, result: Result) -> "xarray.Dataset":
        self._recording = self._window = None
        return reported(result, 4)

    def _last_draw(self) -> Draw | Redraw:
        if self._rerun and self._rerun.drawn:
            return self._rerun.drawn
        if self._recording is None:
            raise RuntimeError("there is no action yet; call sample() first")
        return self._recording.draws[-1]

    def _begin(self, observation: Tree, rows: int) -> WindowSteps:
        if any(len(x) != rows for x in tensors(self.memory)):
            raise ValueError(f"the policy's memory does not have the observation's {rows} rows")
        actor = actor_for(self.policy, observation, rows, self.settings)
        if self.memory is not None and not actor.recurrent:
            raise ValueError("memory is for a recurrent policy, which has an initial_state method")
        recording = WindowSteps(actor, rows, self.memory)
        if self._env is not None:
            self._rerun = Rerun(self._env, self._step, recording, self._updates.count)
        return recording


def _rows_of(observation: Tree) -> int:
    shapes = [list(x.shape) for x in tensors(observation)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1 or shapes[0][0] < 2:
        raise ValueError(
            "an observation needs tensors with one row for each of at least 2 environments, "
            f"found {shapes or type(observation).__name__}"
        )
    return shapes[0][0]
