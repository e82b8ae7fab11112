"""The automatic method: a weighted average of control functionals, used where it improves on a baseline estimate.

The constants are empirical. `python -m benchmarks.functionals auto` measures the result.
"""

import numpy as np

from srmc.estimators.control_functionals import KernelRegression, choose_inducing_point_count
from srmc.estimators.cross_validation import FOLD_COUNT, Batches
from srmc.estimators.marginals import REGRESSION_TOLERANCE
from srmc.estimators.mcse import Estimate
from srmc.estimators.stein_features import count_polynomials
from srmc.estimators.stein_kernels import ScoredDraws, compute_hermite_kernel, compute_stein_kernel

MAX_DIMENSION = 10
MIN_OPERATIONS_PER_DRAW = 1000  # With a smaller budget, no kernel is fitted.
MIN_DRAWS_PER_FOLD, MIN_DRAWS_PER_COORDINATE, MIN_DRAWS_PER_POLYNOMIAL = 2, 8, 4  # Unique draws.
ORDERS = (0, 1, 2)
WEIGHT_EXPONENT = 3  # Of a fit's inverse error. Independent fits would use 2, but a poor fit adds little information.


def estimate_averaged_mean(
    values: np.ndarray, draws: ScoredDraws, batches: Batches, baseline_estimate: Estimate, budget: float
) -> Estimate:
    """Estimate the mean of each row of `values` in at most `budget` operations. NaN where the baseline is as good."""
    fits = _fit_within_budget(values, draws, batches, budget)
    if not fits:
        return Estimate(*np.full((2, len(values)), np.nan))
    value, error, held_out_error = average_fits(np.hstack(fits))
    # With few draws the baseline's MCSE can be far too low, which its distance from the kernel estimate shows.
    is_better = held_out_error < np.hypot(baseline_estimate.error, (baseline_estimate.value - value) / 2)
    return Estimate(*np.where(is_better, [value, error], np.nan))


def average_fits(fits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Average the values, errors and held-out errors in `fits`, which has the shape (3, fit, quantity).

    Fits with similar held-out errors can differ in the tails, so selecting one has a high variance. A fit far from the
    median gets less weight, and the variance between the fits is added to the error.
    """
    is_finite = np.isfinite(fits).all(0)
    values, errors, held_out_errors = np.where(is_finite, fits, 0)
    median = np.ma.median(np.ma.array(values, mask=~is_finite), 0).filled(0)
    weights = is_finite * (np.hypot(errors, values - median) + REGRESSION_TOLERANCE) ** -WEIGHT_EXPONENT
    weights /= weights.sum(0)
    value = np.sum(weights * values, 0)
    error = np.sqrt(np.sum(weights * (errors**2 + (values - value) ** 2), 0))
    held_out_error = np.sqrt(np.sum(weights * held_out_errors**2, 0))
    return value, error, held_out_error


def _fit_within_budget(values: np.ndarray, draws: ScoredDraws, batches: Batches, budget: float) -> list[np.ndarray]:
    """Fit each applicable kernel in the exact form, or else the Nyström form. Each result is (3, order, quantity)."""
    dimension, draw_count = draws.position.shape
    if dimension > MAX_DIMENSION or draw_count >= budget / MIN_OPERATIONS_PER_DRAW:
        return []
    unique_count = draws.count_unique()
    if unique_count < max(MIN_DRAWS_PER_FOLD * FOLD_COUNT, MIN_DRAWS_PER_COORDINATE * dimension):
        return []
    orders = [n for n in ORDERS if MIN_DRAWS_PER_POLYNOMIAL * count_polynomials(dimension, n) <= unique_count]
    kernels = [(compute_stein_kernel, draws.whiten(draws)), (compute_hermite_kernel, draws.to_standard_normal())]
    fits = []
    for covariance_function, whitened in kernels:
        if whitened is None:
            continue
        for inducing_point_count in (None, choose_inducing_point_count(unique_count, dimension)):
            regression = KernelRegression(orders, None, None, inducing_point_count, covariance_function)
            cost = regression.count_operations(len(values), dimension, draw_count, unique_count)
            if cost <= budget:
                fit, _ = regression.fit(values, whitened, batches)
                statistics = [*batches.compute_estimate(fit), batches.compute_held_out_error(fit)]
                fits.append(np.reshape(statistics, (3, -1, len(values))))
                budget -= cost
                break
    return fits
