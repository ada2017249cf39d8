"""Shortest tours of graphs with missing edges: a problem whose loss is chosen per sample.

A policy scores the edges, Sinkhorn turns the scores into edge probabilities, and tours are
sampled from them city by city. A valid tour gives the score gradient of its length. One that hits
a dead end gives the gradient of a differentiable penalty on cycles that avoid the start.
"""

from .environment import Routing
from .graphs import Graphs, random_graphs
from .policies import EdgeNetwork, EdgeScores
from .sinkhorn import sinkhorn
from .tsplib import read_tour, read_tsplib

__all__ = [
    "EdgeNetwork",
    "EdgeScores",
    "Graphs",
    "Routing",
    "random_graphs",
    "read_tour",
    "read_tsplib",
    "sinkhorn",
]
