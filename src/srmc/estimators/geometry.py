"""Finds flat directions and funnels from draws and their scores. The constants are empirical."""

import numpy as np

MAX_SEARCH_DIMENSION = 128  # Coordinates among which all directions are searched. For the others, only the axes are.
MIN_SCORE_NORM = 1e-150  # Prevents a division by zero.
MIN_SQUARED_SCORE_RATIO = 1e-12  # Of the other coordinates to one coordinate. A smaller ratio is rounding error.


def find_flattest_direction(position: np.ndarray, score: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the least sd(position) × rms(score) over the searched directions, and that direction.

    By the Cramér-Rao inequality the product is at least 1 for a smooth, proper density. It is 0 for a flat one.
    """
    z, scores = (
        np.nan_to_num(array.reshape(len(array), -1), posinf=0, neginf=0).astype(float) for array in (position, score)
    )
    with np.errstate(all="ignore"):
        axis_products = np.nan_to_num(z.std(1) * np.sqrt(np.mean(scores**2, 1)), nan=np.inf)
        axis_products[np.ptp(z, 1) == 0] = np.inf
        axis_product = float(axis_products.min())
        axis = (np.arange(len(z)) == axis_products.argmin()).astype(float)
        # Chains never mix along a flat direction, so it involves the coordinates with the highest autocorrelation.
        variance_ratios = np.nan_to_num(z.var(1) / np.diff(position).var((1, 2)))
        searched = np.argsort(-variance_ratios)[: min(MAX_SEARCH_DIMENSION, len(np.unique(z[0])) // 2)]
        if axis_product == 0 or not len(searched):
            return axis_product, axis
        gram = scores[searched] @ scores[searched].T
        if not np.isfinite(gram).all():
            return axis_product, axis
        norms = np.sqrt(np.diag(gram)) + MIN_SCORE_NORM
        _, eigenvectors = np.linalg.eigh(gram / norms / norms[:, None])
        direction = np.zeros(len(z))
        direction[searched] = eigenvectors[:, 0] / norms
        direction /= np.linalg.norm(direction)
        product = float(np.std(direction @ z) * np.sqrt(np.mean((direction @ scores) ** 2)))
    return (product, direction) if product < axis_product else (axis_product, axis)


def find_funnel_axis(position: np.ndarray, score: np.ndarray) -> tuple[float, int]:
    """Regress the log norm of the other coordinates' scores on each standardized coordinate.

    Returns:
        The largest absolute slope, and the index of its coordinate.
    """
    z = position.reshape(len(position), -1)
    squares = np.square(score.reshape(len(score), -1), dtype=float)
    with np.errstate(all="ignore"):
        log_norms = 0.5 * np.log(np.maximum(squares.sum(0) - squares, MIN_SQUARED_SCORE_RATIO * squares))
        z = z - z.mean(1, keepdims=True)
        slopes = np.abs(np.einsum("kn,kn->k", z, log_norms)) / np.sqrt(np.einsum("kn,kn->k", z, z) * z.shape[1])
    slopes = np.nan_to_num(slopes, posinf=0) * (len(z) > 1)
    return float(slopes.max()), int(slopes.argmax())
