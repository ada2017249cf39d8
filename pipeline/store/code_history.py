"""Which of the user's files have changed since each version, and which cells use them."""

import os
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from ..workflow.axes import identity
from ..workflow.files import absolute
from ..workflow.grid import Workflow
from .chunks import Position
from .manifest import CodeVersion, Manifest, shared_versions

GONE = "was there in an earlier run, and is gone"
_APPEARED = "was not there in an earlier run"


def changed_code(old: CodeVersion, new: CodeVersion) -> dict[str, str]:
    """How each file, or torch, has changed."""
    changed = {}
    for name in sorted(old.hashes.keys() & new.hashes.keys()):
        was, now = old.hashes[name], new.hashes[name]
        if was and was != now:
            if old.syntax_hashes.get(name, "") != new.syntax_hashes.get(name):
                changed[name] = "its contents changed" if now else GONE
        # A factory may write to an absolute path, such as a log.
        elif now and not was and (name in old.unwritten or not os.path.isabs(name)):
            changed[name] = _APPEARED
    for entry, names in new.file_sets.items():
        if names and (known := old.file_sets.get(entry)):
            changed |= {name: GONE for name in known if name not in names}
            changed |= {name: _APPEARED for name in names if name not in known}
    was, now = (shared_versions(code.versions)["torch"] for code in (old, new))
    return changed if was == now else changed | {"torch version": f"was {was}, is now {now}"}


def checkpoint_files(workflow: Workflow) -> dict[str, list[str]]:
    """What each value of a `checkpoint` axis brings without naming it, such as a run's config."""
    folder, found = workflow.folder, {}
    for value in next((axis.values for axis in workflow.axes if axis.key == "checkpoint"), ()):
        point = {"checkpoint": value}
        paths = {file.path for file in workflow.cell_at(point).needs.files}
        unnamed = folder.hashes.keys() - set(_texts(workflow.spec(point).model_dump()))
        names = (name for name in unnamed if str(absolute(name, folder.path)) in paths)
        found[identity(value)] = sorted(names)
    return {value: names for value, names in found.items() if names}


class CodeHistory:
    """A file belongs to the cells whose axis values name it. Any other belongs to all cells."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._changes: dict[int, set[str]] = {}
        later: CodeVersion = manifest
        for number, code in reversed(list(enumerate(manifest.earlier_code, 1))):
            later = _completed(code, later)
            lost = {name for name, digest in code.hashes.items() if digest} - manifest.hashes.keys()
            self._changes[number] = lost.union(changed_code(later, manifest))

    def same_versions(self, position: Position) -> list[int]:
        """The versions of the code that are the present one, as far as this cell can tell."""
        same = [n for n, names in self._changes.items() if not self.uses(position, names)]
        return sorted([*same, self._manifest.code_version])

    def uses(self, position: Position, names: Collection[str]) -> bool:
        by_value, particular = self._owners
        own = (files[index] for files, index in zip(by_value, position, strict=True))
        return not particular.issuperset(names) or any(not files.isdisjoint(names) for files in own)

    @cached_property
    def _owners(self) -> tuple[list[list[set[str]]], set[str]]:
        """The files of each value of each axis, and those that only such values use."""
        manifest = self._manifest
        sets: dict[str, set[str]] = {}
        for code in (manifest, *manifest.earlier_code):
            for entry, names in code.file_sets.items():
                sets.setdefault(entry, set()).update(names)

        def files(value: Any) -> set[str]:
            texts = set(_texts(value))
            return texts.union(*(sets.get(text.rpartition(":")[0], ()) for text in texts))

        def of_value(key: str, value: Any) -> set[str]:
            brought = manifest.checkpoint_files if key == "checkpoint" else {}
            return files(value).union(brought.get(identity(value), ()))

        by_value = [[of_value(axis.key, value) for value in axis.values] for axis in manifest.axes]
        listed = (names for entry, names in sets.items() if entry.startswith("files: "))
        named = {name for axis in by_value for names in axis for name in names}
        return by_value, named - files(manifest.fixed).union(*listed)


def _completed(code: CodeVersion, later: CodeVersion) -> CodeVersion:
    """A file that the store first saw later counts as having been as it was then."""
    syntax = {k: digest for k, digest in later.syntax_hashes.items() if k not in code.hashes}
    return code.model_copy(
        update={
            "hashes": later.hashes | code.hashes,
            "syntax_hashes": syntax | code.syntax_hashes,
            "file_sets": later.file_sets | code.file_sets,
        }
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
