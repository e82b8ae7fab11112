import jax
import numpy as np
import pytest

from srmc.adaptation.preconditioner_fit import estimate_max_sd, fit_preconditioner
from srmc.transforms.preconditioner import MAX_DENSE_DIMENSION, Preconditioner


def create_identity(dimension):
    return Preconditioner.from_diagonal(np.zeros(dimension), np.ones(dimension))


def compute_factor(preconditioner):
    return (preconditioner.unwhiten(np.eye(len(preconditioner.center))) - preconditioner.center).T


@pytest.mark.parametrize("dimension", [5, MAX_DENSE_DIMENSION + 2], ids=["dense", "low rank"])
def test_whitening_inverts_and_the_score_follows_the_chain_rule(use_float64, rng, dimension):
    directions = np.linalg.qr(rng.normal(size=(dimension, 2)))[0].T
    preconditioner = Preconditioner.from_low_rank(
        rng.normal(size=dimension), np.exp(rng.normal(size=dimension)), directions, np.array([7, 0.2])
    )
    z = rng.normal(size=dimension)
    np.testing.assert_allclose(preconditioner.whiten(preconditioner.unwhiten(z)), z, atol=1e-10)
    np.testing.assert_allclose(preconditioner.unwhiten_score(preconditioner.whiten_score(z)), z, atol=1e-10)
    np.testing.assert_allclose(
        preconditioner.scale * preconditioner.linear_map.compute_row_norms(),
        np.linalg.norm(compute_factor(preconditioner), axis=1),
    )

    score = jax.jit(lambda preconditioner, z: preconditioner.whiten_score(-preconditioner.unwhiten(z)))(
        preconditioner, z
    )
    np.testing.assert_allclose(score, -compute_factor(preconditioner).T @ preconditioner.unwhiten(z), atol=1e-9)


def test_the_dense_fit_is_exact_for_a_normal_from_points_that_are_not_its_draws(rng):
    sds = np.array([0.1, 1, 3, 20])
    covariance = 0.7 ** np.abs(np.subtract.outer(range(4), range(4))) * np.outer(sds, sds)
    points = (3 + rng.random((2, 15, 4))) * sds
    preconditioner, change = fit_preconditioner(
        create_identity(4), points, -points @ np.linalg.inv(covariance), trust_scores=True
    )
    np.testing.assert_allclose(compute_factor(preconditioner) @ compute_factor(preconditioner).T, covariance, rtol=2e-3)
    assert change > 10


def test_the_diagonal_fit_is_exact_from_fewer_points_than_dimensions(rng):
    sds, points = np.geomspace(0.01, 100, 500), rng.random((2, 8, 500))
    preconditioner, _ = fit_preconditioner(create_identity(500), points, -points / sds**2, trust_scores=True)
    np.testing.assert_allclose(compute_factor(preconditioner), np.diag(sds), atol=1e-6)


def test_the_low_rank_fit_finds_a_wide_direction(rng):
    dimension = 2 * MAX_DENSE_DIMENSION
    truth = Preconditioner.from_low_rank(
        np.zeros(dimension), np.ones(dimension), np.full((1, dimension), dimension**-0.5), np.array([10.0])
    )
    z = rng.normal(size=(4, 128, dimension))
    preconditioner, _ = fit_preconditioner(
        create_identity(dimension), truth.unwhiten(z), truth.unwhiten_score(-z), trust_scores=True
    )
    assert np.linalg.cond(np.linalg.solve(compute_factor(preconditioner), compute_factor(truth))) < 3


def test_an_exact_preconditioner_is_unchanged(rng):
    z = rng.normal(size=(4, 50, 3))
    assert fit_preconditioner(create_identity(3), z, -z, trust_scores=True)[1] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("trust_scores", [True, False])
@pytest.mark.parametrize("dimension", [3, 200])
def test_constant_chains_give_an_invertible_preconditioner(dimension, trust_scores):
    preconditioner, _ = fit_preconditioner(
        create_identity(dimension), np.ones((4, 16, dimension)), np.ones((4, 16, dimension)), trust_scores
    )
    assert np.isfinite(np.linalg.inv(compute_factor(preconditioner))).all()


def test_the_widest_direction_is_not_overfitted(rng):
    assert estimate_max_sd(rng.normal(size=(4, 64, 1000))) < 1.4  # The largest sample eigenvalue would give 3.
