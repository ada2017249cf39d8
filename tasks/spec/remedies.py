"""The remedies' names, such as `decay(0.8)`: reading them, and their one spelling."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Argument:
    meaning: str
    example: float
    allows: Callable[[float], bool]


ARGUMENTS: dict[str, Argument | None] = {
    "decay": Argument("a rate above 0 and at most 1", 0.8, lambda x: 0 < x <= 1),
    "truncate": Argument("a whole number of steps from 1", 8, lambda x: x >= 1 and x == int(x)),
    "state_clip": Argument("a positive norm", 3, lambda x: x > 0),
    "trajectory_clip": Argument("a positive norm", 10, lambda x: x > 0),
    "detach_observation": None,
    "gae": Argument("a lambda from 0 to 1", 0.95, lambda x: 0 <= x <= 1),
}
_NAMES = "|".join(kind.replace("_", "[-_ ]") for kind in ARGUMENTS)
_REMEDY = re.compile(rf"({_NAMES})(?:\s*\((.*)\)|[\s:=]+([-+.\d].*)|\s*(\(.*))?", re.I | re.S)


@dataclass(frozen=True)
class Remedy:
    kind: str
    argument: float | None = None

    @property
    def label(self) -> str:
        """The text under which results list it. Reading it gives this remedy again."""
        if self.argument is None:
            return self.kind
        return f"{self.kind}({repr(abs(float(self.argument))).removesuffix('.0')})"


EXAMPLES = tuple(Remedy(kind, x.example if x else None).label for kind, x in ARGUMENTS.items())


def read_remedy(text: str) -> Remedy | None:
    """None if the text names no remedy. A bad argument raises `ValueError`."""
    if not (match := _REMEDY.fullmatch(text.strip())):
        return None
    kind = re.sub("[- ]", "_", match[1].lower())
    given, wanted = (match[2] or match[3] or match[4] or "").strip(), ARGUMENTS[kind]
    if wanted is None:
        if given:
            raise ValueError(f"{kind} takes no argument, found {text!r}")
        return Remedy(kind)
    try:
        number = float(given)
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and wanted.allows(number)):
        example = Remedy(kind, wanted.example).label
        raise ValueError(f"{kind} needs {wanted.meaning}, as in {example}; found {text!r}")
    return Remedy(kind, number)


def canonical(text: str) -> str:
    """A remedy's label, or any other text as it is."""
    return remedy.label if (remedy := read_remedy(text)) else text


def is_label(name: str) -> bool:
    """Whether a name in a result has the form of a remedy's."""
    kind, bracket, _ = name.partition("(")
    return kind in ARGUMENTS and bool(bracket) == (ARGUMENTS[kind] is not None)
