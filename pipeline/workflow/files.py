"""Resolves a cell's names and paths against the workflow's folder, and hashes what they name."""

import glob
import hashlib
import io
import os
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...tasks.spec.catalog import ENVIRONMENTS, POLICIES, VALUES
from ..errors import InputError, RunError, suggestion
from .sources import Code, SourceFile, file_code, module_code

MAX_FILE_BYTES = 2**30

_BUILT_IN = {"env": ENVIRONMENTS, "policy": POLICIES, "value": VALUES}


@dataclass(frozen=True)
class File:
    """A data file or checkpoint that is sent to the workers. A folder travels as a zip file."""

    path: str
    digest: str
    is_folder: bool = False

    def read(self) -> bytes:
        try:
            content = _content(Path(self.path))
        except OSError as error:
            raise RunError(f"{self.path} can no longer be read: {error.strerror}") from None
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise RunError(f"{self.path} changed during the run")
        return content

    def unpacked(self, received: str) -> str:
        """The path to read, given the path at which a worker holds what was sent."""
        if not self.is_folder or os.path.isdir(received):
            return received
        archive = Path(received)
        folder = archive.with_name(f"{archive.name}.unpacked")
        if not folder.exists():
            # Whole or absent, even if the worker is killed.
            with zipfile.ZipFile(archive) as packed:
                packed.extractall(partial := tempfile.mkdtemp(dir=archive.parent))
            Path(partial).rename(folder)
        return str(folder)


@dataclass(frozen=True)
class Factory:
    """A callable as "module:name", with arguments in which paths have become `File`s."""

    target: str
    arguments: Mapping[str, Any]


@dataclass
class Requirements:
    """What one cell needs on a worker."""

    sources: dict[str, SourceFile] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    # Hashes of what is not sent: installed modules by name, and the entries of `files` by path.
    installed: dict[str, str] = field(default_factory=dict)
    listed: dict[str, str] = field(default_factory=dict)


def file_digest(path: str | Path) -> str:
    try:
        with io.BytesIO(_content(Path(path))) if os.path.isdir(path) else open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def _files_in(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _content(path: Path) -> bytes:
    """Of a folder, a zip file without dates, so that only names and contents decide its hash."""
    if not path.is_dir():
        return path.read_bytes()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file in _files_in(path):
            archive.writestr(zipfile.ZipInfo(file.relative_to(path).as_posix()), file.read_bytes())
    return packed.getvalue()


def absolute(text: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(text)))


def is_filled(path: str | Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


class Folder:
    """The workflow's folder. Each file is read once, so all cells get the same version."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # None marks a path with nothing in it yet, such as a log that a factory writes.
        self.hashes: dict[str, str | None] = {}
        self.file_sets: dict[str, list[str]] = {}
        self.listed: dict[str, str] = {}
        # The contents of the Python files in `hashes`.
        self.code: dict[str, bytes] = {}
        # From the factories' signatures, by dotted key.
        self.argument_defaults: dict[str, Any] = {}
        self._modules: dict[str, tuple[str, Requirements]] = {}
        self._files: dict[str, File] = {}
        self._texts: dict[tuple[str, bool], str | File] = {}

    def factory(self, role: str, component: dict[str, Any], needs: Requirements) -> Factory:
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
        """The file or folder that a setting must name."""
        if text not in self._files:
            path = absolute(text, self.path)
            if not os.path.isfile(path) and not os.path.isdir(path):
                raise InputError(f"there is no file {path}")
            if sum(file.stat().st_size for file in _files_in(path)) > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} is larger than 1 GiB, the limit for files sent to workers. Give your "
                    "factory an absolute path that the workers can read"
                )
            self.hashes[text] = digest = file_digest(path)
            self._files[text] = File(str(path), digest, path.is_dir())
        return self._files[text]

    def watch(self, pattern: str) -> None:
        """Hash the files that an entry of the key `files` stands for."""
        text = os.path.expanduser(pattern)
        if os.path.exists(self.path / text):
            text = glob.escape(text) + "/**" * os.path.isdir(self.path / text)
        found = glob.glob(text, root_dir=self.path, recursive=True)
        paths = {Path(name).as_posix(): absolute(name, self.path) for name in sorted(found)}
        names = [n for n, path in paths.items() if path.is_file() and "__pycache__" not in n]
        if not names:
            raise InputError(f"no file in {self.path} matches {pattern!r}")
        self.file_sets[f"files: {pattern}"] = names
        for name in names:
            self.hashes[name] = self.listed[str(paths[name])] = file_digest(paths[name])
            if name.endswith(".py"):
                self.code[name] = paths[name].read_bytes()

    def _target(self, name: str, needs: Requirements) -> str:
        where, _, attribute = name.rpartition(":")
        if where not in self._modules:
            self._modules[where] = self._module(where)
        module, own = self._modules[where]
        needs.installed |= own.installed
        for key, source in own.sources.items():
            if (other := needs.sources.setdefault(key, source)).path != source.path:
                raise InputError(f"{other.path} and {source.path} are both {key!r}; rename one")
        return f"{module}:{attribute.strip()}"

    def _module(self, where: str) -> tuple[str, Requirements]:
        if where.endswith(".py"):
            module, code = file_code(absolute(where, self.path), self.path)
        elif where == "__main__":
            raise InputError("workers cannot import __main__; move the factory to its own file")
        elif all(part.isidentifier() for part in where.split(".")):
            module, code = where, module_code(where, self.path)
        else:
            raise InputError(f"{where!r} is neither a .py file nor a module's name")
        digests = self._code_digests(code, os.path.isabs(where))
        self.hashes |= digests
        self.file_sets[where] = sorted(digests)
        return module, Requirements(
            code.travelling, installed={n: digests[n] for n in code.installed}
        )

    def _code_digests(self, code: Code, is_absolute: bool) -> dict[str, str]:
        digests = {}
        for module, source in (code.travelling | code.installed).items():
            if module not in code.elsewhere:
                path = source.path if is_absolute else os.path.relpath(source.path, self.path)
                module = Path(path).as_posix()
            self.code[module] = source.content
            digests[module] = hashlib.sha256(source.content).hexdigest()
        return digests

    def _argument(self, value: Any, built_in: bool, needs: Requirements) -> Any:
        if isinstance(value, dict):
            return {key: self._argument(item, built_in, needs) for key, item in value.items()}
        if isinstance(value, list):
            return [self._argument(item, built_in, needs) for item in value]
        if isinstance(value, str):
            if (value, built_in) not in self._texts:
                self._texts[value, built_in] = self._path_or_text(value, built_in)
            if isinstance(value := self._texts[value, built_in], File):
                needs.files.append(value)
        return value

    def _path_or_text(self, text: str, is_input: bool) -> str | File:
        # Without a dot or a slash, "tanh" stays a word even beside a file of that name.
        if not ("." in text or "/" in text) or not text.strip("./"):
            return text
        path = absolute(text, self.path)
        if os.path.isabs(text) and not is_input:
            self.hashes[text] = file_digest(path) if is_filled(path) else None
            return text
        if os.path.isfile(path) or (is_input and os.path.isdir(path)):
            return self.file(text)
        if os.path.isdir(path):
            return str(path)
        self.hashes[text] = None
        return text
