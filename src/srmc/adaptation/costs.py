"""A model of a run's time, in microseconds on one core. A measured time would make the draws depend on the clock.

Each pair is a fixed cost and a cost per coordinate. The constants are empirical.
"""

from typing import NamedTuple, Self

import numpy as np

from srmc.adaptation.base import Window
from srmc.targets import Target
from srmc.tracing.operation_count import count_operations
from srmc.transforms.triangular import TriangularMap

STEP_COSTS, LEAPFROG_COSTS, FIT_COSTS = (5, 0.08), (0.7, 0.01), (25_000, 1200)
NATIVE_GRADIENT_COSTS, CALLBACK_COSTS = (1, 0.1), (50, 0.1)
OPERATION_COST = 0.001  # With its derivative.
MAP_COORDINATE_COST, MAP_TERM_COST, BASIS_ENTRY_COST = 0.03, 0.001, 0.0005
TYPICAL_MAP_COST = 0.04  # Per coordinate.
MAX_AUTOCORRELATION = 0.999
NOMINAL_DRAW_COUNT = 4000  # Of a run, over all chains. Tuning must not depend on the actual number.


class Mixing(NamedTuple):
    """Of one window, in unconstrained coordinates."""

    squared_jumps: np.ndarray
    gradients_per_step: float
    divergence_rate: float
    stride: int  # In steps, of the jumps.

    @classmethod
    def measure(cls, window: Window) -> Self:
        squared_jumps = np.square(np.diff(window.unconstrained_positions, axis=1)).mean((0, 1))
        gradient_count, is_divergent = window.records["gradients"].mean(), window.second_half["divergent"]
        return cls(squared_jumps, float(gradient_count), float(is_divergent.mean()), window.records.stride)

    def compute_autocorrelation_time(self, variances: np.ndarray) -> float:
        """Of the slowest coordinate, if its autocorrelation decays geometrically."""
        autocorrelation = np.clip(np.max(1 - self.squared_jumps / (2 * variances)), 0, MAX_AUTOCORRELATION)
        autocorrelation **= 1 / self.stride
        return float((1 + autocorrelation) / (1 - autocorrelation))


def estimate_step_cost(target: Target, gradient_count: float, map_cost: float | None = None) -> float:
    """`map_cost` is that of a learned map in each gradient, by default the target's."""
    if map_cost is None:
        map_cost = _estimate_map_cost(target.transform) if isinstance(target.transform, TriangularMap) else 0
    sizes, graph = np.array([1, target.schema.dimension]), (target.base or target).log_density.graph
    gradient_cost = OPERATION_COST * count_operations(graph.jaxpr) + sizes @ LEAPFROG_COSTS
    gradient_cost += bool(graph.native_calls) * sizes @ NATIVE_GRADIENT_COSTS
    gradient_cost += bool(graph.host_callbacks) * sizes @ CALLBACK_COSTS
    return float(sizes @ STEP_COSTS + gradient_count * (gradient_cost + map_cost) + map_cost)


def estimate_fit_cost(dimension: int) -> float:
    return FIT_COSTS[0] + FIT_COSTS[1] * dimension


def _estimate_map_cost(transform: TriangularMap) -> float:
    cost = MAP_COORDINATE_COST * len(transform.order) + MAP_TERM_COST * len(transform.terms)
    cost += BASIS_ENTRY_COST * transform.basis.matrix.size if transform.basis else 0
    return cost + (_estimate_map_cost(transform.centering) if transform.centering else 0)
