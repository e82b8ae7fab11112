"""A piecewise-constant envelope of the density: cells with upper bounds, which are split where trials are rejected.

The constants are empirical. `benchmarks/exact.py` measures the resulting cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from srmc.errors import InputError
from srmc.exact.bound_check import check_bound
from srmc.exact.bounds import Bound
from srmc.exact.budget import EvaluationBudget
from srmc.exact.discrete import draw_categorical
from srmc.exact.measures import Uniform
from srmc.runtime.memory import get_memory_limit

MAX_INITIAL_UPPER_BOUND = 1e6  # Log density. Arrival times add and subtract bounds, so larger ones lose precision.
MAX_UNBOUNDED_CELL_COUNT = 50_000  # Cells with an infinite upper bound at one time.
MAX_INITIAL_SPLITS_PER_AXIS = 100  # In the search for finite upper bounds.
MIN_REJECTIONS_BEFORE_SPLIT = 4  # Per cell, since a split costs as much as several trials.
SMALL_PARTITION_CELL_COUNT = 512  # Below it the cost of splits is negligible, and one rejection suffices.
DISCONTINUOUS_AXIS_WEIGHT = 16  # Multiplies the relative width of an axis with an infinite split score.
BYTES_PER_CELL_AXIS, BYTES_PER_CELL_OVERHEAD = 32, 96  # Including the copies that a split makes.
NO_AXIS = -1  # The split axis of a cell that is too small to split.


class Trials(NamedTuple):
    """The next arrivals of a Poisson process whose intensity is the envelope."""

    cell_indices: np.ndarray
    log_times: np.ndarray


class Partition:
    """Hyperrectangles that cover the domain. Each array attribute except `domain_widths` has one row per cell."""

    def __init__(
        self,
        log_density: Callable[[np.ndarray], np.ndarray],
        bound: Bound,
        measure: Uniform,
        low: np.ndarray,
        high: np.ndarray,
        budget: EvaluationBudget,
        rng: np.random.Generator,
    ) -> None:
        self.log_density, self.bound, self.measure, self.budget, self.rng = log_density, bound, measure, budget, rng
        self.dimension = len(low)
        self.domain_widths = measure.compute_widths(low, high)
        self.max_cell_count = get_memory_limit() / (BYTES_PER_CELL_AXIS * self.dimension + BYTES_PER_CELL_OVERHEAD)
        self.log_time = -np.inf  # Of the latest arrival.
        self.low, self.high = low[None].copy(), high[None].copy()
        self.upper_bounds, self.log_masses, self.split_axes = self._evaluate_cells(self.low, self.high, np.inf)
        self.rejection_counts = np.zeros(1, int)
        # The log time up to which a cell's arrivals have been drawn, on the time scale of the base measure.
        self.explored_log_times = np.array([-np.inf])
        self._split_until_bounded()

    def __len__(self) -> int:
        return len(self.upper_bounds)

    @property
    def min_rejections_before_split(self) -> int:
        return 1 if len(self) < SMALL_PARTITION_CELL_COUNT else MIN_REJECTIONS_BEFORE_SPLIT

    def draw_trials(self, count: int) -> Trials:
        log_weights = self.log_masses + self.upper_bounds
        if log_weights.max() == -np.inf:
            raise InputError(
                "The log density is -inf or NaN on the entire domain. Set `low` and `high` to include its support."
            )
        cell_indices, log_rate = draw_categorical(self.rng, log_weights, count)
        log_waiting_times = np.log(np.cumsum(self.rng.standard_exponential(count))) - log_rate
        log_times = np.logaddexp(self.log_time, log_waiting_times)
        self.log_time = log_times[-1]
        return Trials(cell_indices, log_times)

    def evaluate_trials(self, cell_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw a point in each of these cells, and return the points and their log densities."""
        self.budget.add_evaluations(density_count=len(cell_indices))
        points = self.measure.draw_points(self.rng, self.low[cell_indices], self.high[cell_indices])
        log_densities = self.log_density(points)
        check_bound(points, log_densities, self.upper_bounds[cell_indices], self.bound.suggested_fix)
        return points, log_densities

    def record_rejections(self, cell_indices: np.ndarray) -> None:
        """Count a rejection for each index, and split the cells that reach `min_rejections_before_split`."""
        self.rejection_counts += np.bincount(cell_indices, minlength=len(self))
        self._split_cells(np.flatnonzero(self.rejection_counts >= self.min_rejections_before_split))

    def _split_cells(self, cell_indices: np.ndarray) -> None:
        cell_indices = cell_indices[self.split_axes[cell_indices] != NO_AXIS]
        if not len(cell_indices):
            return
        if len(self) + len(cell_indices) > self.max_cell_count:
            raise self.budget.build_memory_error(f"{len(self):,} cells")
        parents = np.repeat(cell_indices, 2)
        rows, axes = np.arange(len(cell_indices)), self.split_axes[cell_indices]
        low, high = self.low[parents], self.high[parents]
        split_points = self.measure.compute_split_points(low[::2], high[::2])[rows, axes]
        high[2 * rows, axes] = split_points
        low[2 * rows + 1, axes] = split_points
        upper_bounds, log_masses, split_axes = self._evaluate_cells(low, high, self.upper_bounds[parents])
        explored_log_times = self.explored_log_times[parents]
        if self.log_time > -np.inf:
            explored_log_times = np.maximum(explored_log_times, self.log_time + self.upper_bounds[parents])

        def insert_children(values: np.ndarray, child_values: np.ndarray) -> np.ndarray:
            """The lower child replaces its parent, and the upper child is appended."""
            values[cell_indices] = child_values[::2]
            return np.concatenate([values, child_values[1::2]])

        self.low = insert_children(self.low, low)
        self.high = insert_children(self.high, high)
        self.upper_bounds = insert_children(self.upper_bounds, upper_bounds)
        self.log_masses = insert_children(self.log_masses, log_masses)
        self.split_axes = insert_children(self.split_axes, split_axes)
        self.explored_log_times = insert_children(self.explored_log_times, explored_log_times)
        self.rejection_counts = insert_children(self.rejection_counts, np.zeros(len(parents), int))

    def _evaluate_cells(
        self, low: np.ndarray, high: np.ndarray, parent_bounds: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the upper bounds, log masses and split axes of new cells."""
        self.budget.add_evaluations(bound_count=len(low))
        upper_bounds, scores = self.bound.evaluate(low, high)
        relative_widths = self.measure.compute_widths(low, high) / self.domain_widths
        if scores is None:
            scores = relative_widths
        elif (is_infinite := np.isinf(scores)).any():
            # The score is infinite across a discontinuity. Weighted widths ensure that other axes are split too.
            weights = np.where(is_infinite, DISCONTINUOUS_AXIS_WEIGHT, scores > 0)
            scores = np.where(is_infinite.any(1, keepdims=True), weights * relative_widths, scores)
        split_points = self.measure.compute_split_points(low, high)
        scores = np.where((low < split_points) & (split_points < high), scores, -1)
        split_axes = np.where(scores.max(1) < 0, NO_AXIS, scores.argmax(1))
        return np.minimum(upper_bounds, parent_bounds), self.measure.compute_log_mass(low, high), split_axes

    def _split_until_bounded(self) -> None:
        """Split until no upper bound exceeds both `MAX_INITIAL_UPPER_BOUND` and twice the largest log density."""
        threshold = MAX_INITIAL_UPPER_BOUND
        for _ in range(MAX_INITIAL_SPLITS_PER_AXIS * self.dimension):
            cell_indices = np.flatnonzero(self.upper_bounds > threshold)
            if not len(cell_indices):
                return
            if np.isinf(self.upper_bounds[cell_indices]).sum() > MAX_UNBOUNDED_CELL_COUNT:
                break
            _, log_densities = self.evaluate_trials(cell_indices)
            threshold = max(threshold, 2 * log_densities.max())
            self._split_cells(cell_indices[self.upper_bounds[cell_indices] > threshold])
        index = np.argmax(self.upper_bounds)
        low, high = self.low[index], self.high[index]
        suggested_fix = (
            "The density has a pole there, or terms that cancel as inf - inf, for example where a scale is 0. "
            "Exclude that point with `low` and `high`, reparameterize"
            if np.isfinite(high - low).all()
            else "Pass finite `low` and `high`, such as 40 prior sds from the mean"
        )
        raise InputError(
            f"No finite bound was found on the cell from {low.tolist()} to {high.tolist()}. {suggested_fix}, "
            "or pass another `bound`."
        )
