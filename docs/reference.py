"""Write reference.md from the docstrings of the public names: `python docs/reference.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradsweep
from gradsweep.pipeline.analysis.accessor import ResultsAccessor

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# API reference

`python docs/reference.py` writes this page from the docstrings. Every name is an attribute of
`gradsweep`. `**settings` stands for the [settings](workflows.md#keys), and datasets hold the
[results](results.md)."""


def page() -> str:
    parts = [OPENING]
    public = {name: getattr(gradsweep, name) for name in gradsweep.__all__}
    for name in sorted(public, key=lambda name: (inspect.ismodule(public[name]), name.lower())):
        parts += entry(name, public[name], "##")
    parts += ["## dataset.gradsweep", prose(inspect.getmodule(ResultsAccessor))]
    parts += members("dataset.gradsweep", ResultsAccessor, "###")
    return "\n\n".join(filter(None, parts)) + "\n"


def entry(name: str, thing: Any, level: str) -> Iterator[str]:
    if isinstance(thing, dict):
        return
    yield f"{level} {name}"
    if callable(thing) and not getattr(thing, "_is_protocol", False):
        yield signature(name, thing)
    yield prose(thing)
    if inspect.isclass(thing):
        yield prose(vars(thing).get("__init__"))
    if level == "##" and (inspect.isclass(thing) or inspect.ismodule(thing)):
        yield from members(name, thing, "###")


def members(owner: str, thing: Any, level: str) -> Iterator[str]:
    """A module's exports, or a class's documented methods and properties."""
    documented = [k for k, x in vars(thing).items() if k[0] != "_" and is_documented(x)]
    for name in getattr(thing, "__all__", documented):
        yield from entry(f"{owner}.{name}", getattr(thing, name), level)


def is_documented(member: Any) -> bool:
    return (inspect.isfunction(member) or isinstance(member, property)) and bool(member.__doc__)


def signature(name: str, thing: Any) -> str:
    """Without annotations, which name private types."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return ""
    found = inspect.signature(thing).parameters.values()
    parameters = [x.replace(annotation=x.empty) for x in found if x.name != "self"]
    call = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 100, subsequent_indent="    ")
    return f"```text\n{call}\n```"


def prose(thing: Any) -> str:
    """Its own docstring as Markdown, without the settings that every entry point repeats."""
    text = inspect.cleandoc(thing.__doc__ or "") if thing else ""
    if inspect.isclass(thing) and text.startswith(f"{thing.__name__}("):
        return ""  # A dataclass's own signature.
    text = text.partition("\n\nSettings:\n")[0]
    return re.sub(r"(?m)^(Args|Returns):\n((?: {4}.*\n?)+)", section, text).strip()


def section(match: re.Match[str]) -> str:
    body = textwrap.dedent(match[2])
    if match[1] == "Returns":
        return f"**Returns:** {body}"
    return re.sub(r"(?m)^(\S[^:]*):", r"- `\1`:", body).replace("\n    ", "\n  ")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
