"""Reads TSPLIB instances (TSP, ATSP and HCP) and tours."""

from os import PathLike

import numpy as np
import torch
from torch import Tensor

from .graphs import Graphs
from .tsplib_text import Text
from .weights import LAYOUTS, METRICS

# Every tour's gradient is a dense matrix over pairs of cities.
MOST_CITIES = 2000


def read_tsplib(path: str | PathLike[str]) -> Graphs:
    """The file's instance, as a batch of one. A zero is an arc; only the diagonal is left out,
    and whatever an EDGE_DATA_SECTION does not list."""
    text = Text(path)
    kind = text.choice("TYPE", ("TSP", "ATSP", "HCP"), default="TSP")
    cities = _dimension(text)
    if "FIXED_EDGES_SECTION" in text.sections:
        raise text.error("FIXED_EDGES_SECTION is not supported: no edge can be made compulsory")
    distance = np.ones((cities, cities)) if kind == "HCP" else _distance(text, kind, cities)
    if kind == "HCP" or "EDGE_DATA_SECTION" in text.sections:
        edges = _edges(text, cities)
        distance[~(edges if kind == "ATSP" else edges | edges.T)] = np.inf
    np.fill_diagonal(distance, np.inf)
    return Graphs(torch.from_numpy(distance)[None])


def read_tour(path: str | PathLike[str]) -> Tensor:
    """The first tour in a file, as `[1, cities]`, with cities numbered from 0."""
    text = Text(path)
    numbers = np.append(text.numbers("TOUR_SECTION"), -1)
    tour = numbers[: np.argmax(numbers == -1)]
    cities = _dimension(text) if "DIMENSION" in text.header or not len(tour) else len(tour)
    return torch.from_numpy(_each_city_once(text, "TOUR_SECTION", tour, cities))[None]


def _dimension(text: Text) -> int:
    found = text.header.get("DIMENSION")
    if found is None:
        raise text.error("DIMENSION is missing")
    if not (found.isdecimal() and len(found) < 10 and 3 <= int(found) <= MOST_CITIES):
        raise text.error(
            f"DIMENSION must be a whole number from 3 to {MOST_CITIES}, found {found[:40]!r}"
        )
    return int(found)


def _distance(text: Text, kind: str, cities: int) -> np.ndarray:
    metric = text.choice("EDGE_WEIGHT_TYPE", ("EXPLICIT", *METRICS))
    if metric == "EXPLICIT":
        return _explicit(text, kind, cities)
    if "EDGE_WEIGHT_SECTION" in text.sections:
        raise text.error(f"EDGE_WEIGHT_SECTION needs EDGE_WEIGHT_TYPE EXPLICIT, found {metric}")
    coordinates, measure = METRICS[metric]
    need = f"{cities} cities with an index and {coordinates} coordinates"
    rows = _counted(text, "NODE_COORD_SECTION", cities * (1 + coordinates), need)
    rows = rows.reshape(cities, -1)
    order = _each_city_once(text, "NODE_COORD_SECTION", rows[:, 0], cities).argsort()
    with np.errstate(over="ignore", invalid="ignore"):
        distance = measure(rows[order, 1:])
    if not np.isfinite(distance).all():
        raise text.error("the coordinates are so large that their distances overflow")
    return distance


def _explicit(text: Text, kind: str, cities: int) -> np.ndarray:
    layout = text.choice("EDGE_WEIGHT_FORMAT", ["FULL_MATRIX"] if kind == "ATSP" else LAYOUTS)
    row, column = np.indices((cities, cities))
    listed = LAYOUTS[layout](row, column)
    distance = np.zeros((cities, cities))
    need = f"{cities} cities as {layout}"
    distance[listed] = _counted(text, "EDGE_WEIGHT_SECTION", int(listed.sum()), need)
    distance = np.where(listed, distance, distance.T)
    if kind == "TSP" and len(uneven := np.argwhere(distance != distance.T)):
        i, j = uneven[0]
        raise text.error(
            f"city {i + 1} to {j + 1} is {distance[i, j]:g} but the way back is "
            f"{distance[j, i]:g}; if that is meant, write TYPE: ATSP"
        )
    return distance


def _edges(text: Text, cities: int) -> np.ndarray:
    layout = text.choice("EDGE_DATA_FORMAT", ("EDGE_LIST", "ADJ_LIST"))
    numbers = text.numbers("EDGE_DATA_SECTION")
    # Without the closing mark, a file that was cut short would read as a sparser graph.
    closing = [-1] if layout == "EDGE_LIST" else [-1, -1]
    if numbers[-len(closing) :].tolist() != closing:
        raise text.error("EDGE_DATA_SECTION must end with its own -1")
    edges = np.zeros((cities, cities), dtype=bool)
    if layout == "EDGE_LIST":
        if len(numbers) % 2 == 0:
            raise text.error("EDGE_DATA_SECTION must list pairs of cities, and one is incomplete")
        ends = _indices(text, "EDGE_DATA_SECTION", numbers[:-1], cities)
        edges[ends[::2], ends[1::2]] = True
        return edges
    for group in np.split(numbers, np.flatnonzero(numbers == -1) + 1):
        ends = _indices(text, "EDGE_DATA_SECTION", group[:-1], cities)
        edges[ends[:1], ends[1:]] = True
    return edges


def _counted(text: Text, section: str, count: int, need: str) -> np.ndarray:
    numbers = text.numbers(section)
    if len(numbers) != count:
        raise text.error(f"{section} holds {len(numbers)} numbers, but {need} need {count}")
    return numbers


def _indices(text: Text, section: str, numbers: np.ndarray, cities: int) -> np.ndarray:
    if len(bad := numbers[~np.isin(numbers, np.arange(1, cities + 1))]):
        raise text.error(f"{section} names city {bad[0]:g}, but cities are numbered 1 to {cities}")
    return numbers.astype(np.int64) - 1


def _each_city_once(text: Text, section: str, numbers: np.ndarray, cities: int) -> np.ndarray:
    indices = _indices(text, section, numbers, cities)
    counts = np.bincount(indices, minlength=cities)
    if len(wrong := np.flatnonzero(counts != 1)):
        raise text.error(
            f"{section} must list each city once, and lists city {wrong[0] + 1} "
            f"{counts[wrong[0]]} times"
        )
    return indices
