"""TSPLIB95 instances (Gerhard Reinelt, Heidelberg University), which are not in this repository."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp
from scipy.sparse.csgraph import connected_components

FOLDER = Path(os.environ.get("TSPLIB", Path(__file__).parents[3] / "shared" / "tsplib"))
OPTIMA = {
    "att48": 10628,
    "bayg29": 1610,
    "bays29": 2020,
    "berlin52": 7542,
    "br17": 39,
    "burma14": 3323,
    "eil51": 426,
    "gr17": 2085,
    "gr21": 2707,
    "ulysses16": 6859,
}


def instance(name):
    for path in FOLDER.glob(f"{name}.*tsp"):
        return path
    pytest.skip(f"set TSPLIB to a folder that holds {name}")


def shortest_tour(distance):
    """The exact optimum, by an integer program that forbids each subtour as it appears."""
    cities = np.arange(len(distance))
    tail, head = np.nonzero(np.isfinite(distance) & (cities[:, None] != cities))
    rules = [LinearConstraint(end == cities[:, None], 1, 1) for end in (tail, head)]
    cost, options = distance[tail, head], {"mip_rel_gap": 0}
    while True:
        used = milp(cost, constraints=rules, integrality=1, bounds=(0, 1), options=options).x > 0.5
        chosen = np.zeros(distance.shape)
        chosen[tail[used], head[used]] = 1
        count, group = connected_components(chosen)
        if count == 1:
            return cost[used].sum()
        rules += [
            LinearConstraint((group[tail] == g) & (group[head] != g), 1) for g in range(count)
        ]
