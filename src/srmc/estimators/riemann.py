"""Riemann sums over sorted draws in one dimension (Philippe and Robert 2001)."""

import numpy as np

from srmc.estimators.cross_fitting import split_range
from srmc.estimators.cross_validation import FOLD_COUNT
from srmc.estimators.mcse import Estimate


def estimate_riemann_sum(values: np.ndarray, position: np.ndarray, score: np.ndarray) -> Estimate:
    """Estimate the mean of each row of `values`. The error is the variance and bias of a jackknife over the folds."""
    nodes, first_indices, node_indices = np.unique(position, return_index=True, return_inverse=True)

    def compute_sum(indices: np.ndarray) -> np.ndarray:
        counts = np.bincount(node_indices[indices], minlength=len(nodes))
        occupied = np.flatnonzero(counts)
        widths = np.diff(nodes[occupied])
        node_scores = score[first_indices[occupied]]
        # The log density is the integral of the score.
        log_density = np.r_[0, np.cumsum(widths * (node_scores[1:] + node_scores[:-1]) / 2)][:-1]
        weights = np.zeros(len(nodes))
        weights[occupied[:-1]] = widths * np.exp(log_density - log_density.max(initial=0)) / counts[occupied[:-1]]
        return values[:, indices] @ weights[node_indices[indices]] / (weights @ counts)

    all_indices = np.arange(len(position))
    value = compute_sum(all_indices)
    replicates = np.array(
        [compute_sum(np.delete(all_indices, fold)) for fold in split_range(len(position), FOLD_COUNT)]
    )
    inflation = len(replicates) - 1
    bias = inflation * (replicates.mean(0) - value)
    return Estimate(value, np.sqrt(inflation * replicates.var(0) + bias**2))
