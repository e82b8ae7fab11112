"""The residual of one coordinate's fit: its standardized value plus its standardized score.

It is zero at any point if the conditional is exact, so the points need not follow the target. Its mean square is the
Fisher divergence from N(0, 1).
"""

import math
from typing import NamedTuple

import numpy as np

from srmc.native.intrinsics import (
    allocate_floats,
    compile_helper,
    compile_inline,
    compile_kernel,
    compile_symbol,
    exp,
    fill_floats,
    get_array_address,
    log,
    view_floats,
)
from srmc.transforms.conditionals import compute_conditionals, get_slopes, pull_back_forms
from srmc.transforms.tables import (
    FREE_ROW,
    LEFT_TERM_ROW,
    MEAN_ROW,
    RIGHT_TERM_ROW,
    ROW_COUNT,
    SD_ROW,
    SOFTPLUS_ROW,
    T_ROW,
    TABLE_SIZE,
    Y_ROW,
    view_table,
)
from srmc.transforms.tails import get_tails, has_tails, invert_tails
from srmc.transforms.triangular import EXPONENT, FORM_COUNT, LANE_COUNT, LEFT_POWER, RIGHT_POWER, SKEW

ROBUST_SQUARED_SCALE = 4.0  # Of the Cauchy loss. Empirical, as are the next three.
MIN_LOSS = 1e-6  # A smaller residual changes no sampler.
MAX_RESIDUAL = 1e12
NEWTON_TOLERANCE = 3e-3
# The standardized score, the residual, and its derivatives with respect to y, that score, the powers and the skew.
SCORE_ROW, RESIDUAL_ROW, BY_Y_ROW, BY_SCORE_ROW, BY_LEFT_ROW, BY_RIGHT_ROW, BY_SKEW_ROW = range(FREE_ROW, ROW_COUNT)


Linearization = tuple[float, np.ndarray, np.ndarray]


class Regression(NamedTuple):
    """One coordinate at all points. The terms of its fit index `inputs`."""

    values: np.ndarray  # (point,)
    scores: np.ndarray
    weights: np.ndarray
    inputs: np.ndarray  # (input, point). The first is 1.


@compile_helper
def _compute_residuals(
    regression: Regression, terms: np.ndarray, coefficients: np.ndarray, start: int, address: int
) -> int:
    """Fill the table at `address` for the points from `start`. Return its number of lanes."""
    values, scores, inputs = regression.values[start:], regression.scores[start:], regression.inputs
    table, lane_count = view_table(address), min(LANE_COUNT, len(values))
    fill_floats(address, FORM_COUNT * LANE_COUNT, 0.0)
    for term in range(len(terms)):
        form, left, right = table[terms[term, 0]], inputs[terms[term, 1]][start:], inputs[terms[term, 2]][start:]
        coefficient = coefficients[term]
        for lane in range(lane_count):
            form[lane] += coefficient * left[lane] * right[lane]
    compute_conditionals(address, lane_count)
    for lane in range(lane_count):
        y, score = (values[lane] - table[MEAN_ROW, lane]) / table[SD_ROW, lane], table[SD_ROW, lane] * scores[lane]
        table[Y_ROW, lane], table[SCORE_ROW, lane], table[RESIDUAL_ROW, lane] = y, score, y + score
        table[BY_Y_ROW, lane] = table[BY_SCORE_ROW, lane] = 1
        table[BY_LEFT_ROW, lane] = table[BY_RIGHT_ROW, lane] = table[BY_SKEW_ROW, lane] = 0
    if has_tails(get_tails(address, lane_count - 1)):
        _write_tail_residuals(address, lane_count)
    return lane_count


@compile_inline
def _write_tail_residual(address: int, lane: int) -> None:
    table, (left, right, ratio) = view_table(address), get_tails(address, lane)
    t, left_term, right_term = table[T_ROW, lane], table[LEFT_TERM_ROW, lane], table[RIGHT_TERM_ROW, lane]
    growth, first, score = exp(t), left_term + right_term, table[SCORE_ROW, lane]
    z, sech = (growth - 1 / growth) / 2, 2 / (growth + 1 / growth)
    second = (right * right_term - left * left_term) / first  # This and the next are relative to the first derivative.
    third = (right * right * right_term + left * left * left_term) / first
    correction = (score * first + second - z * sech) * sech
    by_t = 1 / sech + (score * first * second + third - second * second - sech * sech - correction * z) * sech
    by_y = by_t / first
    by_left = -sech * left_term * (score * t + (1 - (left + second) * t) / first)
    by_right = sech * right_term * (score * t + (1 + (right - second) * t) / first)
    by_skew = right_term * (score + (right - second) / first) - left_term * (score - (left + second) / first)
    left_part, right_part = (left_term - 0.5 / ratio) / left, (right_term - ratio / 2) / right
    by_left -= by_y * (t * left_term + left_part) / left
    by_right -= by_y * (t * right_term - right_part) / right
    table[RESIDUAL_ROW, lane], table[BY_Y_ROW, lane], table[BY_SCORE_ROW, lane] = z + correction, by_y, first * sech
    table[BY_LEFT_ROW, lane], table[BY_RIGHT_ROW, lane] = by_left, by_right
    table[BY_SKEW_ROW, lane] = sech * by_skew - by_y * (left_part + right_part)


