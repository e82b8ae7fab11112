"""Exact, independent draws in a few dimensions, from an upper bound on the density."""

from srmc.exact.bounds import lipschitz
from srmc.exact.discrete import gumbel_max, race, top_k
from srmc.exact.errors import BrokenBound, OutOfBudget
from srmc.exact.measures import gaussian
from srmc.exact.rejection import AcceptedDraws, accept_reject
from srmc.exact.search import ExactDraws, astar, os_star

__all__ = [
    "AcceptedDraws",
    "BrokenBound",
    "ExactDraws",
    "OutOfBudget",
    "accept_reject",
    "astar",
    "gaussian",
    "gumbel_max",
    "lipschitz",
    "os_star",
    "race",
    "top_k",
]
