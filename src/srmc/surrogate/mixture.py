"""A mixture of Student t distributions. The constants are empirical."""

import math
from typing import NamedTuple, Self

import numpy as np

from srmc.surrogate.weights import compute_log_sum

DEGREES_OF_FREEDOM = 6.0
ITERATION_COUNT = 10  # Of expectation maximization.
MIN_VARIANCE = 1e-12  # Of a component, relative to all points.


class StudentMixture(NamedTuple):
    log_weights: np.ndarray  # (component,)
    centers: np.ndarray  # (component, d)
    factors: np.ndarray  # (component, d, d). A draw is its center plus its factor times a spherical t.

    @classmethod
    def fit(cls, points: np.ndarray, component_count: int, rng: np.random.Generator) -> Self:
        """Fit normal components to equally weighted points. So the result has heavier tails than they have."""
        (count, dimension), center = points.shape, points.mean(0)
        root = compute_covariance_factor(points - center)
        z = np.linalg.solve(root, (points - center).T)
        seeds = z[:, rng.choice(count, component_count, replace=False)].T
        logits = seeds @ z - np.square(seeds).sum(1)[:, None] / 2
        for _ in range(ITERATION_COUNT if component_count > 1 else 1):
            responsibilities = np.exp(logits - logits.max(0))
            responsibilities /= responsibilities.sum(0)
            responsibilities = responsibilities[responsibilities.sum(1) > min(dimension + 1, count / 2)]
            sizes = responsibilities.sum(1)
            means = responsibilities @ z.T / sizes[:, None]
            deviations = z - means[..., None]
            covariances = (deviations * responsibilities[:, None]) @ deviations.mT / sizes[:, None, None]
            factors = np.linalg.cholesky(covariances + MIN_VARIANCE * np.eye(dimension))
            offsets = np.linalg.inv(factors) @ deviations
            log_scales = np.log(sizes) - np.linalg.slogdet(factors)[1]
            logits = log_scales[:, None] - np.einsum("kdn,kdn->kn", offsets, offsets) / 2
        return cls(np.log(sizes / sizes.sum()), center + means @ root.T, root @ factors)

    def compute_offsets(self, positions: np.ndarray) -> np.ndarray:
        """Whitened by each component, shaped (component, d, position)."""
        return np.linalg.inv(self.factors) @ (np.ascontiguousarray(positions.T) - self.centers[..., None])

    def compute_component_log_densities(self, offsets: np.ndarray) -> np.ndarray:
        """Weights included, shaped (component, position)."""
        dimension, degrees = self.centers.shape[1], DEGREES_OF_FREEDOM
        constant = math.lgamma((degrees + dimension) / 2) - math.lgamma(degrees / 2)
        constant -= dimension / 2 * math.log(degrees * math.pi)
        log_scales = self.log_weights + constant - np.linalg.slogdet(self.factors)[1]
        squared_norms = np.einsum("kdn,kdn->kn", offsets, offsets)
        return log_scales[:, None] - (degrees + dimension) / 2 * np.log1p(squared_norms / degrees)

    def compute_log_density(self, positions: np.ndarray) -> np.ndarray:
        return compute_log_sum(self.compute_component_log_densities(self.compute_offsets(positions)))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        labels = rng.choice(len(self.centers), count, p=np.exp(self.log_weights))
        positions = rng.standard_normal((count, self.centers.shape[1]))
        positions *= np.sqrt(DEGREES_OF_FREEDOM / rng.chisquare(DEGREES_OF_FREEDOM, (count, 1)))
        for label, (center, factor) in enumerate(zip(self.centers, self.factors, strict=True)):
            positions[labels == label] = center + positions[labels == label] @ factor.T
        return positions


def compute_covariance_factor(deviations: np.ndarray) -> np.ndarray:
    """The Cholesky factor of the rows' second moments. It is invertible even if they are degenerate."""
    scale = np.maximum(np.sqrt(np.square(deviations).mean(0)), np.finfo(float).tiny ** 0.25)
    standardized = deviations / scale
    correlation = standardized.T @ standardized / len(deviations)
    return scale[:, None] * np.linalg.cholesky(correlation + MIN_VARIANCE * np.eye(len(scale)))
