"""Bounds that a density enforces by returning -inf. They only guide the proposal, so a wrong one costs efficiency."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

# The search for a wall, in units of the coordinate's magnitude or of 1. All three are empirical.
WALL_DISTANCES = 4.0 ** np.arange(-1, 6)
BISECTION_COUNT = 14
MAX_LOG_COORDINATE = 700  # Its exponential is finite.

Evaluate = Callable[[np.ndarray], np.ndarray]  # The log density of each row, which is finite or -inf.


class Box(NamedTuple):
    """Bounds on each coordinate, with the map that `srmc.interval` makes from all real numbers to between them."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def create_unbounded(cls, dimension: int) -> Self:
        return cls(np.full(dimension, -np.inf), np.full(dimension, np.inf))

    @property
    def bound_counts(self) -> np.ndarray:
        return np.isfinite(self).sum(0)

    def contains(self, positions: np.ndarray) -> np.ndarray:
        return np.all((positions > self.low) & (positions < self.high), 1)

    def release(self, positions: np.ndarray) -> Self:
        """Remove each bound that any of `positions` is beyond."""
        low = np.where((positions <= self.low).any(0), -np.inf, self.low)
        return type(self)(low, np.where((positions >= self.high).any(0), np.inf, self.high))

    def constrain(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and their log Jacobians."""
        counts, exponentials = self.bound_counts, np.exp(np.minimum(coordinates, MAX_LOG_COORDINATE))
        one_sided = np.where(np.isfinite(self.low), self.low + exponentials, self.high - exponentials)
        two_sided = self.low + (self.high - self.low) * (exponentials / (1 + exponentials))
        logistic = np.log(self.high - self.low) + coordinates - 2 * np.logaddexp(0, coordinates)
        return np.choose(counts, [coordinates, one_sided, two_sided]), np.choose(
            counts, [0, coordinates, logistic]
        ).sum(1)

    def unconstrain(self, positions: np.ndarray) -> np.ndarray:
        above, below = np.log(positions - self.low), np.log(self.high - positions)
        return np.choose(self.bound_counts, [positions, np.fmin(above, below), above - below])


def find_walls(evaluate: Evaluate, position: np.ndarray, is_searched: np.ndarray) -> Box:
    """Bisect along each axis for where the density becomes zero, as it does beyond an undeclared uniform prior."""
    axes = np.diag(np.where(position == 0, 1, np.abs(position)))[is_searched]
    axes = np.r_[-axes, axes]
    inner, outer = np.zeros(len(axes)), np.full(len(axes), np.inf)

    def test_distances(rows: np.ndarray, distances: np.ndarray) -> None:
        if rows.any():
            is_inside = evaluate(position + distances[rows, None] * axes[rows]) > -np.inf
            inner[rows] = np.where(is_inside, distances[rows], inner[rows])
            outer[rows] = np.where(is_inside, outer[rows], distances[rows])

    for distance in WALL_DISTANCES:
        test_distances(np.isinf(outer), np.full(len(axes), distance))
    for _ in range(BISECTION_COUNT):
        test_distances(np.isfinite(outer), (inner + outer) / 2)
    box = Box.create_unbounded(len(position))
    box.low[is_searched], box.high[is_searched] = position[is_searched] + (outer * axes.sum(1)).reshape(2, -1)
    return box
