"""The highest density interval (HDI) of each series: the narrowest one that holds a given fraction of its draws."""

import numpy as np

from srmc.estimators.mcse import split_rows


def compute_hdi(series: np.ndarray, probability: float) -> np.ndarray:
    """Return the lower and the upper ends, as (2, quantity). They are NaN if a draw is."""
    intervals = []
    for block in split_rows(series):
        draws, rows = np.sort(block.reshape(len(block), -1)), np.arange(len(block))
        span = int(probability * draws.shape[1])
        with np.errstate(invalid="ignore"):
            widths = draws[:, span:] - draws[:, : draws.shape[1] - span]
        starts = np.where(np.isnan(widths), np.inf, widths).argmin(1)
        intervals.append(np.where(np.isnan(draws[:, -1]), np.nan, [draws[rows, starts], draws[rows, starts + span]]))
    return np.hstack(intervals)
