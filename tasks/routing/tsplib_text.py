"""The text of a TSPLIB file: `KEY : value` lines and sections of numbers, in any order."""

import gzip
import re
import zlib
from collections.abc import Collection
from os import PathLike
from pathlib import Path

import numpy as np

from ..spec.errors import did_you_mean

MOST_BYTES = 64 * 2**20
_KEYS = (
    *("NAME", "TYPE", "COMMENT", "DIMENSION", "CAPACITY", "EDGE_WEIGHT_TYPE", "EDGE_WEIGHT_FORMAT"),
    *("EDGE_DATA_FORMAT", "NODE_COORD_TYPE", "DISPLAY_DATA_TYPE"),
)
_SECTIONS = (
    *("NODE_COORD_SECTION", "EDGE_WEIGHT_SECTION", "EDGE_DATA_SECTION", "DISPLAY_DATA_SECTION"),
    *("FIXED_EDGES_SECTION", "TOUR_SECTION", "DEPOT_SECTION", "DEMAND_SECTION"),
)
_KEYWORD = re.compile(r"([A-Za-z_]+)\s*:?\s*(.*)")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class TsplibError(ValueError):
    """A file cannot be read as TSPLIB. The message names the file and the cause."""


class Text:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.header: dict[str, str] = {}
        self.sections: dict[str, list[float]] = {}
        section = None
        for number, line in enumerate(self._decoded().splitlines(), 1):
            line = line.strip()
            if keyword := _KEYWORD.fullmatch(line):
                key, line = keyword[1].upper(), keyword[2]
                if key == "EOF":
                    break
                section = self._begin(key, line, number)
                if section is None:
                    continue
            if line and section is None:
                raise self.error(f"line {number}: expected a keyword, found {line[:40]!r}")
            if section is not None:
                section.extend(self._number(word, number) for word in line.split())

    def error(self, cause: str) -> TsplibError:
        return TsplibError(f"{self.path}: {cause}")

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        """The first word of a value, since some published files add a remark after it."""
        found = next(iter(self.header.get(key, "").upper().split()), default)
        if found is None or found not in options:
            state = "is missing" if found is None else f"is {found[:40]}, which is not supported"
            raise self.error(f"{key} {state}; use one of {', '.join(options)}")
        return found

    def numbers(self, section: str) -> np.ndarray:
        if section not in self.sections:
            raise self.error(f"{section} is missing")
        return np.array(self.sections[section])

    def _begin(self, key: str, value: str, number: int) -> list[float] | None:
        if key not in _KEYS + _SECTIONS:
            hint = did_you_mean(key, _KEYS + _SECTIONS).replace("'", "")
            raise self.error(f"line {number}: {key[:40]} is not a TSPLIB keyword or a number{hint}")
        if key != "COMMENT" and (key in self.header or key in self.sections):
            raise self.error(f"line {number}: {key} stands twice; keep one")
        if key in _SECTIONS:
            return self.sections.setdefault(key, [])
        self.header[key] = value
        return None

    def _number(self, word: str, line: int) -> float:
        if not _NUMBER.fullmatch(word) or not np.isfinite(value := float(word)):
            hint = "; separate numbers with spaces, and decimals with a point" * ("," in word)
            raise self.error(f"line {line}: {word[:40]!r} is not a finite number{hint}")
        return value

    def _decoded(self) -> str:
        try:
            with self.path.open("rb") as file:
                packed = file.peek(2)[:2] == b"\x1f\x8b"
                content = (gzip.GzipFile(fileobj=file) if packed else file).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise self.error(
                f"cannot be read: {getattr(error, 'strerror', None) or error}"
            ) from None
        if len(content) > MOST_BYTES:
            raise self.error(f"holds more than {MOST_BYTES // 2**20} MB")
        # Only names and comments can hold other than ASCII, so a wrong character does no harm.
        text = content.decode("utf-8-sig", errors="replace")
        if "\0" in text:
            raise self.error("is not plain text, or is in UTF-16; save it as UTF-8")
        if not text.strip():
            raise self.error("is empty")
        return text
