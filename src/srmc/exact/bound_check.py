"""Detect a violated upper bound, with a tolerance for rounding."""

import numpy as np

from srmc.exact.errors import BrokenBound

# The rounding error by which a log density may exceed a tight bound. Empirical; the second is 45 times float64's ε.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-10, 1e-14


def check_bound(points: np.ndarray, log_densities: np.ndarray, upper_bounds: np.ndarray, suggested_fix: str) -> None:
    is_violated = exceeds_bound(log_densities, upper_bounds)
    if is_violated.any():
        index = np.argmax(is_violated)
        raise BrokenBound(
            f"The bound is violated at x = {points[index].tolist()}: the log density is {log_densities[index]:.12g}, "
            f"above its upper bound of {upper_bounds[index]:.12g}. {suggested_fix}",
            points[index],
        )


def exceeds_bound(values: np.ndarray, upper_bounds: np.ndarray, magnitudes: np.ndarray | None = None) -> np.ndarray:
    """Return whether each value exceeds its bound by more than the rounding error at `magnitudes`."""
    if magnitudes is None:
        magnitudes = np.abs(np.nan_to_num(upper_bounds))
    with np.errstate(over="ignore"):
        return values > upper_bounds + (ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * magnitudes)
