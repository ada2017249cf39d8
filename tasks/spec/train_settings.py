"""A workflow's `train` section. Reading it never imports torch."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from .remedies import canonical
from .settings import NEED_A_REPLAY, Named, Real, Settings, Whole

Component = dict[str, Any]
"""As the user wrote it: a `name`, and the arguments of what that names."""

ANALYZE_EVERY = 20
SHAC_BETAS = 0.7, 0.95
_SHAC_ADAM = {"name": "adam", "lr": 2e-3, "betas": list(SHAC_BETAS)}
_WITH_A_CRITIC = ("episode_length", "reuse", "normalize", "max_norm", "analyze_every")
_NOT_WITH_A_CRITIC = (*NEED_A_REPLAY, "curvature", "diagnose", "warmup", "max_trajectories", "clip")


class CriticSettings(BaseModel):
    """A critic that is trained beside the policy."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    hidden: list[Annotated[Whole, Field(ge=1)]] = Field(
        [64, 64], description="Widths of its layers"
    )
    lr: Real = Field(2e-3, gt=0, description="Rate of its Adam")
    passes: Whole = Field(6, ge=1, description="Passes over each window, in 4 minibatches")
    rescale: bool = Field(True, description="Raise its last layer's rate with the returns' size")


class TrainSettings(BaseModel):
    """How a policy is optimised. The analysis settings say how each gradient is measured."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    iterations: Whole = Field(100, ge=1, description="How many updates to make")
    estimator: str | Named | None = Field(
        None,
        description="Gradient to step on: by default `adaptive` with a critic, and otherwise "
        "`hybrid` or the first of `estimators`",
    )
    curvature_every: Whole = Field(
        20, ge=1, description="Iterations from one measurement of the curvature to the next"
    )
    optimizer: Component = Field(
        {"name": "auto_adam"},
        description="A built-in, a `torch.optim` class or `file.py:factory`, with its arguments",
    )
    transform: Component | None = Field(
        None, description="`file.py:factory` of a function that changes the flat gradient"
    )
    schedule: Whole | None = Field(
        None, ge=1, description="Iterations over which the learning rates fall linearly to 1e-5"
    )
    critic: CriticSettings | None = Field(
        None, description="Train a critic too, on episodes that run on from window to window"
    )
    episode_length: Whole = Field(1000, ge=1, description="Steps until an episode times out")
    reuse: bool = Field(False, description="Several steps on each window; on with a critic")
    normalize: bool = Field(True, description="Standardise observations by running statistics")
    max_norm: Real | None = Field(1.0, gt=0, description="Norm to which gradients are clipped")
    analyze_every: Whole = Field(
        ANALYZE_EVERY, ge=1, description="Iterations from one whole analysis to the next"
    )

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_a_critic(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        if (critic := given.get("critic")) in (None, False):
            for name in _WITH_A_CRITIC:
                if given.get(name, default := cls.model_fields[name].default) != default:
                    raise ValueError(f"`{name}` needs a `critic`, such as {{hidden: [64, 64]}}")
            return {**given, "critic": None}
        if callable(critic):
            raise ValueError("pass your critic as `value`, and critic=True to train it")
        optimizer = given.get("optimizer", {})
        if isinstance(optimizer, Mapping) and "name" not in optimizer:
            optimizer = {**_SHAC_ADAM, **optimizer}
        filled = {"critic": {} if critic is True else critic, "optimizer": optimizer}
        return {"reuse": True, **given, **filled}

    @field_validator("estimator")
    @classmethod
    def _labelled(cls, choice: str | Named | None) -> str | Named | None:
        return canonical(choice) if isinstance(choice, str) else choice

    @field_validator("optimizer", "transform", mode="before")
    @classmethod
    def _named(cls, component: Any) -> Any:
        if isinstance(component, str):
            return {"name": component}
        if isinstance(component, dict) and not isinstance(component.get("name"), str):
            raise ValueError(f"needs a `name`, found {component}")
        return component


def require_suited_to_a_critic(settings: Settings) -> None:
    asked = [name for name in _NOT_WITH_A_CRITIC if getattr(settings, name)]
    asked += ["start"] * (settings.start != "reset")
    asked += ["baseline: zero_noise"] * (settings.baseline == "zero_noise")
    if asked:
        raise ValueError(
            f"a training with a critic takes no `{asked[0]}`; give that to an analysis of its "
            "checkpoint"
        )
