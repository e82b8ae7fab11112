"""Stein features: functions of a position and its score whose mean is zero under a smooth target.

Each is Laplacian(P) + score · grad P for a monomial P (Mira, Solgi and Imparato 2013).
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np

from srmc.estimators.mcse import estimate_sample_mean
from srmc.types import Array

RUNS_PER_FALSE_POSITIVE = 1000  # The inverse of the significance level of the tests of Stein's identity.
SKEWNESS_MARGIN = 0.5  # Standard errors that are added to the critical value. Empirical.
SCORE_MEAN_MARGIN = 2  # Further standard errors, for a test whose standard error has no lower bound. Empirical.

ArrayT = TypeVar("ArrayT", bound=Array)


def compute_first_features(position: ArrayT, score: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Return the features of x and x² for each coordinate, which repellence averages."""
    return score, cast(ArrayT, 1 + position * score)


class FeatureFamily(NamedTuple):
    count_features: Callable[[int], int]  # Given the dimension.
    # Takes the position, the score and the output, each with the shape (..., coordinate or feature, draw).
    write_features: Callable[[np.ndarray, np.ndarray, np.ndarray], None]


def _build_power_family(exponent: int) -> FeatureFamily:
    def write_features(z: np.ndarray, score: np.ndarray, out: np.ndarray) -> None:
        out[...] = compute_first_features(z, score)[min(exponent - 1, 1)]
        if (extra_degree := exponent - 2) > 0:
            out += extra_degree
            for _ in range(extra_degree):
                out *= z

    return FeatureFamily(lambda dimension: dimension, write_features)


def _write_pair_features(z: np.ndarray, score: np.ndarray, out: np.ndarray) -> None:
    start = 0
    for i in range(1, z.shape[-2]):
        block = out[..., start : start + i, :]
        np.multiply(z[..., :i, :], score[..., i, None, :], out=block)
        block += score[..., :i, :] * z[..., i, None, :]
        start += i


def _write_triple_features(z: np.ndarray, score: np.ndarray, out: np.ndarray) -> None:
    z, score, out = (np.moveaxis(array, -2, 0) for array in (z, score, out))
    start, dimension = 0, len(z)
    for i, j in itertools.combinations_with_replacement(range(dimension), 2):
        min_k = j + (i == j)
        block = out[start : start + dimension - min_k]
        np.multiply(z[min_k:], z[i] * score[j] + z[j] * score[i] + 2 * (i == j), out=block)
        block += score[min_k:] * (z[i] * z[j])
        if i != j:
            block[0] += 2 * z[i]
        start += len(block)


LINEAR, SQUARES, CUBES, QUARTICS = map(_build_power_family, (1, 2, 3, 4))
PAIRS = FeatureFamily(lambda dimension: math.comb(dimension, 2), _write_pair_features)
TRIPLES = FeatureFamily(lambda dimension: math.comb(dimension + 2, 3) - dimension, _write_triple_features)


def compute_family_features(families: list[FeatureFamily], position: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the features of `families`, concatenated as (..., feature, draw)."""
    *leading_shape, dimension, draw_count = position.shape
    features = np.empty((*leading_shape, sum(family.count_features(dimension) for family in families), draw_count))
    start = 0
    for family in families:
        stop = start + family.count_features(dimension)
        family.write_features(position, score, features[..., start:stop, :])
        start = stop
    return features


def count_polynomials(dimension: int, order: int) -> int:
    """Return the number of monomials of degree 1 to `order`."""
    return math.comb(dimension + order, order) - 1


def compute_polynomial_features(z: np.ndarray, score: np.ndarray, order: int) -> np.ndarray:
    """Return the feature of every monomial of degree 1 to `order`, by increasing degree. Arrays are (row, draw).

    The feature of P·z_i is z_i·feature(P) + score_i·P + 2·∂P/∂z_i. Monomials are sorted by their last coordinate, so
    each step multiplies a leading block, and requires only the derivative in that coordinate.
    """
    dimension, draw_count = z.shape
    out = np.empty((count_polynomials(dimension, order), draw_count))
    monomials = np.ones((1, draw_count))
    features, derivatives = np.zeros((2, 1, draw_count))
    for degree in range(order):
        next_features = out[count_polynomials(dimension, degree) : count_polynomials(dimension, degree + 1)]
        next_monomials, next_derivatives = [], []
        start, previous_count = 0, 0
        for i in range(dimension):
            count = math.comb(i + degree, degree)
            containing = slice(previous_count, count)  # The monomials whose last coordinate is i.
            block = np.multiply(features[:count], z[i], out=next_features[start : start + count])
            block += monomials[:count] * score[i]
            block[containing] += 2 * derivatives[containing]
            if degree + 1 < order:
                next_monomials.append(monomials[:count] * z[i])
                next_derivatives += [monomials[:previous_count], monomials[containing] + z[i] * derivatives[containing]]
            start += count
            previous_count = count
        if next_monomials:
            monomials, derivatives = np.concatenate(next_monomials), np.concatenate(next_derivatives)
            features = next_features
    return out


def find_stein_violation(position: np.ndarray, score: np.ndarray, min_time: float = 1.0) -> int | None:
    """Return the coordinate whose feature means differ most from zero, if the difference is significant.

    The draws must be untilted. One chain is sufficient. `min_time` is a lower bound on their autocorrelation time.
    """
    centered = position - position.mean((1, 2), keepdims=True)
    with np.errstate(all="ignore"):
        mean, error = estimate_sample_mean(np.concatenate(compute_first_features(centered, score)))
        # The features are skewed, so a low mean has a low MCSE. The Cramér-Rao inequality bounds their variances below.
        min_variance = np.r_[1 / np.mean(centered**2, (1, 2)), np.ones(len(position))] / position[0].size
        z_scores = np.nan_to_num(np.abs(mean) / np.sqrt(error**2 + min_variance * max(min_time, 1)))
    return int(z_scores.argmax()) % len(position) if z_scores.max() > compute_critical_value(len(z_scores)) else None


def violates_stein_identity(position: np.ndarray, score: np.ndarray) -> bool:
    """Extend `find_stein_violation` with tests for a hard boundary in a few dozen draws, and for misscaled scores."""
    with np.errstate(all="ignore"):
        score_mean, score_error = estimate_sample_mean(score)
        # A wrong scale shifts the square feature of every coordinate equally, so pooling them gives the most power.
        _, square_features = compute_first_features(position, score)
        pooled_mean, pooled_error = estimate_sample_mean(square_features.mean(0, keepdims=True))
    has_nonzero_mean = np.abs(score_mean) > (compute_critical_value(len(score_mean)) + SCORE_MEAN_MARGIN) * score_error
    min_pooled_error = position.size**-0.5
    is_misscaled = np.abs(pooled_mean) > compute_critical_value(1) * np.hypot(pooled_error, min_pooled_error)
    return bool(has_nonzero_mean.any() or is_misscaled.any()) or find_stein_violation(position, score) is not None


def compute_critical_value(test_count: int) -> float:
    """Return the z-score that the largest of `test_count` exceeds at most once in `RUNS_PER_FALSE_POSITIVE` runs."""
    return math.sqrt(2 * math.log(RUNS_PER_FALSE_POSITIVE * test_count)) + SKEWNESS_MARGIN
