"""Solvers for the normal equations of a regression, and for triangular systems. The constants are empirical."""

from collections.abc import Callable

import numpy as np

JITTER = 1e-13  # Relative to a feature's variance. It regularizes collinear features.
MIN_FEATURE_VARIANCE = 1e-24  # A feature with less is treated as constant.
PENALTIES = np.geomspace(10, 1e-6, 15)  # For features and responses of unit variance.
LASSO_PENALTIES = PENALTIES[2:]  # From 1, which already sets every coefficient to 0 because no correlation exceeds 1.
LASSO_TOLERANCE, MAX_LASSO_ITERATIONS = 1e-6, 500  # The tolerance is on the change of a standardized coefficient.
MIN_SOLVE_BLOCK_SIZE, MIN_INVERSE_BLOCK_SIZE = 12, 20  # Rows. The block recursions stop here.

# Maps (feature, feature) and (feature, response) covariances to coefficients (penalty, feature, response).
Solver = Callable[[np.ndarray, np.ndarray], np.ndarray]


def solve_standardized(solve: Solver, gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """Apply `solve` to features of unit variance. A feature that is constant or overflowed gets the coefficient 0."""
    variance = np.diag(gram)
    scale = np.where(variance > MIN_FEATURE_VARIANCE, variance, np.inf)[:, None] ** -0.5
    correlation = np.nan_to_num(gram * scale * scale.T, copy=False)
    return scale * solve(correlation, np.nan_to_num(cross * scale))


def solve_least_squares(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    return np.linalg.solve(gram + JITTER * np.eye(len(gram)), cross)[None]


def solve_ridge(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return eigenvectors @ (eigenvectors.T @ cross / (eigenvalues[:, None] + PENALTIES[:, None, None]))


def solve_lasso(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """Minimize b'Gb/2 - b'c + penalty·|b| by ADMM, for all `LASSO_PENALTIES` and responses together.

    Coefficients that have not converged still give a valid control variate.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    rho = np.repeat(np.sqrt(LASSO_PENALTIES), cross.shape[1])  # The augmented Lagrangian parameter.
    threshold = rho  # Equal to penalty / rho.
    inverse_eigenvalues = 1 / (eigenvalues[:, None] + rho)
    tiled_cross = np.tile(cross, len(LASSO_PENALTIES))
    coefficients, duals = np.zeros_like(tiled_cross), np.zeros_like(tiled_cross)
    active = np.arange(tiled_cross.shape[1])
    for _ in range(MAX_LASSO_ITERATIONS):
        previous, previous_dual = coefficients[:, active], duals[:, active]
        right_side = tiled_cross[:, active] + rho[active] * (previous - previous_dual)
        primal = eigenvectors @ (eigenvectors.T @ right_side * inverse_eigenvalues[:, active])
        dual = np.clip(primal + previous_dual, -threshold[active], threshold[active])
        updated = primal + previous_dual - dual
        coefficients[:, active], duals[:, active] = updated, dual
        change = np.abs(updated - previous) + np.abs(dual - previous_dual)
        active = active[change.max(0) > LASSO_TOLERANCE]
        if not len(active):
            break
    return coefficients.reshape(len(gram), len(LASSO_PENALTIES), -1).swapaxes(0, 1)


SOLVERS_BY_PENALTY: dict[str | None, Solver] = {None: solve_least_squares, "ridge": solve_ridge, "lasso": solve_lasso}


def solve_or_nan(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Solve a linear system. The result is NaN if `matrix` is singular."""
    try:
        return np.linalg.solve(matrix, right_side)
    except np.linalg.LinAlgError:
        return np.full_like(right_side, np.nan)


def solve_lower_triangular(factor: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Solve a stack of systems by recursive block substitution, in which matrix products do nearly all the work."""
    half = factor.shape[-1] // 2
    if half < MIN_SOLVE_BLOCK_SIZE:
        return np.linalg.inv(factor) @ right_side
    top = solve_lower_triangular(factor[:, :half, :half], right_side[:, :half])
    bottom = solve_lower_triangular(factor[:, half:, half:], right_side[:, half:] - factor[:, half:, :half] @ top)
    return np.concatenate([top, bottom], 1)


def invert_lower_triangular(factor: np.ndarray) -> np.ndarray:
    """Invert one matrix in place, by the same block recursion."""
    half = len(factor) // 2
    if half < MIN_INVERSE_BLOCK_SIZE:
        factor[...] = np.tril(np.linalg.inv(factor))
    else:
        top = invert_lower_triangular(factor[:half, :half])
        bottom = invert_lower_triangular(factor[half:, half:])
        factor[half:, :half] = -bottom @ (factor[half:, :half] @ top)
    return factor
