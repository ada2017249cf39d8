"""Which policy-gradient estimator to trust on a simulator, and how far to step along it.

`__init__.pyi` lists the public names. They load on first use, so reading results never imports
torch.
"""

from importlib import import_module

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in ("analyze", "prepare", "train", "open_results", "Window"):
        import_module(".pipeline.analysis.accessor", __name__)  # Gives results `.gradsweep`.
    return _load(name)
