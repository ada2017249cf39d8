"""What the checks and the diagnoses of a sweep found, grouped by cause and by line of code."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..errors import plain
from .axes import SEED, has_status, text
from .regions import among, coordinates, positions
from .wording import listed, where

_MEANINGS = {
    "nonfinite": "a NaN or an infinity",
    "wrong_derivative": "a wrong derivative",
    "cut": "a path that autograd does not see",
    "jump": "a jump",
    "explosion": "exploding derivatives",
    "precision": "too little precision",
}


@dataclass(frozen=True)
class FindingGroup:
    """Findings of one cause and line. The place, the detail and the remedy are from `example`."""

    cause: str
    place: str
    detail: str
    remedy: str
    example: str
    count: int


def failed_checks(final: xr.Dataset) -> Iterator[str]:
    """Each check that failed, in the words of one cell."""
    checks = text(final, "checks")
    lines = sorted({line for cell in set(checks.values.flat) for line in cell.splitlines()})
    for name, said in dict(line.split(": ", 1) for line in lines).items():
        failed = checks.str.contains(f"(?m)^{name}: ").any(SEED)
        scope = among(failed, has_status(final, "done").any(SEED))
        yield f"The {plain(name)} check failed{scope}: {plain(said)}."


def root_causes(final: xr.Dataset) -> Iterator[str]:
    causes = text(final, "root_cause")
    diagnosed = (causes != "").any(SEED)
    if not diagnosed.any():
        return
    if not causes.isin(list(_MEANINGS)).any():
        limit = " in what it could check" if (text(final, "unchecked") != "").any() else ""
        yield f"The diagnosis finds no fault{limit}."
    for cause, meaning in _MEANINGS.items():
        if (found := causes == cause).any():
            sources = final["finding_source"].isel(finding=0).where(found, "").values.ravel()
            lines = listed(map(plain, sorted(set(sources.tolist()) - {""})), 3)
            scope = among(found.any(SEED), diagnosed)
            yield f"The diagnosis finds {meaning}{f' at {lines}' if lines else ''}{scope}."


def grouped_findings(final: xr.Dataset) -> list[FindingGroup]:
    """Root causes first, and among those the commonest."""
    if "finding_cause" not in final:
        return []
    causes = final["finding_cause"].transpose("finding", ...)
    sources = final["finding_source"].transpose(*causes.dims).values
    groups: dict[tuple[str, str], list[dict[str, int]]] = defaultdict(list)
    for position in positions(causes != ""):
        index = tuple(position.values())
        groups[causes.values[index], sources[index]].append(position)
    ranked = sorted(groups.values(), key=lambda places: (places[0]["finding"], -len(places)))
    return [_group(final, places[0], len(places)) for places in ranked]


def _group(final: xr.Dataset, position: dict[str, int], count: int) -> FindingGroup:
    one = final.isel(position)
    cause, source, detail, remedy = (
        plain(one[f"finding_{name}"].item()) for name in ("cause", "source", "detail", "remedy")
    )
    numbers = {name: one[f"finding_{name}"].item() for name in ("step", "trajectory", "entry")}
    known = [f"{name} {number:.0f}" for name, number in numbers.items() if np.isfinite(number)]
    cell = {axis: k for axis, k in position.items() if axis != "finding"}
    place = ", ".join(filter(None, [source, *known]))
    return FindingGroup(cause, place, detail, remedy, where(coordinates(final, cell)), count)
