"""The steps that all methods share: standardization, the allowance for unseen mass, and the test for a finite variance.

The constants are empirical.
"""

from collections.abc import Callable

import numpy as np

from srmc.estimators import tails
from srmc.estimators.control_variates import ControlVariateInputs
from srmc.estimators.cross_validation import Batches
from srmc.estimators.marginals import REGRESSION_TOLERANCE, allow_for_unseen_mass, estimate_observed_marginals
from srmc.estimators.mcse import MIN_DRAW_COUNT, Estimate, compute_autocorrelation_time, estimate_sample_mean
from srmc.estimators.stein_kernels import ScoredDraws
from srmc.estimators.unseen_mass import estimate_unseen_mass
from srmc.runtime.threads import limit_blas_threads

MIN_UNIQUE_DRAW_COUNT = 4
MAX_EXPLAINED_ERROR_RATIO = 0.3  # Of a fit's sampling error to that of the sample mean.

# Maps standardized values (quantity, draw) of the concatenated chains, their draws and batches, and the baseline
# estimate to a new estimate. Where that is NaN, the baseline is used.
Estimator = Callable[[np.ndarray, ScoredDraws, Batches, Estimate], Estimate]


def apply_estimator(
    series: np.ndarray,
    controls: ControlVariateInputs | None,
    estimator: Estimator | None,
    has_polynomial_baseline: bool,
    tail_probes: np.ndarray | None,
    missed_mass: float,
) -> Estimate:
    """Estimate the mean of each series. For one with no finite variance, return the sample mean and an MCSE of NaN.

    Args:
        estimator: replaces the baseline estimate, if there are `controls`.
        has_polynomial_baseline: whether the baseline uses polynomial control variates, or is the sample mean.
        missed_mass: a lower bound on the unseen mass.
    """
    moments = estimate_observed_marginals(series, controls if has_polynomial_baseline else None)
    (value, error), sd = moments["mean"], moments["sd"].value
    if estimator and controls:
        draws = ScoredDraws(*(array.reshape(len(array), -1) for array in (controls.position, controls.score)))
        rows = np.flatnonzero(sd > 0)
        if has_polynomial_baseline:
            # No estimator improves on polynomials that are exact.
            rows = rows[error[rows] > 2 * REGRESSION_TOLERANCE * sd[rows]]
        if len(rows) and draws.count_unique() >= MIN_UNIQUE_DRAW_COUNT:
            refined = _estimate_standardized(estimator, series[rows], draws, Estimate(value[rows], error[rows]))
            is_finite = np.isfinite(refined.value)
            value[rows[is_finite]] = refined.value[is_finite]
            error[rows[is_finite]] = refined.error[is_finite]
    infinite_variance_rows = _find_infinite_variances(series, controls, error, tail_probes)
    with np.errstate(all="ignore"):
        mass = np.maximum(estimate_unseen_mass(series, compute_autocorrelation_time(series)), missed_mass)
    value, error = allow_for_unseen_mass(moments, series, mass, tail_probes, may_be_indicator=True)["mean"]
    value[infinite_variance_rows] = series[infinite_variance_rows].mean((1, 2))
    error[infinite_variance_rows] = np.nan
    return Estimate(value, error)


@limit_blas_threads()
@np.errstate(all="ignore")
def _estimate_standardized(
    estimator: Estimator, series: np.ndarray, draws: ScoredDraws, baseline_estimate: Estimate
) -> Estimate:
    values = series.reshape(len(series), -1).astype(float, copy=False)
    center, scale = values.mean(1), values.std(1)
    standardized = (values - center[:, None]) / scale[:, None]
    baseline_estimate = Estimate((baseline_estimate.value - center) / scale, baseline_estimate.error / scale)
    value, error = estimator(standardized, draws, Batches(*series.shape[1:]), baseline_estimate)
    if series.shape[2] < MIN_DRAW_COUNT:
        return Estimate(center + scale * value, np.full_like(value, np.nan))
    rounding_error = REGRESSION_TOLERANCE * scale + np.finfo(series.dtype).eps * (np.abs(center) + scale)
    return Estimate(center + scale * value, np.hypot(scale * error, rounding_error))


def _find_infinite_variances(
    series: np.ndarray, controls: ControlVariateInputs | None, error: np.ndarray, tail_probes: np.ndarray | None
) -> list[int]:
    """Return the rows whose tail index is too low for a variance, unless the fit with this `error` explains the tail.

    In any finite run a high power of a normal variable resembles a power law, but it is a smooth function of a
    light-tailed position.
    """
    threshold = tails.KURTOSIS_SCREENING_THRESHOLD
    rows = np.flatnonzero(tails.compute_kurtosis(series) > threshold)
    if len(rows) and controls and not (tails.compute_kurtosis(controls.position) > threshold).any():
        is_explained = error[rows] < MAX_EXPLAINED_ERROR_RATIO * estimate_sample_mean(series[rows]).error
        rows = rows[~is_explained]
    return [
        row
        for row in rows.tolist()
        if tails.estimate_tail_index(series[row]) < tails.MIN_TAIL_INDEX_FOR_MEAN_MCSE
        and not tails.is_bounded(series[row], None if tail_probes is None else tail_probes[row])
    ]
