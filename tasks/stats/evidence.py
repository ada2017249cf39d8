"""What is known of a problem besides the moments of its gradients."""

from dataclasses import dataclass, replace
from typing import Self

from ..spec.capabilities import Capabilities
from ..spec.findings import Finding, RuledOut
from .jumps import Jump
from .pool import Update

_HARMLESS_RESET = "This does not affect this result, in which no episode ended"


@dataclass(frozen=True)
class Evidence:
    failures: tuple[Finding, ...] = ()
    """Of the quick checks."""
    jumps: tuple[Jump, ...] = ()
    code_is_read: bool = False
    """Whether the search for jumps saw all of the simulator's code."""
    earlier: tuple[Update, ...] = ()
    may_fall: bool = False
    """Whether an episode could end early, as far as is known."""
    outliers: bool = False
    """Whether some losses stand out as they do after a jump, in code that was not read."""
    no_pathwise: str = ""
    pathwise_declined: str = ""
    """Why it was not computed, although it exists."""
    lost_by_pathwise: int = 0
    """Trajectories on which score is finite and pathwise is not."""

    @property
    def smooth(self) -> bool:
        """Whether pathwise is known to be unbiased."""
        return self.code_is_read and not self.jumps and not self.doubts

    @property
    def jump(self) -> Jump | None:
        """The least crossed of those that were crossed, if any was."""
        return min(self.jumps, key=lambda x: (not x.crossed, x.crossed / x.watched), default=None)

    def describe_jumps(self, count: int) -> str:
        others = f" (and {len(self.jumps) - 1} more)" if len(self.jumps) > 1 else ""
        return self.jump.describe(count) + others if self.jump else ""

    def without_resets(self) -> Self:
        """For a batch in which no episode ended, and which a faulty reset has thus not touched."""
        failures = tuple(
            replace(x, remedy=_HARMLESS_RESET, rules_out="nothing") if x.check == "reset" else x
            for x in self.failures
        )
        return replace(self, failures=failures)

    @property
    def doubts(self) -> list[str]:
        """The failures that bear on the estimators, in words. The gravest come first."""
        grave = [*self._ruling_out("all"), *self._ruling_out("pathwise")]
        return grave + [_said(x) for x in self._small_errors]

    @property
    def coupled(self) -> str:
        """Why no trajectory has a gradient of its own, or ""."""
        return next(iter(self._ruling_out("all")), "")

    @property
    def suspects_pathwise(self) -> bool:
        """Whether its derivative is known to be off, though by little enough to measure it."""
        return bool(self._small_errors)

    def narrowed(self, capabilities: Capabilities) -> Capabilities:
        """Without what depends on a failed check."""
        wrong = "" if capabilities.no_pathwise else next(iter(self._ruling_out("pathwise")), "")
        return replace(
            capabilities,
            not_differentiable=capabilities.not_differentiable or wrong,
            no_score=capabilities.no_score or self.coupled,
        )

    @property
    def _small_errors(self) -> list[Finding]:
        return [x for x in self.failures if x.check == "gradient" and x.rules_out == "nothing"]

    def _ruling_out(self, kind: RuledOut) -> list[str]:
        return [_said(x) for x in self.failures if x.rules_out == kind]


def _said(failure: Finding) -> str:
    return f"the {failure.check} check failed: {' '.join(failure.detail.split())}"
