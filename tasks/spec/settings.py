"""The settings of one analysis, declared once for `analyze`, workflows, stores and the docs."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Protocol, Self, get_args, runtime_checkable

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from .errors import did_you_mean
from .limits import MAX_PASSES, too_many_blocks, too_many_steps
from .remedies import EXAMPLES, canonical, read_remedy

ESTIMATORS = (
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
)
ON_REQUEST = ("adaptive",)
"""Estimators that are reported only where they are named."""
MethodName = Literal["pathwise", "score", "finite_difference"]
METHODS: tuple[str, ...] = get_args(MethodName)
BACKENDS = ("auto", "eager", "recorded", "native", "inductor", "jax")
NEED_A_REPLAY = ("step_search", "profile", "eigenvalues", "trace_probes", "action_hessian")

STEPS_THAT_REPAY_COMPILING = 24_000_000


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, found {value}")
    return value


def _few_enough(passes: int) -> int:
    if passes > MAX_PASSES:
        raise ValueError(
            f"each one costs a pass over the batch, so the limit is {MAX_PASSES:,}; "
            f"found {passes:,}"
        )
    return passes


@runtime_checkable
class Named(Protocol):
    """A user's estimator, as far as settings need to know it."""

    @property
    def name(self) -> str: ...


def name_of(estimator: str | Named) -> str:
    return estimator if isinstance(estimator, str) else estimator.name


def is_factory(choice: object) -> bool:
    """Whether it is a text that names the user's code, as `file.py:factory` does."""
    return isinstance(choice, str) and ":" in choice


def known_estimator(choice: Any, own: tuple[str | Named, ...] | None = None) -> Any:
    """Refuse what is no estimator, and give a remedy its label. `own` are those in `estimators`."""
    names = (*ESTIMATORS, *ON_REQUEST, *map(name_of, own or ()))
    if not isinstance(choice, str | Named):
        raise ValueError(f"an estimator is a name or a gradsweep.Estimator, found {choice!r}")
    if not isinstance(choice, str) or choice in names:
        return choice
    # Only a factory knows the name of the estimator that it makes.
    if read_remedy(choice) or any(map(is_factory, (choice, *names))):
        return canonical(choice)
    names += EXAMPLES
    hint = did_you_mean(choice, names, f"use one of {', '.join(names)}")
    raise ValueError(f"{choice!r} is not an estimator{hint}")


Whole = Annotated[int, BeforeValidator(_not_a_flag)]
Real = Annotated[float, BeforeValidator(_not_a_flag)]
Passes = Annotated[Whole, Field(ge=0), AfterValidator(_few_enough)]


