"""The settings of one analysis, declared once for `analyze`, workflows, stores and the docs."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

EstimatorName = Literal[
    "score",
    "pathwise",
    "ivw",
    "min_variance",
    "aobg",
    "ddcg",
    "total_propagation",
    "ivw_h",
    "score_cv",
    "hybrid",
]
MethodName = Literal["pathwise", "score", "finite_difference"]
ESTIMATORS: tuple[str, ...] = get_args(EstimatorName)
METHODS: tuple[str, ...] = get_args(MethodName)

STEPS_THAT_REPAY_COMPILING = 24_000_000


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, found {value}")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_flag)]
Real = Annotated[float, BeforeValidator(_not_a_flag)]


class Settings(BaseModel):
    """Everything but the environment and the policy that decides a result."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    horizon: Whole = Field(32, ge=1, description="Steps in a trajectory")
    trajectories: Whole = Field(1024, ge=2, description="Trajectories in the batch")
    block: Whole = Field(256, ge=2, description="Trajectories simulated together")
    seed: Whole = Field(0, ge=0, description="Seed of all random numbers")
    sigma: Real = Field(0.3, gt=0, description="Action noise, if the policy returns only a mean")
    discount: Real = Field(1.0, ge=0, le=1, description="Weight of step t is `discount**t`")
    reward_scale: Real = Field(1.0, description="Factor on every reward")
    squash: float | None = Field(
        None, gt=0, description="Bound b: the simulator gets `b * tanh(sample)`"
    )
    warmup: Whole = Field(0, ge=0, description="Steps that the policy takes before step 0")
    baseline: Literal["leave_one_out", "zero_noise", "none"] = Field(
        "leave_one_out", description="What the score estimator subtracts from the loss"
    )
    reward_to_go: bool = Field(True, description="Credit an action with later rewards only")
    estimators: tuple[EstimatorName, ...] | None = Field(
        None, min_length=1, description="Estimators to report; by default all that apply"
    )
    aobg_gamma: Real | None = Field(
        None, gt=0, description="Bias that `aobg` accepts; by default the score gradient's norm"
    )
    clip: Real | None = Field(
        None, gt=0, description="Also report gradients clipped to this norm per trajectory"
    )
    curvature: tuple[MethodName, ...] | None = Field(
        None, description="Curvature methods; by default all that apply, `[]` for none"
    )
    direction: EstimatorName | tuple[float, ...] = Field(
        "hybrid", description="Where curvature is measured: an estimator's name, or a vector"
    )
    profile: Whole = Field(0, ge=0, description="Points of the loss profile along the direction")
    eigenvalues: Whole = Field(0, ge=0, description="Top Hessian eigenvalues to find")
    trace_probes: Whole = Field(0, ge=0, description="Random probes for the Hessian's trace")
    action_hessian: bool = Field(False, description="Record the Hessian in the first action")
    keep_gradients: bool = Field(False, description="Keep each trajectory's loss and gradients")
    compile: bool | Literal["auto"] = Field(False, description="Run fused kernels")
    check: bool = Field(True, description="Run the quick checks of simulator and policy")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Like the constructor, with the errors that a Python caller expects."""
        for key in keywords.keys() - cls.model_fields.keys():
            close = get_close_matches(key, cls.model_fields, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{key!r} is not a setting{hint}")
        return cls(**keywords)

    @property
    def compiles(self) -> bool:
        if self.compile == "auto":
            return self.trajectories * self.horizon >= STEPS_THAT_REPAY_COMPILING
        return self.compile

    @property
    def wants_hessian(self) -> bool:
        return bool(self.eigenvalues or self.trace_probes or self.action_hessian)

    @field_validator("estimators", "curvature", mode="before")
    @classmethod
    def _one_or_many(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str) else names

    @field_validator("estimators", "curvature")
    @classmethod
    def _no_repeats(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names is not None and len(set(names)) < len(names):
            raise ValueError(f"each name may stand once, found {list(names)}")
        return names

    @field_validator("squash", mode="before")
    @classmethod
    def _flag_as_bound(cls, bound: Any) -> Any:
        return None if bound is False else bound

    @field_validator("direction", mode="before")
    @classmethod
    def _name_or_vector(cls, direction: Any) -> Any:
        if isinstance(direction, str):
            if direction not in ESTIMATORS:
                close = get_close_matches(direction, ESTIMATORS, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"use one of {ESTIMATORS}"
                raise ValueError(f"{direction!r} is not an estimator; {hint}")
            return direction
        direction = direction.to_numpy() if hasattr(direction, "to_numpy") else direction
        vector = direction.tolist() if hasattr(direction, "tolist") else direction
        if isinstance(vector, list | tuple) and not any(vector):
            raise ValueError("a direction must not be the zero vector")
        return vector

    @model_validator(mode="after")
    def _profile_has_a_curve(self) -> Self:
        if self.profile in (1, 2):
            raise ValueError(f"profile needs 0 or at least 3 points, found {self.profile}")
        return self
