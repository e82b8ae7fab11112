"""Temperatures at equal steps of the barrier, which is the sum of the swaps' rejection rates (Syed et al. 2022)."""

from statistics import NormalDist

import numpy as np

LADDER_SIZES = 3, 5, 8, 12, 18, 27, 40, 60, 90, 135, 200  # Few, since each size is compiled.
TEMPERATURES_PER_BARRIER = 1.8  # Just below the optimum of 2 in Syed et al., since the size is then rounded up.
MIN_REJECTION_RATE, MAX_REJECTION_RATE = 1e-3, 0.995  # They keep each step of the barrier positive and finite.
PREDICTED_BETAS = np.r_[0, np.geomspace(1e-16, 1, 161)]


def choose_temperature_count(barrier: float) -> int:
    return next((size for size in LADDER_SIZES if size >= 1 + TEMPERATURES_PER_BARRIER * barrier), LADDER_SIZES[-1])


def compute_cumulative_barrier(rejection_rates: np.ndarray) -> np.ndarray:
    """The barrier up to each level. A rejection rate saturates at 1, which is inverted as for a normal log ratio."""
    levels = (1 + np.clip(rejection_rates, MIN_REJECTION_RATE, MAX_REJECTION_RATE)) / 2
    return np.r_[0, np.cumsum([NormalDist().inv_cdf(level) for level in levels])] * np.sqrt(2 / np.pi)


def predict_cumulative_barrier(means: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """At `PREDICTED_BETAS`, between a normal reference with these `means` and `sds` and a standard normal target."""
    precisions = sds**-2

    def compute_log_ratio_sd(beta: float) -> float:
        variances = 1 / (beta + (1 - beta) * precisions)
        slopes = means * precisions * variances  # Of the log ratio, which is quadratic, at the tempered mean.
        return np.sqrt(np.sum(((1 - precisions) * variances) ** 2 / 2 + slopes**2 * variances))

    log_ratio_sds = [*map(compute_log_ratio_sd, (PREDICTED_BETAS[1:] + PREDICTED_BETAS[:-1]) / 2)]
    return np.r_[0, np.cumsum(np.diff(PREDICTED_BETAS) * log_ratio_sds)] / np.sqrt(np.pi)


def space_betas(betas: np.ndarray, cumulative_barrier: np.ndarray, count: int, beta_scale: float) -> np.ndarray:
    """`count` values from 0 to 1. The barrier is interpolated as linear in β below `beta_scale`, and in log β above."""
    targets = np.linspace(0, cumulative_barrier[-1], count)
    spaced = np.interp(targets, cumulative_barrier, np.log1p(betas / beta_scale))
    return np.r_[beta_scale * np.expm1(spaced[:-1]), 1.0]


def find_nearest_betas(old_betas: np.ndarray, new_betas: np.ndarray) -> np.ndarray:
    """For each new β, the index of the nearest old one on a log scale. The old ones are positive."""
    return np.searchsorted(np.sqrt(old_betas[1:] * old_betas[:-1]), new_betas)
