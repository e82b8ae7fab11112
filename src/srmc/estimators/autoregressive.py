"""Control variates in high dimensions, where a regression on all scores is too expensive.

For a normal target the optimal control variate for x is Σ s, with Σ the covariance. For any fixed Σ, the pair x_i and
(Σ s)_i / Σ_ii satisfies the one-dimensional Stein identity. So each coordinate requires only its own features, given an
approximate Σ with a fast product: here the preconditioner's low-rank map, applied to an autoregression on each
coordinate's predecessors. That fits time series, splines and other latent sequences, and is skipped where it explains
little variance.

The constants are empirical.
"""

from typing import NamedTuple

import numpy as np

from srmc.runtime.threads import limit_blas_threads

LAG_COUNT = 2
MIN_EXPLAINED_VARIANCE = 0.1  # The mean fraction of a coordinate's variance that its predecessors must explain.
OVERFITTING_MARGIN = 10  # Times LAG_COUNT / draw count, which is the fraction explained among independent coordinates.
TRAINING_DRAW_COUNT = 2000  # Longer runs are thinned to about this many draws.


class Autoregression(NamedTuple):
    weights: np.ndarray  # (coordinate, lag), with the largest lag first.
    innovation_variances: np.ndarray
    variances: np.ndarray  # The model reproduces those of the draws.

    @classmethod
    def from_draws(cls, z: np.ndarray) -> "Autoregression | None":
        """Solve the Yule-Walker equations of each coordinate. Return None if they explain too little variance."""
        dimension, draw_count = len(z), z[0].size
        padded = np.zeros((LAG_COUNT + dimension, draw_count))
        np.subtract(z, z.mean((1, 2), keepdims=True), out=padded[LAG_COUNT:].reshape(z.shape))
        lags = range(LAG_COUNT + 1)
        bands = [np.einsum("in,in->i", padded[: len(padded) - lag], padded[lag:]) / draw_count for lag in lags]
        # For each coordinate, the covariance matrix of its predecessors and itself.
        covariances = np.array([[bands[abs(i - j)][min(i, j) :][:dimension] for i in lags] for j in lags]).T
        weights = (np.linalg.pinv(covariances[:, :-1, :-1], hermitian=True) @ covariances[:, :-1, -1:])[..., 0]
        variances = covariances[:, -1, -1]
        explained = np.sum(weights * covariances[:, -1, :-1], 1)
        threshold = MIN_EXPLAINED_VARIANCE + OVERFITTING_MARGIN * LAG_COUNT / draw_count
        is_significant = variances.min() > 0 and np.mean(explained / variances) > threshold
        return cls(weights, variances - explained, variances) if is_significant else None

    def apply_covariance(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply `vectors` (coordinate, ...) by the covariance, with two triangular solves."""
        dimension = len(vectors)
        result = np.zeros((LAG_COUNT + dimension, vectors[0].size))
        result[LAG_COUNT:].reshape(vectors.shape)[...] = vectors
        for i in reversed(range(dimension)):
            result[i : i + LAG_COUNT] += self.weights[i, :, None] * result[i + LAG_COUNT]
        forward_weights = np.c_[self.weights, self.innovation_variances]
        for i in range(dimension):
            result[i + LAG_COUNT] = forward_weights[i] @ result[i : i + LAG_COUNT + 1]
        return result[LAG_COUNT:].reshape(vectors.shape)


@limit_blas_threads()
def precondition_scores(
    z: np.ndarray, score: np.ndarray, directions: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a position and a score for each coordinate of x = S z, where S scales the orthonormal `directions`."""
    update = directions.T * (scales - 1)  # S = I + update @ directions.

    def apply_map(array: np.ndarray) -> np.ndarray:
        return array + np.tensordot(update, np.tensordot(directions, array, 1), 1) if len(scales) else array

    row_norms = np.sqrt(1 + (scales**2 - 1) @ directions**2)
    new_score, midpoint = np.empty_like(score), z.shape[2] // 2
    halves = np.s_[..., :midpoint], np.s_[..., midpoint:]
    # Σ must not depend on the draws to which it is applied.
    for held_out, training in (halves, halves[::-1]):
        thinning = max(1, z[training][0].size // TRAINING_DRAW_COUNT)
        model = Autoregression.from_draws(z[training][..., ::thinning]) if midpoint > LAG_COUNT else None
        if model:
            product = model.apply_covariance(directions.T) if len(scales) else directions.T
            diagonal = model.variances + np.sum(update * (2 * product + update @ (directions @ product)), 1)
            mapped_score = apply_map(model.apply_covariance(score[held_out]))
            np.multiply(mapped_score, (row_norms / diagonal)[:, None, None], out=new_score[held_out])
        else:
            np.divide(apply_map(score[held_out]), row_norms[:, None, None], out=new_score[held_out])
    new_position = apply_map(z) / row_norms[:, None, None] if len(scales) else z
    return new_position, new_score
