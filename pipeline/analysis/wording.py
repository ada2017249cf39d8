"""Numbers, axis values and lists as a reader would write them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..errors import plain, suggestion


def number(value: float, digits: int = 3) -> str:
    """A measured value: 0.0123, 1,570 or 2.75e7."""
    if math.isnan(value):
        return "unresolved"
    rounded = float(f"{value:.{digits}g}") + 0.0
    if rounded == 0 or math.isinf(rounded):
        return f"{rounded:g}"
    if 1e-3 <= abs(rounded) < 1e5:
        return f"{rounded:,.{max(digits, 5)}g}"
    mantissa, exponent = f"{rounded:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.{digits}g}e{int(exponent)}"


def with_error(value: float, se: float) -> str:
    """Such as 0.69 ± 0.03, with no more digits than the standard error supports."""
    if not (math.isfinite(value) and math.isfinite(se) and se > 0):
        return number(value)
    last = math.floor(math.log10(se / 2))
    digits = min(max(math.floor(math.log10(abs(value) or se)) - last + 1, 1), 3)
    return f"{number(value, digits)} ± {number(se, math.floor(math.log10(se)) - last + 1)}"


def percent(fraction: float) -> str:
    return f"{number(100 * fraction, 2)}%"


def label(value: Any) -> str:
    """An axis value. One that was typed keeps every digit; one from a range is cut short."""
    if not isinstance(value, float | np.floating):
        return plain(str(value))
    typed = float(f"{value:.10g}") == float(f"{value:.13g}")
    return number(float(value), 10 if typed else 4).replace(",", "")


def where(coordinates: Mapping[str, Any]) -> str:
    return ", ".join(f"{plain(axis)}={label(value)}" for axis, value in coordinates.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(items: Iterable[str], most: int = 6) -> str:
    words = list(items)
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def commonest(notes: xr.DataArray) -> str:
    """The most frequent note that is not empty, ready to stand inside a sentence."""
    counts = Counter(filter(None, notes.values.ravel().tolist()))
    return plain(counts.most_common(1)[0][0]).rstrip(". ") if counts else ""


def require_one_of(parameter: str, found: str, choices: Sequence[str]) -> None:
    if not choices:
        raise ValueError(f"{parameter} cannot be {found!r}: these results have nothing to fit it")
    if found not in choices:
        raise ValueError(f"{parameter} cannot be {found!r}; {suggestion(str(found), choices)}")
