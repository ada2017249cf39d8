"""Which backends may run a problem, fastest first. Only this file reads `backend` and `compile`."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..compiler.program import Program
from ..core.backend import Backend, Derivatives, Rollout
from ..core.backward import BackwardRule
from ..core.env_adapters import Wrapped
from ..core.problem import Problem
from ..core.step import Start
from ..spec.factories import resolved
from ..spec.settings import BACKENDS, STEPS_THAT_REPAY_COMPILING, Settings
from .eager import EagerBackend
from .native.backend import NativeBackend, kernel_calls
from .recorded.backend import InductorBackend, RecordedBackend
from .recording.recorder import Recorder, RecordingCache
from .recording.step import RecordedStep
from .recording.verify import SimulatorCall

# A second or two of compiling, once on a machine, saves about 0.1 s in each analysis of this size.
STEPS_FOR_NATIVE = 2**13
# A step this long, such as a robot's, is compiled sooner than its adjoint is recorded.
OPERATIONS_FOR_NATIVE = 1000
# Native code reads all weights for every few trajectories, so beyond this torch's products win.
WEIGHTS_FOR_NATIVE = 200_000


def choose_backends(
    problem: Problem, recordings: RecordingCache, repeats: int = 1
) -> list[Backend]:
    """Each job goes to the first of these that does not decline it. The last is always eager.

    `repeats` is how many such analyses to expect, which share the cost of compiling.
    """
    asked, eager = problem.settings.backend, EagerBackend(problem)
    if asked == "eager":
        return [eager]
    if asked not in BACKENDS:
        return [resolved(asked)(problem), eager]
    if isinstance(problem.env, Wrapped) or asked == "jax":
        return [_jax_backend(problem), eager]
    recorder, backends = Recorder(eager, recordings, partial(_kernels, problem)), list[Backend]()
    if asked == "native" or (asked == "auto" and _native_repays(problem, repeats)):
        backends.append(NativeBackend(recorder))
    elif _requested(problem.settings) == "auto" and _native_fits(problem):
        backends.append(_ByLengthOfStep(recorder))
    if _requested(problem.settings) == "inductor":
        backends.append(InductorBackend(recorder))
    return [*backends, RecordedBackend(recorder), eager]


def was_requested(backend: Backend, settings: Settings) -> bool:
    """Whether the user asked for this backend, and so should be warned if it declines."""
    return backend.name == _requested(settings) or settings.backend not in BACKENDS


def is_long(step: Program) -> bool:
    return len(step.operations) >= OPERATIONS_FOR_NATIVE


def may_run_natively(problem: Problem) -> bool:
    """The generated CUDA has not been run on a real GPU, so there only its name selects it."""
    asked = problem.settings.backend
    return asked == "native" or (asked == "auto" and problem.actor.device.type == "cpu")


def why_never_native(problem: Problem) -> str:
    """Why native would not run this problem on a CPU, as far as shows before a step, or ""."""
    asked, weights = problem.settings.backend, sum(problem.actor.sizes)
    if isinstance(problem.env, Wrapped):
        return "the simulator is written in JAX"
    if problem.stateful:
        return "the simulator is stateful"
    if asked not in ("auto", "native"):
        return "`backend` rules out the native backend"
    if asked == "auto" and weights > WEIGHTS_FOR_NATIVE:
        return f"the policy has more than {WEIGHTS_FOR_NATIVE:,} weights"
    return ""


def _requested(settings: Settings) -> object:
    """`compile` asks for Inductor behind whatever `auto` tries first. A named backend wins."""
    long = settings.trajectories * settings.horizon >= STEPS_THAT_REPAY_COMPILING
    compiles = long if settings.compile == "auto" else settings.compile
    return "inductor" if compiles and settings.backend == "auto" else settings.backend


def _native_fits(problem: Problem) -> bool:
    return problem.actor.device.type == "cpu" and sum(problem.actor.sizes) <= WEIGHTS_FOR_NATIVE


def _kernels(problem: Problem, step: RecordedStep) -> list[SimulatorCall]:
    """Those of a long step, if they will be compiled anyway, with their adjoint."""
    used = may_run_natively(problem) and _native_fits(problem) and is_long(step.simulator.program)
    pathwise = problem.differentiable and problem.settings.estimators != ("score",)
    return kernel_calls(step, problem.actor) if used and pathwise else []


def _native_repays(problem: Problem, repeats: int) -> bool:
    """From the problem alone, so that a result never depends on what is in the cache."""
    settings = problem.settings
    steps = repeats * settings.trajectories * settings.horizon
    large = steps >= STEPS_FOR_NATIVE and settings.horizon > 1
    return _native_fits(problem) and (large or _requested(settings) == "inductor")


class _ByLengthOfStep:
    """For a small batch: native if the step turns out to be long, and recorded if not."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.name = recorder, RecordedBackend.name

    def rollout(self, start: Start, rule: BackwardRule | None) -> Rollout:
        return self._chosen(start).rollout(start, rule)

    def jet(self, start: Start, direction: Sequence[Tensor]) -> Derivatives:
        return self._chosen(start).jet(start, direction)

    def _chosen(self, start: Start) -> NativeBackend | RecordedBackend:
        long = is_long(self.recorder.step(start).simulator.program)
        backend = NativeBackend(self.recorder) if long else RecordedBackend(self.recorder)
        self.name = backend.name
        return backend


def _jax_backend(problem: Problem) -> Backend:
    """JAX is imported only for an environment that is written in it."""
    if not isinstance(problem.env, Wrapped):
        raise ValueError("the jax backend needs a JAX environment; set `backend` to auto")
    if (asked := problem.settings.backend) not in ("auto", "jax"):
        raise ValueError(f"the {asked} backend cannot run a JAX environment; set `backend` to auto")
    from .jax.backend import JaxBackend

    return JaxBackend(problem)
