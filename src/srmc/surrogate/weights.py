"""Importance weights, as logarithms."""

import math

import numpy as np

RANK_GROWTH = 1.5  # Between the clipping levels that are tried.


def compute_log_sum(log_values: np.ndarray) -> np.ndarray:
    """Along the first axis. SciPy's `logsumexp` takes ten times as long."""
    maximum = np.maximum(log_values.max(0, initial=-np.inf), np.finfo(float).min)
    return maximum + np.log(np.exp(log_values - maximum).sum(0))


def compute_ess(log_weights: np.ndarray) -> float:
    if not np.isfinite(maximum := log_weights.max(initial=-np.inf)):
        return 0.0
    weights = np.exp(log_weights - maximum)
    return float(weights.sum() ** 2 / (weights @ weights))


def scale_to_ess(log_weights: np.ndarray) -> np.ndarray:
    """Make their sum equal to their ESS, so that sets of weights can be pooled."""
    ess = compute_ess(log_weights)
    return log_weights - compute_log_sum(log_weights) + math.log(ess) if ess else log_weights


def clip_weights(log_weights: np.ndarray, min_ess: float) -> np.ndarray:
    """Clip the largest until the ESS is `min_ess`, and apply `scale_to_ess`."""
    levels, rank, clipped = np.sort(log_weights[np.isfinite(log_weights)])[::-1], 0, log_weights
    while rank < len(levels) - 1 and compute_ess(clipped) < min_ess:
        rank = min(1 + int(RANK_GROWTH * rank), len(levels) - 1)
        clipped = np.minimum(log_weights, levels[rank])
    return scale_to_ess(clipped)


def resample(positions: np.ndarray, log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling. At least one weight must be positive."""
    cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
    return positions[np.searchsorted(cumulative, (np.arange(count) + rng.random()) / count * cumulative[-1])]
