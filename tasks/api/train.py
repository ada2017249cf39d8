"""`train`: a training run in this process, as `analyze` is one analysis."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from ..core.notices import announced
from ..core.value import Value
from ..spec.errors import GradsweepWarning
from ..spec.keywords import shows_settings
from ..spec.results import VARIABLES, Result
from ..spec.settings import Named, Settings
from ..spec.train_settings import ANALYZE_EVERY, TrainSettings
from .training import NoGradientError, Training, Transform

if TYPE_CHECKING:
    import xarray


@shows_settings
def train(
    env: Any,
    policy: nn.Module,
    *,
    iterations: int = 100,
    estimator: str | Named | None = None,
    optimizer: str | Mapping[str, Any] | Optimizer | None = None,
    curvature_every: int = 20,
    transform: Transform | None = None,
    value: Value | None = None,
    schedule: int | None = None,
    critic: Mapping[str, Any] | bool | None = None,
    episode_length: int = 1000,
    reuse: bool | None = None,
    normalize: bool = True,
    max_norm: float | None = 1.0,
    analyze_every: int = ANALYZE_EVERY,
    save: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "xarray.Dataset":
    """Optimise `policy` in place. Each iteration is one `analyze` on fresh noise, and one update.

    With a `critic` it is one window of SHAC's loop, and the keywords after that one apply.

    Args:
        env, policy, value: As in `analyze`, which also defines the loss. With `critic`, a `value`
            is a module that is trained in place, as the critic.
        iterations: How many updates to make.
        estimator: The gradient to step on: by default `adaptive` with a critic, and otherwise
            `hybrid` or the first of `estimators`.
        optimizer: A name, a dict of `name` and arguments, or an optimizer of the policy's
            parameters. By default SHAC's Adam with a critic, and otherwise `auto_adam`.
        curvature_every: Iterations from one measurement of the curvature to the next.
        transform: Maps the flat gradient to another, before the optimizer sees it.
        schedule: Iterations over which the learning rates fall linearly to 1e-5.
        critic: True, or a dict of `hidden`, `lr`, `passes` and `rescale`.
        episode_length: Steps until an episode of a pure or a JAX simulator times out.
        reuse: Whether to take several steps on each window. By default it does.
        normalize: Standardise the observations. The policy keeps the statistics, and applies them.
        max_norm: The norm to which each gradient is clipped.
        analyze_every: Iterations from one whole analysis to the next.
        save: A file for the last checkpoint, which `load_agent` and workflows read. A run that
            ends early replaces no file, but saves beside it with `-unfinished` in the name.

    Returns:
        The results before each update, along `iteration`. A run that diverges stops with a
        warning and returns the iterations before it.
    """
    given, ready = locals(), optimizer if isinstance(optimizer, Optimizer) else None
    own = {name: given[name] for name in TrainSettings.model_fields if name != "transform"}
    for name in ["optimizer"] * (optimizer is ready) + ["reuse"] * (reuse is None):
        del own[name]
    if save is not None and not Path(save).parent.is_dir():
        raise FileNotFoundError(f"there is no folder {Path(save).parent} to save in")
    training = Training(
        env,
        policy,
        Settings.from_keywords(settings),
        TrainSettings.model_validate(own),
        value=value,
        optimizer=ready,
        transform=transform,
    )
    results: list[Result] = []
    try:
        with announced("training") as reached:
            while not training.finished:
                reached(f"iteration {training.iteration + 1} of {iterations}")
                results.append(training.step())
    except NoGradientError as error:
        if not results:
            raise
        warnings.warn(str(error), GradsweepWarning, stacklevel=2)
    finally:
        training.close()
        if save is not None and results:  # Also after Ctrl-C, or the critic would be lost.
            path = Path(save)
            if path.exists() and not training.finished:
                path = path.with_stem(f"{path.stem}-unfinished")
            path.write_bytes(training.state())
    if warned := [(i, text) for i, r in enumerate(results) if (text := r.values.get("warnings"))]:
        warnings.warn(
            f"{len(warned)} of {len(results)} iterations have `warnings`; at iteration "
            f"{warned[0][0]}: {warned[0][1]}",
            GradsweepWarning,
            stacklevel=2,
        )
    return _history(results)


def _history(results: Sequence[Result]) -> "xarray.Dataset":
    """What an iteration did not measure is NaN or empty."""
    import xarray

    datasets = [result.to_dataset() for result in results]
    blanks = {name: "" for name, variable in VARIABLES.items() if variable.dtype is str}
    history = xarray.concat(
        datasets, "iteration", data_vars="all", coords="minimal", join="outer", fill_value=blanks
    )
    return history.assign_coords(iteration=range(len(results)))
