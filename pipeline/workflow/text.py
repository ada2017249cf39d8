"""A workflow's YAML as plain data. A value that could be read in two ways is refused."""

import re
import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, Node, ScalarNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ..errors import InputError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_VALUES = 200_000

_TOO_DEEP = f"nesting is deeper than the limit of {MAX_DEPTH}"
_TEXT = "tag:yaml.org,2002:str"
# YAML 1.2 reads most of these as text, and a factory would take the text "no" as true.
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["null", "~", ""]),
}
_AMBIGUOUS = {
    r"[-+]?0\d+": "has a leading zero; write 1000 without a comma, or quote text",
    r"[-+]?\.\d+[eE]\d+": "needs a digit before its point, as in 0.5e3",
    r"[-+]?\d+([,' ]\d+)+(\.\d+)?": "is not a number; write 0.5, 1000 or [1, 2]",
    "[\u2212\u2013][.\\d].*": "starts with a typographic dash; type a plain minus",
    "[\u2018\u201c].*": "has typographic quotes; use plain ones",
}
_HINTS = {
    "\t": "YAML does not allow a tab here; use spaces",
    "```": "this is a Markdown fence; remove it",
    "undefined alias|escape|an alias": "put text with * or \\ in single quotes",
    "duplicate key": "keep one",
    "max_depth": _TOO_DEEP,
}


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"is larger than the limit of {MAX_BYTES // 1024} KiB")
    return parse_yaml(content)


def parse_yaml(content: str | bytes) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = _Constructor, MAX_DEPTH + 1
    try:
        with warnings.catch_warnings(action="ignore"):
            return plain_data(yaml.load(content))
    except MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hints = [hint for sign, hint in _HINTS.items() if re.search(sign, str(error))]
        if "\u00a0" in (error.problem_mark.buffer or ""):
            hints.append("the file has a no-break space; use plain spaces")
        # A key that lacks its colon is noticed only on the next line.
        line = 1 + (error.context_mark if "simple key" in problem else error.problem_mark).line
        raise InputError("; ".join([f"line {line}: {problem}", *hints[:1]])) from None
    except YAMLError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"is not YAML text ({cause}); save the file as UTF-8") from None


def plain_data(data: Any) -> Any:
    """A copy made of dicts, lists, text, numbers and None, which a store can record as JSON."""
    values = count(1)

    def copied(value: Any, key: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        if next(values) > MAX_VALUES:  # Aliases can multiply a small file.
            raise InputError(f"has more than {MAX_VALUES:,} values once aliases are expanded")
        if not isinstance(value, Mapping | Sequence) and hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(k): copied(v, f"{key}.{k}", depth + 1) for k, v in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copied(item, key, depth + 1) for item in value]
        if isinstance(value, PathLike | str | int | float | None):
            return fspath(value) if isinstance(value, PathLike) else value
        raise InputError(
            f"{key[1:]}: a {type(value).__name__} cannot be recorded in a store; name a factory "
            "as file.py:factory, or pass the object to gradsweep.analyze"
        )

    return copied(data, "", 0)


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """Keys are always text. In `{k: 0,5}` and `{k:5}`, a typo has made a key with no value."""
        for key, value in node.value:
            if not isinstance(key, ScalarNode) or not key.value.isprintable():
                raise _at(key, "a key must be a name with no invisible character; retype it")
            if value.value == "" and ":" in key.value:
                raise _at(key, f"{key.value!r} needs a space after the colon")
            if value.value == "" and key.value.isdigit():
                raise _at(key, f"the comma before {key.value} ends a value; write 0.5 or 1000")
            if key.value != "<<":
                key.tag, key.style = _TEXT, "'"
        super().flatten_mapping(node)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """An unquoted value is one of `_WORDS`, a number of YAML 1.2, or text; never a date."""
        if isinstance(node, ScalarNode) and not node.style:
            text = str(node.value)
            if text.lower() in _WORDS or text == "None":
                return _WORDS.get(text.lower())
            for pattern, problem in _AMBIGUOUS.items():
                if re.fullmatch(pattern, text):
                    raise _at(node, f"{text} {problem}")
            if str(node.tag).endswith((":timestamp", ":value")):
                return text
        try:
            return super().construct_object(node, deep)
        except ValueError:
            raise _at(node, f"{node.value[:40]} is not a number; quote text") from None


def _at(node: Node, problem: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {problem}")
