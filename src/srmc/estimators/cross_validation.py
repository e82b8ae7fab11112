"""Selects among fitted control variates by their held-out residuals, and gives the MCSE of the selected fit.

The chains are concatenated and a fold is a long contiguous range, so few held-out draws are correlated with a training
draw. The constants are empirical.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from srmc.estimators.mcse import Estimate, compute_batch_edges, estimate_batch_mean

FOLD_COUNT = 8
MAX_OUTERMOST_DRAW_COUNT = 8
EXTRAPOLATION_ERROR_WEIGHT = 0.03  # Of its square in the selection cost: enough to reject unstable extrapolation.


def argsort_by_radius(position: np.ndarray) -> np.ndarray:
    """Return the indices of the draws (coordinate, draw) by decreasing distance from the origin."""
    return np.argsort(-np.einsum("dn,dn->n", position, position), kind="stable")


def find_outermost_draws(position: np.ndarray) -> np.ndarray:
    """Return the indices of the draws farthest from the origin. Holding them out measures extrapolation error."""
    return argsort_by_radius(position)[: min(MAX_OUTERMOST_DRAW_COUNT, position.shape[1] // FOLD_COUNT)]


class CandidateFit(NamedTuple):
    """One fit of each quantity. The first axis of every array is the quantity."""

    value: np.ndarray  # Of the fit to all draws.
    residual_sums: np.ndarray  # By batch, with the control variate fitted without that batch's fold.
    extrapolation_error: np.ndarray  # The change of `value` if the outermost draws are held out.
    coefficients: np.ndarray
    length_scale: np.ndarray


class Batches:
    """The batches of an MCSE, indexed along the concatenated chains."""

    def __init__(self, chain_count: int, draw_count: int) -> None:
        self.chain_count = chain_count
        self.sizes = np.tile(np.diff(compute_batch_edges(chain_count, draw_count)), chain_count)
        self.edges = np.r_[0, np.cumsum(self.sizes)]

    def compute_sums(self, values: np.ndarray) -> np.ndarray:
        """Reduce (quantity, draw) to (quantity, batch)."""
        return values if len(self.sizes) == values.shape[1] else np.add.reduceat(values, self.edges[:-1], 1)

    def estimate_mean(self, sums: np.ndarray) -> Estimate:
        sums_by_chain = sums.reshape(len(sums), self.chain_count, -1)
        return estimate_batch_mean(sums_by_chain, self.sizes[: sums_by_chain.shape[2]])

    def compute_cost(self, fit: CandidateFit) -> np.ndarray:
        """Return an estimate of each quantity's squared error that has less variance than the squared MCSE."""
        deviations = (fit.residual_sums - fit.value[:, None] * self.sizes) / self.edges[-1]
        cost = np.einsum("qb,qb->q", deviations, deviations) + EXTRAPOLATION_ERROR_WEIGHT * fit.extrapolation_error**2
        return np.where(np.isnan(cost), np.inf, cost)

    def select_fit(self, candidates: Iterable[CandidateFit]) -> CandidateFit:
        """Return each quantity's candidate of least cost. Only two candidates are in memory at a time."""
        remaining = iter(candidates)
        selected = CandidateFit(*map(np.array, next(remaining)))
        min_cost = self.compute_cost(selected)
        for candidate in remaining:
            cost = self.compute_cost(candidate)
            is_better = cost < min_cost
            if is_better.any():
                for destination, source in zip((*selected, min_cost), (*candidate, cost), strict=True):
                    destination[is_better] = source[is_better]
        return selected

    def compute_held_out_error(self, fit: CandidateFit) -> np.ndarray:
        """Combine the MCSE of the held-out mean with its distance from `fit.value`, which estimates the bias."""
        value, error = self.estimate_mean(fit.residual_sums)
        return np.hypot(error, fit.value - value)

    def compute_estimate(self, fit: CandidateFit) -> Estimate:
        return Estimate(fit.value, np.hypot(self.compute_held_out_error(fit), fit.extrapolation_error))
