"""Which backends may run a problem, fastest first."""

from ..core.backend import Backend
from ..core.env_adapters import Wrapped
from ..core.problem import Problem
from ..spec.factories import resolved
from ..spec.settings import BACKENDS
from .eager import EagerBackend
from .native.backend import NativeBackend
from .recorded.backend import InductorBackend, RecordedBackend
from .recording.recorder import Recorder, RecordingCache

# A second or two of compiling, once on a machine, saves about 0.1 s in each analysis of this size.
STEPS_FOR_NATIVE = 2**13
# Native code reads all weights for every few trajectories, so beyond this torch's products win.
WEIGHTS_FOR_NATIVE = 200_000


def choose_backends(
    problem: Problem, recordings: RecordingCache, repeats: int = 1
) -> list[Backend]:
    """Each job goes to the first of these that does not decline it. The last is always eager.

    `repeats` is how many such analyses to expect, which share the cost of compiling.
    """
    settings, eager = problem.settings, EagerBackend(problem)
    if settings.backend == "eager":
        return [eager]
    if settings.backend not in BACKENDS:
        return [resolved(settings.backend)(problem), eager]
    if isinstance(problem.env, Wrapped) or settings.backend == "jax":
        return [_jax_backend(problem), eager]
    recorder, auto = Recorder(eager, recordings), settings.backend == "auto"
    backends: list[Backend] = []
    if settings.backend == "native" or (auto and _native_repays(problem, repeats)):
        backends.append(NativeBackend(recorder))
    if settings.backend == "inductor" or (auto and settings.compiles):
        backends.append(InductorBackend(recorder))
    return [*backends, RecordedBackend(recorder), eager]


def _native_repays(problem: Problem, repeats: int) -> bool:
    """From the problem alone, so that a result never depends on what is in the cache."""
    settings = problem.settings
    steps = repeats * settings.trajectories * settings.horizon
    large = steps >= STEPS_FOR_NATIVE and settings.horizon > 1
    fits = problem.actor.device.type == "cpu" and sum(problem.actor.sizes) <= WEIGHTS_FOR_NATIVE
    return fits and (large or settings.compiles)


def _jax_backend(problem: Problem) -> Backend:
    """JAX is imported only for an environment that is written in it."""
    if not isinstance(problem.env, Wrapped):
        raise ValueError("the jax backend needs a JAX environment; set `backend` to auto")
    if (asked := problem.settings.backend) not in ("auto", "jax"):
        raise ValueError(f"the {asked} backend cannot run a JAX environment; set `backend` to auto")
    from .jax.backend import JaxBackend

    return JaxBackend(problem)