@compile_symbol("void(int64, int64)")
def _write_tail_residuals(address: int, lane_count: int) -> None:
    invert_tails(address, lane_count, NEWTON_TOLERANCE)
    for lane in range(lane_count):
        _write_tail_residual(address, lane)


@compile_symbol("float64(int64, int64, int64)")
def _write_derivatives(address: int, lane_count: int, weights_address: int) -> float:
    """Replace the forms in a table by the residual's derivatives, and weight both. Return the sum of the losses."""
    table, weights, loss = view_table(address), view_floats(weights_address, lane_count), 0.0
    for lane in range(lane_count):
        residual, y, by_y = table[RESIDUAL_ROW, lane], table[Y_ROW, lane], table[BY_Y_ROW, lane]
        inflation = 1 + (residual if abs(residual) < MAX_RESIDUAL else MAX_RESIDUAL) ** 2 / ROBUST_SQUARED_SCALE
        loss, weight = loss + weights[lane] * log(inflation), math.sqrt(weights[lane] / inflation)
        by_log_sd = table[BY_SCORE_ROW, lane] * table[SCORE_ROW, lane] - by_y * y
        pull_back_forms(get_slopes(address, lane), -by_y / table[SD_ROW, lane], by_log_sd, address, lane)
        table[EXPONENT, lane], table[SKEW, lane] = by_log_sd * table[SOFTPLUS_ROW, lane], table[BY_SKEW_ROW, lane]
        table[LEFT_POWER, lane], table[RIGHT_POWER, lane] = table[BY_LEFT_ROW, lane], table[BY_RIGHT_ROW, lane]
        is_valid = abs(residual) + abs(by_y) + abs(y) < MAX_RESIDUAL
        table[RESIDUAL_ROW, lane] = weight * residual if is_valid else 0.0
        for form in range(FORM_COUNT):
            table[form, lane] = weight * table[form, lane] if is_valid else 0.0
    return loss


@compile_kernel
def linearize(regression: Regression, terms: np.ndarray, coefficients: np.ndarray) -> Linearization:
    """Return the loss, the residuals, and their derivatives (form, point). Both have the weights of a robust loss."""
    address = allocate_floats(TABLE_SIZE)
    point_count, table = len(regression.values), view_table(address)
    results, weights, loss = np.empty((FORM_COUNT + 1, point_count)), regression.weights, 0.0
    for start in range(0, point_count, LANE_COUNT):
        lane_count = _compute_residuals(regression, terms, coefficients, start, address)
        loss += _write_derivatives(address, lane_count, get_array_address(weights[start:]))
        for row in range(FORM_COUNT + 1):
            source, result = table[row if row < FORM_COUNT else RESIDUAL_ROW], results[row][start:]
            for lane in range(lane_count):
                result[lane] = source[lane]
    return ROBUST_SQUARED_SCALE * loss / weights.sum() + MIN_LOSS, results[FORM_COUNT], results[:FORM_COUNT]


@compile_kernel
def pull_back_scores(
    regression: Regression, terms: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what standardizing the coordinate adds to the scores of its inputs, and the residuals."""
    address = allocate_floats(TABLE_SIZE)
    (values, scores, _, inputs), table = regression, view_table(address)
    changes, residuals = np.empty(inputs.shape), np.empty(len(values))
    fill_floats(get_array_address(changes), changes.size, 0.0)
    for start in range(0, len(values), LANE_COUNT):
        lane_count = _compute_residuals(regression, terms, coefficients, start, address)
        for lane in range(lane_count):
            residuals[start + lane], by_log_sd = (
                table[RESIDUAL_ROW, lane],
                table[SCORE_ROW, lane] * table[Y_ROW, lane] + 1,
            )
            pull_back_forms(get_slopes(address, lane), scores[start + lane], by_log_sd, address, lane)
        for term in range(len(terms)):
            for side in range(1, 3 if terms[term, 1] else 1):
                form, change, other = (
                    table[terms[term, 0]],
                    changes[terms[term, side]][start:],
                    inputs[terms[term, 3 - side]][start:],
                )
                for lane in range(lane_count):
                    change[lane] += coefficients[term] * form[lane] * other[lane]
    return changes, residuals
