"""Update rules, and the names by which a workflow asks for one."""

import inspect
from collections.abc import Callable

import torch

from ..spec.errors import did_you_mean
from .auto_adam import AutoAdam
from .curvature_sgd import CurvatureSGD
from .rmsprop import RMSProp

__all__ = ["AutoAdam", "CurvatureSGD", "RMSProp", "find_optimizer"]

_BUILT_IN: dict[str, type[torch.optim.Optimizer]] = {
    "auto_adam": AutoAdam,
    "curvature_sgd": CurvatureSGD,
    "rmsprop": RMSProp,
}


def find_optimizer(name: str) -> Callable[..., torch.optim.Optimizer]:
    """A built-in by its name, or a class of torch's as `adam` or `torch.optim.Adam`.

    Letter case does not matter, with one exception: torch's own spelling `RMSprop` could mean
    either rule, and they differ, so it is refused.
    """
    if name == "RMSprop":
        raise ValueError(
            "'RMSprop' is ambiguous: write 'rmsprop' for epsilon inside the root, "
            "or 'torch.optim.RMSprop' for epsilon outside"
        )
    classes = {
        cls.__name__: cls
        for _, cls in inspect.getmembers(torch.optim, inspect.isclass)
        if issubclass(cls, torch.optim.Optimizer) and cls is not torch.optim.Optimizer
    }
    known = {
        **{key.lower(): cls for key, cls in classes.items()},
        **{f"torch.optim.{key.lower()}": cls for key, cls in classes.items()},
        **_BUILT_IN,
        "autoadam": AutoAdam,
        "curvaturesgd": CurvatureSGD,
    }
    found = known.get(name.lower())
    if found is None:
        hint = f"use {', '.join(_BUILT_IN)}, a torch.optim class or file.py:factory"
        raise ValueError(f"{name!r} is not an optimizer{did_you_mean(name.lower(), known, hint)}")
    return found
