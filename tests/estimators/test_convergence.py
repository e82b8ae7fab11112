import numpy as np
import pytest
from statistical_assertions import simulate_ar1

from srmc.estimators.convergence import compute_convergence_statistics, compute_split_r_hat


def test_split_r_hat_matches_its_closed_form():
    # The halves have variances 2 and means 1, 3, 5 and 7.
    series = np.array([[[0.0, 2, 2, 4], [4, 6, 6, 8]]])
    assert compute_split_r_hat(series)[0] == pytest.approx(np.sqrt(1 / 2 + (20 / 3) / 2))


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_stationary_chains_have_the_analytic_ess(rng, correlation):
    statistics = compute_convergence_statistics(simulate_ar1(rng, correlation, (100, 4, 1000)))
    # The estimate is biased low by up to 10%, and the median of 100 varies by 2%.
    assert np.median(statistics.bulk_ess) == pytest.approx(4000 * (1 - correlation) / (1 + correlation), rel=0.2)
    assert statistics.r_hat.max() < 1.05


@pytest.mark.parametrize(
    ("scale", "shift"),
    [(1, [[2], [0], [0], [0]]), ([[5], [1], [1], [1]], 0), (1, np.linspace(0, 4, 1000))],
    ids=["location", "scale", "drift"],
)
def test_r_hat_detects_chains_that_differ(rng, scale, shift):
    assert compute_convergence_statistics(rng.normal(size=(1, 4, 1000)) * scale + shift).r_hat[0] > 1.1


def test_statistics_are_invariant_under_monotone_maps(rng):
    series = simulate_ar1(rng, 0.5, (2, 4, 300))
    np.testing.assert_array_equal(
        compute_convergence_statistics(series), compute_convergence_statistics(np.exp(10 * series))
    )


def test_a_long_tail_excursion_reduces_the_tail_ess(rng):
    series = rng.normal(size=(1, 4, 1000))
    series[0, 0, :150] = 4 + rng.random(150)
    assert compute_convergence_statistics(series).tail_ess[0] < 200


def test_ties_in_a_binary_quantity_do_not_inflate_r_hat(rng):
    assert compute_convergence_statistics((rng.random((1, 4, 1000)) < 0.3).astype(float)).r_hat[0] < 1.02


def test_a_constant_or_too_short_series_gives_nan(rng):
    assert np.isnan(compute_convergence_statistics(np.ones((1, 4, 100)))).all()
    assert np.isnan(compute_convergence_statistics(rng.normal(size=(1, 4, 3)))).all()
