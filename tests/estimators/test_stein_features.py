import math

import numpy as np
import pytest

from srmc.estimators import stein_features

FAMILY_NAMES = ["LINEAR", "SQUARES", "PAIRS", "CUBES", "TRIPLES", "QUARTICS"]


@pytest.fixture(scope="module")
def quadrature():
    """Nodes, scores and weights for a skewed, correlated density in three dimensions."""
    z = np.stack(np.meshgrid(*[np.linspace(-4.5, 4.5, 46)] * 3)).reshape(3, -1)
    coupling = np.array([[1, 0.5, 0.2], [0.5, 1, -0.3], [0.2, -0.3, 1]])
    linear_coefficients = np.array([[1.0], [-0.5], [0.3]])
    weights = np.exp(np.sum(linear_coefficients * z - z**4 / 4 - z * (coupling @ z) / 2, 0))
    return z, linear_coefficients - z**3 - coupling @ z, weights / weights.sum()


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_every_feature_has_mean_zero(quadrature, name):
    z, score, weights = quadrature
    features = stein_features.compute_family_features([getattr(stein_features, name)], z, score)
    np.testing.assert_allclose(features @ weights, 0, atol=1e-10)
    assert np.all(features**2 @ weights > 0.1)


@pytest.mark.parametrize("dimension", [1, 2, 3, 5])
def test_there_is_one_feature_per_monomial_up_to_degree_3(rng, dimension):
    features = stein_features.compute_family_features(
        [getattr(stein_features, name) for name in FAMILY_NAMES[:5]], *rng.normal(size=(2, dimension, 200))
    )
    assert len(features) == np.linalg.matrix_rank(features) == math.comb(dimension + 3, 3) - 1


def test_the_stein_test_has_a_low_false_positive_rate(rng):
    false_positive_count = sum(
        stein_features.find_stein_violation(z, -z) is not None for z in rng.normal(size=(200, 3, 4, 250))
    )
    assert false_positive_count <= 4  # At a rate of 1 in 1,000, five or more have probability 2e-6.


@pytest.mark.parametrize(
    "distort", [np.abs, lambda z: z + 0.5, lambda z: 0.6 * z], ids=["boundary", "shifted", "narrow"]
)
def test_the_stein_test_detects_distorted_draws_in_one_chain(rng, distort):
    z = rng.normal(size=(3, 1, 4000))
    z[1] = distort(z[1])
    assert stein_features.find_stein_violation(z, -z) == 1