class Settings(BaseModel):
    """Everything but the environment and the policy that decides a result."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True
    )

    horizon: Whole = Field(32, ge=1, description="Steps in a trajectory")
    trajectories: Whole = Field(1024, ge=2, description="Trajectories in the batch")
    max_trajectories: Whole | None = Field(
        None, description="Double the batch up to this size, until the recommendation is settled"
    )
    block: Whole = Field(256, ge=2, description="Trajectories simulated together")
    seed: Whole = Field(0, ge=0, description="Seed of all random numbers")
    sigma: Real = Field(0.3, gt=0, description="Action noise, if the policy returns only a mean")
    discount: Real = Field(1.0, ge=0, le=1, description="Weight of step t is `discount**t`")
    reward_scale: Real = Field(1.0, description="Factor on every reward")
    squash: float | None = Field(
        None, gt=0, description="Bound b: the simulator gets `b * tanh(sample)`"
    )
    start: Literal["reset", "current"] = Field(
        "reset", description="Where a stateful simulator starts: from a reset, or where it is now"
    )
    warmup: Whole = Field(0, ge=0, description="Steps that the policy takes before step 0")
    baseline: Literal["leave_one_out", "zero_noise", "none"] = Field(
        "leave_one_out", description="What the score estimator subtracts from the loss"
    )
    reward_to_go: bool = Field(True, description="Credit an action with later rewards only")
    estimators: tuple[Annotated[str | Named, BeforeValidator(known_estimator)], ...] | None = Field(
        None, min_length=1, description="Estimators to report; by default all that apply"
    )
    pool: Whole = Field(
        20, ge=1, description="Updates of a run over which errors are pooled; 1 turns that off"
    )
    remedies: bool = Field(
        False, description="Also rank a ladder of remedies, and name the `best_remedy`"
    )
    diagnose: bool = Field(False, description="Also search for the cause of a bad gradient")
    aobg_gamma: Real | None = Field(
        None, gt=0, description="Bias that `aobg` accepts; by default the score gradient's norm"
    )
    clip: Real | None = Field(
        None, gt=0, description="Also report gradients clipped to this norm per trajectory"
    )
    curvature: tuple[MethodName, ...] | None = Field(
        None, description="Curvature methods; by default all that apply, `[]` for none"
    )
    direction: str | Named | tuple[float, ...] = Field(
        "hybrid", description="Where curvature is measured: an estimator's name, or a vector"
    )
    step_search: bool | None = Field(
        None, description="Search for `best_step`; by default wherever finite differences run"
    )
    profile: Passes = Field(0, description="Points of the loss profile along the direction")
    eigenvalues: Passes = Field(0, description="Top Hessian eigenvalues to find")
    trace_probes: Passes = Field(0, description="Random probes for the Hessian's trace")
    action_hessian: bool = Field(False, description="Record the Hessian in the first action")
    keep_gradients: bool = Field(False, description="Keep each trajectory's loss and gradients")
    backend: str | Callable[..., object] = Field(
        "auto",
        description="What simulates: `auto` takes the fastest that is safe, `eager` your own code",
    )
    compile: bool | Literal["auto"] = Field(False, description="Run fused kernels")
    check: bool = Field(True, description="Run the quick checks of simulator and policy")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Like the constructor, with the errors that a Python caller expects."""
        for key in keywords.keys() - cls.model_fields.keys():
            raise TypeError(f"{key!r} is not a setting{did_you_mean(key, cls.model_fields)}")
        return cls(**keywords)

    @property
    def searches(self) -> bool:
        if self.step_search is None:
            return self.curvature is None or "finite_difference" in self.curvature
        return self.step_search

    @property
    def wants_hessian(self) -> bool:
        return bool(self.eigenvalues or self.trace_probes or self.action_hessian)

    @field_validator("estimators", "curvature", mode="before")
    @classmethod
    def _one_or_many(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str | Named) else names

    @field_validator("estimators", "curvature")
    @classmethod
    def _no_repeats(cls, choices: tuple[str | Named, ...] | None) -> Any:
        names = list(map(name_of, choices or ()))
        if len(set(names)) < len(names):
            raise ValueError(f"each name may stand once, found {names}")
        return choices

    @field_validator("backend")
    @classmethod
    def _known_backend(cls, backend: Any) -> Any:
        if isinstance(backend, str) and backend not in BACKENDS and not is_factory(backend):
            hint = did_you_mean(backend, BACKENDS, f"use one of {', '.join(BACKENDS)}")
            raise ValueError(f"{backend!r} is not a backend{hint}")
        return backend

    @field_validator("squash", mode="before")
    @classmethod
    def _flag_as_bound(cls, bound: Any) -> Any:
        return None if bound is False else bound

    @field_validator("direction", mode="before")
    @classmethod
    def _name_or_vector(cls, direction: Any, info: ValidationInfo) -> Any:
        if isinstance(direction, str | Named) and not hasattr(direction, "shape"):
            return known_estimator(direction, info.data.get("estimators"))
        direction = direction.to_numpy() if hasattr(direction, "to_numpy") else direction
        vector = direction.tolist() if hasattr(direction, "tolist") else direction
        if isinstance(vector, list | tuple) and not any(vector):
            raise ValueError("a direction must not be the zero vector")
        return vector

    @model_validator(mode="after")
    def _limit_leaves_room(self) -> Self:
        if self.max_trajectories is not None and self.max_trajectories < self.trajectories:
            raise ValueError(
                f"max_trajectories must be at least trajectories, which is {self.trajectories}; "
                f"found {self.max_trajectories}"
            )
        return self

    @model_validator(mode="after")
    def _can_finish(self) -> Self:
        rows = min(self.trajectories, self.block)
        if reason := (
            too_many_blocks("trajectories", self.trajectories, self.block)
            or too_many_blocks("max_trajectories", self.max_trajectories or 0, rows)
            or too_many_steps("horizon", self.horizon, rows)
            or too_many_steps("warmup", self.warmup, rows)
        ):
            raise ValueError(reason)
        return self

    @model_validator(mode="after")
    def _profile_has_a_curve(self) -> Self:
        if self.profile in (1, 2):
            raise ValueError(f"profile needs 0 or at least 3 points, found {self.profile}")
        return self
