"""Robust least squares for one `Regression`: Levenberg-Marquardt, and stepwise selection of terms.

The prior is weighed against the residuals' own variance, so it does not bias a fit that is exact. The constants are
empirical.
"""

import math
from typing import Any

import numpy as np

from srmc.learning.residuals import Linearization, Regression, linearize
from srmc.native.intrinsics import compile_helper, compile_inline, compile_kernel, dot
from srmc.transforms.tails import MAX_POWER, MIN_POWER
from srmc.transforms.triangular import EXPONENT, LEFT_POWER, LOG_GAIN, LOG_SD, MEAN, RIGHT_POWER, SWITCH

PRIOR_PRECISIONS = 3.0, 5.0, 3.0, 0.3, 1.0, 1.0, 100.0, 3.0, 3.0, 3.0  # Of a coefficient of each form.
INTERCEPT_FACTOR = 0.05  # Of that precision.
INITIAL_DAMPING, DAMPING_DECREASE, DAMPING_INCREASE = 1e-6, 5, 30
MIN_RETRY_DAMPING = 1e-3
MIN_RELATIVE_GAIN = 0.02  # Of the loss in one step.
MIN_RELATIVE_PIVOT = 1e-13  # Of a Cholesky factorization. A smaller one is rounding error.
MIN_ADDED_CHI_SQUARE, MIN_KEPT_CHI_SQUARE = 14.0, 5.0  # Of a term.
MAX_REMOVED_LOG_COEFFICIENT = 0.2  # The linearization does not hold for the removal of a larger one.
NO_TERM: Any = np.int64(-1)  # Numba would compile a function again for a Python literal.


@compile_inline
def _get_prior_precision(terms: np.ndarray, term: int) -> float:
    is_intercept = terms[term, 1] == 0 and terms[term, 0] < EXPONENT
    return PRIOR_PRECISIONS[terms[term, 0]] * (INTERCEPT_FACTOR if is_intercept else 1.0)


@compile_helper
def _build_columns(inputs: np.ndarray, derivatives: np.ndarray, terms: np.ndarray) -> np.ndarray:
    columns = np.empty((len(terms), inputs.shape[1]))
    for term in range(len(terms)):
        column, form = columns[term], derivatives[terms[term, 0]]
        left, right = inputs[terms[term, 1]], inputs[terms[term, 2]]
        for point in range(len(column)):
            column[point] = form[point] * left[point] * right[point]
    return columns


