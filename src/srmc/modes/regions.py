"""The types and thresholds that the estimators of missed mass share. The constants are empirical.

Positions are whitened, and centered on the mean draw.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MIN_MASS_RATIO = 4.0  # Of a region's estimated mass to its fraction of the draws. Noise can explain a lower one.
BULK_RADIUS = 4.0  # In sds. Regions beyond it are compared with the draws.
NEGLIGIBLE_LOG_MASS = -25.0  # Relative to the draws' mass, or to the maximum along a curve.


class Draws(NamedTuple):
    position: np.ndarray  # (draw, d)
    score: np.ndarray
    log_density: np.ndarray
    get_discrete_parts: Callable[[np.ndarray], np.ndarray]  # Maps draw indices to their flat one-hot arrays.


class Region(NamedTuple):
    """Missed mass, as weighted points. Each is the image of the typical point in the same row of `origins`."""

    mass: float  # As a fraction of the total.
    points: np.ndarray
    origins: np.ndarray
    weights: np.ndarray  # They sum to one.
    center: np.ndarray
    is_mode: bool  # Otherwise it is a tail.


def get_mass(region: Region | None) -> float:
    return region.mass if region else 0.0
