import numpy as np
import pytest
from statistical_assertions import assert_coverage, assert_mean, simulate_ar1

from srmc.estimators.marginals import estimate_marginals
from srmc.estimators.mcse import compute_autocorrelation_time, estimate_sample_mean

REPLICATE_COUNT = 600


@pytest.mark.parametrize(("correlation", "chain_count"), [(0, 4), (0.9, 4), (0.5, 1), (-0.5, 4), (-0.9, 4), (0.5, 64)])
def test_mcse_is_calibrated_for_autoregressive_chains(rng, correlation, chain_count):
    series = simulate_ar1(rng, correlation, (REPLICATE_COUNT, chain_count, 4096 // chain_count))
    assert_coverage(*estimate_marginals(series, None, quantiles={})["mean"], 0)


@pytest.mark.parametrize("correlation", [0, 0.8, -0.5])
def test_autocorrelation_time_matches_the_analytic_value(rng, correlation):
    times = compute_autocorrelation_time(simulate_ar1(rng, correlation, (200, 4, 2000)))
    # Geyer's estimate is biased high by up to 10%, and the mean of 200 varies by 1%.
    assert times.mean() == pytest.approx((1 + correlation) / (1 - correlation), rel=0.2)


@pytest.mark.parametrize("draw_count", [4, 5, 33, 1001])
def test_the_mean_is_exact_for_unequal_batch_sizes(rng, draw_count):
    series = rng.normal(size=(3, 5, draw_count))
    value, error = estimate_sample_mean(series)
    np.testing.assert_allclose(value, series.mean((1, 2)), atol=1e-14)
    assert np.all(error > 0)


def test_too_few_draws_give_an_mcse_of_nan(rng):
    assert np.isnan(estimate_sample_mean(rng.normal(size=(1, 4, 3))).error).all()


def test_between_chain_variance_increases_the_mcse(rng):
    series = rng.normal(size=(1, 4, 1000)) + np.array([-3, -3, 3, 3])[:, None]
    assert estimate_sample_mean(series).error[0] > 1


def test_mcse_is_invariant_under_a_large_offset(rng):
    series = simulate_ar1(rng, 0.5, (3, 4, 500))
    unshifted, shifted = estimate_marginals(series, None), estimate_marginals(series + 1e8, None)
    for name in unshifted:
        np.testing.assert_allclose(shifted[name].error, unshifted[name].error, rtol=1e-4)


@pytest.mark.parametrize("correlation", [0.6, -0.8])
def test_sd_and_quantile_mcse_is_calibrated_for_a_skewed_marginal(rng, correlation):
    table = estimate_marginals(np.exp(simulate_ar1(rng, correlation, (REPLICATE_COUNT, 4, 1000)) / 4), None)
    mean, z = np.exp(1 / 32), 1.6448536269514722
    expected_values = {
        "mean": mean,
        "sd": mean * np.expm1(1 / 16) ** 0.5,
        "q5": np.exp(-z / 4),
        "q50": 1,
        "q95": np.exp(z / 4),
    }
    for name, expected in expected_values.items():
        assert_coverage(*table[name], expected)
    assert_mean(table["mean"].value, mean)
