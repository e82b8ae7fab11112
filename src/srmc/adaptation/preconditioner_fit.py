"""Fit the preconditioner to draws and scores together.

The covariance Σ that minimizes the Fisher divergence to a normal solves Σ Cov(score) Σ = Cov(x), as in nutpie. For a
normal target it is exact from any d + 1 points, converged or not, so a short warm-up is enough.

The arguments are whitened by the current preconditioner, and shaped (chain, draw, d). The constants are empirical.
"""

import numpy as np

from srmc.transforms.preconditioner import MAX_RANK, DenseMap, Preconditioner

MAX_SCALE_CHANGE = 1e3  # The factor by which one fit may change a diagonal scale.
DENSE_EXTRA_DRAW_COUNT = 4  # A dense fit needs twice the dimension plus this many draws.
CHANGE_DRAW_COUNT = 32  # Draws on which the change of scale is measured.
RELATIVE_RIDGE = 1e-5  # Added to both covariances, so that unexplored directions stay unchanged.
MIN_RIDGE = 1e-12  # Relative to the larger trace of the two covariances.
MIN_EIGENVALUE_RATIO = 1e-16  # To the largest eigenvalue: about the machine epsilon.
MIN_SINGULAR_VALUE = 1e-7  # Of the root of a correlation matrix. A smaller one is lost to rounding.
MIN_NORM = 1e-300  # Prevents division by zero.
RELATIVE_DIRECTION_COST = 0.12  # Of one low-rank direction, as a fraction of a cheap gradient's time.
DRAWS_PER_DIRECTION, MAX_PCA_ROW_COUNT = 6, 128
MIN_DIRECTION_SD, MAX_DIRECTION_SD = 1e-5, 1e5  # Relative to the diagonal scales.


def fit_preconditioner(
    current: Preconditioner, z: np.ndarray, scores: np.ndarray, trust_scores: bool
) -> tuple[Preconditioner, float]:
    """Return the new preconditioner, and approximately the largest factor by which it changes a scale.

    Args:
        trust_scores: If false, only the draws are used. Scores have no information about a hard boundary.
    """
    center = current.unwhiten(z.mean((0, 1)))
    z = _center_chains(z)
    scores = _center_chains(np.where(np.isfinite(scores), scores, 0))
    if isinstance(current.linear_map, DenseMap) and len(z) >= 2 * z.shape[1] + DENSE_EXTRA_DRAW_COUNT:
        factor = _fit_covariance_factor(z, scores, trust_scores)
        fitted = _build_dense_preconditioner(center, current.scale[:, None] * current.linear_map.matrix @ factor)
    else:
        offsets = current.scale * current.linear_map.apply(z)
        scores = current.unwhiten_score(scores)
        scale = current.scale * _fit_scales(offsets / current.scale, scores * current.scale, trust_scores)
        directions, sds = _find_outlying_directions(offsets / scale, scores * scale, trust_scores)
        fitted = Preconditioner.from_low_rank(center, scale, directions, sds)
    return fitted, _estimate_scale_change(current, fitted, z)


def fit_new_preconditioner(positions: np.ndarray, scores: np.ndarray, trust_scores: bool) -> Preconditioner:
    """The arguments are not whitened."""
    sds = positions.std((0, 1))
    diagonal = Preconditioner.from_diagonal(positions.mean((0, 1)), np.where(sds > 0, sds, 1))
    return fit_preconditioner(diagonal, diagonal.whiten(positions), diagonal.whiten_score(scores), trust_scores)[0]


