"""Finds installed modules without importing them, and tells the user's own from libraries."""

import site
import sys
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distributions
from pathlib import Path


class OwnFinder:
    """Marks the finder through which gradsweep serves modules, which installs nothing."""


def is_reserved(name: str) -> bool:
    """Whether a module is Python's or gradsweep's."""
    return (top := name.partition(".")[0]) in sys.stdlib_module_names or top == "gradsweep"


def module_files(name: str, place: Path) -> dict[str, Path]:
    """The files of a module and of its packages, if the outermost is the folder or file `place`.

    A folder without `__init__.py` is a package too, so a package's file may not exist.
    """
    parts = name.split(".")
    stem = place.joinpath(*parts[1:])
    for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
        if path.is_file():
            packages = {
                ".".join(parts[:depth]): place.joinpath(*parts[1:depth], "__init__.py")
                for depth in range(1, len(parts))
            }
            return packages | {name: path}
    return {}


class InstalledModules:
    """What this process could import at present, with or without Python's `""` in `sys.path`."""

    def __init__(self, current_folder: bool = False) -> None:
        self._path = [folder for folder in sys.path if folder or current_folder]
        self._specs: dict[str, ModuleSpec | None] = {}

    def has(self, top: str) -> bool:
        return self._spec(top) is not None

    def files(self, name: str) -> dict[str, Path]:
        """The Python files of a module and of its packages."""
        top = name.partition(".")[0]
        # torch has its version checked, and neither can be imported twice in one process.
        if is_reserved(top) or top in ("torch", "numpy") or not (spec := self._spec(top)):
            return {}
        for place in spec.submodule_search_locations or ():
            if files := module_files(name, Path(place)):
                return {module: path for module, path in files.items() if path.is_file()}
        single = name == top and spec.origin and spec.origin.endswith(".py")
        return {name: Path(str(spec.origin))} if single and Path(str(spec.origin)).is_file() else {}

    def is_own(self, top: str) -> bool:
        """Editable, on `sys.path`, or installed from a folder, rather than from a package index."""
        spec = self._spec(top)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        libraries = [*site.getsitepackages(), site.getusersitepackages()]
        inside = any(Path(p).is_relative_to(folder) for p in places if p for folder in libraries)
        return not inside or top in self._built_from_folders

    @cached_property
    def _built_from_folders(self) -> set[str]:
        return {
            file.parts[0].removesuffix(".py")
            for found in distributions()
            if "dir_info" in (found.read_text("direct_url.json") or "")
            and "conda" not in (found.read_text("INSTALLER") or "")
            for file in found.files or ()
        }

    def _spec(self, top: str) -> ModuleSpec | None:
        if top not in self._specs:
            finders = [finder for finder in sys.meta_path if not isinstance(finder, OwnFinder)]
            specs = (f.find_spec(top, self._path if f is PathFinder else None) for f in finders)
            self._specs[top] = next(filter(None, specs), None)
        return self._specs[top]
