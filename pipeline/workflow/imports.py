"""Imports the user's modules from the bytes that were hashed, never from a file that may differ.

Each module keeps its original `__file__`, for tracebacks and for data that lies beside it.
"""

import hashlib
import linecache
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, ModuleType
from typing import Any

import psutil

from ..errors import InputError, RunError, suggestion
from .files import Requirements, file_digest
from .installed import InstalledModules, OwnFinder, is_reserved
from .sources import SourceFile

# The start of a process is known only to about a second.
_CLOCK_SECONDS = 2


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: SourceFile) -> None:
        super().__init__(name, source.path)
        self.source = source

    def get_code(self, name: str) -> CodeType:
        content = self.source.content
        # Kernel compilers such as Warp's read the source again through `inspect`.
        lines = decode_source(content).splitlines(keepends=True)
        linecache.cache[self.path] = (len(content), None, lines, self.path)
        return self.source_to_code(content, self.path)


class _Importer(MetaPathFinder, OwnFinder):
    def __init__(self) -> None:
        self.needs = Requirements()
        self.sources: dict[str, SourceFile] = {}
        # The packages that are imported afresh, and the modules that they had before.
        self.renewed: set[str] = set()
        self.displaced: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        return spec_from_file_location(name, source.path, loader=_Loader(name, source))


_importer = _Importer()


def install(needs: Requirements) -> None:
    """Make imports give exactly the code that was hashed, whatever this process has imported."""
    for path, digest in needs.listed.items():
        if os.path.isfile(path) and _digest(path, os.stat(path).st_ctime_ns) != digest:
            raise _mismatch(path)
    needs = Requirements(needs.sources, installed=needs.installed, listed=needs.listed)
    if needs == _importer.needs:
        return
    installed = _read_installed(needs.installed)
    _remove(_importer.renewed)
    for source in _importer.sources.values():
        linecache.cache.pop(source.path, None)
    sys.modules.update(_importer.displaced)
    renewed = set(needs.sources)
    # Some packages cannot be imported twice, so an installed one is renewed only if it is stale.
    if stale := _stale(installed, needs.listed):
        renewed |= {*stale, *installed}
    _importer.needs, _importer.sources = needs, installed | needs.sources
    _importer.renewed = {name.partition(".")[0] for name in renewed}
    _importer.displaced = _remove(_importer.renewed)
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)


def version() -> int:
    """A number that tells the code that is installed at present from other code."""
    return hash((*_importer.sources.values(), *_importer.needs.listed.values()))


def _read_installed(digests: dict[str, str]) -> dict[str, SourceFile]:
    """A package that this machine lacks is left out: importing it will say so."""
    invalidate_caches()
    finder, sources = InstalledModules(current_folder=True), {}
    for name, digest in digests.items():
        if finder.has(name.partition(".")[0]):
            path = finder.files(name).get(name)
            if not path or hashlib.sha256(content := path.read_bytes()).hexdigest() != digest:
                raise _mismatch(str(path or name))
            sources[name] = SourceFile(str(path), content)
    return sources


def _stale(installed: dict[str, SourceFile], listed: Collection[str]) -> list[str]:
    """The imported modules that may have been loaded from an earlier version of their file."""
    started, stale = psutil.Process().create_time() - _CLOCK_SECONDS, []
    for name in list(sys.modules) if listed else installed.keys() & sys.modules.keys():
        module = getattr(sys.modules.get(name), "__dict__", {})
        path, loader = module.get("__file__", ""), module.get("__loader__")
        if name in installed and isinstance(loader, _Loader):
            fresh = loader.source == installed[name]
        elif name in installed:
            fresh = path == installed[name].path and os.stat(path).st_ctime < started
        else:
            watched = path in listed and name != "__main__" and not is_reserved(name)
            fresh = not watched or (os.path.isfile(path) and os.stat(path).st_ctime < started)
        if not fresh:
            stale.append(name)
    return stale


@cache
def _digest(path: str, changed: int) -> str:
    return file_digest(path)


def _mismatch(path: str) -> RunError:
    return RunError(
        f"{path} on a worker differs from the version that this run started with. Leave it "
        "unchanged during a run, and give every worker the same version"
    )


@contextmanager
def temporary() -> Iterator[None]:
    """Lets the caller's own process import the user's modules, and unloads them afterwards."""
    torch = sys.modules.get("torch")
    dtype = torch and torch.get_default_dtype()
    try:
        yield
    finally:
        install(Requirements())
        if torch := sys.modules.get("torch"):
            torch.set_default_dtype(dtype or torch.float32)


def _remove(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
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
