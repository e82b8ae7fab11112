"""The basis functions of the regression. The constants are empirical.

They are a quadratic, a spline in each coordinate, radial functions, and a quartic in the least normal directions. A
quartic is what a least-squares likelihood becomes when its residuals are slightly curved.
"""

import functools
import math
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

KNOTS = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])  # In sds.
SQUARED_RADIAL_LENGTH = 4.0  # In sds², per dimension.
MAX_QUARTIC_DIMENSION = 5
# The prior sds of the coefficients, relative to a spline's.
INTERCEPT_SCALE, QUADRATIC_SCALE, QUARTIC_SCALE, RADIAL_SCALE = 100.0, 3.0, 0.3, 20.0


class Features(NamedTuple):
    mean: np.ndarray
    factor: np.ndarray  # Of the covariance.
    inverse_factor: np.ndarray
    metric: np.ndarray  # Its rows are directions in whitened space: the least normal first, and longest.
    centers: np.ndarray  # Of the radial functions, whitened.

    def whiten(self, positions: np.ndarray) -> np.ndarray:
        return (positions - self.mean) @ self.inverse_factor.T

    def compute_matrix(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features (feature, position), the first one constant, and a standard normal's log density."""
        deviations, dimension = np.ascontiguousarray((positions - self.mean).T), len(self.mean)
        z, ones = self.inverse_factor @ deviations, np.ones((1, len(positions)))
        stretched, quartic_dimension = self.metric @ z, min(dimension, MAX_QUARTIC_DIMENSION)
        quadratic_terms, quartic_terms = _list_quadratic_terms(dimension), _list_quartic_terms(quartic_dimension)
        sizes = quadratic_terms.shape[1], quartic_terms.shape[1], len(KNOTS) * dimension, len(self.centers)
        matrix = np.empty((sum(sizes), len(positions)))
        quadratic, quartic, splines, radial = np.split(matrix, np.cumsum(sizes[:-1]))

        factors = np.concatenate([ones, z]) * math.sqrt(QUADRATIC_SCALE)
        np.multiply(factors[quadratic_terms[0]], factors[quadratic_terms[1]], out=quadratic)
        quadratic[0] = INTERCEPT_SCALE
        leading = stretched[:quartic_dimension] / np.linalg.norm(self.metric[:quartic_dimension], axis=1)[:, None]
        factors = np.concatenate([ones, leading]) * QUARTIC_SCALE**0.25
        pairs = (factors[:, None] * factors).reshape(len(factors) ** 2, -1)
        np.multiply(pairs[quartic_terms[0]], pairs[quartic_terms[1]], out=quartic)
        marginal = deviations / np.linalg.norm(self.factor, axis=1)[:, None]
        np.sqrt(1 + np.square(marginal - KNOTS[:, None, None]).reshape(splines.shape), out=splines)
        length, centers = SQUARED_RADIAL_LENGTH * dimension, self.centers @ self.metric.T
        terms = np.column_stack([-2 * centers, length + np.square(centers).sum(1), np.ones(len(centers))])
        powers = np.concatenate([stretched, ones, np.square(stretched).sum(0, keepdims=True)])
        np.sqrt(np.matmul(terms * (RADIAL_SCALE**2 / length), powers, out=radial), out=radial)
        return matrix, -np.square(z).sum(0) / 2


@functools.cache
def _list_quadratic_terms(dimension: int) -> np.ndarray:
    """Pairs of indices into 1 followed by the coordinates, shaped (2, term)."""
    return np.array(np.triu_indices(dimension + 1))


@functools.cache
def _list_quartic_terms(dimension: int) -> np.ndarray:
    """The terms of degree 3 and 4, as pairs of indices into all products of two such factors."""
    terms = np.array([term for term in combinations_with_replacement(range(dimension + 1), 4) if term[1]]).T
    return terms[::2] * (dimension + 1) + terms[1::2]
