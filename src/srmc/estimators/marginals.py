"""The mean, sd and quantiles of each series, each with its MCSE. The constants are empirical."""

import numpy as np

from srmc.estimators.control_variates import BatchSums, ControlVariateInputs, estimate_controlled_mean
from srmc.estimators.mcse import Estimate, compute_autocorrelation_time, estimate_batch_mean
from srmc.estimators.unseen_mass import (
    apply_error_floors,
    compute_moment_shifts,
    compute_unseen_distance,
    compute_unseen_mass,
    estimate_unseen_mass,
    is_unseen_event,
)

Quantiles = dict[str, float]  # Levels by the name of the statistic.

QUANTILES = {"q5": 0.05, "q50": 0.5, "q95": 0.95}
REGRESSION_TOLERANCE = 1e-9  # Relative to a quantity's sd: the accuracy of control variates that are exact.
DENSITY_WINDOW_ESS = 100  # On each side of a quantile. It gives the density to about 7%, which is 1/√200.
DENSITY_WINDOW_DIVISOR = 3  # The window's half-width is at most the quantile's tail probability over this.
MIN_TRUNCATED_SLOPE = 2.5  # Of the quantile function, in ranges of the draws, if the window passes the outermost draw.
MIN_ATOM_FRACTION = 0.5  # Of the draws. An extreme value that more of them equal is treated as a bound.


def estimate_marginals(
    series: np.ndarray,
    controls: ControlVariateInputs | None,
    coordinate_indices: np.ndarray | None = None,
    quantiles: Quantiles = QUANTILES,
    tail_probes: np.ndarray | None = None,
    min_level_error: np.ndarray | float = 0.0,
) -> dict[str, Estimate]:
    """Return estimates by the name of the statistic, with MCSEs that allow for unseen mass."""
    with np.errstate(all="ignore"):
        times = np.fmax(compute_autocorrelation_time(series), 1)
        table = estimate_observed_marginals(
            series, controls, coordinate_indices, times if quantiles else None, min_level_error, quantiles
        )
        return allow_for_unseen_mass(table, series, estimate_unseen_mass(series, times), tail_probes)


@np.errstate(all="ignore")
def estimate_observed_marginals(
    series: np.ndarray,
    controls: ControlVariateInputs | None,
    coordinate_indices: np.ndarray | None = None,
    autocorrelation_times: np.ndarray | None = None,
    min_level_error: np.ndarray | float = 0.0,
    quantiles: Quantiles = QUANTILES,
) -> dict[str, Estimate]:
    """Estimate the mean and sd with only their sampling error, and the quantiles if `autocorrelation_times` is given.

    Control variates also correct the probabilities at the sample quantiles.
    """
    levels = {} if autocorrelation_times is None else quantiles
    sorted_draws = np.sort(series.reshape(len(series), -1)) if levels else series[:, 0]
    sample_quantiles = sorted_draws[:, [int(level * (sorted_draws.shape[1] - 1)) for level in levels.values()]]

    def expand(block: np.ndarray, rows: slice) -> np.ndarray:
        out = np.empty((len(block), 2 + len(levels), block.shape[1]))
        np.subtract(block, center[rows], out=out[:, 0])
        np.square(out[:, 0], out=out[:, 1])
        np.less_equal(block[:, None], sample_quantiles[rows, :, None], out=out[:, 2:])
        return out

    center = series.mean((1, 2), dtype=float)[:, None]
    value, error = estimate_controlled_mean(series, controls, expand, coordinate_indices)
    if controls:
        # For a rare event or a heavy tail, the correction can overshoot to a mean or a variance that is impossible.
        mean = center[:, 0] + value[:, 0]
        is_impossible = (value[:, 1] < value[:, 0] ** 2) | _is_outside_range(mean, series)
        if is_impossible.any():
            sample_moments = estimate_controlled_mean(series, None, expand)
            value[is_impossible, :2] = sample_moments.value[is_impossible, :2]
            error[is_impossible, :2] = sample_moments.error[is_impossible, :2]
    table = _build_moment_table(center[:, 0], value, error, series.dtype)
    for i, (name, level) in enumerate(levels.items()):
        assert autocorrelation_times is not None
        probability = Estimate(value[:, 2 + i], np.maximum(error[:, 2 + i], min_level_error))
        table[name] = _estimate_quantile(
            sorted_draws, level, sample_quantiles[:, i], probability, autocorrelation_times
        )
    return table


@np.errstate(all="ignore")
def allow_for_unseen_mass(
    table: dict[str, Estimate],
    series: np.ndarray,
    mass: np.ndarray,
    tail_probes: np.ndarray | None = None,
    may_be_indicator: bool = False,
) -> dict[str, Estimate]:
    """Bound the MCSEs of the mean and the sd below by the change that the unseen `mass` would cause.

    Args:
        may_be_indicator: treat a constant 0 or 1 as the indicator of an event that never, or always, occurred.
    """
    mean, sd = table["mean"].value, table["sd"].value
    distance = compute_unseen_distance(series, mean, mass, tail_probes)
    distance = np.where(may_be_indicator & is_unseen_event(mean, sd) & (distance == 0), 1, distance)
    floors = compute_moment_shifts(sd, mass, distance, sd**2)
    return apply_error_floors(table, floors)


