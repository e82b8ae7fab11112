import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import stats
from statistical_assertions import assert_mean_of_draws

import srmc
from srmc.learning.centering import find_centering
from srmc.learning.eigenbasis import find_eigenbasis
from srmc.transforms.native_map import NativeMap

SEEDS, SIZE = st.integers(0, 2**32 - 1), 8


@given(SEEDS)
def test_the_basis_diagonalizes_the_precision_at_every_scale(seed):
    rng = np.random.default_rng(seed)
    data_factor, prior_factor = rng.normal(size=(2, SIZE - 2, SIZE))

    def compute_precision(log_sd):
        return data_factor.T @ data_factor + np.exp(-2 * log_sd) * prior_factor.T @ prior_factor

    def compute_scores(points):
        scale_scores = np.exp(-2 * points[:, 0]) * np.square(points[:, 1:] @ prior_factor.T).sum(1)
        return np.c_[scale_scores, [-compute_precision(point[0]) @ point[1:] for point in points]]

    draws = rng.normal(0, 0.5, (50, 1 + SIZE))
    vectors = find_eigenbasis(compute_scores, draws, np.full(1 + SIZE, 1e-3), np.array([0]))[0][1:, 1:]
    for log_sd in -2, 2:
        precision = vectors.T @ compute_precision(log_sd) @ vectors
        sds = np.diag(precision) ** -0.5
        np.testing.assert_allclose(precision * sds * sds[:, None], np.eye(SIZE), atol=1e-4)


@given(SEEDS)
def test_centering_recovers_an_sd_and_a_length_scale(seed):
    rng = np.random.default_rng(seed)
    design, y, frequencies = 10 * rng.normal(size=(20, SIZE)), rng.normal(size=20), np.linspace(0, 0.5, SIZE)

    def compute_sds(points):
        return np.exp(points[:, :1] - frequencies * np.exp(2 * points[:, 1:2]))

    def compute_scores(points):
        sds, z = compute_sds(points), points[:, 2:]
        slopes = sds * ((y - (sds * z) @ design.T) @ design)
        return np.c_[(z * slopes).sum(1), -2 * np.exp(2 * points[:, 1]) * (z * slopes @ frequencies), slopes - z]

    draws = np.c_[rng.normal(0, 0.3, (50, 2)), rng.normal(size=(50, SIZE))]
    centering = find_centering(compute_scores, draws, np.full(2 + SIZE, 1e-4), np.arange(2), rng)
    factors = NativeMap(centering).map_inverse(draws)[:, 2:] / draws[:, 2:]
    np.testing.assert_allclose(factors**2 - 1, compute_sds(draws) ** 2 * np.square(design).sum(0), rtol=0.02)


@given(SEEDS)
def test_centering_ignores_a_noise_level(seed):
    rng = np.random.default_rng(seed)
    design, y = 10 * rng.normal(size=(20, SIZE)), 10 * rng.normal(size=20)

    def compute_scores(points):
        sd, noise, z = np.exp(points[:, :1]), np.exp(points[:, 1:2]), points[:, 2:]
        residuals = (y - (sd * z) @ design.T) / noise
        slopes = sd * (residuals / noise @ design)
        return np.c_[(z * slopes).sum(1), (residuals**2 - 1).sum(1), slopes - z]

    draws = np.c_[rng.normal(0, 0.3, (50, 2)), rng.normal(size=(50, SIZE))]
    centering = find_centering(compute_scores, draws, np.full(2 + SIZE, 1e-4), np.arange(2), rng)
    assert set(centering.list_scale_terms()[1]) == {0}


@pytest.mark.usefixtures("fast_compilation")
def test_a_non_centered_spline_with_strong_data_has_the_exact_posterior_of_its_sd(seed):
    x = np.linspace(0, 1, 40)
    y, design = np.random.default_rng(0).normal(np.sin(6 * x), 0.05), np.abs(x[:, None] - x[::3]) ** 3

    def log_density(p):
        prior = norm.logpdf(p["sd"], 0, 30) + norm.logpdf(p["z"]).sum() + norm.logpdf(p["intercept"], 0, 5)
        return prior + norm.logpdf(y, p["intercept"] + p["sd"] * (design @ p["z"]), 0.05).sum()

    init = {"z": np.zeros(design.shape[1]), "intercept": 0.0, "sd": 1.0}
    fit = srmc.sample(log_density, init, support={"sd": srmc.positive}, seed=seed)
    assert fit.result.transform.basis and fit.result.transform.centering
    assert "z scales with sd" in fit.verdict
    grid = np.linspace(0.1, 60, 300)
    covariances = (25 + sd**2 * design @ design.T + 0.05**2 * np.eye(len(x)) for sd in grid)
    log_weights = [-(np.linalg.slogdet(each)[1] + y @ np.linalg.solve(each, y)) / 2 for each in covariances]
    weights = np.exp(log_weights - np.max(log_weights)) * stats.norm.pdf(grid, 0, 30)
    logs = np.log(fit.draws["sd"])
    assert_mean_of_draws(np.dstack([logs, logs**2]), np.average(np.log(grid) ** [[1], [2]], 1, weights))
