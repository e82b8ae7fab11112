"""The search for missed modes of counts, along one variable at a time. The constants are empirical."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, logsumexp

GRID_RATIO = 2**0.25  # Of consecutive distances from the lower bound, or from the draws.
MAX_PEAK_COUNT = 3  # The highest local maxima of the grid that are refined.
REFINED_POINT_COUNT, MAX_REFINEMENT_COUNT = 33, 16
NEGLIGIBLE_LOG_DENSITY = -10.0  # Relative to the maximum of a peak.


def find_missed_count_mode(
    compute_log_densities: Callable[[np.ndarray], np.ndarray], draws: np.ndarray, current: float, max_value: int
) -> tuple[float, float]:
    """Return the mass fraction and the location of the heaviest conditional mode outside the range of `draws`.

    Values are levels from 0 to `max_value`, and `current` is that at which the other parameters were drawn.
    """
    distances = np.round(GRID_RATIO ** np.arange(np.log(max_value) / np.log(GRID_RATIO)))
    grid = np.r_[0, distances, current, current - distances, current + distances, max_value]
    grid = np.unique(np.clip(grid, 0, max_value))
    log_densities = np.pad(compute_log_densities(grid), 1, constant_values=-np.inf)
    is_peak = (log_densities[1:-1] > log_densities[:-2]) & (log_densities[1:-1] >= log_densities[2:])
    is_peak &= (grid < draws.min()) | (grid > draws.max())
    peaks = np.flatnonzero(is_peak)[np.argsort(-log_densities[1:-1][is_peak])[:MAX_PEAK_COUNT]]
    bounds = np.pad(grid, 1, "edge")
    modes = [_integrate_peak(compute_log_densities, bounds[peak], bounds[peak + 2]) for peak in peaks]
    if not (modes := [mode for mode in modes if not draws.min() <= mode[1] <= draws.max()]):
        return 0.0, current
    log_mass, location = max(modes)
    is_visited = (grid >= draws.min()) & (grid <= draws.max())
    log_visited_mass = logsumexp((log_densities[1:-1] + np.log(np.gradient(grid)))[is_visited])
    return float(expit(log_mass - log_visited_mass)), location


def _integrate_peak(
    compute_log_densities: Callable[[np.ndarray], np.ndarray], low: float, high: float
) -> tuple[float, float]:
    """Return the log mass between `low` and `high` and the location of the maximum, by refining a uniform grid."""
    for _ in range(MAX_REFINEMENT_COUNT):
        grid = np.unique(np.round(np.linspace(low, high, REFINED_POINT_COUNT)))
        log_densities = compute_log_densities(grid)
        relevant = np.flatnonzero(log_densities >= log_densities.max() + NEGLIGIBLE_LOG_DENSITY)
        if len(grid) < REFINED_POINT_COUNT or 2 * np.ptp(relevant) > len(grid) / 2:
            break
        low, high = grid[max(relevant[0] - 1, 0)], grid[min(relevant[-1] + 1, len(grid) - 1)]
    return float(logsumexp(log_densities) + np.log((np.ptp(grid) + 1) / len(grid))), grid[log_densities.argmax()]
