"""`diagnose`: say where a bad gradient comes from."""

from typing import Any

from torch import nn

from ..core.value import Value
from ..diagnosis.faults import Diagnosis
from ..diagnosis.search import diagnosis_of
from ..spec.keywords import shows_settings
from ..spec.settings import Settings


@shows_settings
def diagnose(
    env: Any, policy: nn.Module, *, value: Value | None = None, **settings: Any
) -> Diagnosis:
    """Find why the pathwise gradient is NaN, wrong or huge, down to the step, entry and line.

    It takes the arguments of `analyze` and examines the same trajectories, always by running your
    own code. The policy, its `.grad` and the global random generators are left as they were.

    Returns:
        A diagnosis, which prints as a few lines for each finding. `findings` has the root cause
        first, and is empty for a sound problem. Each has `cause` (`nonfinite`, `wrong_derivative`,
        `cut`, `jump`, `explosion` or `precision`), `step`, `trajectory`, `entry`, `source`,
        `detail` and `remedy`. `unchecked` says what could not be checked. `data` is a dataset
        with the adjoint's norm by step and by entry, each step's share of the variance and of the
        gap to score, `lyapunov_exponent` (per step) and `pareto_k`.
    """
    return diagnosis_of(env, policy, Settings.from_keywords(settings), value)
