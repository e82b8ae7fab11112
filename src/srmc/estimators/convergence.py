"""Rank-normalized R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021)."""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from srmc.estimators.mcse import MIN_DRAW_COUNT, compute_autocorrelation_time
from srmc.runtime.threads import parallel_map

TAIL_NORMAL_SCORE = NormalDist().inv_cdf(0.95)  # The tail ESS is that of the 5% and 95% quantiles, as in the paper.
BLOCK_MAX_ELEMENTS = 2**17  # Per task. Empirical.
TIE_CHECK_COUNT = 50  # Evenly spaced order statistics that are compared to detect long runs of ties. Empirical.


class ConvergenceStatistics(NamedTuple):
    """For each quantity. NaN for a constant one."""

    bulk_ess: np.ndarray
    tail_ess: np.ndarray
    r_hat: np.ndarray


def compute_convergence_statistics(series: np.ndarray) -> ConvergenceStatistics:
    if series.shape[2] < MIN_DRAW_COUNT:
        return ConvergenceStatistics(*np.full((3, len(series)), np.nan))
    row_count = max(1, BLOCK_MAX_ELEMENTS // series[0].size)
    blocks = [series[start : start + row_count] for start in range(0, len(series), row_count)]
    statistics = parallel_map(_compute_block_statistics, blocks)
    return ConvergenceStatistics(*map(np.concatenate, zip(*statistics, strict=True)))


def _compute_block_statistics(series: np.ndarray) -> ConvergenceStatistics:
    scores = _compute_normal_scores(series.reshape(len(series), -1)).reshape(series.shape)
    tail_indicators = [scores < -TAIL_NORMAL_SCORE, scores > TAIL_NORMAL_SCORE]
    times = compute_autocorrelation_time(np.concatenate([scores, *tail_indicators]))
    bulk_ess, lower_ess, upper_ess = series[0].size / times.reshape(3, -1)
    # Folding the normal scores compares the chains' scales without a second sort.
    r_hat = np.fmax(compute_split_r_hat(scores), compute_split_r_hat(np.abs(scores)))
    return ConvergenceStatistics(bulk_ess, np.fmin(lower_ess, upper_ess), r_hat)


def compute_split_r_hat(series: np.ndarray) -> np.ndarray:
    quantity_count, chain_count, draw_count = series.shape
    length = draw_count // 2
    halves = series[..., : 2 * length].reshape(quantity_count, 2 * chain_count, length)
    means = halves.mean(2, dtype=float)
    deviations = halves - means[..., None].astype(series.dtype)
    within_variance = np.einsum("kcn,kcn->k", deviations, deviations) / (2 * chain_count * (length - 1))
    with np.errstate(all="ignore"):
        return np.sqrt((length - 1) / length + means.var(1, ddof=1) / within_variance)


@lru_cache(maxsize=2)
def _compute_normal_quantiles(count: int) -> np.ndarray:
    """At Blom's plotting positions."""
    levels = (np.arange(1, count + 1) - 3 / 8) / (count + 1 / 4)
    return np.fromiter(map(NormalDist().inv_cdf, levels.tolist()), np.float32, count)


def _compute_normal_scores(rows: np.ndarray) -> np.ndarray:
    scores = np.empty(rows.shape, np.float32)
    quantiles = _compute_normal_quantiles(rows.shape[1])
    stride = rows.shape[1] // TIE_CHECK_COUNT + 1
    for row, row_scores in zip(rows, scores, strict=True):
        order = np.argsort(row)
        sorted_row = row[order]
        # Short runs of ties, as rejections cause, have a negligible effect. With a long one, ties get their mean score.
        if np.any(sorted_row[stride::stride] == sorted_row[:-stride:stride]):
            _, starts, counts = np.unique(sorted_row, return_index=True, return_counts=True)
            mean_scores = np.add.reduceat(quantiles, starts) / counts
            row_scores[order] = np.repeat(mean_scores, counts) * (len(counts) > 1)
        else:
            row_scores[order] = quantiles
    return scores
