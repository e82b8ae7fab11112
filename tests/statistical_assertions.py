"""Assertions whose tolerance is derived from the MCSE. Each has a false positive rate of at most 1e-5."""

import numpy as np
from scipy import stats

from srmc.estimators.mcse import estimate_sample_mean

FALSE_POSITIVE_RATE = 1e-5


def compute_z_threshold(comparison_count=1, degrees_of_freedom=30):
    """The two-sided critical value of Student's t, with a Bonferroni correction.

    By default the MCSE is taken to be an estimate with 30 degrees of freedom.
    """
    return stats.t.isf(FALSE_POSITIVE_RATE / (2 * comparison_count), degrees_of_freedom)


def assert_within_mcse(value, mcse, expected, degrees_of_freedom=30):
    assert np.isfinite(mcse).all(), f"the MCSE must be finite, got {mcse}"
    z_scores = np.abs(np.asarray(value) - expected) / mcse
    critical_value = compute_z_threshold(z_scores.size, degrees_of_freedom)
    assert np.all(z_scores < critical_value), f"{value} ± {mcse} is over {critical_value:.1f} MCSEs from {expected}"


def assert_mean(independent_rows, expected):
    """The rows must be independent, and their mean approximately normal."""
    row_count = len(independent_rows)
    mcse = np.std(independent_rows, 0, ddof=1) / np.sqrt(row_count)
    assert_within_mcse(np.mean(independent_rows, 0), mcse, expected, min(row_count - 1, 100))


def assert_mean_of_draws(draws, expected):
    """Test the sample mean of correlated draws, shaped (chain, draw, ...), without control variates."""
    flat_draws = np.reshape(draws, (*draws.shape[:2], -1)).astype(float)
    estimate = estimate_sample_mean(np.moveaxis(flat_draws, -1, 0))
    assert_within_mcse(estimate.value, estimate.error, expected)


def assert_coverage(value, mcse, expected):
    """The coverage of independent intervals `value` ± 2 `mcse` is consistent with a probability of 92 to 98%."""
    assert np.isfinite(mcse).all(), f"the MCSE must be finite, got {mcse}"
    is_covered = np.abs(value - expected) < 2 * mcse
    min_count = stats.binom.ppf(FALSE_POSITIVE_RATE / 2, is_covered.size, 0.92)
    max_count = stats.binom.isf(FALSE_POSITIVE_RATE / 2, is_covered.size, 0.98)
    assert min_count <= is_covered.sum() <= max_count, f"coverage is {is_covered.mean():.3f}"


def assert_mcse_equals_unseen_mass_term(mcse, values, mean):
    """The MCSE of an exact fit equals the effect of 1 to 10 additional draws at the most extreme value."""
    assert 1 < mcse * values.size / np.abs(values - mean).max() < 10


def compute_variance_ratio_lower_bound(baseline_errors, reduced_errors):
    """A lower confidence bound on the ratio of two mean squares, each of independent normal errors."""
    ratio = np.mean(baseline_errors**2) / np.mean(reduced_errors**2)
    return ratio / stats.f.isf(FALSE_POSITIVE_RATE, baseline_errors.size, reduced_errors.size)


def simulate_ar1(rng, correlation, shape):
    """Simulate stationary AR(1) series of unit variance along the last axis."""
    series = rng.standard_normal(shape)
    for i in range(1, shape[-1]):
        series[..., i] = correlation * series[..., i - 1] + np.sqrt(1 - correlation**2) * series[..., i]
    return series
