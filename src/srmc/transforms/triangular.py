"""The transform that warm-up learns: a sparse triangular map. This is its data, which `NativeMap` evaluates.

Each coordinate passes through its tails, and then takes a mean and an sd that depend on earlier coordinates. Ten forms
determine all that. A form is a sum of terms, each a coefficient times two values. Any coefficients give a bijection, so
a poor fit costs only efficiency.
"""

from typing import NamedTuple, Self

import numpy as np

# `conditionals` and `tails` define them. The last four are constants.
LOG_SD, SWITCH, LOG_GAIN, MEAN, CONTRAST, BUMP, EXPONENT, LEFT_POWER, RIGHT_POWER, SKEW = range(FORM_COUNT := 10)
LANE_COUNT = 64  # Of coordinates or points that are evaluated together. Empirical.
MAX_BASIS_DIMENSION = 512  # Empirical: beyond it, a basis costs more in each gradient than it saves.
MAX_EXACT_MISFIT = 1.0  # Empirical: a map with more can keep all chains near its draws, which R-hat does not show.


class Basis(NamedTuple):
    """A dense linear map that follows the triangular one, on the standardized coordinates."""

    matrix: np.ndarray
    inverse: np.ndarray
    log_determinant: np.ndarray  # Shaped (1,).

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        return cls(matrix, np.linalg.inv(matrix), np.linalg.slogdet(matrix[None])[1])


class TriangularMap(NamedTuple):
    """Both w and x are standardized by `center` and `scale`, so w has the units of x.

    Value 0 is the constant 1, and value 1 + i is the standardized x[i]. Value 1 + d + i is its exponential,
    expm1(rates[i] · value) / rates[i], which is linear in a scale if x[i] is its log. With a `basis`, the values are
    the coefficients of its vectors.
    """

    center: np.ndarray
    scale: np.ndarray
    rates: np.ndarray  # 0 if no term uses the exponential.
    order: np.ndarray  # Of the coordinates: each depends only on earlier ones.
    term_starts: np.ndarray  # (d + 1,): where the terms of each entry of `order` begin.
    terms: np.ndarray  # (term, 3): the form, and the indices of the two values.
    coefficients: np.ndarray
    basis: Basis | None = None
    centering: "TriangularMap | None" = None  # It follows this map and its basis.
    misfit: float = 0.0  # At the draws that it was fitted to. See `measure_misfit`.

    def list_scale_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the coordinate, the parent and the coefficient of each term that changes an sd."""
        forms, values, _ = self.terms.T
        is_scale_term = (forms <= SWITCH) & (values > 0)
        coordinates = np.repeat(self.order, np.diff(self.term_starts))
        return (
            coordinates[is_scale_term],
            (values[is_scale_term] - 1) % len(self.order),
            self.coefficients[is_scale_term],
        )

    def compute_scale_strengths(self) -> np.ndarray:
        """How much each coordinate changes the sds of all others."""
        _, parents, coefficients = self.list_scale_terms()
        return np.bincount(parents, coefficients**2, len(self.order))

    def list_children(self, parent: int) -> np.ndarray:
        """The coordinates whose sd it changes."""
        children, parents, _ = self.list_scale_terms()
        return children[parents == parent]

    def compute_tail_signs(self) -> np.ndarray:
        """Return 1 for each coordinate whose right tail is the longer one, and -1 for the others."""
        forms, coordinates = self.terms[:, 0], np.repeat(self.order, np.diff(self.term_starts))
        excesses = self.coefficients * ((forms == RIGHT_POWER) * 1.0 + (forms == SKEW) - (forms == LEFT_POWER))
        return np.where(np.bincount(coordinates, excesses) > 0, 1, -1)
