"""A normalized density fitted to draws of a flat position, for `reference_check`. The constants are empirical."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from srmc.targets.parameters import Parameters

KNOT_SCORES = np.linspace(-2.5, 2.5, 11)  # The normal scores at which the marginals are interpolated.
SCALE_QUANTILES = 0.1, 0.9  # Their distance is the scale of a coordinate.
KNOT_SEPARATION = 1e-6  # Per unit of normal score. It keeps the knots strictly increasing if draws repeat.
PSEUDOCOUNT = 0.5  # Per level of a discrete variable.
MAX_CORRELATED_DIMENSION = 256
MIN_DRAWS_PER_DIMENSION = 4  # For estimating the correlation matrix.
MIN_CORRELATION_Z_SCORE = 5  # If no correlation has so many standard errors, the coordinates are independent.
CHOLESKY_JITTER = 1e-9  # Added to the diagonal of the correlation matrix.


@dataclass(frozen=True)
class GaussianCopula:
    """A Gaussian copula for the continuous coordinates, and independent discrete variables.

    Each continuous coordinate maps to its normal score by `arcsinh` and then by linear interpolation between quantiles.
    """

    parameters: Parameters
    center: np.ndarray
    scale: np.ndarray
    knots: np.ndarray  # (knot, coordinate)
    cholesky: np.ndarray | None  # Of the correlation matrix of the normal scores. None for the identity.
    probabilities: dict[str, np.ndarray]  # For each discrete parameter, (level, variable).

    @classmethod
    def fit(cls, parameters: Parameters, draws: np.ndarray) -> Self:
        continuous = draws[:, : parameters.unconstrained_layout.size]
        low, center, high = np.quantile(continuous, [SCALE_QUANTILES[0], 0.5, SCALE_QUANTILES[1]], axis=0)
        scale = np.where(high > low, high - low, 1)
        compressed = np.arcsinh((continuous - center) / scale)
        knots = np.quantile(compressed, [*map(NormalDist().cdf, KNOT_SCORES)], axis=0)
        knots += KNOT_SEPARATION * KNOT_SCORES[:, None]
        probabilities = {
            name: (one_hot.sum(0) + PSEUDOCOUNT) / (len(draws) + PSEUDOCOUNT * one_hot.shape[1])
            for name, one_hot in _get_one_hot_arrays(parameters, draws).items()
        }
        normal_scores = _interpolate_columns(compressed, knots, KNOT_SCORES[:, None])[0]
        return cls(parameters, center, scale, knots, _fit_correlation_factor(normal_scores), probabilities)

    def draw_positions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        normal_scores = rng.standard_normal((count, len(self.center)))
        if self.cholesky is not None:
            normal_scores = normal_scores @ self.cholesky.T
        compressed = _interpolate_columns(normal_scores, KNOT_SCORES[:, None], self.knots)[0]
        columns = [self.center + self.scale * np.sinh(compressed)]
        for name, probabilities in self.probabilities.items():
            uniforms = rng.random((count, 1, probabilities.shape[1]))
            levels = (uniforms > probabilities.cumsum(0)[:-1]).sum(1)
            columns.append(self.parameters.discrete[name].to_one_hot(levels).reshape(count, -1))
        return np.column_stack(columns)

    def compute_log_prob(self, positions: np.ndarray) -> np.ndarray:
        standardized = (positions[:, : len(self.center)] - self.center) / self.scale
        normal_scores, derivatives = _interpolate_columns(np.arcsinh(standardized), self.knots, KNOT_SCORES[:, None])
        total = np.log(derivatives / (self.scale * np.hypot(1, standardized) * math.sqrt(2 * math.pi))).sum(1)
        if self.cholesky is not None:
            normal_scores = normal_scores @ np.linalg.inv(self.cholesky).T
            total -= np.log(np.diag(self.cholesky)).sum()
        for name, one_hot in _get_one_hot_arrays(self.parameters, positions).items():
            total += (one_hot * np.log(self.probabilities[name])).sum((1, 2))
        return total - (normal_scores**2).sum(1) / 2


def _fit_correlation_factor(normal_scores: np.ndarray) -> np.ndarray | None:
    draw_count, dimension = normal_scores.shape
    if not 1 < dimension <= min(MAX_CORRELATED_DIMENSION, draw_count / MIN_DRAWS_PER_DIMENSION):
        return None
    correlation = np.nan_to_num(np.corrcoef(normal_scores.T))
    np.fill_diagonal(correlation, 1)
    identity = np.eye(dimension)
    is_significant = np.abs(correlation - identity).max() > MIN_CORRELATION_Z_SCORE / math.sqrt(draw_count)
    return np.linalg.cholesky(correlation + CHOLESKY_JITTER * identity) if is_significant else None


def _get_one_hot_arrays(parameters: Parameters, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Return an array (position, level, variable) for each discrete parameter. A binary one gets both levels."""
    arrays = parameters.discrete_layout.split(positions[:, parameters.unconstrained_layout.size :])
    return {
        name: np.concatenate([1 - array, array], 1) if array.shape[1] == 1 else array for name, array in arrays.items()
    }


def _interpolate_columns(values: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's piecewise linear map at `values`, and its derivative. The end segments are unbounded."""
    inputs, outputs = np.broadcast_arrays(inputs, outputs)
    segment_indices = sum(values > knot for knot in inputs[1:-1])
    index = segment_indices, np.arange(values.shape[1])
    derivatives = (np.diff(outputs, axis=0) / np.diff(inputs, axis=0))[index]
    return outputs[index] + derivatives * (values - inputs[index]), derivatives
