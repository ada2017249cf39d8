"""What a check found, and which estimators that rules out."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "unresolved", "skipped"]
RuledOut = Literal["nothing", "pathwise", "all"]
GRADIENTS_ON = "gradients on"


@dataclass(frozen=True)
class Finding:
    """An `unresolved` check ran and could not tell. A `skipped` one does not apply."""

    check: str
    status: Status
    detail: str
    remedy: str = ""
    rules_out: RuledOut = "nothing"
    """`pathwise` if the simulator's derivative cannot be trusted, though losses and score can.
    `all` if the losses or the independence of the trajectories cannot."""

    def __str__(self) -> str:
        text = f"{self.check}: {self.detail}" + (f". {self.remedy}" if self.remedy else "")
        return " ".join(text.split())