def estimate_binary_marginals(
    probabilities: np.ndarray, controls: ControlVariateInputs | None, quantiles: Quantiles
) -> dict[str, Estimate]:
    """As `estimate_marginals` for binary variables, from each draw's conditional probability of a 1."""
    value, error = (part[:, 0] for part in estimate_controlled_mean(probabilities, controls))
    value = np.clip(value, 0, 1)
    mass = compute_unseen_mass(probabilities[0].size, compute_autocorrelation_time(probabilities))
    error = np.maximum(error, mass * np.maximum(value, 1 - value))
    sd = np.sqrt(value * (1 - value))
    # The sd has its maximum at a mean of 1/2, where only the second-order term remains.
    sd_error = np.hypot((1 - 2 * value) * error, np.sqrt(2) * error**2) / np.maximum(2 * sd, np.sqrt(error))
    table = {"mean": Estimate(value, error), "sd": Estimate(sd, sd_error)}
    for name, level in quantiles.items():
        is_uncertain = np.abs(value + level - 1) < 2 * error
        table[name] = Estimate((value > 1 - level).astype(float), is_uncertain / 2)
    return table


@np.errstate(all="ignore")
def estimate_tracked_moments(
    series: np.ndarray,
    controls: ControlVariateInputs | None,
    center: np.ndarray,
    run_sums: BatchSums,
    tail_probes: np.ndarray | None,
) -> dict[str, Estimate]:
    """Estimate the mean and sd of a whole run, from its sums of `compute_centered_powers` and a thinned copy."""

    def expand(block: np.ndarray, rows: slice) -> np.ndarray:
        return compute_centered_powers(block, center[rows])

    value, error = estimate_controlled_mean(series, controls, expand, run_sums=run_sums)
    table = _build_moment_table(center, value, error, series.dtype)
    draw_count = series.shape[1] * run_sums.sizes.sum()
    sample_mean_error = estimate_batch_mean(run_sums.series[:, 0], run_sums.sizes, allow_for_outliers=False).error
    mass = compute_unseen_mass(draw_count, draw_count * (sample_mean_error / table["sd"].value) ** 2)
    return allow_for_unseen_mass(table, series, mass, tail_probes, may_be_indicator=True)


def compute_centered_powers(series: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return the deviations from `center` and their squares, along a new second axis."""
    deviations = (series.T - center).T
    return np.stack([deviations, deviations**2], 1)


def _is_outside_range(mean: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return whether `mean` is beyond an extreme value that most draws equal, as those of a rare event do."""
    is_outside = np.zeros(len(series), bool)
    for sign, extreme in (-1, series.min((1, 2))), (1, series.max((1, 2))):
        for row in np.flatnonzero(sign * (mean - extreme) > 0):
            is_outside[row] = np.mean(series[row] == extreme[row]) > MIN_ATOM_FRACTION
    return is_outside


def _build_moment_table(
    center: np.ndarray, value: np.ndarray, error: np.ndarray, dtype: np.dtype
) -> dict[str, Estimate]:
    """Convert the means of `compute_centered_powers` to a mean and an sd, with MCSEs that include rounding error."""
    sd = np.sqrt(value[:, 1] - value[:, 0] ** 2)
    rounding_error = np.where(sd > 0, REGRESSION_TOLERANCE * sd + np.finfo(dtype).eps * (np.abs(center) + sd), 0)
    sd_error = np.where(sd > 0, error[:, 1] / (2 * sd), error[:, 1])
    return {
        "mean": Estimate(center + value[:, 0], np.hypot(error[:, 0], rounding_error)),
        "sd": Estimate(sd, np.hypot(sd_error, rounding_error)),
    }


def _estimate_quantile(
    sorted_draws: np.ndarray,
    level: float,
    sample_quantile: np.ndarray,
    probability: Estimate,
    autocorrelation_times: np.ndarray,
) -> Estimate:
    """Estimate the quantile at `level`, given the estimated `probability` of at most `sample_quantile`."""
    draw_count = sorted_draws.shape[1]
    inverse_ess = autocorrelation_times / draw_count
    shift = np.mean(sorted_draws <= sample_quantile[:, None], 1) - probability.value
    # The mass between the sample quantile and the corrected one is a count of draws, which has a Poisson error.
    level_error = np.sqrt(probability.error**2 + np.abs(shift) * inverse_ess)
    level_error = np.maximum(level_error, compute_unseen_mass(draw_count, autocorrelation_times))

    def compute_slope(half_width: np.ndarray) -> np.ndarray:
        low = _interpolate_quantile(sorted_draws, level + shift - half_width)
        high = _interpolate_quantile(sorted_draws, level + shift + half_width)
        return (high - low) / (2 * half_width)

    # The narrow window resolves a step of a discrete quantity, and the wide one is robust to a few tied draws.
    tail_probability = min(level, 1 - level)
    narrow_half_width = 2 * level_error
    wide_half_width = np.minimum(DENSITY_WINDOW_ESS * inverse_ess, tail_probability / DENSITY_WINDOW_DIVISOR)
    slope = np.maximum(compute_slope(narrow_half_width), compute_slope(np.maximum(wide_half_width, narrow_half_width)))
    # A window that passes the outermost draw underestimates the slope, so that of a normal tail is a lower bound.
    min_slope = MIN_TRUNCATED_SLOPE * (sorted_draws[:, -1] - sorted_draws[:, 0])
    slope = np.where(narrow_half_width > tail_probability, np.maximum(slope, min_slope), slope)
    value = _interpolate_quantile(sorted_draws, level + shift)
    value = np.where(np.isnan(value) & ~np.isnan(sorted_draws[:, -1]), sample_quantile, value)
    return Estimate(value, slope * level_error)


def _interpolate_quantile(sorted_draws: np.ndarray, level: np.ndarray) -> np.ndarray:
    row_count, draw_count = sorted_draws.shape
    fractional_index = np.clip(level, 0, 1) * (draw_count - 1)
    lower_index, rows = np.nan_to_num(fractional_index).astype(int), np.arange(row_count)
    low = sorted_draws[rows, lower_index]
    high = sorted_draws[rows, np.minimum(lower_index + 1, draw_count - 1)]
    return low + (fractional_index - lower_index) * (high - low)
