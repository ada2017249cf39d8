"""Finds the user's Python files, so that they can be hashed and sent to the workers.

A named file travels with every module that it imports from its own folder, the workflow's or the
current one. The user's installed modules stay where they are, and are only hashed.
"""

import ast
import hashlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from ..errors import InputError, suggestion
from .installed import InstalledModules, is_reserved, module_files


@dataclass(frozen=True)
class SourceFile:
    path: str
    content: bytes


@dataclass
class Code:
    """The modules that one factory needs, by name. `roots` are searched before Python's path."""

    roots: list[Path]
    travelling: dict[str, SourceFile] = field(default_factory=dict)
    installed: dict[str, SourceFile] = field(default_factory=dict)
    # The modules that were found outside `roots`, so that no path from there identifies them.
    elsewhere: set[str] = field(default_factory=set)
    # Packages whose folder has a name that Python cannot import.
    aliases: dict[str, Path] = field(default_factory=dict)
    finder: InstalledModules = field(default_factory=InstalledModules)

    def collect(self, name: str) -> None:
        """Add a module, if it is the user's, with its packages and all that they import."""
        waiting = [name]
        while waiting:
            name = waiting.pop()
            if name in self.travelling or name in self.installed or is_reserved(name):
                continue
            files, kind = self._find(name)
            for module in files.keys() - kind.keys():
                kind[module] = _read(files[module])
                waiting += _imports(module, kind[module], strict=kind is self.travelling)

    def _find(self, name: str) -> tuple[dict[str, Path], dict[str, SourceFile]]:
        top = name.partition(".")[0]
        for place in [self.aliases[top]] if top in self.aliases else [r / top for r in self.roots]:
            if files := module_files(name, place):
                return files, self.travelling
        if self.finder.has(top):
            files, kind = self.finder.files(name) if self.finder.is_own(top) else {}, self.installed
        else:
            files, kind = module_files(name, Path.cwd() / top), self.travelling
        self.elsewhere.update(files)
        return files, kind


def file_code(path: Path, folder: Path) -> tuple[str, Code]:
    """The name under which workers import the file at `path`, and the modules that it needs."""
    if not path.is_file():
        nearby = [file.name for file in path.parent.glob("*.py")]
        hint = f"; {suggestion(path.name, nearby)}" if nearby else ""
        raise InputError(f"there is no file {path}{hint}")
    importlib.invalidate_caches()
    source, top, name = _read(path), path.parent, path.stem
    if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(_parse(source))):
        name = name.replace(".", "_")
        while (top.parent / "__init__.py").is_file() and "." not in top.name:
            top, name = top.parent, f"{top.name}.{name}"
        package = _alias(top.name) if "." in top.name or is_reserved(top.name) else top.name
        code, name = Code([top.parent, folder], aliases={package: top}), f"{package}.{name}"
        packages = [name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)]
        files = {name: path} | {p: path.parents[i] / "__init__.py" for i, p in enumerate(packages)}
    else:
        name = _alias(name) if not name.isidentifier() or _is_installed(name, path) else name
        code, files = Code([top, folder]), {name: path}
    code.travelling |= {module: _read(file) for module, file in files.items()}
    for module in files:
        for imported in _imports(module, code.travelling[module], strict=True):
            if code.aliases or imported.partition(".")[0] != path.stem:
                code.collect(imported)
    return name, code


def module_code(name: str, folder: Path) -> Code:
    """The modules that importing `name` needs. Of a library, only the named module counts."""
    importlib.invalidate_caches()
    code = Code([folder])
    code.collect(name)
    if not code.travelling and not code.installed and (file := code.finder.files(name).get(name)):
        code.installed[name] = _read(file)
        code.elsewhere.add(name)
    return code


def syntax_digest(content: bytes) -> str | None:
    """The hash of the syntax tree, which comments and layout leave alone. None if not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return hashlib.sha256(ast.dump(ast.parse(content)).encode()).hexdigest()
    except (SyntaxError, ValueError, RecursionError):
        return None


def _alias(name: str) -> str:
    return "_user_" + name.replace(".", "_")


def _imports(name: str, source: SourceFile, strict: bool) -> Iterator[str]:
    """Every module that the source might import, inside functions too."""
    package = name.split(".") if source.path.endswith("__init__.py") else name.split(".")[:-1]
    try:
        tree = _parse(source)
    except InputError:
        if strict:
            raise
        return  # An installed package may hold a broken file that is never imported.
    for node in ast.walk(tree):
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


def _read(path: Path) -> SourceFile:
    try:
        # A folder without __init__.py is a package too.
        return SourceFile(str(path), path.read_bytes() if path.exists() else b"")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def _parse(source: SourceFile) -> ast.Module:
    try:
        return ast.parse(source.content, source.path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{source.path} is not valid Python: {error}") from None
