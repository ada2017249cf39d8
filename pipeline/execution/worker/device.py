"""What `device: auto` means where there is a GPU: the CPU if the native backend takes the problem.

The answer depends on the problem alone, so all workers, and a resumed run, come to the same one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ....tasks.adapters import adapt, adapt_value, runs_own_analysis
from ....tasks.backends.choice import choose_backends, why_never_native
from ....tasks.backends.recording.recorder import RecordingCache
from ....tasks.core.notices import LOGGER
from ....tasks.core.problem import Problem
from ....tasks.core.randomness import Purpose
from ....tasks.spec.errors import UnsupportedError
from ....tasks.spec.settings import Settings


class Components(NamedTuple):
    env: Any
    policy: nn.Module
    value: Any
    settings: Settings


def chosen_device(asked: str, build: Callable[[str], Components]) -> str:
    """`build` makes the cell's objects on a device."""
    if asked != "auto":
        return asked
    if not torch.cuda.is_available():
        return "cpu"
    # First on the GPU, since a simulator that lives there may not even build on a CPU.
    if reason := _why_not_tried(build("cuda")) or _why_declined(build):
        LOGGER.warning(f"`device: auto` takes the GPU, since {reason}")
        return "cuda"
    LOGGER.warning("`device: auto` takes the CPU, since the native backend runs the problem there")
    return "cpu"


def _why_not_tried(built: Components) -> str:
    if runs_own_analysis(built.env):
        return f"the native backend does not run {type(built.env).__name__}"
    return why_never_native(_problem(built))


def _why_declined(build: Callable[[str], Components]) -> str:
    """Tries the first block on the CPU."""
    try:
        problem = _problem(build("cpu"), backend="native", warmup=0)
        native = choose_backends(problem, RecordingCache())[0]
        with problem.actor.isolated():
            native.rollout(problem.start(problem.key(0, Purpose.GRADIENT)), None)
    except UnsupportedError as error:
        return f"the native backend declines the problem: {error}"
    except RuntimeError as error:  # As torch raises where the code itself names `cuda`.
        return f"on the CPU the problem raises {type(error).__name__}: {error}".partition("\n")[0]
    return ""


def _problem(built: Components, **changes: Any) -> Problem:
    settings = built.settings.model_copy(update=changes)
    return Problem(adapt(built.env, settings), built.policy, settings, adapt_value(built.value))
