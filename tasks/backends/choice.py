"""Which backends may run a problem, fastest first."""

from ..core.backend import Backend
from ..core.problem import Problem
from ..spec.factories import resolved
from ..spec.settings import BACKENDS
from .eager import EagerBackend
from .recorded.backend import InductorBackend, RecordedBackend
from .recording.recorder import Recorder, RecordingCache


def choose_backends(problem: Problem, recordings: RecordingCache) -> list[Backend]:
    """Each job goes to the first of these that does not decline it. The last is always eager."""
    settings, eager = problem.settings, EagerBackend(problem)
    if settings.backend == "eager":
        return [eager]
    if settings.backend not in BACKENDS:
        return [resolved(settings.backend)(problem), eager]
    recorder = Recorder(eager, recordings)
    if settings.backend == "inductor" or (settings.backend == "auto" and settings.compiles):
        return [InductorBackend(recorder), RecordedBackend(recorder), eager]
    return [RecordedBackend(recorder), eager]
