"""What the estimate stage is asked. It knows estimators by name and weight, with no tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..spec.capabilities import Capabilities
from ..spec.settings import Settings
from .weights import Pair


@dataclass(frozen=True)
class Recipe:
    """The gradients that blocks compute under the name `base`, or their mix with pathwise."""

    base: str
    skip_reason: str = ""
    unbiased: bool = False
    weight: Callable[[Pair], float] | None = None
    """On pathwise, if it is a mixture."""
    blended: bool = False
    """Whether the mixture first blends `base` with score, for the least variance."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The estimators whose per-trajectory gradients it takes."""
        return tuple(sorted({self.base, "score", "pathwise"})) if self.weight else (self.base,)


class Recipes(Protocol):
    direction: str | None
    """The estimator that gives the direction, or None if the settings give a vector."""

    def reported(self, capabilities: Capabilities, computed: Sequence[str]) -> list[str]: ...

    def recipe(self, name: str, capabilities: Capabilities) -> Recipe: ...


@dataclass(frozen=True)
class Question:
    settings: Settings
    recipes: Recipes
    sizes: list[int]
    """Of the parameter tensors."""
    precision: float
    """One gradient's relative rounding error."""
    advice: str
    """How a warning about a bad gradient ends."""
