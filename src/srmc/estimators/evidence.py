"""The log evidence from batch sums, each with the shape (quantity, chain, batch), and from annealing weights."""

import numpy as np

from srmc.estimators.mcse import Estimate, estimate_batch_mean, estimate_sample_mean
from srmc.estimators.unseen_mass import compute_unseen_mass


@np.errstate(all="ignore")
def estimate_log_product(sums: np.ndarray, sizes: np.ndarray, powers: np.ndarray | float = 1.0) -> Estimate:
    """Estimate Σ power·log(mean). The terms are correlated, so they are linearized and added within each batch."""
    draw_count = sums.shape[1] * sizes.sum()
    means = sums.sum((1, 2)) / draw_count
    linearized_sums = np.einsum("k,kcb->cb", powers / means, sums)
    (linearized_mean,), (error,) = estimate_batch_mean(linearized_sums[None], sizes)
    max_deviation = np.abs(linearized_sums - linearized_mean * sizes).max()
    return Estimate(np.sum(powers * np.log(means)), _allow_for_unseen_mass(error, draw_count, max_deviation))


@np.errstate(all="ignore")
def estimate_log_mean_weight(log_weights: np.ndarray) -> Estimate:
    """Estimate the log of the mean of independent weights."""
    max_log_weight = np.nan_to_num(log_weights.max(), neginf=0)
    (mean,), (error,) = estimate_sample_mean(np.exp(log_weights - max_log_weight)[None, None])
    log_error = _allow_for_unseen_mass(error / mean, len(log_weights), 1 / mean - 1)
    return Estimate(max_log_weight + np.log(mean), log_error)


def _allow_for_unseen_mass(error: float, draw_count: int, max_deviation: float) -> float:
    """Bound `error` below. The target's unseen mass adds that fraction to the evidence, and a replica's unseen mass
    is assumed to have the largest observed weight.
    """
    return float(np.maximum(error, compute_unseen_mass(draw_count) * (1 + max_deviation)))
