import numpy as np
import pytest
from scipy import stats

from srmc.estimators import tails


def compute_quantile_grid(distribution, count=4000):
    """Return compute_quantile_grid spaced quantiles, as a sample without noise."""
    return distribution.ppf((np.arange(count) + 0.5) / count)


def test_kurtosis_matches_scipy(rng):
    series = rng.exponential(size=(3, 4, 100))
    np.testing.assert_allclose(tails.compute_kurtosis(series), stats.kurtosis(series.reshape(3, -1), 1, fisher=False))


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3])
def test_the_score_gives_the_tail_index_of_a_t_distribution(degrees_of_freedom):
    x = compute_quantile_grid(stats.t(degrees_of_freedom))
    assert tails.estimate_tail_index(
        x, x, -(degrees_of_freedom + 1) * x / (degrees_of_freedom + x**2)
    ) == pytest.approx(degrees_of_freedom, rel=0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_without_scores_the_index_is_biased_upward(sign):
    assert 1 < tails.estimate_tail_index(sign * compute_quantile_grid(stats.pareto(1))) < 1.6


@pytest.mark.parametrize("distribution", [stats.norm(), stats.expon(), stats.uniform(), stats.bernoulli(0.01)])
def test_light_tails_have_a_high_index(distribution):
    assert tails.estimate_tail_index(compute_quantile_grid(distribution)) > 2 * tails.MIN_TAIL_INDEX_FOR_MEAN_MCSE
