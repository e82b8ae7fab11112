"""Covariance functions whose mean under the target is zero in each argument, so that each column is a control variate.

The constants are empirical.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from srmc.estimators.stein_features import compute_polynomial_features

MIN_DRAWS_PER_COORDINATE = 5  # For whitening with the full covariance.
MIN_CORRELATION_EIGENVALUE = 1e-12
NORMAL_SCORE_TOLERANCE = 1e-5  # Of the residual of an affine fit to the scores, relative to the largest score.
MIN_LOG_KERNEL = -60  # Much smaller values lead to subnormal numbers, which slow down every later matrix product.


class UniqueDraws(NamedTuple):
    """The unique positions among some draws, in order of first occurrence."""

    first_indices: np.ndarray  # For each unique position, the index of its first draw.
    inverse_indices: np.ndarray  # For each draw, the index of its unique position.
    counts: np.ndarray

    @classmethod
    def from_positions(cls, position: np.ndarray) -> "UniqueDraws":
        # One random projection distinguishes the positions, and is much faster to sort than rows are.
        weights = np.random.default_rng(0).normal(size=len(position))
        keys = sum(weight * row for weight, row in zip(weights, position, strict=True))
        _, first_indices, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        order = np.argsort(first_indices)
        return cls(first_indices[order], np.argsort(order)[inverse], counts[order])

    def sum_duplicates(self, values: np.ndarray) -> np.ndarray:
        """Reduce (quantity, draw) to (quantity, unique position)."""
        grouped = values[:, np.argsort(self.inverse_indices, kind="stable")]
        return np.add.reduceat(grouped, np.cumsum(self.counts) - self.counts, 1)


class ScoredDraws(NamedTuple):
    """Positions and their scores, each with the shape (coordinate, draw)."""

    position: np.ndarray
    score: np.ndarray

    def select(self, indices: slice | np.ndarray) -> "ScoredDraws":
        return ScoredDraws(self.position[:, indices], self.score[:, indices])

    def count_unique(self) -> int:
        return len(UniqueDraws.from_positions(self.position).counts)

    def compute_polynomial_features(self, order: int) -> np.ndarray:
        return compute_polynomial_features(self.position, self.score, order)

    def whiten(self, reference: "ScoredDraws") -> "ScoredDraws":
        """Map to coordinates in which `reference` has mean zero and unit covariance (with few draws, variances)."""
        dimension, draw_count = reference.position.shape
        scale = reference.position.std(1, keepdims=True)
        scale[scale == 0] = 1
        position = (self.position - reference.position.mean(1, keepdims=True)) / scale
        score = self.score * scale
        if dimension == 1 or draw_count < MIN_DRAWS_PER_COORDINATE * dimension:
            return ScoredDraws(position, score)
        variances, axes = np.linalg.eigh(np.cov(reference.position, bias=True) / (scale * scale.T))
        sds = np.sqrt(np.maximum(variances, MIN_CORRELATION_EIGENVALUE))
        return ScoredDraws((axes / sds).T @ position, (axes * sds).T @ score)

    def to_standard_normal(self) -> "ScoredDraws | None":
        """Map to coordinates in which the target is N(0, I). None if the scores are not those of a normal target."""
        design = np.vstack([self.position, np.ones(self.position.shape[1])])
        coefficients, _, rank, _ = np.linalg.lstsq(design.T, -self.score.T)
        precisions, axes = np.linalg.eigh(coefficients[:-1])
        max_residual = np.abs(coefficients.T @ design + self.score).max()
        is_affine = max_residual < NORMAL_SCORE_TOLERANCE * np.abs(self.score).max()
        if rank < len(design) or not is_affine or precisions.min() <= 0:
            return None
        score = (axes / np.sqrt(precisions)).T @ self.score
        return ScoredDraws(-score, score)


# Maps two sets of draws and a length scale to the matrix over their pairs.
CovarianceFunction = Callable[[ScoredDraws, ScoredDraws, float], np.ndarray]


def compute_gaussian_kernel(x: np.ndarray, y: np.ndarray, length_scale: float) -> np.ndarray:
    """Return exp(-|x - y|² / (2 l²)) for each pair of columns."""
    x, y = x / length_scale, y / length_scale
    exponent = _compute_pairwise_sums(x, y, -_dot_columns(x, x) / 2, -_dot_columns(y, y) / 2)
    np.clip(exponent, MIN_LOG_KERNEL, 0, out=exponent)
    return np.exp(exponent, out=exponent)


def compute_stein_kernel(left: ScoredDraws, right: ScoredDraws, length_scale: float) -> np.ndarray:
    """Return the Gaussian kernel times d/l² - |s|²/l⁴ + s·(u(x) - u(y))/l² + u(x)·u(y), for s = x - y and the score u.

    The factor (Oates, Girolami and Chopin 2017) is regrouped into one matrix product.
    """

    def compute_terms(draws: ScoredDraws) -> tuple[np.ndarray, np.ndarray]:
        scaled_position = draws.position / length_scale**2
        shifted_score = draws.score - scaled_position
        offset = _dot_columns(scaled_position, shifted_score) + len(scaled_position) / (2 * length_scale**2)
        return np.concatenate([shifted_score, scaled_position]), offset

    x, x_offset = compute_terms(left)
    y, y_offset = compute_terms(right)
    matrix = compute_gaussian_kernel(left.position, right.position, length_scale)
    matrix *= _compute_pairwise_sums(x, y, x_offset, y_offset)
    return matrix


def compute_kernel_means(position: np.ndarray, length_scale: float) -> tuple[np.ndarray, float]:
    """Integrate the Gaussian kernel under N(0, I): over one argument with the other at `position`, and over both."""
    variance, exponent = length_scale**2, len(position) / 2
    decay = np.exp(-_dot_columns(position, position) / (2 * (variance + 1)))
    return (variance / (variance + 1)) ** exponent * decay, (variance / (variance + 2)) ** exponent


def compute_hermite_kernel(left: ScoredDraws, right: ScoredDraws, length_scale: float) -> np.ndarray:
    """Return the Gaussian kernel, centered under N(0, I). With a constant it gives Bayes-Hermite quadrature."""
    left_means, total_mean = compute_kernel_means(left.position, length_scale)
    right_means, _ = compute_kernel_means(right.position, length_scale)
    matrix = compute_gaussian_kernel(left.position, right.position, length_scale)
    return matrix - left_means[:, None] - (right_means - total_mean)


def _dot_columns(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.einsum("dn,dn->n", x, y)


def _compute_pairwise_sums(x: np.ndarray, y: np.ndarray, x_offset: np.ndarray, y_offset: np.ndarray) -> np.ndarray:
    """Return x·y + x_offset + y_offset for each pair of columns."""
    return np.vstack([x, x_offset, np.ones_like(x_offset)]).T @ np.vstack([y, np.ones_like(y_offset), y_offset])
