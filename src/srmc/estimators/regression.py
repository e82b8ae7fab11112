"""Control variates fitted to all draws, with a cross-validated penalty. The constants are empirical."""

from collections.abc import Callable, Iterator

import numpy as np

from srmc.estimators.cross_fitting import Moments, accumulate_moments, compute_held_out_residuals, split_range
from srmc.estimators.cross_validation import FOLD_COUNT, Batches, CandidateFit, find_outermost_draws
from srmc.estimators.mcse import Estimate
from srmc.estimators.solvers import SOLVERS_BY_PENALTY, solve_standardized
from srmc.estimators.stein_kernels import ScoredDraws
from srmc.runtime.threads import parallel_map

BLOCK_MAX_ELEMENTS = 2**20
EXTRAPOLATION_ERROR_FACTOR = 0.25  # The influence of the outermost draws on least squares overstates its error.


def fit_regression(
    values: np.ndarray,
    draws: ScoredDraws,
    batches: Batches,
    compute_features: Callable[[ScoredDraws], np.ndarray],
    solve: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
) -> CandidateFit:
    """Return the fit of least cost for each row of `values` (quantity, draw).

    Args:
        solve: a `Solver` whose third argument is the indices of the held-out draws.
    """

    def evaluate_block(chains: slice, indices: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return compute_features(draws.select(indices))[None], values[None, :, indices]

    def fit_coefficients(training: Moments, held_out_indices: np.ndarray) -> np.ndarray:
        (covariance,), (cross_covariance,) = training.compute_covariances()
        return solve(covariance, cross_covariance, held_out_indices)

    def fit_intercepts(task: tuple[Moments, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        training, held_out_indices = task
        coefficients = fit_coefficients(training, held_out_indices)
        feature_mean = training.feature_sum[0] / training.sample_count
        return training.response_sum / training.sample_count - feature_mean @ coefficients, coefficients

    def predict(training: Moments, fold_index: int, features: np.ndarray) -> Iterator[np.ndarray]:
        fold = folds[fold_index]
        coefficients = fit_coefficients(training, np.arange(batches.edges[fold.start], batches.edges[fold.stop]))
        return (penalty_coefficients.T @ features for penalty_coefficients in coefficients)

    # The concatenated chains are one chain, and all quantities are one group.
    folds = split_range(len(batches.sizes), FOLD_COUNT)
    data, fold_moments = accumulate_moments(evaluate_block, 1, batches.edges, folds, BLOCK_MAX_ELEMENTS)
    total = Moments.from_parts(fold_moments)
    outermost = find_outermost_draws(draws.position)
    interior = total.exclude(Moments.from_samples(*evaluate_block(slice(None), outermost)))
    tasks = [(total, outermost[:0]), (interior, outermost)]
    (intercepts, coefficients), (interior_intercepts, _) = parallel_map(fit_intercepts, tasks)
    extrapolation_errors = intercepts - interior_intercepts
    length_scale = np.zeros(len(values))
    fit = batches.select_fit(
        CandidateFit(intercepts[i], residuals[0, :, 0], extrapolation_errors[i], coefficients[i].T, length_scale)
        for i, residuals in enumerate(compute_held_out_residuals(data, fold_moments, predict))
    )
    return fit._replace(extrapolation_error=EXTRAPOLATION_ERROR_FACTOR * fit.extrapolation_error)


def estimate_zero_variance_mean(
    values: np.ndarray, draws: ScoredDraws, batches: Batches, order: int, penalty: str | None
) -> Estimate:
    """Regress `values` on the Stein features of all monomials of degree 1 to `order`."""

    def solve(gram: np.ndarray, cross: np.ndarray, held_out_indices: np.ndarray) -> np.ndarray:
        return solve_standardized(SOLVERS_BY_PENALTY[penalty], gram, cross)

    fit = fit_regression(values, draws, batches, lambda block: block.compute_polynomial_features(order), solve)
    return batches.compute_estimate(fit)
