import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from srmc.learning import curvature
from srmc.learning.conditional_fit import ConditionalFitter
from srmc.learning.ordering import choose_levels
from srmc.learning.residuals import Regression, linearize, pull_back_scores
from srmc.transforms.triangular import FORM_COUNT


@given(st.integers(0, 2**32 - 1))
def test_the_derivatives_of_a_residual_match_its_differences(seed):
    rng, step = np.random.default_rng(seed), 1e-4
    regression = Regression(*rng.normal(size=(2, 8)), np.ones(8), np.ones((1, 8)))
    terms, coefficients = (
        np.c_[np.arange(FORM_COUNT), np.zeros((FORM_COUNT, 2), int)],
        rng.uniform(-0.3, 0.8, FORM_COUNT),
    )
    _, weighted, derivatives = linearize(regression, terms, coefficients)
    residuals, *shifted = (
        pull_back_scores(regression, terms, coefficients + shift)[1]
        for shift in [0, *step * np.eye(FORM_COUNT), *-step * np.eye(FORM_COUNT)]
    )
    differences = np.subtract(*np.split(np.array(shifted), 2)) / (2 * step)
    np.testing.assert_allclose(derivatives, differences * weighted / residuals, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("is_centered", [True, False])
def test_a_normal_effect_is_fitted_exactly_far_beyond_its_draws(is_centered, rng):
    def build_regression(log_sds):
        sds, population_means = np.exp(log_sds), rng.normal(size=len(log_sds))
        precisions = 1 + sds ** (-2 if is_centered else 2)
        means = (2 + population_means / sds**2 if is_centered else sds * (2 - population_means)) / precisions
        values = rng.normal(means, precisions**-0.5)
        inputs = np.array([np.ones_like(sds), 2 * log_sds, population_means, 2 * (sds - 1)])
        return Regression(values, precisions * (means - values), np.ones_like(sds), inputs)

    fit = ConditionalFitter(build_regression(rng.normal(0, 0.5, 200)), np.array([0.5]), 1e-5).fit(None)
    residuals = pull_back_scores(build_regression(np.full(20, -3.0)), fit.terms, fit.coefficients)[1]
    assert np.abs(residuals).max() < 0.3


def test_crossed_probes_find_a_sparse_hessian_with_few_gradients(rng):
    """A chain of equal couplings, in which every coordinate also depends on the first."""
    dimension, counts = 3 * curvature.MAX_DENSE_DIMENSION, []
    upper = sparse.lil_array(sparse.eye_array(dimension, k=1) * -0.4)
    upper[0, 1:] = 0.3
    precision = (upper + upper.T + sparse.diags_array(np.r_[dimension, np.ones(dimension - 1)])).tocsr()

    def compute_scores(shifts):
        counts.append(len(shifts))
        return -shifts @ precision

    result = curvature.probe_curvature([compute_scores] * 4, np.sqrt(precision.diagonal()), rng)
    assert {*zip(result.rows, result.columns, strict=True)} == {*zip(*(upper + upper.T).nonzero(), strict=True)}
    assert np.isclose(result.precisions, precision.diagonal()).mean() > 0.99  # A neighbor may share a group.
    assert sum(counts) < 2 * dimension
    nodes = [node for level in choose_levels(result, np.ones(dimension)) for node in level]
    assert sorted(node.coordinate for node in nodes) == list(range(dimension))
    assert max(len(node.parents) for node in nodes) <= 3
