"""The table of all that the checks found."""

import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...spec.findings import Finding

_WIDTH = 100
_OURS = tuple(str(Path(__file__).parents[3] / part) for part in ("tasks", "pipeline"))
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


@dataclass(frozen=True, repr=False)
class Checks:
    """The findings in order and by name. It prints as a table."""

    findings: tuple[Finding, ...]
    seconds: float | None = None
    """The projected time of the analysis."""
    memory: float | None = None
    """Its projected peak, in bytes."""

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return all(finding.status != "failed" for finding in self)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __getitem__(self, check: str) -> Finding:
        return {finding.check: finding for finding in self}[check]

    def __repr__(self) -> str:
        names = max(len(finding.check) for finding in self)
        lines = []
        for finding in self:
            status = finding.status.upper() if finding.status == "failed" else finding.status
            prefix = f"{finding.check:<{names}}  {status:<10}  "
            texts = [finding.detail, finding.remedy and f"Remedy: {finding.remedy}"]
            body = [line for text in texts for line in textwrap.wrap(text, _WIDTH - len(prefix))]
            lines.append(prefix + f"\n{' ' * len(prefix)}".join(body))
        return "\n".join(lines)


def crash(check: str, error: Exception, remedy: str) -> Finding:
    """An exception as a failure, with the innermost line that is neither a library's nor ours."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*_OURS, *_LIBRARIES))
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return Finding(check, "failed", f"{type(error).__name__}: {error}{place}", remedy)
