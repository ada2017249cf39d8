"""Finds the user's Python files, so that they can be hashed and sent to the workers.

A named file travels with every module that it imports from its own folder or the workflow's.
"""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from ..errors import InputError, suggestion


@dataclass(frozen=True)
class Source:
    path: str
    content: bytes


def file_sources(path: Path, folder: Path) -> tuple[str, dict[str, Source]]:
    """The name under which workers import the file at `path`, and the modules that it needs."""
    if not path.is_file():
        nearby = [file.name for file in path.parent.glob("*.py")]
        hint = f"; {suggestion(path.name, nearby)}" if nearby else ""
        raise InputError(f"there is no file {path}{hint}")
    source = _read(path)
    root, name = path.parent, path.stem
    if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(_parse(source))):
        name = f"{root.name}.{name}"
        root = root.parent
        while (root / "__init__.py").is_file():
            root, name = root.parent, f"{root.name}.{name}"
        return name, module_sources(name, [root, folder])
    if not name.isidentifier() or _is_installed(name, path):
        name = "_user_" + name.replace(".", "_")
    sources = {name: source}
    for imported in _imports(name, source):
        if imported.partition(".")[0] != path.stem:
            _collect(imported, [root, folder], sources)
    return name, sources


def module_sources(name: str, roots: list[Path]) -> dict[str, Source]:
    """The modules under `roots` that importing `name` needs; none if it is only installed."""
    sources: dict[str, Source] = {}
    _collect(name, roots, sources)
    return sources


def _collect(name: str, roots: list[Path], sources: dict[str, Source]) -> None:
    parts = name.split(".")
    if name in sources or parts[0] in sys.stdlib_module_names or parts[0] == "gradsweep":
        return
    for root in roots:
        stem = root.joinpath(*parts)
        for path in (stem / "__init__.py", stem.with_name(f"{parts[-1]}.py")):
            if path.is_file():
                found = {name: path}
                for depth in range(1, len(parts)):
                    found[".".join(parts[:depth])] = root.joinpath(*parts[:depth], "__init__.py")
                new = {key: _read(file) for key, file in found.items() if key not in sources}
                sources |= new
                for module, source in new.items():
                    for imported in _imports(module, source):
                        _collect(imported, roots, sources)
                return


def _imports(name: str, source: Source) -> Iterator[str]:
    """Every module that the source might import, inside functions too."""
    package = name.split(".") if source.path.endswith("__init__.py") else name.split(".")[:-1]
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else []
            if base := ".".join([*above, *filter(None, [node.module])]):
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _is_installed(name: str, path: Path) -> bool:
    """Whether a file such as `warp.py` would hide a library if it kept its own name."""
    spec = PathFinder.find_spec(name)
    elsewhere = spec is not None and spec.origin is not None and not path.samefile(spec.origin)
    return elsewhere or name in sys.stdlib_module_names or name == "gradsweep"


def _read(path: Path) -> Source:
    try:
        # A folder without __init__.py is a package too.
        return Source(str(path), path.read_bytes() if path.exists() else b"")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def _parse(source: Source) -> ast.Module:
    try:
        return ast.parse(source.content, source.path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{source.path} is not valid Python: {error}") from None
