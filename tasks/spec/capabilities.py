"""What a simulator and a policy allow, which decides the estimators and methods that apply."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Capabilities:
    gaussian: bool
    """Whether the actions' noise is Gaussian, before any squash."""
    hides_state: bool = False
    """Whether the cotangent of the simulator's state is out of reach."""
    not_differentiable: str = ""
    """Why there can be no pathwise gradient, or ""."""
    connected: bool = True
    """Whether a gradient flowed from some reward back to an action."""
    custom_backward: bool = False
    """Whether a hand-written backward lies on the way, whose own derivative may be wrong."""
    parameter_noise: float | None = None
    """The noise's std, if noise on the actions is the same as noise on the parameters."""
    no_score: str = ""
    """Why the score estimator would be biased, or ""."""
    no_double_backward: str = ""
    """Why the gradient must not be differentiated again, or ""."""

    @property
    def single_pass(self) -> bool:
        """Whether a second backward pass takes a second rollout of the user's own code."""
        return self.hides_state and self.custom_backward

    @property
    def no_second_derivative(self) -> str:
        return self.no_pathwise or self.no_double_backward

    @property
    def no_pathwise(self) -> str:
        """Why there is no pathwise gradient, or ""."""
        if self.not_differentiable or self.connected:
            return self.not_differentiable
        return "disconnected: no gradient flows from the reward back to the action"

    def merge(self, other: Self) -> Self:
        same_noise = self.parameter_noise == other.parameter_noise
        return replace(
            self,
            connected=self.connected or other.connected,
            custom_backward=self.custom_backward or other.custom_backward,
            parameter_noise=self.parameter_noise if same_noise else None,
            no_score=self.no_score or other.no_score,
        )
