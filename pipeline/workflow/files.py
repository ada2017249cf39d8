"""Resolves a cell's names and paths against the workflow's folder, and hashes what they name."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...tasks.catalog import ENVIRONMENTS, POLICIES
from ..errors import InputError, RunError, suggestion
from .sources import Source, file_sources, module_sources

MAX_FILE_BYTES = 2**30

_BUILT_IN = {"env": ENVIRONMENTS, "policy": POLICIES}


@dataclass(frozen=True)
class File:
    """A data file or checkpoint that travels to the workers."""

    path: str
    digest: str

    def read(self) -> bytes:
        try:
            content = Path(self.path).read_bytes()
        except OSError as error:
            raise RunError(f"{self.path} can no longer be read: {error.strerror}") from None
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise RunError(f"{self.path} changed during the run")
        return content


@dataclass(frozen=True)
class Factory:
    """A callable as "module:name", with arguments in which paths have become `File`s."""

    target: str
    arguments: dict[str, Any]


@dataclass
class Needs:
    """What one cell needs on a worker."""

    sources: dict[str, Source] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Folder:
    """The workflow's folder. Each file is read once, so all cells get the same version."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # None marks a path with nothing in it yet, such as a log that a factory writes.
        self.hashes: dict[str, str | None] = {}
        self._modules: dict[str, tuple[str, dict[str, Source]]] = {}
        self._texts: dict[tuple[str, bool], str | File] = {}

    def factory(self, role: str, component: dict[str, Any], needs: Needs) -> Factory:
        name, known = component["name"], _BUILT_IN.get(role, {})
        if name in known:
            target = known[name]
        elif ":" in name:
            target = self._target(name, needs)
        elif role == "train.optimizer":
            target = name
        else:
            hint = "" if not known or name.endswith(".py") else f"{suggestion(name, known)} "
            raise InputError(f"{name!r} is not a built-in; {hint}(your own is file.py:factory)")
        arguments = {key: value for key, value in component.items() if key != "name"}
        return Factory(target, self._argument(arguments, name in known, needs))

    def file(self, text: str) -> File:
        """The file that a setting must name."""
        found = self._resolve(text, True)
        if not isinstance(found, File):
            found = self._travelling(text)
            self._texts[text, True] = found
        return found

    def _target(self, name: str, needs: Needs) -> str:
        where, _, attribute = name.rpartition(":")
        if where not in self._modules:
            self._modules[where] = self._module(where)
        module, sources = self._modules[where]
        for key, source in sources.items():
            if (other := needs.sources.setdefault(key, source)).path != source.path:
                raise InputError(f"{other.path} and {source.path} are both {key!r}; rename one")
        return f"{module}:{attribute.strip()}"

    def _module(self, where: str) -> tuple[str, dict[str, Source]]:
        if where.endswith(".py"):
            module, sources = file_sources(self._absolute(where), self.path)
        elif where == "__main__":
            raise InputError("workers cannot import __main__; move the factory to its own file")
        elif all(part.isidentifier() for part in where.split(".")):
            module, sources = where, module_sources(where, [self.path])
        else:
            raise InputError(f"{where!r} is neither a .py file nor a module's name")
        for source in sources.values():
            name = source.path if os.path.isabs(where) else os.path.relpath(source.path, self.path)
            self.hashes[Path(name).as_posix()] = hashlib.sha256(source.content).hexdigest()
        return module, sources

    def _argument(self, value: Any, built_in: bool, needs: Needs) -> Any:
        if isinstance(value, dict):
            return {key: self._argument(item, built_in, needs) for key, item in value.items()}
        if isinstance(value, list):
            return [self._argument(item, built_in, needs) for item in value]
        if isinstance(value, str) and isinstance(value := self._resolve(value, built_in), File):
            needs.files.append(value)
        return value

    def _resolve(self, text: str, is_input: bool) -> str | File:
        if (text, is_input) not in self._texts:
            self._texts[text, is_input] = self._path_or_text(text, is_input)
        return self._texts[text, is_input]

    def _path_or_text(self, text: str, is_input: bool) -> str | File:
        # Without a dot or a slash, "tanh" stays a word even beside a file of that name.
        if not ("." in text or "/" in text) or not text.strip("./"):
            return text
        path = self._absolute(text)
        if os.path.isabs(text) and not is_input:
            filled = os.path.isfile(path) and path.stat().st_size
            self.hashes[text] = self._digest(path) if filled else None
            return text
        if os.path.isfile(path):
            return self._travelling(text)
        return str(path) if os.path.isdir(path) else text

    def _travelling(self, text: str) -> File:
        path = self._absolute(text)
        if not os.path.isfile(path):
            raise InputError(f"there is no file {path}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 GiB for a file that travels")
        file = File(str(path), self._digest(path))
        self.hashes[text] = file.digest
        return file

    def _digest(self, path: Path) -> str:
        try:
            return file_digest(path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from None

    def _absolute(self, text: str) -> Path:
        return Path(os.path.normpath(self.path / os.path.expanduser(text)))
