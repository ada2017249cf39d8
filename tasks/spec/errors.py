"""The warning and the errors that gradsweep raises on purpose, and help with misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches

USUAL_ELSEWHERE = {"gamma": "discount", "num_envs": "trajectories"}


class GradsweepWarning(UserWarning):
    """A result needs care. The same text stands in its `warnings` variable."""


class UnsupportedError(Exception):
    """A backend or a fast route declines, and a slower one takes over. The text says why."""


class FailedError(UnsupportedError):
    """A fast route that should have worked did not. A slower one takes over, with a warning."""


def did_you_mean(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name: the nearest known one, or else `otherwise`."""
    spellings = {choice.lower(): choice for choice in known}
    spellings |= {theirs: ours for theirs, ours in USUAL_ELSEWHERE.items() if ours in spellings}
    close = get_close_matches(name.lower(), spellings, n=1)
    hint = f"did you mean {spellings[close[0]]!r}?" if close else otherwise
    return f"; {hint}" if hint else ""
