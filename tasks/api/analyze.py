"""`analyze` and `prepare`: one analysis in this process."""

import warnings
from typing import TYPE_CHECKING, Any

from torch import nn

from ..backends.recording.recorder import RecordingCache
from ..core.notices import announced
from ..core.randomness import TURN
from ..core.value import Value
from ..spec.errors import GradsweepWarning
from ..spec.keywords import shows_settings
from ..spec.settings import Settings
from ..spec.stages import run_stages
from .analysis import plan_analysis

if TYPE_CHECKING:
    import xarray


@shows_settings
def analyze(
    env: Any, policy: nn.Module, *, value: Value | None = None, **settings: Any
) -> "xarray.Dataset":
    """Measure the gradient estimators and the curvature of a policy's loss in an environment.

    One trajectory's loss, over its T steps, is

        L = -sum(discount**t * reward_scale * reward[t] for t < T) - discount**T * value(obs[T])

    It is a sum over steps, and not a mean. A `gradient` is the mean over trajectories of one
    trajectory's gradient of L, in the order of `policy.named_parameters()`. A `variance` is the
    trace of the covariance of one trajectory's gradient, so the estimate's own is `variance / n`.
    The policy, its `.grad` and the global random generators are left as they were.

    Args:
        env: A pure environment (`init`, `observe`, `transition`), a stateful one (`reset`, `step`),
            or one of TorchRL or Gymnasium.
        policy: Maps observations to a mean, to (mean, std) or to a distribution.
        value: Maps observations to one value each. It closes episodes that the horizon or a
            time-out cuts short, and is held fixed.

    Returns:
        A dataset of every result. Each line of its `warnings` is also a `GradsweepWarning`.
    """
    return Analyzer(env, policy, Settings.from_keywords(settings), value)._run({})


@shows_settings
def prepare(
    env: Any, policy: nn.Module, *, value: Value | None = None, **settings: Any
) -> "Analyzer":
    """`analyze` as a function to call many times. Only its first call records and verifies.

    `analyzer(seed=3)` equals `analyze` with that seed, and with the policy's weights as they are
    at that call. The arguments are those of `analyze`.
    """
    return Analyzer(env, policy, Settings.from_keywords(settings), value)


class Analyzer:
    """What `prepare` returns. Once the quick checks have passed, they are not run again."""

    def __init__(
        self, env: Any, policy: nn.Module, settings: Settings, value: Value | None
    ) -> None:
        self.env, self.policy, self.settings, self.value = env, policy, settings, value
        self._recordings, self._passed = RecordingCache(), False

    def __call__(self, **changes: Any) -> "xarray.Dataset":
        """Analyse the policy as it is now. Keywords change settings for this call."""
        return self._run(changes)

    def _run(self, changes: dict[str, Any]) -> "xarray.Dataset":
        settings = self.settings
        if changes:
            given = {name: getattr(settings, name) for name in settings.model_fields_set}
            settings = Settings.from_keywords(given | changes)
        with TURN, announced("analysing") as reached:
            analysis = plan_analysis(
                self.env,
                self.policy,
                settings,
                value=self.value,
                recordings=self._recordings,
                failures=() if self._passed else None,
            )
            result = run_stages(analysis, reached)
        self._passed |= settings.check and not result.values.get("checks")
        for line in str(result.values.get("warnings", "")).splitlines():
            warnings.warn(line, GradsweepWarning, stacklevel=3)
        return result.to_dataset()
