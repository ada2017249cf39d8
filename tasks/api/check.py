"""`check`: test a simulator and a policy before a long run."""

from typing import Any

from torch import nn

from ..core.notices import announced
from ..core.randomness import TURN
from ..core.value import Value
from ..diagnosis.checks import Checks, all_checks
from ..spec.keywords import shows_settings
from ..spec.settings import Settings
from ..spec.stages import run_stages
from .analysis import plan_analysis


@shows_settings
def check(env: Any, policy: nn.Module, *, value: Value | None = None, **settings: Any) -> Checks:
    """Test a simulator and a policy, and project the cost of `analyze` with the same arguments.

    Returns:
        The findings, which print as a table. `passed` is true if no check failed.
    """
    return run_checks(env, policy, Settings.from_keywords(settings), value)


def run_checks(
    env: Any, policy: nn.Module, settings: Settings, value: Value | None = None
) -> Checks:
    def analyse(smaller: Settings) -> object:
        return run_stages(plan_analysis(env, policy, smaller, value=value))

    with TURN, announced("running the checks"):
        return all_checks(env, policy, settings, value, analyse)
