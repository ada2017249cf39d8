"""Which policy-gradient estimator to trust on a simulator, and how far to step along it.

Names load on first use, so that reading results never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pipeline.execution.runner import run as run
    from .pipeline.report import plots as plots
    from .pipeline.report import write_report as write_report
    from .pipeline.store.reader import open_results as open_results
    from .pipeline.store.reader import trained_policy as trained_policy
    from .tasks.actors import Normalized as Normalized
    from .tasks.adapters import TorchRLEnv as TorchRLEnv
    from .tasks.api.analysis import analyze as analyze
    from .tasks.api.train import train as train
    from .tasks.diagnosis.checks import check as check
    from .tasks.optimizers import CurvatureSGD as CurvatureSGD
    from .tasks.optimizers import RMSProp as RMSProp
    from .tasks.spec.errors import GradsweepWarning as GradsweepWarning
    from .tasks.tools.clipping import clip_gradients as clip_gradients
    from .tasks.tools.hessians import batch_hessian as batch_hessian
    from .tasks.tools.hessians import hessian as hessian
    from .tasks.tools.hessians import hvp as hvp
    from .tasks.tools.selection import select_loss as select_loss

_HOMES = {
    "run": ".pipeline.execution.runner",
    "open_results": ".pipeline.store.reader",
    "trained_policy": ".pipeline.store.reader",
    "plots": ".pipeline.report",
    "write_report": ".pipeline.report",
    "Normalized": ".tasks.actors",
    "TorchRLEnv": ".tasks.adapters",
    "analyze": ".tasks.api.analysis",
    "check": ".tasks.diagnosis.checks",
    "GradsweepWarning": ".tasks.spec.errors",
    "RMSProp": ".tasks.optimizers",
    "CurvatureSGD": ".tasks.optimizers",
    "clip_gradients": ".tasks.tools.clipping",
    "select_loss": ".tasks.tools.selection",
    "hessian": ".tasks.tools.hessians",
    "batch_hessian": ".tasks.tools.hessians",
    "hvp": ".tasks.tools.hessians",
    "train": ".tasks.api.train",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "analyze":
        import_module(".pipeline.analysis.accessor", __name__)  # Gives its result `.gradsweep`.
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
