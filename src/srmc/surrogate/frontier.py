"""Tests whether a mode continues beyond its proposal. The constants are empirical.

On a thin ridge, random draws rarely land on the continuation, and the regression may wrongly predict that it ends.
"""

import numpy as np

from srmc.surrogate.mixture import compute_covariance_factor
from srmc.surrogate.search import Basin
from srmc.surrogate.walls import Evaluate

OUTER_FRACTION, INNER_FRACTION = 0.02, 0.1  # Of the draws along an axis. The two groups' means give the direction.
EXTRAPOLATIONS = np.array([0.5, 1.0, 1.5, 2.5])  # In multiples of the distance between those means.


def probe_frontier(evaluate: Evaluate, draws: np.ndarray, rng: np.random.Generator) -> list[Basin]:
    """Return points just beyond the outermost `draws` along each axis, with normal draws around each."""
    order = np.argsort(np.c_[draws, -draws], 0)
    groups = draws[order[: int(INNER_FRACTION * len(draws))]]  # (draw, direction, d)
    outer, inner = (part.mean(0) for part in np.split(groups, [int(OUTER_FRACTION * len(draws))]))
    points = outer + EXTRAPOLATIONS[:, None, None] * (outer - inner)
    values = evaluate(points.reshape(-1, draws.shape[1])).reshape(points.shape[:2])
    z = rng.standard_normal(draws.shape)
    offsets = [z @ compute_covariance_factor(group - group.mean(0)).T for group in groups.swapaxes(0, 1)]
    return [
        Basin(points[index], float(values[index]), offsets[index[1]], is_peak=False)
        for index in np.ndindex(values.shape)
    ]
