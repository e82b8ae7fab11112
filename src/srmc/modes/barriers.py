"""The test for a barrier between two points."""

import numpy as np


def has_barrier(log_densities: np.ndarray, min_depth: float) -> np.ndarray:
    """Whether each profile, along the last axis, has a point that is `min_depth` below others on both sides."""
    prefix_max = np.maximum.accumulate(log_densities, -1)
    suffix_max = np.maximum.accumulate(log_densities[..., ::-1], -1)[..., ::-1]
    return np.asarray((log_densities < np.minimum(prefix_max, suffix_max) - min_depth).any(-1))
