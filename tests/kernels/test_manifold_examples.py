"""The examples' models, against known values."""

import jax
import numpy as np
import pytest
from compiled import jit
from numpy.testing import assert_allclose

from examples import manifold_cox as cox
from examples import manifold_logistic as logistic

pytestmark = pytest.mark.usefixtures("use_float64")


def test_the_cox_prior_has_its_covariance_and_expects_126_points():
    corner_products = cox.BASIS[0] * cox.BASIS[:40]
    covariance = corner_products @ cox.SPECTRUM @ corner_products.T
    assert_allclose(covariance, 1.91 * np.exp(-33 / 64 * np.hypot(*np.ogrid[:40, :40])), atol=1e-12)
    assert_allclose(cox.GRID_SIZE**2 * cox.CELL_AREA * np.exp(cox.PRIOR_MEAN + covariance[0, 0] / 2), 126)


def test_the_logistic_metric_is_the_negative_hessian(rng):
    b, data = rng.normal(size=7), logistic.build_model().data
    assert_allclose(jit(logistic.metric)(b, data), -jit(jax.hessian(logistic.log_density))(b, data), atol=1e-9)


def test_the_fitzhugh_nagumo_solution_matches_its_reference_value():
    from examples import manifold_fitzhugh as fitzhugh

    assert_allclose(jit(fitzhugh.solve_trajectory)(fitzhugh.TRUE_PARAMETERS)[-1], [1.896942, 0.304481], atol=1e-5)
