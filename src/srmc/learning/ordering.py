"""Choose the order and the parents, by an approximate Gaussian elimination that leaves the scale parameters for last.

Given the others, a leaf's score is that of its conditional. Once it is standardized, the same holds for the next level.
The constants are empirical.
"""

import math
from collections.abc import Iterator
from heapq import nlargest
from itertools import combinations
from typing import NamedTuple

import numpy as np

from srmc.learning.curvature import Curvature

MAX_PARENT_COUNT, MAX_NONLINEAR_PARENT_COUNT = 48, 4
# An influence is the shift of a conditional, in its own sds, for one sd of the parent. The limit falls as 1/sqrt(d).
MIN_INFLUENCE = 0.1
MIN_NONLINEARITY = 1e-6
MIN_ORDERING_NONLINEARITY, MIN_STRENGTH_RATIO = 0.03, 3.0  # Of a scale parameter and a coordinate that it scales.
MIN_PRECISION = 0.5  # Of an approximate Schur complement.
DEGREE_FACTOR, DEGREE_MARGIN = 1.5, 3  # A level takes nodes whose degree is near the lowest.


class Node(NamedTuple):
    coordinate: int
    parents: list[int]  # The nonlinear ones come first: only they enter products and the switch.
    nonlinear_count: int


class _Graph:
    """The sizes of the Hessian's entries between the coordinates that remain."""

    def __init__(self, curvature: Curvature, strengths: np.ndarray) -> None:
        precisions, _, rows, columns, correlations, nonlinearities = curvature
        dimension = len(precisions)
        self.precisions = precisions.tolist()
        self.min_influence = MIN_INFLUENCE / math.sqrt(dimension)
        self.couplings: dict[int, dict[int, float]] = {index: {} for index in range(dimension)}
        self.nonlinearities: list[dict[int, float]] = [{} for _ in range(dimension)]
        self.scales: list[list[int]] = [[] for _ in range(dimension)]  # Of each coordinate.
        self.scaled_counts = [0] * dimension  # Of the remaining coordinates that each is a scale of.
        is_scale = (nonlinearities > MIN_ORDERING_NONLINEARITY) & (
            strengths[columns] > MIN_STRENGTH_RATIO * strengths[rows]
        )
        self.ranks = (np.argsort(np.argsort(strengths)) / dimension).tolist()
        couplings = correlations * np.sqrt(precisions[rows] * precisions[columns])
        is_kept = couplings > self.min_influence * np.sqrt(np.minimum(precisions[rows], precisions[columns]))
        fields = (field[is_kept].tolist() for field in (rows, columns, couplings, nonlinearities, is_scale))
        for row, column, coupling, nonlinearity, has_scale in zip(*fields, strict=True):
            self.couplings[row][column] = coupling
            if nonlinearity > MIN_NONLINEARITY:
                self.nonlinearities[row][column] = nonlinearity
            if has_scale:
                self.scales[row].append(column)
                self.scaled_counts[column] += 1

    def select_leaves(self) -> list[int]:
        """A greedy independent set of the coordinates with few neighbors that set no other's scale."""
        degrees = {index: len(row) for index, row in self.couplings.items() if not self.scaled_counts[index]}
        max_degree, leaves, blocked = DEGREE_FACTOR * min(degrees.values()) + DEGREE_MARGIN, [], set()
        for index in sorted(degrees, key=lambda index: degrees[index] + self.ranks[index]):
            if degrees[index] <= max_degree and index not in blocked:
                leaves.append(index)
                blocked.update(self._find_strongest(index))
        return leaves

    def eliminate(self, index: int, level: set[int]) -> Node:
        """A parent inherits the nonlinear parents of its children, in proportion to their share of its precision."""
        parents = [parent for parent in self._find_strongest(index) if parent not in level]
        row, precision = self.couplings.pop(index), self.precisions[index]
        for neighbor in row:
            del self.couplings[neighbor][index]
        for scale in self.scales[index]:
            self.scaled_counts[scale] -= 1
        sizes = {key: size for key, size in self.nonlinearities[index].items() if key in row and key not in level}
        nonlinear = nlargest(MAX_NONLINEAR_PARENT_COUNT, sizes, sizes.__getitem__)
        parents = nonlinear + [parent for parent in parents if parent not in nonlinear]
        for parent in parents:
            loss, inherited = row[parent] ** 2 / precision, self.nonlinearities[parent]
            share = min(1, loss / self.precisions[parent])
            self.precisions[parent] = max(self.precisions[parent] - loss, min(MIN_PRECISION, self.precisions[parent]))
            for key in nonlinear:
                inherited[key] = inherited.get(key, 0) + share * sizes[key]
        for first, second in combinations(parents, 2):
            coupling, first_row = row[first] * row[second] / precision, self.couplings[first]
            if second in first_row or coupling > self._get_min_coupling(first, second):
                bound = math.sqrt(self.precisions[first] * self.precisions[second])
                first_row[second] = self.couplings[second][first] = min(first_row.get(second, 0) + coupling, bound)
        return Node(index, parents, len(nonlinear))

    def _find_strongest(self, index: int) -> list[int]:
        return nlargest(MAX_PARENT_COUNT, self.couplings[index], self.couplings[index].__getitem__)

    def _get_min_coupling(self, first: int, second: int) -> float:
        return self.min_influence * math.sqrt(min(self.precisions[first], self.precisions[second]))


def choose_levels(curvature: Curvature, strengths: np.ndarray) -> Iterator[list[Node]]:
    """From the leaves to the roots. No node is a parent of another in its level."""
    graph = _Graph(curvature, strengths)
    while graph.couplings:
        level = set(leaves := graph.select_leaves())
        yield [graph.eliminate(index, level) for index in leaves]
