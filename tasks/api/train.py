"""`train`: a training run in this process, as `analyze` is one analysis."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from ..core.value import Value
from ..spec.errors import GradsweepWarning
from ..spec.results import VARIABLES, Result
from ..spec.settings import Settings
from ..spec.train_settings import TrainSettings
from .training import NoGradientError, Training, Transform

if TYPE_CHECKING:
    import xarray


def train(
    env: Any,
    policy: nn.Module,
    *,
    optimizer: str | Mapping[str, Any] | Optimizer = "curvature_sgd",
    transform: Transform | None = None,
    value: Value | None = None,
    **settings: Any,
) -> "xarray.Dataset":
    """Optimise `policy` in place, and return the analysis before each update along `iteration`.

    `optimizer` is a name, a dict of `name` and arguments, or an optimizer of the policy's
    parameters. `transform` maps the flat gradient to another. The other keywords are `iterations`,
    `estimator`, `curvature_every` and those of `analyze`. A run that diverges stops with a warning
    and returns the iterations before it.
    """
    own = {key: settings.pop(key) for key in TrainSettings.model_fields if key in settings}
    ready = optimizer if isinstance(optimizer, Optimizer) else None
    if ready is None:
        own["optimizer"] = optimizer
    training = Training(
        env,
        policy,
        Settings.from_keywords(settings),
        TrainSettings(**own),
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
