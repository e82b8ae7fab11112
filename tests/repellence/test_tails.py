"""The features of the tails, against quadrature."""

import numpy as np
import pytest
from scipy import stats

from srmc.repellence.tails import NORMAL_QUANTILE, TAIL_PROBABILITY, compute_tail_features

EXCESS = (np.arange(-400_000, 400_000) + 0.5) * 5e-5
X = EXCESS + NORMAL_QUANTILE


@pytest.mark.parametrize("distribution", [stats.norm(), stats.gumbel_l(1), stats.logistic(-1, 0.7)])
def test_a_tail_feature_has_mean_zero_under_any_smooth_target(distribution):
    features = compute_tail_features(EXCESS, np.gradient(distribution.logpdf(X), X))
    assert np.average(features, weights=distribution.pdf(X)) == pytest.approx(0, abs=1e-6)


def test_a_tail_feature_explains_99_percent_of_a_normal_tail():
    residuals = (EXCESS > 0) - TAIL_PROBABILITY - compute_tail_features(EXCESS, -X)
    assert np.average(residuals**2, weights=stats.norm.pdf(X)) < 0.01 * TAIL_PROBABILITY
