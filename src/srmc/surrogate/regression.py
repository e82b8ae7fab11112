"""A ridge regression of the log density on the position, near one mode. The constants are empirical."""

import math
from typing import NamedTuple, Self

import numpy as np

from srmc.surrogate.features import INTERCEPT_SCALE, Features
from srmc.surrogate.mixture import StudentMixture, compute_covariance_factor

MAX_POINT_COUNT = 4096  # The latest are used.
MAX_CENTER_COUNT, POINTS_PER_CENTER = 128, 3
PENALTIES, MIN_PENALTY_ULPS = np.geomspace(1e-9, 1e3, 25), 10
DEGREES_OF_FREEDOM_FACTOR, MIN_RESIDUAL_FRACTION = 1.2, 1e-3  # Against cross-validation's tendency to overfit.
# A point's weight falls beyond the typical set: on this scale of log density, and of squared sds per dimension.
DEFICIT_SCALE, DISTANCE_SCALE, MIN_COUNTED_WEIGHT = 3.0, 10.0, 0.1
SPURIOUS_DEPTH, MIN_SPURIOUS_ERROR = 8.0, 3.0  # Of a prediction at a point whose weight was too low to constrain it.
MAX_METRIC_UPDATE_COUNT, MAX_ERROR_RATIO, SUFFICIENT_ERROR = 3, 0.9, 0.02
METRIC_POINT_COUNT, DIFFERENCE_STEP, MIN_METRIC_VARIANCE = 128, 0.01, 0.01
PERTURBATION_COUNT, MAX_IGNORED_VARIANCE = 6, 2.0
MIN_FEASIBILITY, INFEASIBLE_PENALTY, FEASIBILITY_ERROR = 0.3, 10.0, 0.2
BLOCK_MAX_ELEMENTS = 2**18  # Of the features. It bounds their memory.


def compute_typical_depth(dimension: int) -> float:
    """How far below its peak the log density of a normal has nearly all of its mass."""
    return dimension / 2 + 2 * math.sqrt(dimension)


def _weigh_distances(squared_norms: np.ndarray, dimension: int) -> np.ndarray:
    return 1 / (1 + np.square(squared_norms / (DISTANCE_SCALE * (dimension + 4))))


