"""`train`: a training run in this process, as `analyze` is one analysis."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from ..core.value import Value
from ..spec.errors import GradsweepWarning
from ..spec.keywords import shows_settings
from ..spec.results import VARIABLES, Result
from ..spec.settings import Named, Settings
from ..spec.train_settings import TrainSettings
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
    optimizer: str | Mapping[str, Any] | Optimizer = "auto_adam",
    curvature_every: int = 20,
    transform: Transform | None = None,
    value: Value | None = None,
    **settings: Any,
) -> "xarray.Dataset":
    """Optimise `policy` in place. Each iteration is one `analyze` on fresh noise, and one update.

    Args:
        env, policy, value: As in `analyze`, which also defines the loss.
        iterations: How many updates to make.
        estimator: The gradient to step on: by default `hybrid`, or the first of `estimators`.
        optimizer: A name, a dict of `name` and arguments, or an optimizer of the policy's
            parameters.
        curvature_every: Iterations from one measurement of the curvature to the next.
        transform: Maps the flat gradient to another, before the optimizer sees it.

    Returns:
        The analysis before each update, along `iteration`. A run that diverges stops with a
        warning and returns the iterations before it.
    """
    ready = optimizer if isinstance(optimizer, Optimizer) else None
    own = {"iterations": iterations, "estimator": estimator, "curvature_every": curvature_every}
    training = Training(
        env,
        policy,
        Settings.from_keywords(settings),
        TrainSettings.model_validate(own if ready else own | {"optimizer": optimizer}),
        value=value,
        optimizer=ready,
        transform=transform,
    )
    results: list[Result] = []
    try:
        while not training.finished:
            results.append(training.step())
    except NoGradientError as error:
        if not results:
            raise
        warnings.warn(str(error), GradsweepWarning, stacklevel=2)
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
