"""A workflow's `train` section. Reading it never imports torch."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from .remedies import canonical
from .settings import Named, Whole

Component = dict[str, Any]
"""As the user wrote it: a `name`, and the arguments of what that names."""


class TrainSettings(BaseModel):
    """How a policy is optimised. The analysis settings say how each gradient is measured."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    iterations: Whole = Field(100, ge=1, description="Analyses, each followed by one update")
    estimator: str | Named | None = Field(
        None, description="Gradient to step on: by default `hybrid`, or the first of `estimators`"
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
