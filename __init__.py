"""Which policy-gradient estimator to trust on a simulator, and how far to step along it.

Names load on first use, so that reading results never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import envs as envs
    from . import policies as policies
    from .pipeline.execution.runner import run as run
    from .pipeline.report import plots as plots
    from .pipeline.report import write_report as write_report
    from .pipeline.store.log import Log as Log
    from .pipeline.store.reader import open_results as open_results
    from .pipeline.store.reader import trained_policy as trained_policy
    from .tasks.actors import Normalized as Normalized
    from .tasks.adapters import TorchRLEnv as TorchRLEnv
    from .tasks.adapters.jax_policy import JaxPolicy as JaxPolicy
    from .tasks.api.analyze import analyze as analyze
    from .tasks.api.analyze import prepare as prepare
    from .tasks.api.check import check as check
    from .tasks.api.diagnose import diagnose as diagnose
    from .tasks.api.train import train as train
    from .tasks.api.window import Window as Window
    from .tasks.checkpoints import load_agent as load_agent
    from .tasks.checkpoints.brax import load_brax_policy as load_brax_policy
    from .tasks.core.backend import Backend as Backend
    from .tasks.core.backward import Adjoint as Adjoint
    from .tasks.core.backward import BackwardRule as BackwardRule
    from .tasks.core.trajectories import Trajectories as Trajectories
    from .tasks.estimators.protocol import Estimator as Estimator
    from .tasks.estimators.protocol import Mixture as Mixture
    from .tasks.optimizers import AutoAdam as AutoAdam
    from .tasks.optimizers import CurvatureSGD as CurvatureSGD
    from .tasks.optimizers import RMSProp as RMSProp
    from .tasks.spec.errors import GradsweepWarning as GradsweepWarning
    from .tasks.spec.errors import UnsupportedError as UnsupportedError
    from .tasks.tools.clipping import clip_gradients as clip_gradients
    from .tasks.tools.hessians import batch_hessian as batch_hessian
    from .tasks.tools.hessians import hessian as hessian
    from .tasks.tools.hessians import hvp as hvp
    from .tasks.tools.selection import select_loss as select_loss

_HOMES = {
    "run": ".pipeline.execution.runner",
    "Log": ".pipeline.store.log",
    "open_results": ".pipeline.store.reader",
    "trained_policy": ".pipeline.store.reader",
    "plots": ".pipeline.report",
    "write_report": ".pipeline.report",
    "Normalized": ".tasks.actors",
    "load_agent": ".tasks.checkpoints",
    "TorchRLEnv": ".tasks.adapters",
    "load_brax_policy": ".tasks.checkpoints.brax",
    "JaxPolicy": ".tasks.adapters.jax_policy",
    "analyze": ".tasks.api.analyze",
    "check": ".tasks.api.check",
    "diagnose": ".tasks.api.diagnose",
    "GradsweepWarning": ".tasks.spec.errors",
    "RMSProp": ".tasks.optimizers",
    "AutoAdam": ".tasks.optimizers",
    "CurvatureSGD": ".tasks.optimizers",
    "clip_gradients": ".tasks.tools.clipping",
    "select_loss": ".tasks.tools.selection",
    "hessian": ".tasks.tools.hessians",
    "batch_hessian": ".tasks.tools.hessians",
    "hvp": ".tasks.tools.hessians",
    "train": ".tasks.api.train",
    "Window": ".tasks.api.window",
    "prepare": ".tasks.api.analyze",
    "Estimator": ".tasks.estimators.protocol",
    "Mixture": ".tasks.estimators.protocol",
    "Backend": ".tasks.core.backend",
    "Trajectories": ".tasks.core.trajectories",
    "BackwardRule": ".tasks.core.backward",
    "Adjoint": ".tasks.core.backward",
    "UnsupportedError": ".tasks.spec.errors",
}
_MODULES = ("envs", "policies")

__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("analyze", "prepare", "open_results", "Window"):
        import_module(".pipeline.analysis.accessor", __name__)  # Gives results `.gradsweep`.
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