def estimate_max_sd(z: np.ndarray) -> float:
    """Return the sd of the widest direction, which is found on one half of the draws and measured on the other."""
    z = _center_chains(z)
    first, second = z[: len(z) // 2], z[len(z) // 2 :]
    variances = [
        np.mean((held_out @ _find_principal_directions(training, 1).T) ** 2)
        for training, held_out in ((first, second), (second, first))
    ]
    # The largest of d sample variances exceeds its expectation by this factor.
    noise = 1 + 2 * np.sqrt(np.log(2 * z.shape[1]) / len(z))
    return float(np.sqrt(max(np.mean(variances), np.max(np.mean(z**2, 0)) / noise)))


def _estimate_scale_change(current: Preconditioner, fitted: Preconditioner, centered_z: np.ndarray) -> float:
    """Compare the marginal sds, and the norm of the draws, which lie along the directions that were underestimated."""
    subsample = centered_z[:: max(1, len(centered_z) // CHANGE_DRAW_COUNT)]
    with np.errstate(all="ignore"):
        rewhitened = fitted.whiten(current.unwhiten(subsample) - current.center + fitted.center)
        norm_ratio = np.linalg.norm(subsample) / np.linalg.norm(rewhitened)
        fitted_sds = fitted.scale * fitted.linear_map.compute_row_norms()
        current_sds = current.scale * current.linear_map.compute_row_norms()
        return float(np.exp(np.nanmax(np.abs(np.log(np.r_[norm_ratio, fitted_sds / current_sds])))))


def _center_chains(array: np.ndarray) -> np.ndarray:
    """Return rows in order of time. Each chain is centered separately, so different modes give a within-mode fit."""
    return (array - array.mean(1, keepdims=True)).swapaxes(0, 1).reshape(-1, array.shape[-1])


def _fit_scales(z: np.ndarray, scores: np.ndarray, trust_scores: bool) -> np.ndarray:
    variances = np.einsum("ij,ij->j", z, z) / len(z)
    score_variances = np.einsum("ij,ij->j", scores, scores) / len(z)
    with np.errstate(all="ignore"):
        scales = (variances / score_variances) ** 0.25 if trust_scores else variances**0.5
    return np.where(variances > 0, np.clip(np.nan_to_num(scales, nan=1), 1 / MAX_SCALE_CHANGE, MAX_SCALE_CHANGE), 1)


def _fit_covariance_factor(z: np.ndarray, scores: np.ndarray, trust_scores: bool) -> np.ndarray:
    """Return F such that F F' is the fitted covariance."""
    draw_count, dimension = z.shape
    scales = _fit_scales(z, scores, trust_scores)
    z, scores = z / scales, scores * scales
    covariance = z.T @ z / draw_count
    score_covariance = scores.T @ scores / draw_count
    if not (0 < np.trace(covariance) < np.inf and np.trace(score_covariance) < np.inf):
        return np.eye(dimension)
    if not trust_scores:
        shrinkage = dimension / draw_count * np.trace(covariance) / dimension
        return scales[:, None] * np.linalg.cholesky(covariance + shrinkage * np.eye(dimension))
    ridge = RELATIVE_RIDGE * np.sqrt(np.diag(covariance) * np.diag(score_covariance))
    ridge = np.diag(np.maximum(ridge, MIN_RIDGE * max(np.trace(covariance), np.trace(score_covariance))))
    root = np.linalg.cholesky(score_covariance + ridge)
    eigenvalues, vectors = np.linalg.eigh(root.T @ (covariance + ridge) @ root)
    eigenvalues = np.maximum(eigenvalues, MIN_EIGENVALUE_RATIO * eigenvalues[-1])
    return scales[:, None] * np.linalg.solve(root.T, vectors * eigenvalues**0.25)


def _build_dense_preconditioner(center: np.ndarray, factor: np.ndarray) -> Preconditioner:
    """Use the symmetric root of the correlation matrix, which keeps each z coordinate closest to its parameter."""
    scale = np.linalg.norm(factor, axis=1)
    rows = factor / scale[:, None]
    variances, vectors = np.linalg.eigh(rows @ rows.T)
    sds = np.sqrt(np.maximum(variances, MIN_SINGULAR_VALUE**2))
    return Preconditioner(center, scale, DenseMap(vectors * sds @ vectors.T, vectors / sds @ vectors.T))


def _find_principal_directions(rows: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` principal directions of the rows, as unit row vectors."""
    rows = rows[:: -(-len(rows) // MAX_PCA_ROW_COUNT)]
    if rows.shape[1] <= len(rows):
        return np.linalg.eigh(rows.T @ rows)[1].T[-count:]
    directions = np.linalg.eigh(rows @ rows.T)[1].T[-count:] @ rows
    return directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), MIN_NORM)


def _find_outlying_directions(z: np.ndarray, scores: np.ndarray, trust_scores: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the directions that are much wider or narrower than the rest, and their sds.

    With fewer draws than dimensions, a principal direction's variance is overestimated on the draws that chose it. So
    the first half of the draws gives the directions, and the second half their sds.
    """
    half = len(z) // 2
    count = min(MAX_RANK, half // DRAWS_PER_DIRECTION, z.shape[1] // 2)
    if count < 1:
        return np.zeros((0, z.shape[1])), np.ones(0)
    # Draws lie along the directions whose scale is underestimated, and scores along those where it is overestimated.
    candidates = np.r_[_find_principal_directions(z[:half], count), _find_principal_directions(scores[:half], count)]
    basis = np.linalg.qr(candidates.T)[0].T
    vectors, sds, _ = np.linalg.svd(_fit_covariance_factor(z[half:] @ basis.T, scores[half:] @ basis.T, trust_scores))
    # The step count scales with the ratio of the remaining extreme sds, and each direction adds to a step's cost.
    wide_counts, narrow_counts = np.ogrid[: 1 + count // 2, : 1 + count // 2]
    sd_ratios = np.maximum(sds[wide_counts], 1) / np.minimum(sds[-1 - narrow_counts], 1)
    costs = sd_ratios * (1 + RELATIVE_DIRECTION_COST * (wide_counts + narrow_counts))
    wide_count, narrow_count = np.unravel_index(costs.argmin(), costs.shape)
    kept = np.r_[:wide_count, len(sds) - narrow_count : len(sds)]
    return vectors.T[kept] @ basis, np.clip(sds[kept], MIN_DIRECTION_SD, MAX_DIRECTION_SD)
