"""Whether blocks can be simulated as one batch. A GPU takes as long for one block as for many."""

from ..compiler.fingerprint import fingerprint
from ..core.declining import Attempt
from ..core.env_adapters import PureEnv
from ..core.problem import Problem
from ..core.randomness import BatchKey, Purpose
from ..core.trees import tree_map
from ..spec.settings import BACKENDS, Settings, is_factory
from .simulator import Simulator

# Trajectories times steps. This many keep a large GPU busy, so more would only take memory.
BUNDLE_STEPS = 2**21
TRIAL_STARTS = 6


def bundle_size(simulator: Simulator) -> int:
    """From the problem alone. The driver halves it for as long as memory runs out."""
    problem, settings = simulator.problem, simulator.problem.settings
    size = BUNDLE_STEPS // (problem.block * settings.horizon)
    most = settings.max_trajectories or settings.trajectories
    if problem.actor.device.type != "cuda" or size < 2 or most < 2 * problem.block:
        return 1
    if simulator.microbatches > 1 or _has_extensions(settings):
        return 1
    with problem.actor.isolated():
        if _starts_join(problem) and (
            simulator.recorded(problem.key(0, Purpose.GRADIENT)) or simulator.draws_nothing
        ):
            return size
    return 1


def _has_extensions(settings: Settings) -> bool:
    """An estimator or a backend of the user's is promised one block at a time."""
    chosen = (*(settings.estimators or ()), settings.direction)
    own = any(is_factory(x) or not isinstance(x, str | tuple) for x in chosen)
    return own or settings.backend not in BACKENDS


def _starts_join(problem: Problem) -> bool:
    """Whether all that tells one block from another is in the rows of its first state.

    An `init` may instead keep something in the environment, or put one number for the whole batch
    into the state. Both show as a change with the seed or the size.
    """
    adapter, shared = problem.adapter, set[bytes]()
    if type(adapter) is not PureEnv:  # A JAX environment starts, and mixes, one block at a time.
        return False
    with Attempt() as attempt:
        for k in range(TRIAL_STARTS):
            state = adapter.init(BatchKey(0, k, Purpose.CHECK, 2 + k), problem.actor)
            scalars = tree_map(lambda x: None if x.ndim else x, state)
            shared.add(fingerprint([adapter.env, scalars], ("transition", "observe"), ()).digest)
    return len(shared) == 1 and not attempt.failure
