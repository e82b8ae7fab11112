"""The Monte Carlo standard error (MCSE) of a mean of autocorrelated draws. The constants are empirical."""

from typing import NamedTuple

import numpy as np

from srmc.types import PyTree

TARGET_TOTAL_BATCH_COUNT, MAX_TOTAL_BATCH_COUNT = 512, 4096  # Over all chains. The minimum per chain has priority.
TARGET_BATCHES_PER_CHAIN, MIN_BATCHES_PER_CHAIN = 32, 8
BLOCK_MAX_ELEMENTS = 2**21
MIN_DRAW_COUNT = 4  # Per chain. With fewer, the MCSE is NaN.
NORMAL_KURTOSIS = 3  # Exact.
OUTLIER_GAIN, OUTLIER_DECAY_EXPONENT = 4, 5  # Calibrated on skewed and heavy-tailed targets.


class Estimate(NamedTuple):
    """A value and its Monte Carlo standard error (MCSE), which is NaN if unknown.

    Each is a number, an array, or a tree of arrays with the structure of the estimated function's output.
    """

    value: PyTree
    error: PyTree


def choose_batch_count(chain_count: int) -> int:
    """Return the batches per chain. Hundreds of chains require few, as the variance between them gives the MCSE."""
    batches_per_chain = min(TARGET_BATCHES_PER_CHAIN, MAX_TOTAL_BATCH_COUNT // chain_count)
    return max(TARGET_TOTAL_BATCH_COUNT // chain_count, batches_per_chain, MIN_BATCHES_PER_CHAIN)


def compute_batch_edges(chain_count: int, draw_count: int) -> np.ndarray:
    """Return the batch boundaries in a chain. Batching preserves the variance of the mean, and reduces later work."""
    batch_count = min(draw_count, choose_batch_count(chain_count))
    return np.linspace(0, draw_count, batch_count + 1).round().astype(int)


def estimate_batch_mean(sums: np.ndarray, sizes: np.ndarray, allow_for_outliers: bool = True) -> Estimate:
    """Return the mean and its MCSE, from batch sums (quantity, chain, batch) and the draw count of each batch."""
    mean = sums.sum((1, 2)) / (sums.shape[1] * sizes.sum())
    if sizes.sum() < MIN_DRAW_COUNT:
        return Estimate(mean, np.full_like(mean, np.nan))
    deviations = (sums - mean[:, None, None] * sizes) / sizes.mean()
    error = np.sqrt(compute_variance_of_mean(deviations))
    return Estimate(mean, error * _compute_outlier_factor(deviations) if allow_for_outliers else error)


def estimate_sample_mean(series: np.ndarray) -> Estimate:
    edges = compute_batch_edges(*series.shape[1:])
    sums = np.add.reduceat(series, edges[:-1], -1, dtype=float)
    return estimate_batch_mean(sums, np.diff(edges), allow_for_outliers=False)


def split_rows(series: np.ndarray) -> list[np.ndarray]:
    """Partition the quantities into blocks, to bound the size of temporary arrays."""
    row_count = max(1, BLOCK_MAX_ELEMENTS * len(series) // max(series.size, 1))
    return [series[start : start + row_count] for start in range(0, len(series), row_count)]


def compute_autocorrelation_time(series: np.ndarray) -> np.ndarray:
    """Return the integrated autocorrelation time in draws. NaN for a constant series."""
    if len(blocks := split_rows(series)) > 1:
        return np.concatenate([*map(compute_autocorrelation_time, blocks)])
    centered = series - series.mean((1, 2), keepdims=True)
    with np.errstate(invalid="ignore"):
        variance_of_sum = (estimate_sample_mean(centered).error * series[0].size) ** 2
        return variance_of_sum / np.einsum("kcn,kcn->k", centered, centered)


def _compute_outlier_factor(deviations: np.ndarray) -> np.ndarray:
    """Return the factor for the MCSE. If a few batches hold most of the variance, that variance is an underestimate.

    The factor is 1 for normal batches, and also for a single outlier, which by itself gives a sufficient MCSE.
    """
    with np.errstate(all="ignore"):
        fractions = np.square(deviations).reshape(len(deviations), -1)
        fractions /= fractions.sum(1, keepdims=True)
        excess = np.fmax(np.einsum("kn,kn->k", fractions, fractions) - NORMAL_KURTOSIS / fractions.shape[1], 0)
    return 1 + OUTLIER_GAIN * excess * (1 - excess) ** OUTLIER_DECAY_EXPONENT


def compute_variance_of_mean(deviations: np.ndarray) -> np.ndarray:
    """Apply Geyer's initial monotone sequence estimator to deviations from the mean of all chains.

    The result therefore includes the variance between the chains.
    """
    quantity_count, chain_count, length = deviations.shape
    sample_count = chain_count * length

    def compute_autocovariance(rows: np.ndarray, lag: int) -> np.ndarray:
        return np.einsum("kcn,kcn->k", rows[..., lag:], rows[..., : length - lag]) / sample_count

    variance = compute_autocovariance(deviations, 0)
    pair_sum = variance + compute_autocovariance(deviations, 1)
    asymptotic_variance = 2 * pair_sum - variance
    max_lags, active = np.ones(quantity_count), np.arange(quantity_count)
    for lag in range(2, length - 1, 2):
        next_pair_sum = compute_autocovariance(deviations, lag) + compute_autocovariance(deviations, lag + 1)
        pair_sum = np.minimum(pair_sum, next_pair_sum)
        is_positive = pair_sum > 0
        if not is_positive.all():
            active, pair_sum, deviations = active[is_positive], pair_sum[is_positive], deviations[is_positive]
        if not len(active):
            break
        asymptotic_variance[active] += 2 * pair_sum
        max_lags[active] += 2
    # The estimate for an antithetic series must stay positive.
    asymptotic_variance = np.maximum(asymptotic_variance, variance / np.log10(10 * sample_count))
    # Centering subtracts about the variance of the mean from the autocovariance at every lag.
    return asymptotic_variance / np.maximum(sample_count - 2 * max_lags - 1, sample_count / 2)
