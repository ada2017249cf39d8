"""Imports the user's modules from the bytes that were hashed, never from a file that may differ.

Each module keeps its original `__file__`, for tracebacks and for data that lies beside it.
"""

import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, spec_from_file_location
from types import ModuleType
from typing import Any

from ..errors import InputError, suggestion
from ..workflow.sources import Source


class _Importer(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.displaced: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        return spec_from_file_location(name, self.sources[name].path, loader=self)

    def get_filename(self, name: str) -> str:
        return self.sources[name].path

    def get_data(self, path: str) -> bytes:
        for source in self.sources.values():
            if source.path == path:
                # Kernel compilers such as Warp's read the source again through `inspect`.
                lines = decode_source(source.content).splitlines(keepends=True)
                linecache.cache[path] = (len(source.content), None, lines, path)
                return source.content
        with open(path, "rb") as file:
            return file.read()


_importer = _Importer()


def install(sources: dict[str, Source]) -> None:
    """Make these modules importable, in place of those that were installed before."""
    if sources == _importer.sources:
        return
    _remove(_importer.sources)
    for source in _importer.sources.values():
        linecache.cache.pop(source.path, None)
    sys.modules.update(_importer.displaced)
    _importer.sources, _importer.displaced = sources, _remove(sources)
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)


@contextmanager
def on_loan() -> Iterator[None]:
    """Lets the caller's own process look at the user's modules and then forget them."""
    torch = sys.modules.get("torch")
    dtype = torch and torch.get_default_dtype()
    try:
        yield
    finally:
        install({})
        if torch := sys.modules.get("torch"):
            torch.set_default_dtype(dtype or torch.float32)


def _remove(sources: dict[str, Source]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in sources]
    return {name: sys.modules.pop(name) for name in names}


def find(target: str) -> Callable[..., Any]:
    """The callable that "module:name", or an optimizer's plain name, stands for."""
    module, _, attribute = target.rpartition(":")
    if not module:
        from ...tasks.optimizers import find_optimizer

        try:
            return find_optimizer(target)
        except ValueError as error:
            raise InputError(str(error)) from None
    found: Any = import_module(module)
    for part in attribute.split("."):
        if not hasattr(found, part):
            names = [name for name, item in vars(found).items() if callable(item)]
            raise InputError(f"{module} has no {part!r}; {suggestion(part, names)}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{target} is a {type(found).__name__}; name a function or a class")
    return found  # type: ignore[no-any-return]


def location(module: str) -> str | None:
    path = getattr(sys.modules[module], "__file__", None)
    return path if path and os.path.isfile(path) else None