class Regression(NamedTuple):
    features: Features
    coefficients: np.ndarray  # The estimate, then some draws of its error.
    error: float  # The weighted root mean square, by generalized cross-validation.
    feasibility: np.ndarray | None = None  # Coefficients for the probability that the density is not zero.

    @classmethod
    def fit(
        cls,
        positions: np.ndarray,
        values: np.ndarray,
        typical: np.ndarray,
        previous: Self | None,
        rng: np.random.Generator,
    ) -> Self:
        """`typical` holds approximate draws of the mode. `previous` is any earlier fit in the same coordinates."""
        is_finite = np.isfinite(values)
        positions, values = positions[is_finite][-MAX_POINT_COUNT:], values[is_finite][-MAX_POINT_COUNT:]
        dimension, mean = positions.shape[1], typical.mean(0)
        factor = compute_covariance_factor(typical - mean)
        features = Features(mean, factor, np.linalg.inv(factor), np.eye(dimension), np.zeros((0, dimension)))
        z, edge = features.whiten(positions), values.max() - compute_typical_depth(dimension)
        weights = 1 / (1 + np.square(np.maximum(edge - values, 0) / DEFICIT_SCALE))
        weights *= _weigh_distances(np.square(z).sum(1), dimension)
        count = min(MAX_CENTER_COUNT, int(weights.sum()) // POINTS_PER_CENTER)
        if count:
            features = features._replace(centers=z[rng.choice(len(z), count, False, weights / weights.sum())])
        points = typical[:: math.ceil(len(typical) / METRIC_POINT_COUNT)]

        def solve(source: Self | None) -> Self:
            metric = source.fit_metric(features, points) if source else features.metric
            return cls.solve(features._replace(metric=metric), positions, values, weights, rng)

        best = solve(previous)
        for _ in range(MAX_METRIC_UPDATE_COUNT):
            if (error := best.error) < SUFFICIENT_ERROR:
                break
            best = min(best, solve(best), key=lambda regression: regression.error)
            if best.error > MAX_ERROR_RATIO * error:
                break
        excess = best.predict(positions) - values
        is_spurious = (values + excess > edge - SPURIOUS_DEPTH) & (excess > MIN_SPURIOUS_ERROR)
        if not (is_spurious := is_spurious & (weights < MIN_COUNTED_WEIGHT)).any():
            return best
        return cls.solve(best.features, positions, values, np.fmax(weights, is_spurious / excess), rng)

    @classmethod
    def solve(
        cls,
        features: Features,
        positions: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """Use the penalty with the least generalized cross-validation error."""
        matrix, offset = features.compute_matrix(positions)
        level, count = np.average(values - offset, weights=weights**2), max(np.sum(weights > MIN_COUNTED_WEIGHT), 1)
        matrix, response = matrix * weights, (values - offset - level) * weights
        eigenvalues, vectors = np.linalg.eigh(matrix @ matrix.T)
        eigenvalues = np.maximum(eigenvalues, 0)
        penalties = np.maximum(PENALTIES, MIN_PENALTY_ULPS * np.finfo(float).eps * eigenvalues[-1])
        inverses = 1 / (eigenvalues + penalties[:, None])
        solutions = (matrix @ response @ vectors * inverses) @ vectors.T
        fractions = np.maximum(1 - DEGREES_OF_FREEDOM_FACTOR * (inverses @ eigenvalues) / count, MIN_RESIDUAL_FRACTION)
        variances = np.square(solutions @ matrix - response).sum(1) / count / fractions**2
        best = variances.argmin()
        noise = rng.standard_normal((PERTURBATION_COUNT, len(vectors))) * np.sqrt(variances[best] * inverses[best])
        solutions[best, 0] += level / INTERCEPT_SCALE
        return cls(features, np.r_[solutions[best : best + 1], noise @ vectors.T], math.sqrt(variances[best]))

    def with_feasibility(self, positions: np.ndarray, is_feasible: np.ndarray, rng: np.random.Generator) -> Self:
        """Learn where the density is zero. That is never exact, so the result has at least a fixed `error`."""
        offsets = -np.square(self.features.whiten(positions)).sum(1) / 2
        weights = _weigh_distances(-2 * offsets, positions.shape[1])
        indicator = self.solve(self.features, positions, is_feasible + offsets, weights, rng)
        return self._replace(feasibility=indicator.coefficients[0], error=max(self.error, FEASIBILITY_ERROR))

    def predict(self, positions: np.ndarray, is_cautious: bool = True) -> np.ndarray:
        """A cautious prediction is lower where it is uncertain."""
        values = []
        for block in np.array_split(positions, 1 + len(positions) * self.coefficients.shape[1] // BLOCK_MAX_ELEMENTS):
            matrix, offset = self.features.compute_matrix(block)
            products = self.coefficients @ matrix
            penalty = np.maximum(np.square(products[1:]).mean(0) - MAX_IGNORED_VARIANCE, 0) if is_cautious else 0
            if self.feasibility is not None and is_cautious:
                penalty += INFEASIBLE_PENALTY * np.clip(1 - self.feasibility @ matrix / MIN_FEASIBILITY, 0, 1)
            values.append(offset + products[0] - penalty)
        return np.concatenate(values)

    def fit_metric(self, features: Features, points: np.ndarray) -> np.ndarray:
        """For `features`, stretch the directions in which this gradient is not linear (Radhakrishnan et al. 2024)."""
        stencil = points + DIFFERENCE_STEP * np.r_[features.factor.T, [0 * features.mean]][:, None]
        values = self.predict(stencil.reshape(-1, points.shape[1]), is_cautious=False).reshape(stencil.shape[:2])
        gradients = np.nan_to_num(values[:-1] - values[-1], posinf=0, neginf=0).T
        design = np.c_[features.whiten(points), np.ones(len(points))]
        _, sds, axes = np.linalg.svd(gradients - design @ np.linalg.lstsq(design, gradients)[0], full_matrices=False)
        return np.sqrt(np.nan_to_num(sds**2 / np.mean(sds**2), nan=1) + MIN_METRIC_VARIANCE)[:, None] * axes

    def approximate(self) -> StudentMixture | None:
        """Laplace's approximation, by a Newton step on central differences. None if the curvature is not negative."""
        mean, factor, dimension = self.features.mean, self.features.factor, len(self.features.mean)
        steps = (factor.T[:, None] + factor.T).reshape(-1, dimension) / 2
        values = self.predict(mean + np.r_[steps, -steps, [0 * mean]], is_cautious=False)
        forward, backward = (values[:-1] - values[-1]).reshape(2, dimension, dimension)
        diagonal = -np.diag(forward + backward)
        precision = -2 * (forward + backward) - (diagonal[:, None] + diagonal) / 2
        curvatures, axes = np.linalg.eigh(np.nan_to_num(precision, posinf=0, neginf=0))
        if not curvatures[0] > 0:
            return None
        root = factor @ axes / np.sqrt(curvatures)
        center = mean + root @ (np.diag(forward - backward) / 2 @ axes / np.sqrt(curvatures))
        return StudentMixture(np.zeros(1), center[None], root[None])
