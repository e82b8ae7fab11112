"""The arrays that plots show: draws, running estimates and axis ranges. The constants are empirical."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from srmc.estimators.mcse import Estimate
from srmc.results.plot_selection import Quantity
from srmc.results.summary import adjust_mcse_for_tails

EVALUATION_POINT_COUNT = 16  # Of a running estimate.
# Its first point uses at least this many draws or batches, and at least their total count over this divisor.
MIN_PREFIX_LENGTH, FIRST_PREFIX_DIVISOR = 8, 20
MAX_LEVEL_COUNT, MAX_LEVEL_MAGNITUDE = 64, 2**31  # Of an integer quantity that is plotted as discrete.
RANGE_QUANTILES = np.array([0.001, 0.01, 0.25, 0.75, 0.99, 0.999])
MAX_RANGE_EXTENSION = 8  # Beyond the 1% and 99% quantiles, in interquartile ranges.
MIN_RELATIVE_RANGE, CONSTANT_RELATIVE_MARGIN = 1e-12, 0.01  # A narrower range is widened by the margin.


class Series(NamedTuple):
    values: np.ndarray  # (quantity, chain, draw)
    is_divergent: np.ndarray  # (chain, draw)
    stride: int  # Steps per draw.


class RunningEstimate(NamedTuple):
    """The estimate of a mean from the first `steps` steps of each chain."""

    steps: np.ndarray
    estimate: Estimate
    sample_mean: np.ndarray  # Without control variates.


def get_series(quantities: list[Quantity]) -> Series:
    """Return the stored draws, or the diagnostic subsample if any quantity is tracked and so has no stored draws."""
    inputs = quantities[0].diagnosis.inputs
    if any(quantity.is_tracked for quantity in quantities):
        records, buffer = inputs.records, inputs.trace.subsample_buffer
        values = inputs.series[[quantity.index for quantity in quantities]]
    else:
        stored = inputs.trace.get_stored_records()
        assert stored is not None
        records, buffer = stored, inputs.trace.draw_buffer
        values = stored["outputs"][[quantity.column for quantity in quantities]]
    assert buffer
    return Series(values.astype(float), records["divergent"] > 0, buffer.stride)


def compute_running_estimates(quantities: list[Quantity]) -> list[RunningEstimate]:
    """Apply the fit's estimator to prefixes of the run, so that the last point equals the summary's."""
    stored = [quantity for quantity in quantities if not quantity.is_tracked]
    tracked = [quantity for quantity in quantities if quantity.is_tracked]
    return [estimate for group in (stored, tracked) if group for estimate in _estimate_prefixes(group)]


def _estimate_prefixes(quantities: list[Quantity]) -> list[RunningEstimate]:
    """The quantities must be all stored or all tracked."""
    diagnosis = quantities[0].diagnosis
    trace, estimates = diagnosis.inputs.trace, diagnosis.inputs.estimates
    columns = np.array([quantity.column for quantity in quantities])
    indices = np.array([quantity.index for quantity in quantities])
    estimate_prefix: Callable[..., dict[str, Estimate]]
    if quantities[0].is_tracked:
        estimate_prefix = estimates.estimate_tracked
        sums = trace.compute_tracked_sums()
        steps = np.cumsum(sums.sizes)
        centers = np.asarray(trace.tracked_center)[columns, None]
        with np.errstate(all="ignore"):
            sample_means = centers + sums.series[columns, 0].mean(1).cumsum(1) / steps
    else:
        estimate_prefix = estimates.estimate_stored
        series = get_series(quantities)
        counts = np.arange(1, series.values.shape[2] + 1)
        steps = counts * series.stride
        with np.errstate(all="ignore"):
            sample_means = series.values.mean(1).cumsum(1) / counts
    # With geometric spacing, all prefixes together cost a few passes over the draws.
    first_length = min(len(steps), max(MIN_PREFIX_LENGTH, len(steps) / FIRST_PREFIX_DIVISOR))
    lengths = np.unique(np.geomspace(first_length, len(steps), EVALUATION_POINT_COUNT).round().astype(int))
    tables = [estimate_prefix({}, columns, int(length)) for length in lengths]
    means = np.array([adjust_mcse_for_tails(table, diagnosis, indices)["mean"] for table in tables])
    return [
        RunningEstimate(steps[lengths - 1], Estimate(*mean), sample_mean[lengths - 1])
        for mean, sample_mean in zip(means.T, sample_means, strict=True)
    ]


def is_discrete(values: np.ndarray) -> bool:
    is_integer = np.all(values == np.round(values))
    return bool(is_integer and np.ptp(values) < MAX_LEVEL_COUNT and np.abs(values).max() < MAX_LEVEL_MAGNITUDE)


def compute_plot_range(values: np.ndarray) -> tuple[float, float]:
    """Return a nonempty range that excludes far outliers, but includes any mode with 1% or more of the values."""
    quantiles = np.sort(values)[np.round(RANGE_QUANTILES * (len(values) - 1)).astype(int)]
    low, first_percentile, lower_quartile, upper_quartile, last_percentile, high = quantiles
    if extension := MAX_RANGE_EXTENSION * (upper_quartile - lower_quartile):
        low = max(low, first_percentile - extension)
        high = min(high, last_percentile + extension)
    if high - low > MIN_RELATIVE_RANGE * abs(high):
        return low, high
    margin = CONSTANT_RELATIVE_MARGIN * abs(high) or 1
    return low - margin, high + margin
