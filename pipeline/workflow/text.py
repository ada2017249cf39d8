"""YAML as people save and type it, turned into plain data.

A value that could be read in two ways is refused. Scalars follow YAML 1.2, so `1e-3` is a number.
"""

import codecs
import re
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ..errors import InputError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_VALUES = 200_000

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_CORE = "tag:yaml.org,2002:"
# YAML 1.2 reads most of these as text, and a factory would take the text "no" as true.
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["null", "~", ""]),
}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_AMBIGUOUS = [
    (re.compile(r"[-+]?0\d+"), "has a leading zero; write 1000 without a comma, or quote text"),
    (re.compile(r"[-+]?\d+([,' ]\d+)+(\.\d+)?"), "is not a number; write 0.5, 1000 or [1, 2]"),
    (re.compile("[\u2212\u2013][.\\d].*"), "starts with a typographic dash; type a plain minus"),
    (re.compile("[\u2018\u201c].*"), "has typographic quotes; use plain ones"),
]


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"is larger than the limit of {MAX_BYTES // 1024} KiB")
    return parse_yaml(_decode(content))


def parse_yaml(text: str) -> Any:
    yaml = YAML(typ="rt", pure=True)
    yaml.max_depth = MAX_DEPTH + 1
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
    except MarkedYAMLError as error:
        raise InputError(_syntax_problem(error, text)) from None
    except YAMLError as error:
        raise InputError(f"is not YAML text: {str(error).splitlines()[0]}") from None
    return None if root is None else _Reader().value(root, 0)


def _decode(content: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not valid UTF-8; save the file as UTF-8") from None


def _syntax_problem(error: MarkedYAMLError, text: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = [*text.splitlines(), ""][min(number, len(text.splitlines()))]
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "max_depth" in str(error):
        problem = f"nesting is deeper than the limit of {MAX_DEPTH}"
    elif "\t" in line:
        problem = "YAML does not allow a tab here; use spaces"
    elif line.startswith("```"):
        problem = "this is a Markdown fence; remove it"
    elif "\u00a0" in text:
        number = text.count("\n", 0, text.index("\u00a0"))
        problem = "this line has a no-break space; use plain spaces"
    elif "alias" in problem or "escape" in problem:
        problem += "; put text with * or \\ in single quotes"
    return f"line {number + 1}: {problem}"


class _Reader:
    """Builds data from nodes, counting as it goes, since aliases can multiply a small file."""

    def __init__(self) -> None:
        self.count = 0

    def value(self, node: Node, depth: int) -> Any:
        self.count += 1
        if self.count > MAX_VALUES:
            raise InputError(f"its aliases expand past the limit of {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise _at(node, f"nesting is deeper than the limit of {MAX_DEPTH}")
        if node.ctag.handle or not str(node.tag).startswith(_CORE):
            tag = str(node.tag).replace(_CORE, "!!")
            raise _at(node, f"the tag {tag} is not supported; remove it, and quote text")
        if isinstance(node, SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        if isinstance(node, MappingNode):
            return self._mapping(node, depth)
        return _scalar(node)

    def _mapping(self, node: MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise _at(key_node, "a key must be a name")
            key, value = key_node.value, self.value(value_node, depth + 1)
            if key in lines:
                raise _at(key_node, f"{key!r} is already set on line {lines[key]}; keep one")
            if not key.isprintable():
                raise _at(key_node, f"the key {key!r} has an invisible character; retype it")
            if ":" in key and value is None:
                raise _at(key_node, f"{key!r} needs a space after the colon")
            if key.isdigit() and value is None:
                raise _at(key_node, f"the comma before {key} ends a value; write 0.5 or 1000")
            lines[key] = key_node.start_mark.line + 1
            if key != "<<":
                own[key] = value
                continue
            for parent in value if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise _at(key_node, "`<<` merges mappings only")
                inherited = parent | inherited
        return inherited | own


def _scalar(node: Node) -> Any:
    text = str(node.value)
    if node.style:  # type: ignore[attr-defined]
        return text
    if text.lower() in _WORDS or text == "None":
        return _WORDS.get(text.lower())
    for pattern, problem in _AMBIGUOUS:
        if pattern.fullmatch(text):
            raise _at(node, f"{text} {problem}")
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.lower().lstrip("+-") in (".inf", ".nan"):
        return float(text.replace(".", ""))
    return text


def _at(node: Node, problem: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {problem}")
