import numpy as np
import pytest
from statistical_assertions import assert_mean, simulate_ar1

from srmc.estimators.autoregressive import LAG_COUNT, Autoregression, precondition_scores

DIMENSION = 12


def sample_sequence(rng, correlation, draw_count=2000):
    """Return independent draws (coordinate, chain, draw) of an AR(1) sequence."""
    return np.moveaxis(simulate_ar1(rng, correlation, (4, draw_count, DIMENSION)), -1, 0).copy()


def test_the_covariance_product_matches_a_dense_solve(rng):
    model = Autoregression.from_draws(sample_sequence(rng, 0.8))
    whitening = np.eye(DIMENSION)
    for lag in range(1, LAG_COUNT + 1):
        whitening -= np.diag(model.weights[lag:, -lag], -lag)
    precision = whitening.T @ (whitening / model.innovation_variances[:, None])
    vectors = rng.normal(size=(DIMENSION, 2, 3))
    np.testing.assert_allclose(
        model.apply_covariance(vectors).reshape(DIMENSION, -1),
        np.linalg.solve(precision, vectors.reshape(DIMENSION, -1)),
    )
    np.testing.assert_allclose(np.diag(np.linalg.inv(precision)), model.variances)


def test_no_autoregression_is_fitted_to_independent_coordinates(rng):
    assert Autoregression.from_draws(sample_sequence(rng, 0)) is None


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("correlation", [0, 0.8])
def test_each_coordinate_satisfies_the_univariate_stein_identity(rng, correlation, rank):
    z = sample_sequence(rng, correlation)
    covariance = correlation ** np.abs(np.subtract.outer(range(DIMENSION), range(DIMENSION)))
    directions = np.linalg.qr(rng.normal(size=(DIMENSION, DIMENSION)))[0][:rank]
    position, score = precondition_scores(
        z, -np.tensordot(np.linalg.inv(covariance), z, 1), directions, np.array([3, 0.5])[:rank]
    )
    assert_mean(score.reshape(DIMENSION, -1).T, 0)
    assert_mean((position * score).reshape(DIMENSION, -1).T, -1)
    # For a normal target the score is then an almost optimal control variate.
    assert min(-np.corrcoef(x.ravel(), s.ravel())[0, 1] for x, s in zip(position, score, strict=True)) > 0.9