@compile_helper
def _multiply(columns: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` columns of the Gram matrix. Blocks of 4 × 2 reuse each load, for twice the speed."""
    gram, last = np.empty((len(columns), count)), len(columns) - 1
    for i0 in range(0, len(columns), 4):
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
        for j0 in range(0, min(count, i3 + 1), 2):
            j1 = min(j0 + 1, count - 1)
            s00 = s01 = s10 = s11 = s20 = s21 = s30 = s31 = 0.0
            for point in range(columns.shape[1]):
                a0, a1, a2, a3 = columns[i0, point], columns[i1, point], columns[i2, point], columns[i3, point]
                b0, b1 = columns[j0, point], columns[j1, point]
                s00, s01, s10, s11 = s00 + a0 * b0, s01 + a0 * b1, s10 + a1 * b0, s11 + a1 * b1
                s20, s21, s30, s31 = s20 + a2 * b0, s21 + a2 * b1, s30 + a3 * b0, s31 + a3 * b1
            gram[i0, j0], gram[i0, j1], gram[i1, j0], gram[i1, j1] = s00, s01, s10, s11
            gram[i2, j0], gram[i2, j1], gram[i3, j0], gram[i3, j1] = s20, s21, s30, s31
    for row in range(count):
        for column in range(row):
            gram[column, row] = gram[row, column]
    return gram


@compile_helper
def _solve(gram: np.ndarray, vector: np.ndarray, damping: float) -> np.ndarray:
    """By Cholesky's method, with the diagonal of `gram` increased by the fraction `damping`."""
    size = len(vector)
    factor, result = np.empty((size, size)), np.empty(size)
    for row in range(size):
        for column in range(row):
            factor[row, column] = (gram[row, column] - dot(factor[row, :column], factor[column])) / factor[
                column, column
            ]
        pivot = gram[row, row] * (1 + damping) - dot(factor[row, :row], factor[row])
        factor[row, row] = math.sqrt(max(pivot, MIN_RELATIVE_PIVOT * gram[row, row]))
        result[row] = (vector[row] - dot(factor[row, :row], result)) / factor[row, row]
    for row in range(size - 1, -1, -1):
        result[row] /= factor[row, row]
        for column in range(row):
            result[column] -= factor[row, column] * result[row]
    return result


@compile_kernel
def regress(columns: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray:
    """Linear least squares. The first column has no `ridge`."""
    gram, products = _multiply(columns, len(columns)), np.empty(len(columns))
    for index in range(len(columns)):
        gram[index, index] += ridge if index else 0.0
        products[index] = dot(columns[index], targets)
    return _solve(gram, products, 0.0)


@compile_kernel
def minimize(
    regression: Regression, terms: np.ndarray, initial: np.ndarray, max_step_count: int
) -> tuple[np.ndarray, float]:
    """Return the coefficients and the loss. The prior of what sets the sd is centered at `initial`."""
    size, best, current, offsets = len(initial), initial, initial, np.empty(len(initial))
    objective, best_loss, damping = np.inf, np.inf, INITIAL_DAMPING * DAMPING_DECREASE
    gram, gradient = np.empty((size, size)), np.empty(size)
    for step in range(max_step_count + 1):
        loss, residuals, derivatives = linearize(regression, terms, current)
        penalty = 0.0
        for term in range(size):
            offsets[term] = current[term] - initial[term] * (terms[term, 0] <= SWITCH or terms[term, 0] == EXPONENT)
            penalty += _get_prior_precision(terms, term) * offsets[term] ** 2 / len(residuals)
        gain = objective - (math.log(loss) + penalty)
        if gain > 0:
            best, objective, best_loss, damping = current, math.log(loss) + penalty, loss, damping / DAMPING_DECREASE
        else:
            damping = max(damping * DAMPING_INCREASE, MIN_RETRY_DAMPING)
        if step == max_step_count or abs(gain - MIN_RELATIVE_GAIN / 2) <= MIN_RELATIVE_GAIN / 2 or best_loss == np.inf:
            break
        if gain > 0:
            columns = _build_columns(regression.inputs, derivatives, terms)
            gram = _multiply(columns, size)
            for term in range(size):
                precision = loss * _get_prior_precision(terms, term)
                gradient[term] = dot(columns[term], residuals) + precision * offsets[term]
                bound = MIN_POWER if gradient[term] > 0 else MAX_POWER
                is_at_bound = LEFT_POWER <= terms[term, 0] <= RIGHT_POWER and best[term] == bound - 1
                gram[term, term] += precision + is_at_bound * gram[term, term] / MIN_RELATIVE_PIVOT
        current = _solve(gram, gradient, damping)
        for term in range(size):
            current[term] = best[term] - current[term]
            if LEFT_POWER <= terms[term, 0] <= RIGHT_POWER:
                current[term] = min(max(current[term], MIN_POWER - 1), MAX_POWER - 1)
    return best, best_loss


@compile_kernel
def select_terms(
    inputs: np.ndarray, terms: np.ndarray, old_count: int, linearization: Linearization, max_count: int, min_gain: float
) -> np.ndarray:
    """`terms` continue after `old_count` with candidates. Return a mask of the old ones and the best of those.

    It is a Cholesky factorization of the Gram matrix, which pivots on the largest gain in the linearized loss.
    """
    loss, residuals, derivatives = linearization
    columns = _build_columns(inputs, derivatives, terms)
    factor, is_selected = np.empty((len(terms), old_count + max_count)), np.zeros(len(terms), np.bool_)
    norms, products, floors = np.empty(len(terms)), np.empty(len(terms)), np.empty(len(terms))
    for term in range(len(terms)):
        norms[term] = dot(columns[term], columns[term]) + loss * _get_prior_precision(terms, term)
        products[term], floors[term] = dot(columns[term], residuals), MIN_RELATIVE_PIVOT * norms[term]
    remainder, gram = dot(residuals, residuals), _multiply(columns, old_count)
    for rank in range(old_count + max_count):
        pivot, threshold = (
            rank,
            max(MIN_ADDED_CHI_SQUARE * remainder / (len(residuals) - rank), min_gain * len(residuals)),
        )
        if rank >= old_count:
            pivot = NO_TERM
            for term in range(old_count, len(terms)):
                if not is_selected[term] and products[term] ** 2 > threshold * norms[term]:
                    pivot, threshold = term, products[term] ** 2 / norms[term]
            if pivot < 0:
                break
        is_selected[pivot], root = True, math.sqrt(norms[pivot])
        remainder -= products[pivot] ** 2 / norms[pivot]
        for term in range(len(terms)):
            if not is_selected[term]:
                entry = gram[term, rank] if rank < old_count else dot(columns[term], columns[pivot])
                entry = (entry - dot(factor[term, :rank], factor[pivot])) / root
                factor[term, rank], norms[term] = entry, max(norms[term] - entry**2, floors[term])
                products[term] -= entry * products[pivot] / root
    return is_selected


@compile_kernel
def prune_terms(
    inputs: np.ndarray, terms: np.ndarray, coefficients: np.ndarray, linearization: Linearization, min_gain: float
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the least useful terms in turn. Return a mask of the others, and coefficients that compensate."""
    loss, residuals, derivatives = linearization
    size, covariance = len(terms), _multiply(_build_columns(inputs, derivatives, terms), len(terms))
    result, is_kept = np.empty(size), np.empty(size, np.bool_)
    for term in range(size):
        covariance[term, term] *= 1 + MIN_RELATIVE_PIVOT
        covariance[term, term] += loss * _get_prior_precision(terms, term)
        result[term], is_kept[term] = coefficients[term], True
    for term in range(size):
        _sweep(covariance, term)
    while True:
        worst, threshold = NO_TERM, max(MIN_KEPT_CHI_SQUARE * loss, min_gain * len(residuals))
        for term in range(size):
            form, is_small = terms[term, 0], abs(result[term]) < MAX_REMOVED_LOG_COEFFICIENT
            is_intercept = terms[term, 1] == 0 and (form <= MEAN or form >= EXPONENT)
            is_removable = is_kept[term] and not is_intercept and (is_small or not LOG_SD <= form <= LOG_GAIN)
            if is_removable and result[term] ** 2 < -threshold * covariance[term, term]:
                worst, threshold = term, -(result[term] ** 2) / covariance[term, term]
        if worst < 0:
            return is_kept, result
        is_kept[worst], ratio = False, result[worst] / covariance[worst, worst]
        for term in range(size):
            result[term] -= ratio * covariance[worst, term]
        _sweep(covariance, worst)


@compile_helper
def _sweep(matrix: np.ndarray, pivot: int) -> None:
    """Goodnight's (1979) operator. On all pivots it gives the negated inverse, and then it removes a variable."""
    pivot_row, reciprocal = matrix[pivot], 1 / matrix[pivot, pivot]
    for index in range(len(matrix)):
        if index != pivot:
            row, ratio = matrix[index], pivot_row[index] * reciprocal
            for column in range(len(row)):
                row[column] -= ratio * pivot_row[column]
            row[pivot] = ratio
    for index in range(len(matrix)):
        pivot_row[index] *= reciprocal
    pivot_row[pivot] = -reciprocal
