"""Control functionals: fit a constant, polynomial features and a kernel of mean zero. The constant is the estimate.

Each pair of a length scale and a nugget costs one factorization, which all quantities, orders and folds share. The
constants are empirical.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from srmc.estimators.cross_fitting import split_range
from srmc.estimators.cross_validation import FOLD_COUNT, Batches, CandidateFit, argsort_by_radius, find_outermost_draws
from srmc.estimators.mcse import Estimate
from srmc.estimators.regression import BLOCK_MAX_ELEMENTS, fit_regression
from srmc.estimators.solvers import (
    JITTER,
    invert_lower_triangular,
    solve_least_squares,
    solve_or_nan,
    solve_standardized,
)
from srmc.estimators.stein_features import count_polynomials
from srmc.estimators.stein_kernels import CovarianceFunction, ScoredDraws, UniqueDraws, compute_stein_kernel
from srmc.runtime.threads import parallel_map

LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)  # In units of √dimension, in whitened coordinates.
NUGGETS = (1e-11, 1e-7, 1e-4, 1e-2, 1.0)  # Relative to the median diagonal element of the kernel matrix.
NYSTROM_NUGGETS = (0.0, 1e-9, 1e-6, 1e-3, 1e-1)  # Relative to the variance of each kernel column.
MAX_FACTORIZATION_ATTEMPTS, NUGGET_GROWTH_FACTOR = 12, 100
MAX_EXACT_DRAW_COUNT = 1024  # Unique draws. With more, the Nyström form replaces the kernel matrix.
MAX_INDUCING_POINT_COUNT = 1024
INDUCING_POINTS_PER_COORDINATE, MAX_COUNTED_DIMENSION = 64, 4  # They set the minimum of the default count.
INDUCING_POINT_RANK_EXPONENT = 3  # Above 1, inducing points are denser among the outer draws.
MIN_PILOT_DRAW_COUNT, PILOT_DRAWS_PER_POLYNOMIAL, PILOT_DRAWS_PER_COLUMN = 256, 4, 16
SHORTLIST_LENGTH = 2  # Length scales per quantity that the pilot selects for the fit to all draws.
OPERATIONS_PER_KERNEL_ELEMENT = 100  # The cost of evaluating one, in multiplications.
AVERAGED_FOLD_COUNT = 4


def choose_inducing_point_count(unique_count: int, dimension: int) -> int:
    """The published choice is √unique_count. That is too few for a few thousand draws, so there is a minimum."""
    min_count = INDUCING_POINTS_PER_COORDINATE * min(dimension, MAX_COUNTED_DIMENSION)
    return min(max(math.ceil(math.sqrt(unique_count)), min_count), MAX_INDUCING_POINT_COUNT)


class KernelRegression(NamedTuple):
    """The model to fit. A length scale or nugget that is None is cross-validated for each quantity.

    In all methods `values` has the shape (quantity, draw).
    """

    orders: Sequence[int] = (0,)
    length_scale: float | None = None
    nugget: float | None = None
    inducing_point_count: int | None = None
    covariance_function: CovarianceFunction = compute_stein_kernel

    def estimate_mean(self, values: np.ndarray, draws: ScoredDraws, batches: Batches) -> Estimate:
        """The simplified form, which fits all draws."""
        fit, _ = self.fit(values, draws, batches)
        return batches.compute_estimate(fit)

    def estimate_split_mean(
        self, values: np.ndarray, draws: ScoredDraws, batches: Batches, is_averaged: bool
    ) -> Estimate:
        """Average the residuals of the second half, or with `is_averaged` of each fold, from a fit to the other draws.

        Whitening and tuning use only the training draws too.
        """
        draw_count = values.shape[1]
        if is_averaged:
            folds = split_range(draw_count, AVERAGED_FOLD_COUNT)
        else:
            folds, batches = split_range(draw_count, 2)[1:], Batches(1, draw_count // 2)
        residuals, extrapolation_errors = [], []
        for fold in folds:
            training = np.delete(np.arange(draw_count), fold)
            whitened = draws.whiten(draws.select(training))
            fit, inducing_points = self.fit(values[:, training], whitened.select(training), Batches(1, len(training)))
            residuals.append(values[:, fold] - self._predict(fit, inducing_points, whitened.select(fold)))
            extrapolation_errors.append(fit.extrapolation_error)
        value, error = batches.estimate_mean(batches.compute_sums(np.hstack(residuals)))
        # The residuals are largest in the tails, which the held-out draws may not reach.
        return Estimate(value, np.hypot(error, np.mean(np.abs(extrapolation_errors), 0)))

    def fit(self, values: np.ndarray, draws: ScoredDraws, batches: Batches) -> tuple[CandidateFit, ScoredDraws]:
        """Return each quantity's fit of least cost, and the inducing points of its kernel terms.

        The exact form repeats the rows for each of `orders`. The Nyström form fits only the highest order.
        """
        fits, inducing_indices = self._fit_length_scales(values, draws, batches)
        selected = batches.select_fit(fits)
        if len(fits) > 1:
            # Bias outside the range of the draws shows only as disagreement between length scales. The second-best
            # fit's extrapolation error is included too, because selection biases that of the best fit downward.
            second_best = np.argsort([batches.compute_cost(fit) for fit in fits], 0, kind="stable")[1]
            terms = np.choose(second_best, [[selected.value - fit.value, fit.extrapolation_error] for fit in fits])
            variance = selected.extrapolation_error**2 / 2 + np.nansum(terms**2, 0) / 4
            selected = selected._replace(extrapolation_error=np.sqrt(variance))
        return selected, draws.select(inducing_indices)

    def count_operations(self, quantity_count: int, dimension: int, draw_count: int, unique_count: int) -> float:
        """Return the approximate number of multiplications in `fit`, if it tunes the length scale and the nugget."""
        column_count = self._choose_column_count(dimension, unique_count)
        length_scale_count = len(LENGTH_SCALES)
        if unique_count >= 2 * self._choose_pilot_draw_count(dimension, column_count):
            length_scale_count = min(length_scale_count, SHORTLIST_LENGTH * quantity_count)
        if column_count is None:
            product_cost = 4 * quantity_count * len(self.orders) * (unique_count**2 + draw_count)
            return length_scale_count * len(NUGGETS) * (unique_count**3 + product_cost)
        column_count += count_polynomials(dimension, max(self.orders))
        solve_cost = (FOLD_COUNT + 2) * len(NYSTROM_NUGGETS) * column_count**2 * (column_count + quantity_count)
        gram_cost = draw_count * column_count * (column_count + quantity_count + OPERATIONS_PER_KERNEL_ELEMENT)
        return len(LENGTH_SCALES) * solve_cost + length_scale_count * gram_cost

    def fit_exact(
        self, values: np.ndarray, draws: ScoredDraws, unique: UniqueDraws, batches: Batches, length_scale: float
    ) -> Iterator[CandidateFit]:
        """Yield a fit for each nugget, by generalized least squares on the unique draws weighted by their counts.

        Let P be the inverse kernel matrix, projected off the polynomials. A fit without the fold B has the residuals
        (P_BB)⁻¹ (P y)_B on that fold, so nothing is refitted.
        """
        points = draws.select(unique.first_indices)
        root_counts = np.sqrt(unique.counts)[:, None]
        matrix = self.covariance_function(points, points, length_scale)
        diagonal_scale = np.median(np.diag(matrix))
        matrix *= root_counts * root_counts.T
        means = unique.sum_duplicates(values).T / unique.counts[:, None]
        duplicate_deviations = values - means.T[:, unique.inverse_indices]
        basis = root_counts * self._compute_basis(points).T
        folds = split_range(len(root_counts), FOLD_COUNT)
        outermost = find_outermost_draws(points.position)
        held_out_sets: list[slice | np.ndarray] = [*folds, outermost]
        for nugget in NUGGETS if self.nugget is None else [self.nugget]:
            whitening = _invert_cholesky_factor(matrix, nugget * diagonal_scale, diagonal_scale)
            precision_blocks = [whitening[:, held_out].T @ whitening[:, held_out] for held_out in held_out_sets]
            whitened_means = whitening @ (root_counts * means)
            q_factor, r_factor = np.linalg.qr(whitening @ basis)
            dual_basis = whitening.T @ q_factor
            fits = []
            for order in self.orders:
                size = 1 + count_polynomials(len(draws.position), order)
                projection = q_factor[:, :size].T @ whitened_means
                r_inverse = solve_or_nan(r_factor[:size, :size], np.eye(size))
                kernel_coefficients = whitening.T @ (whitened_means - q_factor[:, :size] @ projection)
                basis_coefficients = r_inverse @ projection
                intercept = basis_coefficients[0]
                weights = dual_basis[:, :size] @ r_inverse[0]
                *fold_residuals, outermost_residuals = (
                    solve_or_nan(block - dual_basis[rows, :size] @ dual_basis[rows, :size].T, kernel_coefficients[rows])
                    for rows, block in zip(held_out_sets, precision_blocks, strict=True)
                )
                controlled = np.empty_like(means)
                for fold, residuals in zip(folds, fold_residuals, strict=True):
                    controlled[fold] = residuals / root_counts[fold] + (intercept - weights[fold] @ residuals)
                padding = np.zeros((basis.shape[1] - size, len(values)))
                fit = CandidateFit(
                    value=intercept,
                    residual_sums=batches.compute_sums(duplicate_deviations + controlled.T[:, unique.inverse_indices]),
                    extrapolation_error=weights[outermost] @ outermost_residuals,
                    coefficients=np.vstack([root_counts * kernel_coefficients, basis_coefficients[1:], padding]).T,
                    length_scale=np.full(len(values), length_scale),
                )
                fits.append(fit)
            yield CandidateFit(*map(np.concatenate, zip(*fits, strict=True)))

    def fit_nystrom(
        self,
        values: np.ndarray,
        draws: ScoredDraws,
        inducing_indices: np.ndarray,
        batches: Batches,
        length_scale: float,
    ) -> CandidateFit:
        """Least squares on the kernel columns at the inducing points S, with the penalty |Φ_S'a|² for polynomials Φ.

        This is the approximation of South, Karvonen, Nemeth, Girolami and Oates (2022). A column does not have mean
        zero at its own inducing point, so the fit for a fold excludes the inducing points in that fold.
        """
        inducing_points, column_count = draws.select(inducing_indices), len(inducing_indices)
        basis = self._compute_basis(inducing_points)
        penalty = basis.T @ basis
        nuggets = NYSTROM_NUGGETS if self.nugget is None else [self.nugget]

        def solve_for_nuggets(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
            kernel_diagonal = np.diag(np.arange(len(gram)) < column_count)
            return np.concatenate([solve_least_squares(gram + nugget * kernel_diagonal, cross) for nugget in nuggets])

        def solve(gram: np.ndarray, cross: np.ndarray, held_out_indices: np.ndarray) -> np.ndarray:
            gram[:column_count, :column_count] += penalty / (values.shape[1] - len(held_out_indices))
            excluded = np.flatnonzero(np.isin(inducing_indices, held_out_indices))
            gram[excluded, excluded] = 0  # A feature of variance 0 gets the coefficient 0.
            return solve_standardized(solve_for_nuggets, gram, cross)

        def compute_features(block: ScoredDraws) -> np.ndarray:
            return self._compute_features(inducing_points, block, length_scale)

        fit = fit_regression(values, draws, batches, compute_features, solve)
        return fit._replace(length_scale=np.full(len(values), length_scale))

    def _fit_length_scales(
        self, values: np.ndarray, draws: ScoredDraws, batches: Batches
    ) -> tuple[list[CandidateFit], np.ndarray]:
        """Return a fit for each length scale that a pilot on thinned draws selects, and the inducing indices."""
        unique, dimension = UniqueDraws.from_positions(draws.position), len(draws.position)
        indices = unique.first_indices
        scales = [self.length_scale] if self.length_scale else [unit * math.sqrt(dimension) for unit in LENGTH_SCALES]
        column_count = self._choose_column_count(dimension, len(indices))
        thinning = len(indices) // self._choose_pilot_draw_count(dimension, column_count)
        if len(scales) > 1 and thinning > 1:
            pilot_indices = indices[::thinning]
            pilot_batches = Batches(1, len(pilot_indices))
            pilot = self._replace(inducing_point_count=column_count)
            fits, _ = pilot._fit_length_scales(values[:, pilot_indices], draws.select(pilot_indices), pilot_batches)
            costs = [pilot_batches.compute_cost(fit).reshape(-1, len(values)).min(0) for fit in fits]
            scales = [scales[i] for i in np.unique(np.argsort(costs, 0, kind="stable")[:SHORTLIST_LENGTH])]
        if column_count is not None:
            indices = indices[_select_inducing_points(draws.position[:, indices], column_count)]
            return [self.fit_nystrom(values, draws, indices, batches, scale) for scale in scales], indices

        def fit_length_scale(scale: float) -> CandidateFit:
            return batches.select_fit(self.fit_exact(values, draws, unique, batches, scale))

        return parallel_map(fit_length_scale, scales), indices

    def _choose_column_count(self, dimension: int, unique_count: int) -> int | None:
        """Return the number of kernel columns in the Nyström form, or None for the exact form."""
        if self.inducing_point_count is None and unique_count <= MAX_EXACT_DRAW_COUNT:
            return None
        return min(self.inducing_point_count or choose_inducing_point_count(unique_count, dimension), unique_count)

    def _choose_pilot_draw_count(self, dimension: int, column_count: int | None) -> int:
        polynomial_count = count_polynomials(dimension, max(self.orders))
        if column_count:
            return PILOT_DRAWS_PER_COLUMN * (column_count + polynomial_count)
        return max(MIN_PILOT_DRAW_COUNT, PILOT_DRAWS_PER_POLYNOMIAL * polynomial_count)

    def _predict(self, fit: CandidateFit, inducing_points: ScoredDraws, draws: ScoredDraws) -> np.ndarray:
        """Evaluate the fitted control variate at `draws`, with the shape (quantity, draw)."""
        draw_count = draws.position.shape[1]
        prediction = np.empty((len(fit.value), draw_count))
        for block in split_range(draw_count, 1 + draw_count * fit.coefficients.shape[1] // BLOCK_MAX_ELEMENTS):
            for length_scale in np.unique(fit.length_scale):
                rows = fit.length_scale == length_scale
                features = self._compute_features(inducing_points, draws.select(block), length_scale)
                prediction[rows, block] = fit.coefficients[rows] @ features
        return prediction

    def _compute_basis(self, draws: ScoredDraws) -> np.ndarray:
        """Return the constant and the polynomial features."""
        return np.vstack([np.ones(draws.position.shape[1]), draws.compute_polynomial_features(max(self.orders))])

    def _compute_features(self, inducing_points: ScoredDraws, draws: ScoredDraws, length_scale: float) -> np.ndarray:
        kernel_features = self.covariance_function(inducing_points, draws, length_scale)
        return np.vstack([kernel_features, draws.compute_polynomial_features(max(self.orders))])


def _select_inducing_points(position: np.ndarray, count: int) -> np.ndarray:
    """Return `count` indices. They favor the outer draws, between which a uniform subsample leaves wide gaps."""
    ranks = np.arange(count)
    skipped_counts = (position.shape[1] - count) * (ranks / count) ** INDUCING_POINT_RANK_EXPONENT
    return argsort_by_radius(position)[ranks + skipped_counts.astype(int)]


def _invert_cholesky_factor(matrix: np.ndarray, nugget: float, diagonal_scale: float) -> np.ndarray:
    """Increase `nugget` until the factorization succeeds. The result is NaN if the kernel overflowed."""
    regularized = matrix.copy()
    for _ in range(MAX_FACTORIZATION_ATTEMPTS):
        np.fill_diagonal(regularized, np.diag(matrix) + nugget)
        try:
            return invert_lower_triangular(np.linalg.cholesky(regularized))
        except np.linalg.LinAlgError:
            nugget = max(NUGGET_GROWTH_FACTOR * nugget, JITTER * diagonal_scale)
    return np.full_like(matrix, np.nan)
