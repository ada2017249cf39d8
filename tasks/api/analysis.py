"""From an environment, a policy and settings to the stages that analyse them."""

from typing import Any

from torch import nn

from ..adapters import adapt, adapt_value, runs_own_analysis
from ..backends.choice import choose_backends
from ..backends.recording.recorder import RecordingCache
from ..core.problem import Problem
from ..core.value import Value
from ..spec.findings import Finding
from ..spec.settings import Settings
from ..spec.stages import Analysis
from ..stats.pool import Update
from .driver import Driver
from .simulated import SimulatedSource


def plan_analysis(
    env: Any,
    policy: nn.Module,
    settings: Settings,
    *,
    value: Value | None = None,
    microbatches: int = 1,
    recordings: RecordingCache | None = None,
    failures: tuple[Finding, ...] | None = None,
    repeats: int = 1,
    earlier: tuple[Update, ...] = (),
) -> Analysis:
    """The stages for one cell. `microbatches` splits each block to save memory.

    `failures` are those of an earlier run of the quick checks, which then do not run again.
    `repeats` is as in `choose_backends`, and `earlier` as in `Driver`.
    """
    if runs_own_analysis(env):
        if value is not None:
            raise ValueError(f"{type(env).__name__} has no observation for `value`; leave it out")
        own: Analysis = env.analysis(policy, settings)
        return own
    problem = Problem(adapt(env, settings), policy, settings, adapt_value(value))
    backends = choose_backends(problem, recordings or RecordingCache(), repeats)
    return Driver(SimulatedSource(problem, backends, microbatches, failures), microbatches, earlier)
