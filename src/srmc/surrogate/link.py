"""The coordinates that a mode is fitted in.

A sampler's coordinate for a bounded parameter is a log or a logit. That bends a linear ridge, and skews a likelihood
that presses against a bound. So the fit undoes it, except where the draws are clearly more normal with it.
"""

from typing import NamedTuple, Self

import numpy as np

from srmc.surrogate.mixture import compute_covariance_factor

MIN_LOG_GAIN = 0.25  # In nats per draw, for keeping a log or a logit. A uniform's logit gains 0.16.


class Link(NamedTuple):
    bound_counts: np.ndarray  # For each coordinate: 1 to undo a log, 2 to undo a logit, and 0 to keep it.
    median: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, bound_counts: np.ndarray) -> Self:
        def compute_entropy(link: Self) -> float:
            linked, log_jacobians = link.apply(points)
            log_volume = np.linalg.slogdet(compute_covariance_factor(linked - linked.mean(0)))[1]
            return log_volume - log_jacobians.mean() - MIN_LOG_GAIN * np.count_nonzero(link.bound_counts)

        median = np.median(points, 0)
        best = min(cls(bound_counts, median), cls(0 * bound_counts, median), key=compute_entropy)
        entropy = compute_entropy(best)
        for index in np.flatnonzero(bound_counts):
            counts = best.bound_counts.copy()
            counts[index] = bound_counts[index] - counts[index]
            if (new_entropy := compute_entropy(cls(counts, median))) < entropy:
                best, entropy = cls(counts, median), new_entropy
        return best

    def apply(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the linked coordinates and their log Jacobians."""
        linked, log_jacobians = positions.copy(), np.zeros(len(positions))
        if (columns := self.bound_counts == 1).any():  # A softplus: above its median, a scale stays a logarithm.
            shifted = positions[:, columns] - self.median[columns]
            linked[:, columns] = softplus = _compute_softplus(shifted)
            log_jacobians += (shifted - softplus).sum(1)
        if (columns := self.bound_counts == 2).any():
            logits = positions[:, columns] * self._get_signs(columns)
            softplus = _compute_softplus(logits)
            linked[:, columns] = np.exp(logits - softplus)
            log_jacobians += (logits - 2 * softplus).sum(1)
        return linked, log_jacobians

    def invert(self, linked: np.ndarray) -> np.ndarray:
        """A row outside the bounds is not finite."""
        positions = linked.copy()
        if (columns := self.bound_counts == 1).any():
            positions[:, columns] += self.median[columns] + np.log(-np.expm1(-linked[:, columns]))
        if (columns := self.bound_counts == 2).any():
            positions[:, columns] = np.log(linked[:, columns] / (1 - linked[:, columns])) * self._get_signs(columns)
        return positions

    def _get_signs(self, columns: np.ndarray) -> np.ndarray:
        """They put the nearer bound at zero, where floats are densest."""
        return np.where(self.median[columns] > 0, -1, 1)


def _compute_softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
