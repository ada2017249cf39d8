"""What a stage simulated, and on which backends."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Usage:
    steps: int = 0
    backends: tuple[str, ...] = ()
    """Those that ran a rollout, in the order of their first use."""
    notes: tuple[str, ...] = ()
    """Why faster backends declined. Each reason stands once."""
    warnings: tuple[str, ...] = ()
    episode_ended: bool = False
    """False only if it is known that no episode ended, in the warm-up or after it."""

    def merge(self, other: Self) -> Self:
        reasons = {note.partition(": ")[2] for note in self.notes}
        notes = tuple(note for note in other.notes if note.partition(": ")[2] not in reasons)
        return type(self)(
            self.steps + other.steps,
            tuple(dict.fromkeys(self.backends + other.backends)),
            self.notes + notes,
            self.warnings or other.warnings,
            self.episode_ended or other.episode_ended,
        )
